import functools

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from threadloader import transforms
from threadloader.images.recognise import NotNative, as_drawer, as_geometry, flatten, known_name

libraries = pytest.mark.parametrize("T", [v1, v2, transforms])


@libraries
def test_a_subclass_is_unknown_even_under_the_same_name(T):
    assert known_name(T.ColorJitter()) == "ColorJitter"
    assert known_name(type("ColorJitter", (T.ColorJitter,), {})()) is None
    chain = type("Compose", (T.Compose,), {})([T.ColorJitter()])
    assert list(flatten(chain)) == [chain]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_step_is_unknown_while_it_has_a_hook(register):
    step = v1.RandAugment()
    with getattr(step, register)(lambda *_: None):
        assert known_name(step) is None
    assert known_name(step) == "RandAugment"


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    "kind, method",
    [
        (v1.ColorJitter, "forward"),
        (v1.ColorJitter, "get_params"),
        (v1.RandAugment, "_augmentation_space"),
        (v2.ColorJitter, "make_params"),
        (v2.ColorJitter, "transform"),
        (v2.RandAugment, "_apply_image_or_video_transform"),
        (transforms.ColorJitter, "__call__"),
    ],
)
def test_a_patched_method_makes_it_unknown(monkeypatch, kind, method, on_class):
    step = kind()
    disguised = functools.wraps(getattr(kind, method))(lambda *_: None)
    monkeypatch.setattr(kind if on_class else step, method, disguised)
    assert known_name(step) is None


def test_a_method_borrowed_from_another_object_makes_it_unknown():
    step = v1.ColorJitter(0.1)
    step.forward = v1.ColorJitter(0.9).forward
    assert known_name(step) is None


def test_flatten_keeps_the_order_through_nesting():
    steps = [v1.Pad(n) for n in range(4)]
    inner = v2.Compose([torch.nn.Sequential(*steps[1:3])])
    assert list(flatten(v1.Compose([steps[0], inner, transforms.Compose(steps[3:])]))) == steps


@libraries
def test_settings_are_read_as_they_are_now(T):
    augment, crop = T.RandAugment(), T.CenterCrop(8)
    augment.magnitude, crop.size = 20, (3, 4)
    assert as_drawer(augment).magnitude == 20
    assert as_geometry(crop).size == (3, 4)


@pytest.mark.parametrize(
    "step, name, value, reason",
    [
        (v2.RandomResizedCrop(8), "ratio", (1, 2), "ratio was changed"),
        (v2.RandomErasing(), "ratio", (1, 2), "ratio was changed"),
        (v2.RandomRotation(5), "fill", 9, "fill"),
        (v2.Pad(1), "fill", 9, "fill"),
        (v1.RandAugment(), "magnitude", -1, "magnitude"),
        (v1.AutoAugment(), "policy", v1.AutoAugmentPolicy.SVHN, "policy was changed"),
        (v1.AutoAugment(), "policies", [(("Invert", 1.0, None),)], "policy was changed"),
        (v2.AutoAugment(), "_policies", [(("Invert", 1.0, None),)], "policy was changed"),
    ],
)
def test_an_edit_that_we_would_read_otherwise_is_refused(step, name, value, reason):
    setattr(step, name, value)
    with pytest.raises(NotNative, match=reason):
        as_drawer(step) or as_geometry(step)


def test_an_edited_menu_is_refused(monkeypatch):
    menu = v2.RandAugment._AUGMENTATION_SPACE
    shorter = v2.RandAugment()
    shorter._AUGMENTATION_SPACE = {name: menu[name] for name in menu if name != "Solarize"}
    with pytest.raises(NotNative, match="operations"):
        as_drawer(shorter)
    monkeypatch.setitem(menu, "Rotate", menu["ShearX"])
    with pytest.raises(NotNative, match="magnitudes"):
        as_drawer(v2.RandAugment())


def test_a_fill_by_type_is_refused():
    with pytest.raises(NotNative, match="depends on the type"):
        as_drawer(v2.RandAugment(fill={tv_tensors.Mask: 255, "others": 0}))


def test_a_missing_setting_is_refused():
    step = v1.RandomAffine(5)
    del step.center
    with pytest.raises(NotNative, match="center"):
        as_drawer(step)
