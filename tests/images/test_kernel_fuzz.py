"""Seeded fuzzing of the C entry points. It finds most under .ci/sanitize.

FUZZ_ROUNDS and FUZZ_SEED in the environment make a longer run, or another.
"""

import math
import os
from itertools import product

import numpy as np
import pytest

from tests.fuzzing import mutate, rounds
from tests.images.rendering import assemble, needs_kernel, random_effect, sampled_jpeg
from tests.pictures import encode, picture
from threadloader.images import kernel
from threadloader.images.kernel import IDENTITY_TABLE, Progress, Status
from threadloader.images.program import MAX_ARGUMENT, MAX_INSTRUCTIONS, Opcode

pytestmark = needs_kernel

MAX_PIXELS = 1 << 18  # keeps a round quick when a mutation enlarges the header's size
FENCE = 64
HUGE_NUMBERS = [MAX_ARGUMENT + 1, -MAX_ARGUMENT - 1, 2**31, 1e300, math.inf, math.nan]


def run(sources, program, size, rng):
    """The kernel's statuses, once it is sure that every instruction set does the same."""
    value_bytes, (channels_last, reduced) = rng.choice([1, 2, 4, 8]), rng.integers(0, 2, 2)
    table, results = IDENTITY_TABLE.astype(f"u{value_bytes}"), set()
    channels = int(rng.choice([1, 3, 4][: 2 + (value_bytes == 1)]))
    programs = (assemble(program),) * len(sources)
    key, position = rng.integers(0, 2**64, 2, dtype=np.uint64).tolist()
    for name in kernel._kernel.instruction_sets():
        memory = np.full(2 * FENCE + len(sources) * channels * math.prod(size), 77, table.dtype)
        failures = kernel._kernel.run(
            *(tuple(sources), programs, memory[FENCE:-FENCE], *size, channels, channels_last),
            *(table, key, position, MAX_PIXELS, reduced, name, Progress()),
        )
        assert (memory[:FENCE] == 77).all() and (memory[-FENCE:] == 77).all()
        results.add((tuple(failures), memory.tobytes()))
    assert len(results) == 1
    return [Status(dict(failures).get(offset, Status.DONE)) for offset in range(len(sources))]


def random_program(rng, size):
    def side():
        return rng.integers(0, rng.choice([4, 40, 150]))

    def how():
        return rng.integers(9), rng.integers(3)

    def box():
        return np.sort(rng.random((2, 2)) * rng.choice([1e-6, 3, 30]), 0).ravel()

    makers = [
        lambda: (Opcode.CROP, *rng.integers(0, 3, 2), side(), side()),
        lambda: (Opcode.PAD, *(side() for _ in range(6)), rng.integers(4), rng.integers(1 << 24)),
        lambda: (Opcode.RESIZE, side() + 1, side() + 1, *how()),
        lambda: (Opcode.RESIZE, side() + 1, side() + 1, *how(), *box()),
        *[lambda: random_effect(rng, (side(), side() + 1))] * 4,
        lambda: (Opcode.FLIP, rng.integers(2), rng.random()),
        lambda: (Opcode.TRANSPOSE,),
        lambda: (Opcode.CENTER_CROP, side() + 1, side() + 1),
        lambda: (Opcode.RANDOM_CROP, *rng.integers(0, 9, 2)),
        lambda: (Opcode.RESIZE_SHORT, side(), side() + 40, *how()),
        lambda: (Opcode.RANDOM_AREA, *np.sort(rng.random(2)), *np.sort(np.exp(rng.normal(size=2)))),
    ]
    count = rng.choice([0, 1, 2, 3, 5, MAX_INSTRUCTIONS - 1])
    last = (Opcode.RESIZE, *size, *how()) if rng.integers(3) else (Opcode.CENTER_CROP, *size)
    return [*(makers[each]() for each in rng.integers(0, len(makers), count)), last]


def random_size(rng):
    return rng.integers(1, rng.choice([4, 40]), 2).tolist()


