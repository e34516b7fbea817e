"""Fit a linear model to rows of a compressed HDF5 file, which all workers read at once.

    python examples/hdf5.py [FILE]

FILE has the datasets `features` and `targets`. Without one, the script makes up a file.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

from threadloader import DataLoader


class Rows(torch.utils.data.Dataset):
    """The file is opened once, here: there is no fork for its handle to go wrong in."""

    def __init__(self, file: h5py.File) -> None:
        self.features, self.targets = file["features"], file["targets"][:]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int):
        return self.features[index], self.targets[index]


def make_file(path: Path, rows: int = 2000, columns: int = 4096) -> Path:
    features = np.random.default_rng(0).normal(size=(rows, columns)).round(1).astype(np.float32)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, chunks=(1, columns), compression="gzip")
        file["targets"] = features[:, :8].sum(1)
    return path


def train(path: Path, epochs: int) -> None:
    with h5py.File(path) as file:
        dataset = Rows(file)
        loader = DataLoader(dataset, batch_size=50, shuffle=True, num_workers="auto")
        model = torch.nn.Linear(dataset.features.shape[1], 1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for epoch in range(1, epochs + 1):
            total = 0.0
            for features, targets in loader:
                loss = torch.nn.functional.mse_loss(model(features.float())[:, 0], targets.float())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item() * len(targets)
            print(f"epoch {epoch}: loss {total / len(dataset):.3f}")
        print(loader.stats())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        train(arguments.file or make_file(Path(folder, "rows.h5")), arguments.epochs)


if __name__ == "__main__":
    main()
