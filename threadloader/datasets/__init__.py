"""Datasets with torchvision's names, arguments and attributes, without needing torchvision."""

from .folder import ImageFolder
from .mnist import MNIST

__all__ = ["MNIST", "ImageFolder"]
