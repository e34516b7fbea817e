"""A shortcut for timm's RandAugment, which spends longer on choosing operations than on them."""

from functools import cache
from typing import Any

import numpy as np

from ...isolation.current import current
from ...patching import Loss, When, patch
from .diverting import NONE, add_shortcut


def _rand_augment(step: Any, img: Any = None, **others: Any) -> Any:
    ops, count = step.ops, step.num_layers
    is_plain = type(ops) is list and ops and type(count) is int and step.choice_weights is None
    if others or not (is_plain and count >= 0 and _chooses_one_by_one()):
        return None
    draw = (current.streams.numpy if current.streams else np.random).randint
    for op in [ops[draw(len(ops))] for _ in range(count)]:
        img = op(img)
    return NONE if img is None else img


@cache
def _chooses_one_by_one() -> bool:
    """Whether numpy's `choice` draws as a row of `randint` calls does."""
    first, second = np.random.RandomState(0), np.random.RandomState(0)
    return [*first.choice(15, 99), first.rand()] == [*map(second.randint, [15] * 99), second.rand()]


@patch("timm.data.auto_augment", When.IMAGES, ["RandAugment.__call__"], loss=Loss.SPEED)
def _choose_one_by_one(module: Any) -> None:
    """It makes the same draws without `numpy.random.choice`, which is slow."""
    call = module.RandAugment.__call__
    if call.__code__.co_names == ("np", "random", "choice", "ops", "num_layers", "choice_weights"):
        add_shortcut(call, _rand_augment, "timm")
