import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from threadloader.images.quiet import quiet_pillow


def make_pillow_warn():
    Image.Exif().load(b"Exif\0\0II*\0\x08\0\0\0\x05\0")


def test_only_pillow_is_silenced_and_only_on_this_thread_and_only_meanwhile():
    warnings.simplefilter("error")
    with ThreadPoolExecutor(1) as elsewhere, quiet_pillow():
        with quiet_pillow():
            make_pillow_warn()
        make_pillow_warn()
        assert isinstance(elsewhere.submit(make_pillow_warn).exception(), UserWarning)
        with pytest.raises(UserWarning, match="the user's"):
            warnings.warn("the user's", stacklevel=1)
    with pytest.raises(UserWarning, match="EXIF"):
        make_pillow_warn()


def test_there_is_one_filter_however_often_others_go_before_it():
    warnings.resetwarnings()
    for _ in range(5):
        warnings.simplefilter("error")
        with quiet_pillow():
            make_pillow_warn()
    filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    assert len(filters) == 2
    assert pickle.loads(pickle.dumps(filters)) == filters  # as scikit-learn does
