"""One way to seed, save and restore the random generators of Python, numpy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_OS_ENTROPY = 1 << 96  # numpy takes 128 bits when it is given no seed


def is_generator_class(kind: type) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    return issubclass(kind, kinds) and kind is not random.SystemRandom


def is_generator(value: Any) -> bool:
    return is_generator_class(type(value))  # isinstance() would ask a proxy for its __class__


def is_unseeded(generator: Any) -> bool:
    bits = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", 0)
    return type(entropy) is int and entropy > _OS_ENTROPY


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(dict(type(generator._bit_generator)(seed).state))
    else:
        generator.seed(seed)


def state_of(generator: Any) -> Any:
    """Returns a generator's state, in types that `torch.load(weights_only=True)` accepts."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def global_states() -> dict[str, Any]:
    """Returns the states of the calling thread's torch, Python and numpy generators."""
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
    }


def set_global_states(states: dict[str, Any]) -> None:
    """Restores the calling thread's generators, as far as `states` has them."""
    if "torch" in states:
        torch.set_rng_state(states["torch"].cpu())  # map_location may have moved it
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])


def changed_since(states: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of `states` whose generators have been drawn from since."""
    now = global_states()
    return {
        name: state
        for name, state in states.items()
        if not (torch.equal(state, now[name]) if name == "torch" else state == now[name])
    }


@contextmanager
def keeping_global_states() -> Iterator[None]:
    """Restores the calling thread's three generators on exit."""
    before = global_states()
    try:
        yield
    finally:
        set_global_states(before)
