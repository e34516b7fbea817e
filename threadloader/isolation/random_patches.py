"""Sends the global random functions to the current thread's streams, if it has any."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.library import Library, fallthrough_kernel

from .current import current
from .patching import StandIn, divert, once, replace_everywhere
from .streams import DISPATCH_KEY, DISPATCH_KEY_NAME

HIDDEN_GENERATOR = np.random.mtrand._rand
_HIDDEN_RANDOM = (random._inst,)  # in a tuple, where its stand-in does not replace it

_libraries: list[Library] = []  # their kernels last as long as they do


class ThreadRandomState(np.random.RandomState):
    """numpy's hidden global generator, for code that reaches past its functions."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current.streams.numpy if current.streams else HIDDEN_GENERATOR, name)


class ThreadRandom(random.Random):
    """The same for `random._inst`, which networkx draws from."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current.streams.python if current.streams else _HIDDEN_RANDOM[0], name)


@once
def patch_random_functions() -> None:
    _route_torch_operators()
    _divert_torch_seeding()
    replace_everywhere([*_python_stand_ins(), *_numpy_stand_ins()])


def _method_of(stream: str, name: str) -> Callable[..., Any] | None:
    streams = current.streams
    return getattr(getattr(streams, stream), name) if streams else None


def _python_stand_ins() -> Iterator[tuple[Any, Any]]:
    yield _HIDDEN_RANDOM[0], ThreadRandom.__new__(ThreadRandom)
    for name, function in vars(random).items():
        if isinstance(getattr(function, "__self__", None), random.Random):
            yield function, StandIn(function, partial(_method_of, "python", name), "random")


def _numpy_stand_ins() -> Iterator[tuple[Any, Any]]:
    for name in np.random.mtrand.__all__:
        function = getattr(np.random, name, None)
        method = {"ranf": "random_sample", "sample": "random_sample"}.get(name, name)
        if function and hasattr(HIDDEN_GENERATOR, method):
            yield function, StandIn(function, partial(_method_of, "numpy", method), "numpy.random")


def _divert_torch_seeding() -> None:
    """A worker's seeding must reach neither the model's CPU generator nor the accelerator's."""
    actions: dict[Any, Callable[..., Any]] = {
        torch.manual_seed: lambda generator, seed: generator.manual_seed(int(seed)),
        torch.seed: lambda generator: generator.seed(),
        torch.initial_seed: lambda generator: generator.initial_seed(),
        torch.get_rng_state: lambda generator: generator.get_state(),
        torch.set_rng_state: lambda generator, new_state: generator.set_state(new_state) and None,
        torch.cuda.manual_seed: lambda generator, seed: None,
        torch.cuda.manual_seed_all: lambda generator, seed: None,
        torch.mps.manual_seed: lambda generator, seed: None,
    }

    def choose(action: Callable[..., Any]) -> Callable[..., Any] | None:
        streams = current.streams
        return partial(action, streams.torch) if streams else None

    for function, action in actions.items():
        divert(function, partial(choose, action))


def _route_torch_operators() -> None:
    """Every draw on the CPU ends in one of a few dozen operators that take a generator."""
    everything, aten = Library("_", "IMPL"), Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    everything.fallback(fallthrough_kernel, DISPATCH_KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        arguments = schema.arguments if schema.name.startswith("aten::") else []
        position = next((i for i, each in enumerate(arguments) if each.name == "generator"), None)
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if position is None or not torch._C._dispatch_has_kernel(name):
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            kernel = _with_thread_generator(operator, arguments[:position], arguments[position])
            aten.impl(operator, kernel, DISPATCH_KEY_NAME, with_keyset=True)


def _with_thread_generator(operator: Any, before: list[Any], argument: Any) -> Callable[..., Any]:
    our_key = torch._C.DispatchKeySet(DISPATCH_KEY)
    default, position = torch.default_generator._cdata, len(before)  # type: ignore[attr-defined]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not argument.kwarg_only and len(args) > position:
            args, kwargs["generator"] = args[:position], args[position]
        given, streams = kwargs.get("generator"), current.streams
        on_cpu = keys.has(torch._C.DispatchKey.CPU)
        if streams and on_cpu and (given is None or given._cdata == default):
            kwargs["generator"] = streams.torch
        return operator.redispatch(keys - our_key, *args, **kwargs)

    return kernel
