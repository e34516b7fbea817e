"""A list of (path, label) that takes a fraction of a list's memory until it is first edited."""

from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import accumulate, repeat
from typing import Any

Sample = tuple[str, int]

# Unlike the file system's own codec, this one restores any str in any locale.
_CODEC = ("utf-8", "surrogatepass")


class _Packed:
    """Read-only samples: each folder's path once, and all file names in one string of bytes."""

    def __init__(self, folders: Iterable[tuple[str, int, Sequence[str]]]) -> None:
        self._folders: list[Sample] = []
        self._folder_of = array("I")
        self._bounds = array("Q", [0])
        packed = bytearray()
        for prefix, label, names in folders:
            self._folder_of.extend(repeat(len(self._folders), len(names)))
            self._folders.append((prefix, label))
            joined = "".join(names)
            encoded = names if joined.isascii() else (name.encode(*_CODEC) for name in names)
            self._bounds.extend(accumulate(map(len, encoded), initial=self._bounds.pop()))
            packed += joined.encode(*_CODEC)
        self._names = packed

    def __len__(self) -> int:
        return len(self._folder_of)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        try:
            prefix, label = self._folders[self._folder_of[index]]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} samples") from None
        index = index.__index__() % len(self._folder_of)
        name = self._names[self._bounds[index] : self._bounds[index + 1]]
        return prefix + name.decode(*_CODEC), label

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))


class Samples(MutableSequence[Sample]):
    """A list of (path, label), stored compactly. The first edit turns it into a real list."""

    def __init__(self, folders: Iterable[tuple[str, int, Sequence[str]]] = ()) -> None:
        """`folders` gives each folder's path with its final separator, label and file names."""
        self._items: _Packed | list[Sample] = _Packed(folders)

    def _unpacked(self) -> list[Sample]:
        if not isinstance(self._items, list):
            self._items = list(self._items)
        return self._items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._unpacked()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._unpacked()[index]

    def insert(self, index: int, value: Sample) -> None:
        self._unpacked().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._unpacked().sort(**options)

    def copy(self) -> list[Sample]:
        return list(self._items)

    __copy__ = copy

    def snapshot(self) -> "_Packed | list[Sample]":
        """The samples as they are now, for reading. It copies nothing unless they were edited."""
        return self.copy() if isinstance(self._items, list) else self._items

    def __add__(self, other: Iterable[Sample]) -> list[Sample]:
        return [*self._items, *other]

    def __radd__(self, other: Iterable[Sample]) -> list[Sample]:
        return [*other, *self._items]

    def __mul__(self, times: int) -> list[Sample]:
        return self.copy() * times

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Samples):
            return NotImplemented
        return self.copy() == other.copy()

    def __repr__(self) -> str:
        return repr(self.copy())
