"""What all transforms share, and the one that chains them."""

from collections.abc import Callable, Sequence
from typing import Any

Step = Callable[[Any], Any]


class Transform:
    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"


class Compose(Transform):
    """Applies the transforms one after another."""

    def __init__(self, transforms: Sequence[Step]) -> None:
        self.transforms = transforms

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image
