"""Makes torch's random operators draw from the current thread's generator, if it has one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from ..patching import When, patch
from .current import current
from .streams import DISPATCH_KEY_NAME, Streams, dispatch_key

_libraries: list[Library] = []  # their kernels last as long as they do


@patch(
    "torch",
    When.DRAWS | When.WORKERS,
    ["ops.aten"],
    needs=[
        *("_C._parse_dispatch_key", "_C._dispatch_tls_set_dispatch_key_included"),
        *("_C._jit_get_all_schemas", "_C._dispatch_has_kernel", "_C.DispatchKeySet"),
        *("_C._dispatch_has_kernel_for_dispatch_key", "default_generator._cdata"),
    ],
    without="workers would draw from the model's generator",
)
def _route_operators(_: Any) -> None:
    """Each operator that takes a generator, and the fused dropout, gets a kernel that supplies the
    worker's. It lies under the dispatch key `CustomRNGKeyId`, which only workers switch on.
    Wrapping `torch.rand` instead would break `torch.jit.script` and `torch.compile`."""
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
    aten.impl("native_dropout", _dropout, DISPATCH_KEY_NAME, with_keyset=True)
    if escaping := [name for name, draw in _TRIALS.items() if _escapes(draw)]:
        raise RuntimeError(f"{', '.join(escaping)} would not use a worker's generator")


_TRIALS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda values: torch.randint_like(values, 99),
    "randperm": lambda values: torch.randperm(len(values), device="cpu"),
    "bernoulli": torch.bernoulli,
    "multinomial": lambda values: torch.multinomial(values, 9),
    "poisson": torch.poisson,
    "dropout": lambda values: torch.dropout(values, 0.5, True),
}


def _escapes(draw: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether a draw leaves a worker's generator untouched."""
    with (streams := Streams(0)).active():
        draw(torch.full((64,), 0.5, dtype=torch.float32, device="cpu"))
    return not streams.have_drawn()


def _dropout(keys: Any, values: torch.Tensor, share: float, train: bool | None) -> Any:
    if values.is_cpu or values.is_meta or train is False or share == 1:
        keys -= torch._C.DispatchKeySet(dispatch_key())
        return torch.ops.aten.native_dropout.default.redispatch(keys, values, share, train)
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - share)
    return values * mask / (1 - share), mask


def _accelerator_of(args: Any, kwargs: Any) -> torch.device | None:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    devices = (each.device for each in tensors if not (each.is_cpu or each.is_meta))
    return next(devices, None)


def _with_thread_generator(operator: Any, before: list[Any], argument: Any) -> Callable[..., Any]:
    our_key = torch._C.DispatchKeySet(dispatch_key())
    default, position = torch.default_generator._cdata, len(before)  # type: ignore[attr-defined]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not argument.kwarg_only and len(args) > position:
            args, kwargs["generator"] = args[:position], args[position]
        given, streams = kwargs.get("generator"), current.streams
        on_cpu = keys.has(torch._C.DispatchKey.CPU)
        if streams and on_cpu and (given is None or given._cdata == default):
            kwargs["generator"] = streams.torch
        elif streams and given is None and (device := _accelerator_of(args, kwargs)):
            kwargs["generator"] = streams.on(device)
        return operator.redispatch(keys - our_key, *args, **kwargs)

    return kernel
