"""No random operator of torch's escapes the worker's generator."""

import pytest
import torch

from threadloader.isolation.streams import Streams
from threadloader.patching import When, activate

# Fused layers of a model. On the CPU they draw nothing, or call `dropout`.
LAYERS = ("attention", "mem_eff", "rnn", "lstm", "gru", "_softmax", "_cudnn")
VALUES = {
    "Tensor": lambda: torch.full((8, 8), 0.5),
    "List[int]": lambda: [8, 8],
    "int": lambda: 3,
    "float": lambda: 0.5,
    "number": lambda: 0.5,
    "bool": lambda: True,
    "Optional[bool]": lambda: True,
}
BY_NAME = {"low": 0, "from": 0, "to": 9, "high": 9, "training": True, "train": True}


def random_operators():
    for schema in torch._C._jit_get_all_schemas():
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if name.startswith("aten::") and torch._C._dispatch_has_kernel(name):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                yield name, operator


def call(operator):
    def value(argument):
        kind = str(argument.type)
        if argument.name in BY_NAME and kind != "Tensor":
            return BY_NAME[argument.name]
        return VALUES.get(kind, lambda: None)()

    arguments = operator._schema.arguments
    wanted = [each for each in arguments if not each.has_default_value() or each.name == "training"]
    positional = [value(each) for each in wanted if not each.kwarg_only and each.name != "training"]
    named = [each for each in wanted if each.kwarg_only or each.name == "training"]
    operator(*positional, **{each.name: value(each) for each in named})


@pytest.mark.filterwarnings("ignore")
def test_every_operator_that_draws_uses_the_workers_generator():
    activate(When.DRAWS)
    drawing, tried, untried = 0, set(), set()
    for name, operator in random_operators():
        before = torch.manual_seed(0).get_state()
        try:
            call(operator)
        except Exception:  # these arguments do not suit it
            untried.add(operator.overloadpacket.__name__)
            continue
        tried.add(operator.overloadpacket.__name__)
        after, streams = torch.get_rng_state(), Streams(0)
        torch.manual_seed(0)
        with streams.active():
            call(operator)
        assert torch.equal(torch.get_rng_state(), before), name
        assert torch.equal(streams.torch.get_state(), after), name
        drawing += not torch.equal(before, after)
    assert drawing > 80
    for name in untried - tried:
        overloads = getattr(torch.ops.aten, name)
        takes_generator = any("generator" in str(x) for x in overloads._schemas.values())
        assert takes_generator or any(each in name for each in LAYERS), name
