"""Datasets in the shapes that well-known training code has, none written with threadloader in mind.

Each function takes a folder of classes and a scratch folder.
"""

import random
import tarfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

STATISTICS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BICUBIC = transforms.InterpolationMode.BICUBIC


def recipe(*steps, side=224):
    steps = steps or (transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip())
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*STATISTICS)])


class Photos:
    """The class that most people write for themselves."""

    def __init__(self, folder, transform):
        self.samples, self.transform = ImageFolder(folder).samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.load(path), label

    def load(self, path):
        return self.transform(Image.open(path).convert("RGB"))


class Indexed(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, index


class Unconverted(Photos):
    def load(self, path):
        return self.transform(Image.open(path))


def own_dataset(folder, scratch, side=224):
    return Photos(folder, recipe(side=side))


def folder_subclass(folder, scratch):
    return Indexed(folder, recipe())


def converts_after_cropping(folder, scratch):
    """As open_clip does."""
    crop = transforms.RandomResizedCrop(224, (0.9, 1.0), interpolation=BICUBIC)
    return Unconverted(folder, recipe(crop, lambda image: image.convert("RGB")))


def timm_training(folder, scratch, side=224):
    import timm.data

    transform = timm.data.create_transform(
        side, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
    )
    return timm.data.ImageDataset(str(folder), transform=transform)


def timm_validation(folder, scratch):
    import timm.data

    transform = timm.data.create_transform(224, interpolation="bicubic")
    return timm.data.ImageDataset(str(folder), transform=transform)


def hugging_face(folder, scratch):
    import datasets

    def apply(transform, batch):
        batch["image"] = [transform(image.convert("RGB")) for image in batch["image"]]
        return batch

    rows = [
        {"image": {"bytes": Path(path).read_bytes()}, "label": label}
        for path, label in ImageFolder(folder).samples
    ]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    return dataset.with_transform(partial(apply, recipe()))


def tar_shards(folder, scratch, count=16):
    import webdataset

    paths = [path for path, _ in ImageFolder(folder).samples]
    shards = [str(scratch / f"{number}.tar") for number in range(count)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w", format=tarfile.GNU_FORMAT) as archive:
            for key in range(number, len(paths), count):
                archive.add(paths[key], f"{key}.jpg")
    stream = webdataset.WebDataset(shards, shardshuffle=False, empty_check=False)
    return stream.decode("pil").to_tuple("jpg").map_tuple(recipe())


def _sometimes(chance, step):
    return lambda image: step(image) if random.random() < chance else image


def _blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _view(side, scale, blur, *more):
    return recipe(
        transforms.RandomResizedCrop(side, scale, interpolation=BICUBIC),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        _sometimes(blur, _blur),
        *more,
    )


def _views(folder, scale, small, side=224):
    solarize = _sometimes(0.2, ImageOps.solarize)
    views = [_view(side, scale, 1), _view(side, scale, 0.1, solarize)]
    views += [_view(96, (0.05, 0.4), 0.5)] * small
    return ImageFolder(folder, lambda image: [view(image) for view in views])


def two_views(folder, scratch, side=224):
    """As MoCo v3 and BYOL have."""
    return _views(folder, (0.2, 1.0), 0, side)


def ten_views(folder, scratch):
    """As DINO has."""
    return _views(folder, (0.4, 1.0), 8)


class Masked(Photos):
    def __init__(self, folder, transform, scratch):
        super().__init__(folder, transform)
        self.masks = {}
        for number, (path, _) in enumerate(self.samples):
            self.masks[path] = scratch / f"{number}.png"
            smooth = Image.open(path).convert("L").filter(ImageFilter.GaussianBlur(8))
            ImageOps.posterize(smooth, 3).save(self.masks[path])

    def load(self, path):
        mask = tv_tensors.Mask(Image.open(self.masks[path]))
        return self.transform(Image.open(path).convert("RGB"), mask)


def segmentation(folder, scratch):
    steps = [v2.RandomResizedCrop(384, (0.4, 1.0)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)]
    return Masked(folder, v2.Compose(steps), scratch)


def _resize_with_boxes(image):
    boxes = torch.tensor([[10.0, 10, *image.size]])
    if random.random() < 0.5:
        image = functional.hflip(image)
        boxes[:, [2, 0]] = image.width - boxes[:, [0, 2]]
    large = functional.resize(image, random.choice(range(480, 609, 32)), max_size=1000)
    tensor = functional.normalize(functional.to_tensor(large), *STATISTICS)
    return tensor, boxes * (large.width / image.width)


def detection(folder, scratch):
    """As DETR has: torchvision's functions, and images of many sizes."""
    dataset = Photos(folder, _resize_with_boxes)
    dataset.collate_fn = list
    return dataset


# With the least ratio to torch's loader.
DATASETS = {
    own_dataset: 4.8,
    folder_subclass: 4.8,
    converts_after_cropping: 4.2,
    timm_training: 4,
    timm_validation: 4.8,
    hugging_face: 4.2,
    tar_shards: 3.2,
    two_views: 4.5,
    ten_views: 4,
    segmentation: 2.2,
    detection: 3.3,
}