@pytest.fixture(scope="module")
def files():
    image = picture(67, 53)
    return [
        *(
            encode(image.convert(mode), subsampling=chroma, progressive=progressive)
            for mode, chroma, progressive in product(["RGB", "L"], [0, 2], [False, True])
        ),
        *(
            sampled_jpeg(45, 70, [luma, (1, 1), (1, 1)], restart, interleaved)
            for luma, restart, interleaved in product([(2, 1), (1, 2), (4, 2)], [0, 2], [1, 0])
        ),
    ]


def test_damaged_files(files, tmp_path):
    seen = set()
    for rng in rounds(3000):
        data, size = mutate(files[rng.integers(len(files))], rng), random_size(rng)
        # An array of its own, whose end a sanitizer guards; bytes have a zero after theirs.
        sources = [np.frombuffer(data, np.uint8).copy()]
        if rng.integers(8) == 0:
            (tmp_path / "file").write_bytes(data)
            sources.append(str(tmp_path / "file"))
        statuses = run(sources, random_program(rng, size)[-3:], size, rng)
        if kernel._kernel.jpeg_size(sources[0], MAX_PIXELS, False) is None:
            assert set(statuses) == {Status.DECLINED}
        if kernel._kernel.jpeg_size(sources[0], MAX_PIXELS, True):
            assert Status.DECLINED not in statuses
        seen.update(statuses)
    assert {Status.DONE, Status.DECLINED} <= seen


def test_random_programs_on_files_and_strided_pixels(files):
    seen, whole = set(), np.asarray(picture(90, 90))
    for rng in rounds(1500):
        (width, height), steps = rng.integers(0, 90, 2), rng.choice([-2, -1, 1, 3], 2)
        pixels = whole[:height, :width].copy()[:: steps[0], :: steps[1], :: rng.choice([-1, 1])]
        size = random_size(rng)
        padded = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])[:: steps[0]]
        sources = [pixels, pixels[..., 0], padded, files[rng.integers(len(files))]]
        seen.update(run(sources, random_program(rng, size), size, rng))
    assert seen == {Status.DONE, Status.CROP_TOO_LARGE, Status.BAD_SIZE}


def test_numbers_out_of_range_are_refused():
    for rng in rounds(1000):
        instructions = [each for each in random_program(rng, (3, 3)) if type(each) is tuple]
        program = [[*each, *[0] * (12 - len(each))] for each in instructions]
        instruction, place = program[rng.integers(len(program))], rng.integers(12)
        # Nothing takes a fraction or a sign as its opcode or its last argument.
        instruction[place] = rng.choice(HUGE_NUMBERS + [-1, 0.5, 1e-320] * (place in (0, 11)))
        with pytest.raises(ValueError, match="out of range"):
            run([np.zeros((5, 5, 3), np.uint8)], program, (3, 3), rng)


