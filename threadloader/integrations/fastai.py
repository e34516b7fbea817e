"""fastai makes torch's iterator itself, from an object that has only some of a loader's names."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from ..engine.iterator import ThreadIterator
from ..isolation.kinds import is_instance
from .takeover import LoaderView, Takeover


def is_fastais(loader: Any) -> bool:
    return is_instance(loader, "fastai.data.load", "_FakeLoader")


def iterator_for(loader: Any, takeover: Takeover) -> ThreadIterator:
    return ThreadIterator(loader, takeover.control, partial(_view, takeover))


def _view(takeover: Takeover, loader: Any) -> LoaderView:
    return LoaderView(
        loader,
        _threadloader_options=takeover.options,
        dataset=_Batches(loader),
        sampler=None,
        batch_size=None,
        check_worker_number_rationality=lambda: None,
    )


class _Batches(IterableDataset[Any]):
    """fastai's stream of batches, which is no IterableDataset."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.d = loader, loader.d  # its worker_init_fn looks for `d`

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)
