"""Makes the global random functions draw from the calling worker's own generators."""

import random
import types
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ..patching import FunctionProxy, When, divert, patch, replace_everywhere, set_module_property
from .current import current

HIDDEN_GENERATOR: Any = getattr(np.random.mtrand, "_rand", None)
_HIDDEN_RANDOM = (getattr(random, "_inst", None),)  # in a tuple, which no proxy enters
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


_WHEN = When.DRAWS | When.WORKERS


@patch(
    "random",
    _WHEN,
    ["random", "_inst", "numpy.random.rand", "numpy.random.mtrand._rand"],
    without="workers would share one generator",
)
def _route_functions(_: Any) -> None:
    """These and all other functions of `random` and `numpy.random` are bound to one hidden
    generator. Proxies take their place, also where a module, class or function had imported them.
    A proxy compares, prints and pickles as the original."""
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


@patch(
    "torch",
    _WHEN,
    ["manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state"],
    without="a worker would seed the model's generator",
)
def _divert_torch_seeding(_: Any) -> None:
    """They must reach the worker's generator."""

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


@patch(
    "torch",
    _WHEN,
    ["cuda.manual_seed", "cuda.seed", "cuda.set_rng_state"],
    without="a worker would seed the model's generator",
    repeats=True,  # a vendor's plug-in may come later
)
def _divert_accelerator_seeding(_: Any) -> None:
    """On a worker, `manual_seed` of this and every other backend seeds the worker's own generator,
    and the others do nothing."""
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
