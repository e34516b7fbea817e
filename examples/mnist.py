"""Train a small convolutional network on MNIST.

python examples/mnist.py                  # downloads MNIST into ./data
python examples/mnist.py FOLDER           # the four MNIST files, gzipped or not
python examples/mnist.py --loader torch   # the same with torch's DataLoader
"""

import argparse
import gzip
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import datasets, transforms
from tqdm import tqdm

import threadloader

LOADERS = {"threadloader": threadloader.DataLoader, "torch": torch.utils.data.DataLoader}


def main():
    args = parse_args()
    torch.manual_seed(args.seed)
    # With either loader, a step this small crawls if its threads compete with workers for cores.
    torch.set_num_threads(max(1, torch.get_num_threads() - args.workers))
    train_set, test_set = load_mnist(args.folder)

    DataLoader = LOADERS[args.loader]  # The only line that depends on the loader.
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, num_workers=args.workers)
    test_loader = DataLoader(test_set, batch_size=500, num_workers=args.workers)

    model = build_model().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = args.epochs * len(train_loader)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=steps)

    for epoch in range(1, args.epochs + 1):
        began = time.perf_counter()
        loss = train(model, train_loader, optimizer, scheduler, args.device, epoch)
        accuracy = evaluate(model, test_loader, args.device)
        seconds = time.perf_counter() - began
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.2%}, {seconds:.1f} s")


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="(default: download into ./data)")
    parser.add_argument("--loader", choices=LOADERS, default="threadloader")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def train(model, loader, optimizer, scheduler, device, epoch):
    model.train()
    total_loss = 0
    for images, labels in tqdm(loader, desc=f"epoch {epoch}", leave=False):
        images, labels = images.to(device), labels.to(device)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total_loss += loss.detach()
    return float(total_loss) / len(loader)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    correct = 0
    for images, labels in tqdm(loader, desc="test", leave=False):
        images, labels = images.to(device), labels.to(device)
        correct += (model(images).argmax(1) == labels).sum()
    return int(correct) / len(loader.dataset)


def load_mnist(folder):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])

    def splits(root, download=False):
        return [datasets.MNIST(root, part, transform, download=download) for part in (True, False)]

    if folder is None:
        try:
            return splits("data", download=True)
        except RuntimeError as error:
            sys.exit(f"{error}\nWithout a network, pass a folder that holds the MNIST files.")
    # torchvision wants unpacked files in its own layout, and the folder may be read-only.
    with tempfile.TemporaryDirectory() as root:
        unpack(folder, Path(root, "MNIST", "raw"))
        return splits(root)


def unpack(folder, destination):
    destination.mkdir(parents=True)
    places = (folder, folder / "raw", folder / "MNIST" / "raw")
    for archive, _ in datasets.MNIST.resources:
        name = archive.removesuffix(".gz")
        candidates = [place / file for place in places for file in (name, archive)]
        source = next(filter(Path.is_file, candidates), None)
        if source is None:
            sys.exit(f"Found neither {name} nor {archive} in {folder} or its MNIST/raw.")
        data = source.read_bytes()
        (destination / name).write_bytes(gzip.decompress(data) if source.suffix == ".gz" else data)


if __name__ == "__main__":
    main()
