"""torchvision's transforms by their names and arguments, without needing torchvision."""

from .vision.operations import InterpolationMode
from .vision.transforms.augmentation import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAffine,
    RandomErasing,
    RandomGrayscale,
    RandomRotation,
    RandomSolarize,
)
from .vision.transforms.automatic import AutoAugment, RandAugment, TrivialAugmentWide
from .vision.transforms.base import Compose
from .vision.transforms.branching import RandomApply, RandomChoice
from .vision.transforms.conversion import (
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
    ToImage,
    ToTensor,
)
from .vision.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from .vision.transforms.policies import AutoAugmentPolicy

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
