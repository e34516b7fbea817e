"""Makes the global random functions draw from the calling worker's own generators."""

import random
import types
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .current import current
from .patching import FunctionProxy, divert, once, replace_everywhere, set_module_property
from .torch_random import route_torch_operators

HIDDEN_GENERATOR = np.random.mtrand._rand
_HIDDEN_RANDOM = (random._inst,)  # in a tuple, where its proxy does not replace it
_ACCELERATOR_SEEDING = (
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
)


class ThreadRandomState(np.random.RandomState):
    """A proxy for numpy's global RandomState that forwards to the calling worker's own."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current.streams.numpy if current.streams else HIDDEN_GENERATOR, name)


class ThreadRandom(random.Random):
    """A proxy for `random._inst`, which networkx draws from, that forwards to the worker's own."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current.streams.python if current.streams else _HIDDEN_RANDOM[0], name)


@once
def patch_random_functions() -> None:
    route_torch_operators()
    _divert_torch_seeding()
    replace_everywhere([*_python_proxies(), *_numpy_proxies()])
    # SciPy and scikit-learn fetch numpy's hidden generator from here.
    names, own = vars(np.random.mtrand), ThreadRandomState()
    set_module_property(
        np.random.mtrand,
        "_rand",
        lambda: own if current.streams else names["_rand"],
        partial(names.__setitem__, "_rand"),
    )


class _RandomFunction(FunctionProxy):
    """Calls a method of the worker's Python or numpy generator in a global function's place."""

    def __init__(self, original: Callable[..., Any], home: str, method: str) -> None:
        super().__init__(original, lambda: None, home)
        self._find = attrgetter(f"{'python' if home == 'random' else 'numpy'}.{method}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        streams = current.streams
        return (self._find(streams) if streams else self.__wrapped__)(*args, **kwargs)


def _python_proxies() -> Iterator[tuple[Any, Any]]:
    yield _HIDDEN_RANDOM[0], ThreadRandom.__new__(ThreadRandom)
    for name, function in vars(random).items():
        if isinstance(getattr(function, "__self__", None), random.Random):
            yield function, _RandomFunction(function, "random", name)


def _numpy_proxies() -> Iterator[tuple[Any, Any]]:
    for name in np.random.mtrand.__all__:
        function = getattr(np.random, name, None)
        method = {"ranf": "random_sample", "sample": "random_sample"}.get(name, name)
        if function and hasattr(HIDDEN_GENERATOR, method):
            yield function, _RandomFunction(function, "numpy.random", method)


def _divert_torch_seeding() -> None:
    """Makes torch's seeding functions reach the worker's generator, and not the model's."""

    def manual_seed(streams: Any, seed: int) -> torch.Generator:
        streams.seed_devices(int(seed))
        return streams.torch.manual_seed(int(seed))

    actions: dict[Any, Callable[..., Any]] = {
        torch.manual_seed: manual_seed,
        torch.seed: lambda streams: streams.torch.seed(),
        torch.initial_seed: lambda streams: streams.torch.initial_seed(),
        torch.get_rng_state: lambda streams: streams.torch.get_state(),
        torch.set_rng_state: lambda streams, new_state: streams.torch.set_state(new_state) and None,
    }

    def choose(action: Callable[..., Any]) -> Callable[..., Any] | None:
        streams = current.streams
        return partial(action, streams) if streams else None

    for function, action in actions.items():
        divert(function, partial(choose, action))


_disabled: set[Any] = set()


def disable_accelerator_seeding() -> None:
    """Keeps a worker from seeding an accelerator's generator, which is the model's.

    A backend is any `torch.<name>` with `is_available`, so a vendor's plug-in counts too.
    """
    modules = [each for each in list(vars(torch).values()) if isinstance(each, types.ModuleType)]
    for backend in (each for each in modules if "is_available" in vars(each)):
        for name in _ACCELERATOR_SEEDING:
            function = vars(backend).get(name)
            if type(function) is types.FunctionType and function not in _disabled:
                _disabled.add(function)
                action = _seed_devices if name.startswith("manual") else _do_nothing
                divert(function, partial(_with_streams, action))


def _with_streams(action: Callable[..., Any]) -> Callable[..., Any] | None:
    return action if current.streams else None


def _seed_devices(seed: int) -> None:
    assert current.streams is not None
    current.streams.seed_devices(int(seed))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
