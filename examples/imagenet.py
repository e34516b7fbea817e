"""Train and evaluate a ResNet on a folder of images.

python examples/imagenet.py                  # a small generated set
python examples/imagenet.py FOLDER           # train/CLASS/*.jpg and val/CLASS/*.jpg, or CLASS/*.jpg
python examples/imagenet.py --loader torch   # the same with torch's DataLoader
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch.utils.data import Subset
from torchvision import datasets, models, transforms
from tqdm import tqdm

import threadloader

LOADERS = {"threadloader": threadloader.DataLoader, "torch": torch.utils.data.DataLoader}


def main():
    args = parse_args()
    if args.folder is not None:
        run(args.folder, args)
        return
    with tempfile.TemporaryDirectory() as folder:
        print("No folder given: generating pictures of coloured discs.")
        generate_pictures(Path(folder))
        run(Path(folder), args)


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="(default: a generated set)")
    parser.add_argument("--loader", choices=LOADERS, default="threadloader")
    parser.add_argument("--arch", choices=models.list_models(include="resnet*"), default="resnet18")
    parser.add_argument("--image-size", type=int, help="(default: 224; 64 for the generated set)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--lr", type=float, default=0.1, help="for a batch of 256; scaled to yours")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.image_size = args.image_size or (224 if args.folder else 64)
    return args


def run(folder, args):
    torch.manual_seed(args.seed)
    try:
        train_set, val_set, classes = load_datasets(folder, args.image_size)
    except OSError as error:
        sys.exit(
            f"{error}\nExpected one subfolder per class, in the folder or its train/ and val/."
        )
    print(f"{len(train_set)} training and {len(val_set)} validation images, {len(classes)} classes")

    DataLoader = LOADERS[args.loader]  # The only line that depends on the loader.
    options = {
        "batch_size": args.batch_size,
        "num_workers": args.workers,
        "pin_memory": args.device.startswith("cuda"),
    }
    # Batch normalisation cannot train on a last batch of one image.
    drop_last = len(train_set) > args.batch_size
    train_loader = DataLoader(train_set, shuffle=True, drop_last=drop_last, **options)
    val_loader = DataLoader(val_set, **options)

    model = models.get_model(args.arch, num_classes=len(classes)).to(args.device)
    lr = args.lr * args.batch_size / 256
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    for epoch in range(1, args.epochs + 1):
        began = time.perf_counter()
        loss = train(model, train_loader, optimizer, args.device, epoch)
        top1, top5 = evaluate(model, val_loader, args.device)
        scheduler.step()
        seconds = time.perf_counter() - began
        print(
            f"epoch {epoch}: loss {loss:.3f}, top-1 {top1:.1%}, top-5 {top5:.1%}, {seconds:.1f} s"
        )


def load_datasets(folder, size):
    normalize = transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    train_transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            normalize,
        ]
    )
    val_transform = transforms.Compose(
        [
            transforms.Resize(size * 256 // 224),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            normalize,
        ]
    )

    train_folder = folder / "train" if (folder / "train").is_dir() else folder
    train_set = datasets.ImageFolder(train_folder, train_transform)
    classes = train_set.classes
    if train_folder != folder and (folder / "val").is_dir():
        val_set = datasets.ImageFolder(folder / "val", val_transform)
        if val_set.classes != classes:
            sys.exit("train/ and val/ must have the same class folders, or their labels disagree.")
        return train_set, val_set, classes

    # No val/: hold out a tenth, the same one in every run.
    val_set = datasets.ImageFolder(train_folder, val_transform)
    order = random.Random(0).sample(range(len(train_set)), len(train_set))
    held_out = max(1, len(order) // 10)
    return Subset(train_set, order[held_out:]), Subset(val_set, order[:held_out]), classes


def train(model, loader, optimizer, device, epoch):
    model.train()
    total_loss = 0
    for images, labels in tqdm(loader, desc=f"epoch {epoch}", leave=False):
        images = images.to(device, non_blocking=loader.pin_memory)
        labels = labels.to(device, non_blocking=loader.pin_memory)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.detach()
    return float(total_loss) / len(loader)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    top1 = top5 = 0
    for images, labels in tqdm(loader, desc="validate", leave=False):
        images = images.to(device, non_blocking=loader.pin_memory)
        labels = labels.to(device, non_blocking=loader.pin_memory)
        hits = model(images).argsort(dim=1, descending=True)[:, :5] == labels[:, None]
        top1 += hits[:, 0].sum()
        top5 += hits.sum()
    return int(top1) / len(loader.dataset), int(top5) / len(loader.dataset)


def generate_pictures(folder, per_class=48):
    """Discs on grey, whose class is their colour: little enough to learn in seconds on a CPU."""
    rng = random.Random(0)
    for colour in ("red", "green", "blue", "yellow", "cyan", "magenta", "orange", "purple"):
        (folder / colour).mkdir()
        for index in range(per_class):
            picture = Image.new("RGB", (160, 120), (rng.randrange(64, 192),) * 3)
            draw = ImageDraw.Draw(picture)
            for _ in range(20):
                x, y, radius = rng.randrange(160), rng.randrange(120), rng.randrange(8, 24)
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
            picture.save(folder / colour / f"{index}.jpg")


if __name__ == "__main__":
    main()
