"""Random programs of Pillow calls, which record everything that a dataset could observe."""

import copy
import io
import os
import pickle
import random
import re
import warnings

import numpy as np
from PIL import (
    Image,
    ImageChops,
    ImageDraw,
    ImageEnhance,
    ImageFilter,
    ImageOps,
    ImageStat,
)

from tests.fuzzing import mutate
from tests.images.rendering import orientation_tag, sampled_jpeg
from tests.pictures import encode, picture

# Windows refuses while Pillow holds the file, which we have read and closed by then.
CAN_REMOVE_OPEN_FILES = os.name != "nt"

ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast]
ENHANCERS += [ImageEnhance.Sharpness]


def files():
    image = picture(53, 41)
    plain = [encode(image, subsampling=chroma) for chroma in range(3)]
    return [
        *plain * 3,
        encode(picture(30, 47, seed=1)),
        encode(image.convert("L")),
        encode(image, exif=orientation_tag(6), dpi=(300, 200), comment=b"a remark"),
        encode(image, exif=orientation_tag(3)),
        encode(image, exif=orientation_tag(8), dpi=(72, 72)),
        encode(image, icc_profile=b"x" * 300, quality=30),
        encode(image, progressive=True),
        encode(image.convert("L"), progressive=True),
        encode(image.convert("CMYK")),
        sampled_jpeg(45, 37, [(1, 2), (1, 1), (1, 1)], restart=2),
        plain[0] + b"what follows the picture",
        plain[2][:-40],
        plain[2][:-90] + b"\xff\xd9",
        encode(image, "PNG"),
        encode(image, "PNG", transparency=(1, 2, 3)),
        encode(image.convert("L"), "PNG"),
        encode(image.convert("RGBA"), "PNG"),
        *[encode(image.quantize(20), "PNG")] * 2,
        encode(image.quantize(20), "PNG", transparency=3),
        encode(image.quantize(), "PNG", exif=orientation_tag(6)),
        encode(image, "GIF"),
        encode(image, "BMP"),
    ]


