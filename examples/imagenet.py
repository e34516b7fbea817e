"""Train and evaluate a ResNet on a folder of images.

python examples/imagenet.py                  # a small generated set
python examples/imagenet.py FOLDER           # train/CLASS/*.jpg and val/CLASS/*.jpg, or CLASS/*.jpg
python examples/imagenet.py --loader torch   # the same with torch's DataLoader
torchrun --nproc-per-node 8 examples/imagenet.py FOLDER --checkpoint run.pt   # again to resume
"""

import argparse
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, Subset
from torchvision import datasets, models, transforms
from tqdm import tqdm

import threadloader

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def main():
    args = parse_args()
    if WORLD_SIZE > 1:  # started by torchrun
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    if args.folder is not None:
        run(args.folder, args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            log("No folder given: generating pictures of coloured discs.")
            generate_pictures(Path(folder))
            run(Path(folder), args)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="(default: a generated set)")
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
        sys.exit(
            f"{error}\nExpected one subfolder per class, in the folder or its train/ and val/."
        )
    log(f"{len(train_set)} training and {len(val_set)} validation images, {len(classes)} classes")

    if args.loader == "threadloader":
        # With a seed, a resumed run also gets the same augmentations.
        DataLoader = partial(threadloader.DataLoader, seed=args.seed)
    else:
        DataLoader = torch.utils.data.DataLoader
    options = {
        "batch_size": args.batch_size,
        "num_workers": args.workers,
        "pin_memory": args.device.startswith("cuda"),
    }
    sampler = DistributedSampler(train_set, WORLD_SIZE, RANK, seed=args.seed)
    # Batch normalisation cannot train on a last batch of one image.
    drop_last = len(sampler) > args.batch_size
    train_loader = DataLoader(train_set, sampler=sampler, drop_last=drop_last, **options)
    # A DistributedSampler would repeat images to even out the shards, and skew the accuracy.
    val_loader = DataLoader(val_set, sampler=range(RANK, len(val_set), WORLD_SIZE), **options)

    network = models.get_model(args.arch, num_classes=len(classes)).to(args.device)
    model = DistributedDataParallel(network) if WORLD_SIZE > 1 else network
    lr = args.lr * args.batch_size * WORLD_SIZE / 256
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    parts = {"model": network, "optimizer": optimizer, "scheduler": scheduler, "data": train_loader}
    first_epoch, steps_done = 1, 0
    if args.checkpoint and args.checkpoint.exists():
        first_epoch, steps_done = load_checkpoint(args.checkpoint, parts)
        log(f"Resuming at epoch {first_epoch}, after {steps_done} of its steps.")
    save = partial(save_checkpoint, args.checkpoint, parts)

    for epoch in range(first_epoch, args.epochs + 1):
        began = time.perf_counter()
        sampler.set_epoch(epoch)
        loss = train(model, train_loader, optimizer, args, epoch, steps_done, save)
        top1, top5 = evaluate(network, val_loader, args.device)
        scheduler.step()
        steps_done = 0
        save(epoch + 1, steps_done)
        seconds = time.perf_counter() - began
        log(f"epoch {epoch}: loss {loss:.3f}, top-1 {top1:.1%}, top-5 {top5:.1%}, {seconds:.1f} s")


def save_checkpoint(path, parts, epoch, step):
    """All ranks are at the same step, so the first one's checkpoint serves them all."""
    if path is not None and RANK == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"epoch": epoch, "step": step, **states}, f"{path}.partial")
        os.replace(f"{path}.partial", path)  # A run that is killed meanwhile keeps the old one.


def load_checkpoint(path, parts):
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    return checkpoint["epoch"], checkpoint["step"]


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


def train(model, loader, optimizer, args, epoch, steps_done, save):
    model.train()
    total_loss = 0
    batches = tqdm(loader, f"epoch {epoch}", initial=steps_done, leave=False, disable=RANK > 0)
    for step, (images, labels) in enumerate(batches, steps_done + 1):
        images = images.to(args.device, non_blocking=loader.pin_memory)
        labels = labels.to(args.device, non_blocking=loader.pin_memory)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.detach()
        if step % args.save_every == 0 and step < len(loader):  # run() saves after the last one
            save(epoch, step)
    return float(total_loss) / (len(loader) - steps_done)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    correct = torch.zeros(2, dtype=torch.int64, device=device)
    for images, labels in tqdm(loader, "validate", leave=False, disable=RANK > 0):
        images = images.to(device, non_blocking=loader.pin_memory)
        labels = labels.to(device, non_blocking=loader.pin_memory)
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
