"""Seeded damage to files. FUZZ_ROUNDS multiplies the length of a run, and FUZZ_SEED varies it."""

import os

import numpy as np


def rounds(count):
    """One generator per round, so that a round does not depend on those before it."""
    seed, factor = (int(os.environ.get(name, 1)) for name in ("FUZZ_SEED", "FUZZ_ROUNDS"))
    return (np.random.default_rng([seed, number]) for number in range(count * factor))


def mutate(original, rng):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 6])):
        # Headers decide the most, so the front is hit more often.
        at = rng.integers(min(len(data), rng.choice([16, 200, 700, 1 << 30])) + 1)
        length = rng.integers(1, 40)
        match rng.integers(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[rng.integers(len(data) + 1) :][:length]
            case 3:
                data[at : at + 2] = bytes([0xFF, rng.integers(0xC0, 0x100)])  # a JPEG marker
            case 4:
                data[at : at + 1] = bytes([rng.choice([0, 1, 2, 0x11, 0x22, 0x41, 0x80, 0xFF])])
            case _:
                data[at : at + 1] = rng.bytes(1)
    return bytes(data)
