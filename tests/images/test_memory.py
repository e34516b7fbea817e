import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from threadloader.images.memory import SampleMemory

FLOAT = np.dtype(np.float32)
HOLDERS = [
    lambda array: array,
    lambda array: array[1:].T,
    lambda array: torch.from_numpy(array)[1],
    lambda array: torch.from_numpy(array).numpy().view("i4").view("f4"),
]


def test_a_block_is_reused_once_it_is_free():
    memory = SampleMemory()
    address = memory.empty((3, 224, 224), FLOAT).ctypes.data
    kept = memory.empty((3, 224, 225), FLOAT)
    assert kept.ctypes.data == address != memory.empty((3, 224, 224), FLOAT).ctypes.data


@given(st.lists(st.tuples(st.integers(100, 130), st.sampled_from(HOLDERS), st.booleans())))
def test_what_is_still_held_is_never_overwritten(samples):
    memory, held = SampleMemory(), {}
    for number, (side, hold, is_kept) in enumerate(samples):
        array = memory.empty((3, side, side), FLOAT)
        array[:] = number
        if is_kept:
            held[number] = hold(array)
        del array
    del memory
    assert all((values == number).all() for number, values in held.items())
