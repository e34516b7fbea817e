"""torchvision's transforms by their names and arguments, without needing torchvision."""

from .augmentation import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAffine,
    RandomErasing,
    RandomGrayscale,
    RandomRotation,
    RandomSolarize,
)
from .automatic import AutoAugment, RandAugment, TrivialAugmentWide
from .base import Compose
from .branching import RandomApply, RandomChoice
from .conversion import ConvertImageDtype, Normalize, PILToTensor, ToDtype, ToImage, ToTensor
from .geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from .operations import InterpolationMode
from .policies import AutoAugmentPolicy

__all__ = [
    "AutoAugment",
    "AutoAugmentPolicy",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "GaussianBlur",
    "Grayscale",
    "InterpolationMode",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToDtype",
    "ToImage",
    "ToTensor",
    "TrivialAugmentWide",
]