def test_the_largest_numbers_in_range_overflow_nothing():
    """The last instruction leaves the wrong size, so the steps are resolved but take no memory."""
    large = [0, 1, 2, MAX_ARGUMENT // 2, MAX_ARGUMENT - 1, MAX_ARGUMENT]
    for rng in rounds(2000):
        program = [[code, *rng.choice(large, 8)] for code in rng.integers(0, Opcode.TABLE, 3)]
        for each in program:
            if each[0] == Opcode.RANDOM_AREA:
                each[1:5] = [*sorted(each[1:3]), *sorted(max(n, 1e-320) for n in each[3:5])]
            elif each[0] in (Opcode.RESIZE, Opcode.RESIZE_SHORT):
                each[3:5] = 3, rng.integers(3)
            each[7] = rng.integers(4) if each[0] == Opcode.PAD else each[7]
        program.append((Opcode.CENTER_CROP, 2, 2))
        (status,) = run([np.zeros((5, 7, 3), np.uint8)], program, (1, 1), rng)
        assert status in (Status.WRONG_OUTPUT_SIZE, Status.BAD_SIZE, Status.CROP_TOO_LARGE)


def unaligned(size):
    return np.zeros(size + 1, np.uint8)[1:]


@pytest.mark.parametrize(
    "wrong",
    [
        {"sources": [b""]},
        {"sources": (None,)},
        {"sources": (np.zeros((2, 2, 2), np.uint8),)},
        {"sources": (np.zeros((2, 2, 3, 1), np.uint8),)},
        {"sources": (np.zeros((2, 2, 3), np.float32),)},
        {"sources": (np.zeros(9, np.uint8)[::2],)},
        {"sources": (np.zeros((), np.uint8),)},
        {"sources": (b"", b"")},
        {"out": bytes(48)},
        {"out": np.zeros(11, np.uint32)},
        {"out": np.zeros(24, np.uint32)[::2]},
        {"out": unaligned(48)},
        {"width": -2, "height": -2},
        {"width": 2**31 - 1, "height": 2**31 - 1},
        {"channels": 2},
        {"channels": 4, "out": np.zeros(16, np.uint32)},
        {"programs": ()},
        {"programs": (bytearray(),)},
        {"programs": (bytes(95),)},
        {"programs": (assemble([(Opcode.TRANSPOSE,)] * (MAX_INSTRUCTIONS + 1)),)},
        {"programs": (assemble([(len(Opcode),)]),)},
        {"programs": (assemble([(Opcode.TABLE,)]) + bytes(672),)},
        {"programs": (assemble([(Opcode.CONTRAST, 1, 65536, 1, 0)]),)},
        {"programs": (assemble([(Opcode.BLUR, 1025)]),)},
        {"programs": (assemble([(Opcode.WARP, 1, 0, 0, 0, 1, 0, 2, 2, 1)]),)},
        {"table": b""},
        {"table": np.zeros((9, 256), np.uint8)},
        {"table": unaligned(3 * 256 * 4)},
        {"instruction_set": "mmx"},
        {"progress": np.zeros(3)},
        {"progress": unaligned(32)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_arguments_are_refused(wrong):
    right = {
        **{"sources": (np.zeros((2, 2, 3), np.uint8),), "programs": (b"",)},
        **{"out": np.zeros(12, np.uint32), "width": 2, "height": 2},
        **{"channels": 3, "channels_last": False},
        **{"table": np.zeros((3, 256), np.uint32), "key": 0, "position": 0, "max_pixels": 9},
        **{"reduced_decode": False, "instruction_set": "scalar", "progress": Progress()},
    }
    assert kernel._kernel.run(*right.values()) == []
    with pytest.raises((TypeError, ValueError)):
        kernel._kernel.run(*(right | wrong).values())


def test_look_up_takes_buffers_that_fit_at_any_alignment_and_no_others():
    rng = np.random.default_rng(0)
    for count, width, extra in product((0, 1, 785), range(10), (0, 1)):
        levels, table = rng.bytes(count), rng.bytes(256 * width + extra)
        for slack in (0, 1):
            out = unaligned(count * width + slack)
            if width in (1, 2, 4, 8) and not extra and not slack:
                kernel._kernel.look_up(levels, table, out)
                assert bytes(out) == b"".join(table[i * width : (i + 1) * width] for i in levels)
            else:
                with pytest.raises(ValueError):
                    kernel._kernel.look_up(levels, table, out)


def test_files_of_any_name_and_expected_size(tmp_path):
    (tmp_path / "a").write_bytes(data := bytes(range(200)))
    parts = ["a", "/", "\0", "ä", "\udc80", "\ud800", "a" * 5000]
    for rng in rounds(300):
        name = "".join(parts[each] for each in rng.integers(0, len(parts), rng.integers(3)))
        path, size = f"{tmp_path}/{name}", int(rng.choice([0, 199, 200, 201, 1 << 20]))
        is_file = name in ("a", "/a")
        assert [bool(each) for each in kernel.stat_files((path, None))] == [is_file, False]
        if "\0" in name or ("\ud800" in name and os.name != "nt"):  # which allows surrogates
            with pytest.raises(ValueError):
                kernel.read_whole_file(path, size)
        else:
            expected = data if is_file and size == len(data) else None
            assert kernel.read_whole_file(path, size)[0] == expected
