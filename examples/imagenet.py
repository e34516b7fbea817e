"""Train and evaluate a ResNet on a folder of images.

python examples/imagenet.py                  # a small generated set
python examples/imagenet.py FOLDER           # train/CLASS/*.jpg and val/CLASS/*.jpg, or CLASS/*.jpg
python examples/imagenet.py --loader torch   # the same with torch's DataLoader
torchrun --nproc-per-node 8 examples/imagenet.py s3://BUCKET/FOLDER --checkpoint run.pt

Run that again to resume, with any number of processes and any batch size.
"""

import argparse
import math
import os
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torchvision import models
from torchvision import transforms as T
from tqdm import tqdm

from threadloader import DataLoader
from threadloader.datasets import ImageFolder

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def main():
    args = parse_args()
    if WORLD_SIZE > 1:  # started by torchrun
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    with tempfile.TemporaryDirectory() as generated:
        if args.folder is None:
            log("No folder given: generating pictures of coloured discs.")
            generate_pictures(Path(generated))
        run((args.folder or generated).rstrip("/"), args)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", help="a path or URL (default: a generated set)")
    parser.add_argument("--loader", choices=["threadloader", "torch"], default="threadloader")
    parser.add_argument("--arch", choices=models.list_models(include="resnet*"), default="resnet18")
    parser.add_argument("--image-size", type=int, help="(default: 224; 64 for the generated set)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--lr", type=float, default=0.1, help="for a batch of 256; scaled to yours")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    args = parser.parse_args()
    if args.checkpoint and args.loader == "torch":
        parser.error("--checkpoint needs --loader threadloader: torch's cannot save its position")
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint: the folder {args.checkpoint.parent} does not exist")
    args.image_size = args.image_size or (224 if args.folder else 64)
    return args


def run(folder, args):
    torch.manual_seed(args.seed)
    try:
        train_set, val_set, classes = load_datasets(folder, args.image_size)
    except OSError as error:
        sys.exit(f"{error}\nExpected one subfolder per class, there or in train/ and val/.")
    log(f"{len(train_set)} training and {len(val_set)} validation images, {len(classes)} classes")
    train_loader, val_loader = make_loader(train_set, True, args), make_loader(val_set, False, args)

    network = models.get_model(args.arch, num_classes=len(classes)).to(args.device)
    model = DistributedDataParallel(network) if WORLD_SIZE > 1 else network
    lr = args.lr * args.batch_size * WORLD_SIZE / 256
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)

    parts = {"model": network, "optimizer": optimizer, "data": train_loader}
    first_epoch, done = 1, 0
    if args.checkpoint and args.checkpoint.exists():
        first_epoch, done = load_checkpoint(args.checkpoint, parts)
        log(f"Resuming at epoch {first_epoch}, after {done} of its steps.")
    save = partial(save_checkpoint, args.checkpoint, parts)

    for epoch in range(first_epoch, args.epochs + 1):
        began, progress = time.perf_counter(), (epoch - 1) / args.epochs
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2
        # In these two cases the last step may have fewer samples than there are ranks.
        may_be_uneven = args.batch_size == 1 or done == len(train_loader) - 1
        with model.join() if WORLD_SIZE > 1 and may_be_uneven else nullcontext():
            loss, done = train(model, train_loader, optimizer, args, epoch, done, save), 0
        top1, top5 = evaluate(network, val_loader, args.device)
        save(epoch + 1)
        seconds = time.perf_counter() - began
        log(f"epoch {epoch}: loss {loss:.3f}, top-1 {top1:.1%}, top-5 {top5:.1%}, {seconds:.1f} s")


def make_loader(dataset, shuffle, args):
    options = {"num_workers": args.workers, "pin_memory": args.device.startswith("cuda")}
    if args.loader == "threadloader":
        return DataLoader(dataset, args.batch_size, shuffle, seed=args.seed, shard=True, **options)
    padded = data.DistributedSampler(dataset, WORLD_SIZE, RANK, seed=args.seed)
    sampler = padded if shuffle else range(RANK, len(dataset), WORLD_SIZE)
    return data.DataLoader(dataset, args.batch_size, sampler=sampler, **options)


def save_checkpoint(path, parts, epoch):
    """The first rank's checkpoint serves any number of ranks, with any batch size."""
    if path is not None and RANK == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"epoch": epoch, **states}, f"{path}.partial")
        os.replace(f"{path}.partial", path)  # A run that is killed meanwhile keeps the old one.


def load_checkpoint(path, parts):
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    parts["model"].load_state_dict(checkpoint["model"])
    parts["optimizer"].load_state_dict(checkpoint["optimizer"])
    parts["data"].load_state_dict(checkpoint["data"], strict=False)
    position = parts["data"].state_dict()["position"]
    return checkpoint["epoch"], position["delivered"] if position else 0


def load_datasets(folder, size):
    normalize = T.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    crop = [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]
    centre = [T.Resize(size * 256 // 224), T.CenterCrop(size)]
    augment, prepare = (T.Compose([*steps, T.ToTensor(), normalize]) for steps in (crop, centre))

    files, root = fsspec.url_to_fs(folder)
    train_folder = f"{folder}/train" if files.isdir(f"{root}/train") else folder
    train_set = ImageFolder(train_folder, augment)
    classes = train_set.classes
    if train_folder != folder and files.isdir(f"{root}/val"):
        val_set = ImageFolder(f"{folder}/val", prepare)
        if val_set.classes != classes:
            sys.exit("train/ and val/ must have the same class folders, or their labels disagree.")
        return train_set, val_set, classes

    # No val/: hold out a tenth, the same one in every run.
    val_set = ImageFolder(train_folder, prepare)
    order = random.Random(0).sample(range(len(train_set)), len(train_set))
    held_out = max(1, len(order) // 10)
    return data.Subset(train_set, order[held_out:]), data.Subset(val_set, order[:held_out]), classes


def train(model, loader, optimizer, args, epoch, steps_done, save):
    if args.loader == "torch":
        loader.sampler.set_epoch(epoch)
    total_loss = 0
    batches = tqdm(loader, f"epoch {epoch}", initial=steps_done, leave=False, disable=RANK > 0)
    for step, batch in enumerate(batches, steps_done + 1):
        images, labels = (each.to(args.device, non_blocking=loader.pin_memory) for each in batch)
        model.train(len(images) > 1)  # Batch normalisation cannot learn from a single image.
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.detach()
        if step % args.save_every == 0 and step < len(loader):  # run() saves after the last one
            save(epoch)
    return float(total_loss) / max(len(loader) - steps_done, 1)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    correct = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in tqdm(loader, "validate", leave=False, disable=RANK > 0):
        images, labels = (each.to(device, non_blocking=loader.pin_memory) for each in batch)
        hits = model(images).argsort(dim=1, descending=True)[:, :5] == labels[:, None]
        correct += torch.stack([hits[:, 0].sum(), hits.sum()])
    if WORLD_SIZE > 1:
        dist.all_reduce(correct)
    return [count / len(loader.dataset) for count in correct.tolist()]


def log(message):
    if RANK == 0:
        print(message, flush=True)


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
