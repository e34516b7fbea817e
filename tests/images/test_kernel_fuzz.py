"""Seeded fuzzing of the C entry points. It finds most under .ci/sanitize.

FUZZ_ROUNDS and FUZZ_SEED in the environment make a longer run, or another.
"""

import io
import math
import os
import warnings
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from tests.fuzzing import mutate, rounds
from tests.images.rendering import (
    assemble,
    needs_kernel,
    orientation_tag,
    random_effect,
    sampled_jpeg,
    segment,
)
from tests.pictures import encode, picture
from threadloader.images import kernel
from threadloader.images.kernel import IDENTITY_TABLE, Progress, Status
from threadloader.images.program import (
    INSTRUCTION_BYTES,
    LUMA,
    MAX_ARGUMENT,
    MAX_INSTRUCTIONS,
    Opcode,
)
from threadloader.transforms.draws import exp

pytestmark = needs_kernel

MAX_PIXELS = 1 << 18  # keeps a round quick when a mutation enlarges the header's size
FENCE = 64
HUGE_NUMBERS = [MAX_ARGUMENT + 1, -MAX_ARGUMENT - 1, 2**31, 1e300, math.inf, math.nan]


def run(sources, program, size, rng):
    """The kernel's statuses, once it is sure that every instruction set does the same."""
    value_bytes, (channels_last, reduced, is_large) = (
        rng.choice([1, 2, 4, 8]),
        rng.integers(0, 2, 3),
    )
    table, results = IDENTITY_TABLE.astype(f"u{value_bytes}"), set()
    channels = int(rng.choice([1, 3, 4][: 2 + (value_bytes == 1)]))
    programs, count = (assemble(program),) * len(sources), len(sources)
    shape = (count, *size[::-1], channels) if channels_last else (count, channels, *size[::-1])
    for name in kernel._kernel.instruction_sets():
        memory = np.full(2 * FENCE + math.prod(shape), 77, table.dtype)
        failures = kernel._kernel.run(
            *(tuple(sources), programs, memory[FENCE:-FENCE].reshape(shape), channels_last),
            *(is_large, table, MAX_PIXELS, reduced, name, Progress()),
        )
        assert (memory[:FENCE] == 77).all() and (memory[-FENCE:] == 77).all()
        results.add((tuple(failures), memory.tobytes()))
    assert len(results) == 1
    return [Status(dict(failures).get(offset, Status.DONE)) for offset in range(len(sources))]


def random_side(rng):
    return rng.integers(0, rng.choice([4, 40, 150]))


def random_program(rng, size):
    side = partial(random_side, rng)

    def how():
        return rng.integers(9), rng.integers(7)

    def box():
        return np.sort(rng.random((2, 2)) * rng.choice([1e-6, 3, 30]), 0).ravel()

    makers = [
        lambda: (Opcode.CROP, *rng.integers(0, 3, 2), side(), side()),
        lambda: (Opcode.PAD, *(side() for _ in range(4)), rng.integers(4), rng.integers(1 << 24)),
        lambda: (Opcode.RESIZE, side() + 1, side() + 1, *how()),
        lambda: (Opcode.RESIZE, side() + 1, side() + 1, *how(), *box()),
        *[lambda: random_effect(rng, (side(), side() + 1))] * 4,
        lambda: (Opcode.FLIP, rng.integers(2)),
        lambda: (Opcode.TRANSPOSE,),
    ]
    count = rng.choice([0, 1, 2, 3, 5, MAX_INSTRUCTIONS - 1])
    last = (Opcode.RESIZE, *size, *how()) if rng.integers(3) else (Opcode.CROP, 1, 0, *size)
    return [*(makers[each]() for each in rng.integers(0, len(makers), count)), last]


def random_plan(rng):
    side = partial(random_side, rng)

    def span(values):
        return np.sort(values(size=2))

    makers = [
        lambda: (Opcode.CENTER_CROP, side() + 1, side() + 1),
        lambda: (Opcode.RANDOM_CROP, *rng.integers(0, 9, 2), rng.integers(2)),
        lambda: (Opcode.PAD_TO, *rng.integers(0, 4, 6), side(), side()),
        lambda: (Opcode.RESIZE_SHORT, side(), side() + 40, rng.integers(9), rng.integers(3)),
        lambda: (Opcode.RANDOM_AREA, *span(rng.random), *np.exp(logs := span(rng.normal)), *logs),
        lambda: (Opcode.JITTER, *rng.random(6) * 2, *rng.random(2) - 0.5, *LUMA),
        lambda: (Opcode.CHANCE, rng.random()),
        lambda: (rng.choice([Opcode.PICK, Opcode.SKIP]), rng.integers(1, rng.choice([4, 999]))),
        lambda: random_program(rng, (side() + 1, side() + 1))[0],
    ]
    plan = [makers[each]() for each in rng.integers(0, len(makers), rng.choice([1, 3, 6, 90]))]
    return [each for each in plan if type(each) is tuple]


