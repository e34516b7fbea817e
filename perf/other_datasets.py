"""Datasets other than JPEGs on Pillow, written as they would be for torch's loader.

Each function takes a folder of classes and a scratch folder.
"""

import pickle
import random
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image
from torchvision import io, transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

from perf.pillow_datasets import STATISTICS, Photos, recipe


class Computed:
    def __init__(self, keys, load, collate_fn=None):
        self.keys, self.load, self.collate_fn = list(keys), load, collate_fn

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return self.load(self.keys[index])


def paths_in(folder):
    return [path for path, _ in ImageFolder(folder).samples]


def saved_again(folder, scratch, ending, **options):
    (scratch / "all").mkdir()
    for number, path in enumerate(paths_in(folder)):
        Image.open(path).convert("RGB").save(scratch / "all" / f"{number}.{ending}", **options)
    return scratch


def on_a_tensor(side):
    steps = v2.RandomResizedCrop(side), v2.RandomHorizontalFlip()
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)])


def png(folder, scratch):
    return Photos(saved_again(folder, scratch, "png"), recipe())


def progressive_jpeg(folder, scratch):
    return Photos(saved_again(folder, scratch, "jpg", quality=90, progressive=True), recipe())


def png_with_masks(folder, scratch):
    """Scenes of 2048 x 1024, as in Cityscapes."""
    photos = iter(paths_in(folder) * 16)
    for number in range(8):
        scene = Image.new("RGB", (2048, 1024))
        for tile in range(28):
            scene.paste(Image.open(next(photos)), (tile % 7 * 300, tile // 7 * 256))
        scene.save(scratch / f"{number}.png")
        scene.reduce(64).quantize(19).resize(scene.size).save(scratch / f"{number}-mask.png")

    def load(number):
        size = random.randrange(640, 1280)
        scene = functional.resize(Image.open(scratch / f"{number}.png").convert("RGB"), size)
        mask = Image.open(scratch / f"{number}-mask.png").resize(scene.size, Image.NEAREST)
        box = transforms.RandomCrop.get_params(scene, (512, 512))
        pixels = functional.to_tensor(functional.crop(scene, *box))
        return functional.normalize(pixels, *STATISTICS), np.array(functional.crop(mask, *box))

    return Computed([*range(8)] * 4, load)


def image_processor(folder, scratch, side=224):
    from transformers import CLIPImageProcessor

    processor = CLIPImageProcessor(size=side, crop_size=side)
    return Photos(folder, lambda image: processor(image, return_tensors="pt")["pixel_values"][0])


def albumentations(folder, scratch):
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize()], seed=0)

    def load(path):
        return steps(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))["image"]

    return Computed(paths_in(folder), load)


def decode_image(folder, scratch):
    transform = on_a_tensor(224)
    return Computed(paths_in(folder), lambda path: transform(io.decode_image(path, mode="RGB")))


def hdf5(folder, scratch):
    """Rows of 64 KB, each a chunk under gzip."""
    import h5py

    rows = np.random.default_rng(0).normal(size=(2000, 16_000)).round(1).astype(np.float32)
    with h5py.File(scratch / "rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(1, rows.shape[1]), compression="gzip")
    opened = cache(lambda: h5py.File(scratch / "rows.h5")["rows"])
    return Computed(range(len(rows)), lambda index: opened()[index])


def video(folder, scratch):
    """Eight frames of a short H.264 clip, through PyAV."""
    import av

    for number, path in enumerate(paths_in(folder)[:4]):
        photo = Image.open(path).convert("RGB").resize((400, 320))
        with av.open(scratch / f"{number}.mp4", "w") as clip:
            stream = clip.add_stream("h264", 25, width=320, height=240)
            for shift in range(64):
                frame = photo.crop((shift, shift, shift + 320, shift + 240))
                clip.mux(stream.encode(av.VideoFrame.from_image(frame)))
            clip.mux(stream.encode())
    transform = on_a_tensor(160)

    def load(number):
        with av.open(scratch / f"{number}.mp4") as clip:
            frames = [each.to_ndarray(format="rgb24") for each in [*clip.decode(video=0)][::8]]
        return transform(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))

    return Computed([*range(4)] * 16, load)


def _paragraphs_and_tokenizer():
    import tokenizers
    import transformers

    paragraphs = [
        text[at : at + 1200] for text in topics.values() for at in range(0, len(text), 200)
    ]
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(paragraphs[::9], 3000, 2, False, ["[PAD]", "[MASK]"])
    names = {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    return paragraphs, transformers.PreTrainedTokenizerFast(
        tokenizer_object=learner._tokenizer, **names
    )


def tokenising(folder, scratch):
    paragraphs, tokenizer = _paragraphs_and_tokenizer()
    options = {"max_length": 256, "truncation": True, "padding": "max_length"}
    return Computed(paragraphs, lambda text: torch.tensor(tokenizer(text, **options)["input_ids"]))


def arrow_tokens(folder, scratch):
    """A tokenised table of `datasets`, masked in the collator."""
    import datasets
    import transformers

    paragraphs, tokenizer = _paragraphs_and_tokenizer()
    table = datasets.Dataset.from_dict({**tokenizer(paragraphs, max_length=256, truncation=True)})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    table.collate_fn = lambda rows: {**collator(rows)}
    return table


def table_rows(folder, scratch):
    import pandas

    table = pandas.DataFrame(np.random.default_rng(0).random((5000, 32))).add_prefix("x")
    return Computed(table.index, lambda row: torch.tensor(table.iloc[row, :-1].to_numpy()))


def molecules(folder, scratch):
    """Pickled atoms, with a graph of their neighbours for torch_geometric."""
    from torch_geometric.data import Batch, Data

    def load(record):
        graph = Data(**pickle.loads(record))
        graph.pos = graph.pos + torch.randn_like(graph.pos) / 20
        graph.edge_index = torch.nonzero(torch.cdist(graph.pos, graph.pos) < 1).T
        return graph

    counts = [50 + number % 100 for number in range(1500)]
    records = (pickle.dumps({"pos": torch.randn(n, 3), "z": torch.arange(n) % 9}) for n in counts)
    return Computed(records, load, lambda graphs: Batch.from_data_list(graphs).to_dict())


# With the least ratio to torch's loader. Those without one need free-threaded Python to draw level.
DATASETS = {
    png: 2.3,
    png_with_masks: 2.5,
    progressive_jpeg: 1.5,
    image_processor: 2.2,
    albumentations: 1.4,
    decode_image: 1.4,
    hdf5: 1.3,
    video: 0.95,
    **dict.fromkeys([tokenising, arrow_tokens, table_rows, molecules]),
}
