"""Containers that hold the original datasets and hand out a worker's copies, made on first use."""

from collections.abc import Callable, Iterator
from typing import Any


class OnDemandList(list[Any]):
    def __init__(self, originals: list[Any], copy_one: Callable[[Any], Any]) -> None:
        super().__init__(originals)
        self._copy_one = copy_one

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return list(map(self._copy_one, found)) if type(index) is slice else self._copy_one(found)

    def __iter__(self) -> Iterator[Any]:
        return map(self._copy_one, super().__iter__())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self[:])

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def copy(self) -> list[Any]:
        return self[:]

    def pop(self, index: Any = -1) -> Any:
        return self._copy_one(super().pop(index))


class OnDemandDict(dict[Any, Any]):
    def __init__(self, originals: dict[Any, Any], copy_one: Callable[[Any], Any]) -> None:
        super().__init__(originals)
        self._copy_one = copy_one

    def __getitem__(self, key: Any) -> Any:
        return self._copy_one(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:  # overridden so that dict(self) goes through __getitem__
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in self}

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def pop(self, key: Any, *default: Any) -> Any:
        return self._copy_one(super().pop(key)) if key in self else super().pop(key, *default)
