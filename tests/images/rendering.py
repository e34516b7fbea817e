"""The kernel's two paths from a file to pixels, and JPEG files that Pillow cannot write."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from threadloader.images import decoding, kernel
from threadloader.images.draws import draw_program
from threadloader.images.kernel import IDENTITY_TABLE
from threadloader.images.opening import open_image
from threadloader.images.program import LUMA, MAX_BLUR_RADIUS, Opcode, encode
from threadloader.transforms.operations import Crop

needs_kernel = pytest.mark.skipif(bool(kernel.MISSING), reason="the native kernel is not built")

START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
FULL = (1, 1)
SAMPLINGS = {
    "444": [FULL, FULL, FULL],
    "422": [(2, 1), FULL, FULL],
    "420": [(2, 2), FULL, FULL],
    "440": [(1, 2), FULL, FULL],
    "411": [(4, 1), FULL, FULL],
    "441": [(1, 4), FULL, FULL],
    "410": [(4, 2), FULL, FULL],
    "410-upright": [(2, 4), FULL, FULL],
    "311": [(3, 1), FULL, FULL],
    "422-in-tall-units": [(2, 2), (1, 2), (1, 2)],
    "440-in-wide-units": [(2, 2), (2, 1), (2, 1)],
    "unequal-chroma": [(2, 2), (2, 1), FULL],
    "coarse-luma": [FULL, (2, 2), (2, 2)],
    "grey": [FULL],
    "grey-2x2": [(2, 2)],
}


def needs_format(format):
    Image.init()
    if format not in Image.SAVE:
        pytest.skip(f"this Pillow lacks {format}")


def assemble(program):
    """From instructions, each encoded already or a tuple of numbers."""
    return b"".join(each if type(each) is bytes else encode(*each) for each in program)


def drawn(plan, size, seed=0):
    """The program that the kernel draws from a plan's instructions."""
    state = torch.Generator().manual_seed(seed).get_state().numpy()
    return draw_program(assemble(plan), size, state)[0]


def render(sources, program, size, reduced_decode=False):
    """A batch of uint8 pixels (N, H, W, 3)."""
    out = np.empty((len(sources), size[1], size[0], 3), np.uint8)
    programs, options = (assemble(program),) * len(out), kernel.Options("it", reduced_decode)
    kernel.render(tuple(sources), programs, out, True, IDENTITY_TABLE, options)
    return out


def random_effect(rng, size):
    """An instruction that leaves an image of this size, if it gets one."""
    factor, matrix = rng.normal(1, rng.choice([1, 1e6])), rng.normal([1, 0, 0, 0, 1, 0], 0.4)
    matrix = rng.choice([matrix, matrix.round(), matrix * [1, 0, 9, 0, 1, 9], matrix * 1e7])
    effects = [
        encode(Opcode.TABLE) + rng.bytes(768),
        *((code, factor, *LUMA) for code in range(Opcode.BRIGHTNESS, Opcode.HUE)),
        (Opcode.GREY, 0, *LUMA),
        *((code, rng.integers(300)) for code in range(Opcode.HUE, Opcode.BLUR)),
        (Opcode.BLUR, rng.random() * rng.choice([3, MAX_BLUR_RADIUS]), rng.integers(2)),
        *((Opcode.WARP, *matrix, *size, how, rng.integers(1 << 24)) for how in (0, 2, 3)),
    ]
    return effects[rng.integers(len(effects))]


def crop_in_batch(source, crop):
    source = Path(source).read_bytes() if isinstance(source, str) else source
    return render([source], [(Opcode.CROP, *crop)], crop[2:])[0]


def crop_per_sample(source, crop, **options):
    """As a deferred image, which `fuse` opens so."""
    image = open_image(source, decoding.Options(**options))
    if isinstance(image, Image.Image):
        return part_of(image, crop)
    return image.then(encode(Opcode.CROP, *crop), crop[2:]).to_array()


def random_crops(size, count, seed=0):
    """The whole, two opposite corners, and random parts."""
    rng, (width, height) = np.random.default_rng(seed), size
    yield from (Crop(0, 0, *size), Crop(0, 0, 1, 1), Crop(width - 1, height - 1, 1, 1))
    for _ in range(count):
        left, top = int(rng.integers(width)), int(rng.integers(height))
        sides = rng.integers(1, width - left + 1), rng.integers(1, height - top + 1)
        yield Crop(left, top, *map(int, sides))


def part_of(image, crop):
    return np.asarray(image)[crop.top :, crop.left :][: crop.height, : crop.width]


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def with_size(jpeg, width, height):
    """A baseline file whose header claims another size."""
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def with_scans(progressive, count):
    """Repeats the last scan until there are `count`."""
    last_scan = progressive[progressive.rindex(START_OF_SCAN) : -2]
    more = count - progressive.count(START_OF_SCAN)
    return progressive[:-2] + last_scan * more + END_OF_IMAGE


def orientation_tag(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def sampled_jpeg(width, height, factors, restart=0, interleaved=True, seed=0):
    """A baseline file of random blocks, with any (horizontal, vertical) factor per component.

    Pillow writes three of the samplings and no file with one scan per component.
    """
    rng = np.random.default_rng(seed)
    most_x, most_y = map(max, zip(*factors, strict=True))

    def scan(components):
        across, down = factors[components[0]] if len(components) == 1 else (1, 1)
        units = -(-width * across // (8 * most_x)) * -(-height * down // (8 * most_y))
        blocks = [each for each in components for _ in range(factors[each][0] * factors[each][1])]
        blocks = components if len(components) == 1 else blocks
        pieces = []
        for number, start in enumerate(range(0, units, restart or units)):
            pieces.append(bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b"")
            pieces.append(_entropy_coded(blocks * min(restart or units, units - start), rng))
        selectors = b"".join(bytes([each + 1, 0]) for each in components)
        return segment(0xDA, bytes([len(components)]) + selectors + b"\0\x3f\0") + b"".join(pieces)

    components = list(range(len(factors)))
    frame = b"".join(bytes([each + 1, x << 4 | y, 0]) for each, (x, y) in enumerate(factors))
    # In both Huffman tables the symbols 0 to 7 are their own 4-bit codes.
    code_table = bytes([0, 0, 0, 8, *[0] * 12, *range(8)])
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, bytes([0, *[12] * 64])),
            segment(0xC0, struct.pack(">BHHB", 8, height, width, len(factors)) + frame),
            segment(0xC4, b"\x00" + code_table + b"\x10" + code_table),
            segment(0xDD, struct.pack(">H", restart)),
            *map(scan, [components] if interleaved else [[each] for each in components]),
            END_OF_IMAGE,
        ]
    )


def _entropy_coded(blocks, rng):
    """Per block a random level and five random coefficients. `blocks` names their components."""

    def code(value):
        size = abs(value).bit_length()
        return f"{size:04b}" + (f"{value - (value < 0) & (1 << size) - 1:0{size}b}" if size else "")

    bits, last_level = [], {}
    for component in blocks:
        level, *waves = rng.integers(-50, 51, 6).tolist()
        bits += [code(level - last_level.get(component, 0)), *(code(w // 4 or 1) for w in waves)]
        bits.append(code(0))  # the end of the block
        last_level[component] = level
    text = "".join(bits)
    text += "1" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8).replace(b"\xff", b"\xff\0")