def fresh_state(rng):
    return torch.Generator().manual_seed(int(rng.integers(1 << 40))).get_state().numpy().copy()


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


def test_damaged_files(files):
    seen = set()
    for rng in rounds(3000):
        data, size = mutate(files[rng.integers(len(files))], rng), random_size(rng)
        # An array of its own, whose end a sanitizer guards; bytes have a zero after theirs.
        sources = [np.frombuffer(data, np.uint8).copy()]
        statuses = run(sources, random_program(rng, size)[-3:], size, rng)
        if kernel._kernel.jpeg_size(sources[0], MAX_PIXELS, False) is None:
            assert set(statuses) == {Status.DECLINED}
        if kernel._kernel.jpeg_size(sources[0], MAX_PIXELS, True):
            assert Status.DECLINED not in statuses
        seen.update(statuses)
    assert {Status.DONE, Status.DECLINED} <= seen


def test_a_header_that_passes_for_plain_is_one_to_pillow(tmp_path):
    """With every kind of segment that Pillow's parser looks into."""
    resource = b"Photoshop 3.0\0" + b"8BIM\x03\xed\0\0\0\0\0\x10" + bytes(16)
    segments = [
        *(segment(0xE1, each) for each in (orientation_tag(6), b"http://ns.adobe.com/xap/1.0/\0<")),
        *(segment(0xE2, each) for each in (b"ICC_PROFILE\0\1\1abc", b"FPXR\0abc", b"MPF\0II*\0")),
        *(segment(0xED, resource), segment(0xEE, b"Adobe\0d\0\0\0\0\1"), segment(0xFE, b"hi")),
    ]
    bases = [
        encode(picture(9, 7).convert(m), dpi=d) for m in ("RGB", "L") for d in [(0, 0), (9, 9)]
    ]
    plain, path = 0, tmp_path / "file"
    for rng in rounds(6000):
        base, chosen = bases[rng.integers(len(bases))], rng.integers(0, len(segments), 2)
        data = mutate(base[:20] + b"".join(segments[each] for each in chosen) + base[20:], rng)
        (opened,) = kernel.open_jpegs((data,), 1 << 20)
        if rng.integers(4) == 0:  # whose memory ends with the file, where a sanitizer guards it
            path.write_bytes(data)
            (read,) = kernel.open_jpegs((str(path),), 1 << 20)
            assert not read or (bytes(read[0]), *read[1:]) == opened
        if opened[1] and math.prod(opened[2]) <= MAX_PIXELS:
            with warnings.catch_warnings(action="error"):
                image = Image.open(stream := io.BytesIO(data))
                assert (image.format, image.mode, image.size) == ("JPEG", *opened[1:3])
                assert stream.tell() == opened[3]
                assert opened[4] or not {"exif", "xmp"} & image.info.keys()
                image.load()
            plain += 1
    assert plain > 500


def test_random_plans_give_programs_of_the_size_that_they_say():
    seen = set()
    for rng in rounds(1000):
        size = rng.integers(1, 50, 2).tolist()
        try:
            result = kernel._kernel.draw(assemble(random_plan(rng)), size, fresh_state(rng), 0, exp)
        except ValueError as error:
            assert "malformed" in str(error)  # by having too many operations
            continue
        if type(result) is int:
            seen.add(Status(result))
        elif math.prod(result[1]) <= MAX_PIXELS:
            seen.update(run([np.zeros(size[::-1], np.uint8)], [result[0]], result[1], rng))
    assert seen == {Status.DONE, Status.CROP_TOO_LARGE, Status.BAD_SIZE}


