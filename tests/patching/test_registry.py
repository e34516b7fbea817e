import runpy
import sys
import types
from pathlib import Path

import pytest

from tests.loaders import run_script
from threadloader import DataLoader
from threadloader.patching import Loss, PatchError, When, activate, patch, registry


@pytest.fixture
def library(monkeypatch, tmp_path):
    """The name of a module that can be imported, beside an empty registry."""
    name = f"library_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("__version__ = '7.1'\nclass Kind:\n def f(self): self.x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "PATCHES", [])
    yield name
    registry._patches_for.cache_clear()
    sys.modules.pop(name, None)


@pytest.mark.parametrize("imports_first", [False, True])
def test_a_patch_is_applied_once_after_both_its_occasion_and_the_import(library, imports_first):
    applied = []
    patch(library, When.LOADER, ["Kind.f"], needs=["Kind.f:x", "os.getcwd"])(applied.append)
    steps = [lambda: activate(When.LOADER), lambda: __import__(library)]
    first, second = steps[::-1] if imports_first else steps
    first(), activate(When.INSTALL)
    assert not applied
    second(), first(), second()
    assert applied == [sys.modules[library]]


@pytest.mark.parametrize("name", ["Kind.g", "Kind.f:y", "os._y"])
def test_what_follows_from_a_missing_name(library, name):
    __import__(library)
    message = f"{library} 7.1: it has no .*{name[-1]}. Without that, it is bad"
    for when, loss in zip(When, Loss, strict=False):
        patch(library, when, [], needs=[name], loss=loss, without="it is bad")(pytest.fail)
    activate(When.LOADER)
    with pytest.warns(UserWarning, match=message):
        activate(When.INSTALL)
    for _ in range(2):
        with pytest.raises(PatchError, match=message):
            activate(When.THREADS)


def test_a_patch_that_matters_only_to_some_loaders(library):
    __import__(library)
    patch(library, When.LOADER, ["g"], matters_to=lambda settings: settings.seeded)(pytest.fail)
    assert list(DataLoader(range(2), None)) == [0, 1]
    with pytest.raises(PatchError, match="7.1"):
        iter(DataLoader(range(2), seed=0))


def test_every_patch_applies_to_the_installed_libraries():
    for each in registry.PATCHES:
        if isinstance(sys.modules.get(each.module), types.ModuleType):
            activate(each.when)
            assert each.is_applied, each.problem
        assert each.apply.__doc__ and (each.without or each.loss is Loss.SPEED)


def test_the_manual_lists_them():
    script = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "list_patches.py"))
    assert script["PAGE"].read_text() == script["page"](), "run .ci/list_patches.py"


def test_without_private_names_speed_falls_back_and_correctness_raises():
    run_script("""
        import io, pytest, torch
        from PIL import Image, ImageEnhance, JpegImagePlugin
        from torchvision import transforms as v1
        from torchvision.transforms import v2

        del torch._C._parse_dispatch_key, torch._C._dispatch_tls_set_dispatch_key_included
        del ImageEnhance._Enhance, JpegImagePlugin.DQT, v1._functional_pil
        del v2.RandomResizedCrop.make_params
        import threadloader
        from tests.loaders import Samples, assert_matches_fork
        from tests.pictures import encode, picture, train_recipe

        def load(_, index, data=encode(picture(50, 40)), recipe=train_recipe(v1)):
            return recipe(ImageEnhance.Contrast(Image.open(io.BytesIO(data))).enhance(2))

        assert_matches_fork(lambda: Samples(6, load), num_workers=0)
        with pytest.raises(RuntimeError, match="torch 2.*_parse_dispatch_key"):
            iter(threadloader.DataLoader(range(4), num_workers=1))
        assert len(list(threadloader.DataLoader(range(4), num_workers=1, isolation="none"))) == 4
    """)