class Program:
    """Each method with a name in CALLS takes an image, and returns whatever Pillow does."""

    def __init__(self, seed, files, folder):
        self.random, self.files, self.path = random.Random(seed), files, folder / "photo.jpg"
        self.images, self.streams, self.accesses, self.enhancers = [], [], [], []
        self.log = []

    def run(self, length):
        self.vacate_path()
        self.record("open", None)
        for _ in range(length):
            name = self.random.choice(self.random.choice([DEFERRED, DEFERRED, OTHERS]))
            self.record(name if self.images else "open", self.any_image())
        for image in self.images:
            self.record("describe", image)
        self.log.append([stream.closed for stream in self.streams])
        for stream in self.streams:
            stream.close()
        return self.log

    def record(self, name, image):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                result = getattr(self, name)(image)
            except Exception as error:
                result = type(error), re.sub("0x[0-9a-fA-F]+|.*closed file.*", "", str(error))
        if isinstance(result, Image.Image):
            self.images += [result] * (0 not in result.size)  # some calls crash on an empty one
            result = type(result), result.mode, result.size, result.format, result is image
        said = [str(each.message) for each in said if each.category is not ResourceWarning]
        self.log.append((name, result, said))

    def vacate_path(self):
        if CAN_REMOVE_OPEN_FILES:
            self.path.unlink(missing_ok=True)
        else:
            self.path = self.path.with_name(f"{len(self.log)}.jpg")

    def any_image(self):
        return self.pick(*self.images, *self.images[-1:] * 3) if self.images else None

    def pick(self, *choices):
        return self.random.choice(choices)

    def rarely(self, usual, *odd):
        return self.pick(*odd) if self.random.random() < 0.12 else usual

    def size(self):
        size = self.random.randint(1, 70), self.random.randint(1, 70)
        return self.rarely(size, [*size], (0, 3), (2.5, 3), np.array(size), tuple(np.array(size)))

    def place(self, image):
        return tuple(self.random.randint(-1, side) for side in image.size)

    def box(self, image):
        (left, right), (top, bottom) = (
            sorted(self.random.uniform(-0.1, 1.1) * side for _ in "ab") for side in image.size
        )
        box = left, top, right, bottom
        whole = tuple(map(round, box))
        return self.rarely(self.pick(box, whole), None, whole[::-1], (0, 0, *image.size), whole[:3])

    def colour(self, image):
        colour = tuple(self.random.randrange(256) for _ in image.getbands())
        return self.rarely(colour if len(colour) > 1 else colour[0], None, 200, "teal", (1, 2), 0.5)

    def open(self, _):
        data = self.pick(*self.files)
        if self.random.random() < 0.15:
            data = mutate(data, np.random.default_rng(self.random.getrandbits(32)))
        how = self.pick("bytes", "bytes", "path", "file")
        if how != "bytes":
            self.vacate_path()
            self.path.write_bytes(data)
        source = self.pick(self.path, str(self.path))
        if how != "path":
            source = io.BytesIO(data) if how == "bytes" else self.path.open("rb")
            self.streams.append(source)
        image = Image.open(source)
        if how == "path" and self.random.random() < 0.3:  # which has the header parsed
            self.streams.append(image.fp)
        return image if max(image.size) < 500 else image.close()  # damage can make it huge

    def convert(self, image):
        return image.convert(self.rarely(self.pick("RGB", "L"), "RGBA", "HSV", "P", "1", None, "?"))

    def crop(self, image):
        return image.crop(self.box(image))

    def resize(self, image):
        options = self.pick({}, {}, {"box": self.box(image)}, {"reducing_gap": self.pick(0, 1, 3)})
        resample = self.rarely(self.pick(*Image.Resampling), None, 2, 99)
        return image.resize(self.rarely(self.size(), image.size), resample, **options)

    def transpose(self, image):
        return image.transpose(self.rarely(self.pick(*Image.Transpose), 1, 7, -1, None))

    def copy(self, image):
        return self.pick(Image.Image.copy, copy.copy)(image)

    def point(self, image):
        table = [self.random.randrange(256) for _ in range(256 * len(image.getbands()))]
        odd = table[1:], [300] * len(table), [n / 2 for n in table], bytes(table), None
        return image.point(self.rarely(self.pick(table, lambda level: level * 1.5), *odd))

    def operation(self, image):
        border = self.rarely(self.pick(0, 3, (1, 4), (0, 2, 5, 1)), -1, (1, 2, 3), [1, 2], 0.5)
        return self.pick(
            lambda: ImageOps.autocontrast(image, **self.rarely({}, {"cutoff": 9}, {"ignore": 0})),
            lambda: ImageOps.equalize(image),
            lambda: ImageOps.solarize(image, self.random.randrange(300)),
            lambda: ImageOps.posterize(image, self.random.randrange(1, 9)),
            lambda: ImageOps.invert(image),
            lambda: ImageOps.fit(image, self.size()),
            lambda: ImageOps.expand(image, border, self.colour(image) or 0),
            lambda: ImageOps.exif_transpose(image),
        )()

    def enhance(self, image):
        self.enhancers.append(self.pick(*ENHANCERS)(image))
        return self.enhance_again(image) if self.random.random() < 0.8 else None

    def enhance_again(self, _):
        enhancer = self.pick(*self.enhancers[-2:])
        factor = self.rarely(self.random.uniform(0, 2), 0, 1, -0.5, "much")
        return enhancer.degenerate if self.random.random() < 0.1 else enhancer.enhance(factor)

    def filter(self, image):
        blur = self.pick(ImageFilter.GaussianBlur, ImageFilter.BoxBlur)
        radius = self.rarely(self.random.uniform(0, 4), 0, 2, (1, 2), None)
        if 1 in image.size and "post" in Image.__version__:
            return None  # Pillow-SIMD's blur reads beyond such an image
        return image.filter(self.rarely(blur(radius), ImageFilter.SHARPEN, blur, "none"))

    def warp(self, image):
        how = self.rarely(self.pick(0, 2, 3), Image.Resampling.LANCZOS)
        if self.random.random() < 0.5:
            angle = self.rarely(self.random.uniform(-180, 180), 0, 90, 180)
            return image.rotate(angle, how, self.pick(False, True), fillcolor=self.colour(image))
        matrix = [self.random.gauss(mean, 0.3) for mean in (1, 0, 0, 0, 1, 0)]
        method = self.rarely(Image.Transform.AFFINE, Image.Transform.PERSPECTIVE)
        return image.transform(self.size(), method, matrix, how, fillcolor=self.colour(image))

    def load(self, image):
        self.accesses.append((image.load(), image))

    def access(self, _):
        access, image = self.pick(*self.accesses)
        if self.random.random() < 0.5:
            access[self.place(image)] = self.colour(image)
        return access[self.place(image)]

    def edit(self, image):
        return self.pick(
            lambda: image.putpixel(self.place(image), self.colour(image)),
            lambda: image.paste(self.any_image(), self.place(image)),
            lambda: image.paste(self.colour(image), (0, 0, 9, 9)),
            lambda: ImageDraw.Draw(image).line([(0, 0), self.place(image)], self.colour(image)),
            lambda: image.putalpha(77),
            lambda: image.palette.getcolor((1, 2, 3), image),
            lambda: image.putpalette([*range(255)] * 3),
            lambda: image.thumbnail(self.size()),
            lambda: image.info.update(note=[1]),
            lambda: image.draft(self.pick("L", "RGB", None), self.pick(None, (9, 9))),
            lambda: image.seek(self.pick(0, 1)),
        )()

    def read(self, image):
        return self.pick(
            lambda: np.asarray(image).tolist(),
            lambda: np.asarray(image).flags.writeable,
            lambda: image.getpixel(self.place(image)),
            lambda: (image.histogram(), image.getextrema(), image.getbbox()),
            lambda: ImageStat.Stat(image).mean,
            lambda: dict(image.getexif()),
            lambda: image == self.any_image(),
            lambda: image.im.size,
            lambda: (repr(image.info), getattr(image, "filename", 0), image.format),
            lambda: encode(image, self.pick("PNG", "BMP")),
            lambda: encode(image, quality="keep"),
            lambda: (image.quantization, image.applist, image.layer, image.bits, [*image.tile]),
        )()

    def combine(self, image):
        return self.pick(
            lambda: pickle.loads(pickle.dumps(image)),
            lambda: copy.deepcopy(image),
            lambda: Image.blend(image, image.transpose(0), 0.3),
            lambda: ImageChops.add(image, self.any_image()),
            lambda: image.split()[-1],
            lambda: Image.fromarray(np.asarray(image)),
            lambda: self.from_an_array_that_changes(np.array(image.convert("RGB"))),
            lambda: image.reduce(2),
        )()

    def from_an_array_that_changes(self, pixels):
        image = Image.fromarray(self.pick(pixels, pixels[::-1, ::2, ::-1], pixels[..., :2]))
        pixels[:] = 0
        return image

    def end(self, image):
        removals = (
            lambda: self.path.unlink(),
            lambda: self.path.unlink() or self.path.write_bytes(b"something else now"),
        )
        return self.pick(
            image.close,
            image.verify,
            lambda: image.__exit__(None, None, None),
            lambda: self.pick(*self.streams).close(),
            *(removals if CAN_REMOVE_OPEN_FILES else ()),
        )()

    def describe(self, image):
        data = image.tobytes()
        return data, repr(image.info), image.getpalette(), bool(image.readonly)


DEFERRED = ["convert", "crop", "resize", "transpose", "copy", "point", "operation", "enhance"]
DEFERRED += ["filter", "warp", "load"]
OTHERS = ["open", "access", "access", "edit", "edit", "read", "combine", "end", "enhance_again"]