def test_damaged_plans_and_states_are_refused_or_give_a_valid_program():
    refused = 0
    for rng in rounds(1500):
        numbers, state = np.frombuffer(assemble(random_plan(rng))).copy(), fresh_state(rng)
        if rng.integers(4) == 0:
            state[8:24] = rng.choice([0, 1, 2, 112, 255], 16)  # its counters
        elif len(numbers):
            extremes = [*HUGE_NUMBERS, MAX_ARGUMENT, -MAX_ARGUMENT, -1, 0, 0.5, 1e-320, 31]
            numbers[rng.integers(min(len(numbers), 36), size=2)] = rng.choice(extremes, 2)
        size = rng.choice([-1, 0, 1, 7, 500, 1 << 27, 2**31 - 1], 2).tolist()
        try:
            result = kernel._kernel.draw(numbers.tobytes(), size, state, rng.integers(4), exp)
        except ValueError:
            refused += 1
            continue
        if type(result) is not int:
            program = [result[0][: 63 * INSTRUCTION_BYTES], (Opcode.CROP, 0, 0, 2, 2)]
            assert run([np.zeros((1, 1), np.uint8)], program, (1, 1), rng) != [Status.DONE]
    assert refused > 150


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
            if each[0] == Opcode.RESIZE:
                each[3:5] = 3, rng.integers(3)
            each[5] = rng.integers(4) if each[0] == Opcode.PAD else each[5]
        program.append((Opcode.CROP, 0, 0, 2, 2))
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
        {"sources": ("a path",)},
        {"out": bytes(48)},
        {"out": np.zeros(12, np.uint32)},
        {"out": np.zeros((3, 2, 2), np.uint16)},
        {"out": np.zeros((2, 3, 2, 2), np.uint32)},
        {"out": np.zeros((3, 2, 4), np.uint32)[..., ::2]},
        {"out": unaligned(48).view(np.uint32).reshape(3, 2, 2)},
        {"out": np.zeros((3, 0, 2), np.uint32)},
        {"out": np.zeros((2, 2, 2), np.uint32)},
        {"out": np.zeros((4, 2, 2), np.uint32)},
        {"programs": ()},
        {"programs": (bytearray(),)},
        {"programs": (bytes(95),)},
        {"programs": (assemble([(Opcode.TRANSPOSE,)] * (MAX_INSTRUCTIONS + 1)),)},
        {"programs": (assemble([(len(Opcode),)]),)},
        {"programs": (assemble([(Opcode.SKIP, 0)]),)},
        {"programs": (assemble([(Opcode.TABLE,)]) + bytes(672),)},
        {"programs": (assemble([(Opcode.CONTRAST, 1, 65536, 1, 0)]),)},
        {"programs": (assemble([(Opcode.BLUR, 1025)]),)},
        {"programs": (assemble([(Opcode.WARP, 1, 0, 0, 0, 1, 0, 2, 2, 1)]),)},
        {"table": b""},
        {"table": np.zeros((9, 256), np.uint8)},
        {"table": unaligned(3 * 256 * 4)},
        {"instruction_set": "mmx"},
        {"progress": np.zeros(3)},
        {"progress": unaligned(40)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_arguments_are_refused(wrong):
    right = {
        **{"sources": (np.zeros((2, 2, 3), np.uint8),), "programs": (b"",)},
        **{"out": np.zeros((3, 2, 2), np.uint32), "channels_last": False, "is_large": False},
        **{"table": np.zeros((3, 256), np.uint32), "max_pixels": 9},
        **{"reduced_decode": False, "instruction_set": "scalar", "progress": Progress()},
    }
    assert kernel._kernel.run(*right.values()) == []
    with pytest.raises((BufferError, TypeError, ValueError)):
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


def test_only_a_regular_file_is_read_through_its_descriptor(tmp_path):
    (path := tmp_path / "a").write_bytes(data := encode(picture(20, 10)))
    reading, writing = os.pipe()
    os.write(writing, data)
    with path.open("rb") as file, open(reading, "rb") as pipe, open(writing, "wb"):
        others = (-1,), (1 << 30,), (1 << 70,), (), ("a",), (0, 0), file.fileno()
        others += (kernel.source_of(reading),)
        assert kernel.open_jpegs(others, 1 << 20) == [None] * len(others)
        assert pipe.read(len(data)) == data
        first, again = kernel.open_jpegs((kernel.source_of(file.fileno()),) * 2, 1 << 20)
        assert bytes(first[0]) == data and again is None


def test_files_of_any_name_and_expected_size(tmp_path):
    (tmp_path / "a").write_bytes(data := bytes(range(200)))
    parts = ["a", "/", "\0", "ä", "\udc80", "\ud800", "a" * 5000]
    for rng in rounds(300):
        name = "".join(parts[each] for each in rng.integers(0, len(parts), rng.integers(3)))
        path, size = f"{tmp_path}/{name}", int(rng.choice([0, 199, 200, 201, 1 << 20]))
        is_file = name in ("a", "/a")
        assert [bool(each) for each in kernel.stat_files((path, None))] == [is_file, False]
        assert kernel.open_jpegs((path, None), size) == [None, None]
        if "\0" in name or ("\ud800" in name and os.name != "nt"):  # which allows surrogates
            with pytest.raises(ValueError):
                kernel.read_whole_file(path, size)
        else:
            expected = data if is_file and size == len(data) else None
            assert kernel.read_whole_file(path, size)[0] == expected
