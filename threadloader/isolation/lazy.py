"""Containers that hold the program's records, and hand out a worker's copies of them."""

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from itertools import chain
from typing import Any

from .kinds import ATOMS, MISSING, is_flat

Copy = Callable[[Any], Any]

_MOST_PASSES = 2
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


class _Lazy:
    """A real container, so that C code can read it. `_own` has the ids of what was put in later."""

    _base: Any
    _copy: Copy
    _own: set[int]
    _passes = 0
    _is_settled = False  # it holds the copies themselves by now

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # as in `type(rows)(...)`
        return cls._base(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._base

    def _out(self, item: Any) -> Any:
        return item if self._is_settled or id(item) in self._own else self._copy(item)

    def _in(self, item: Any) -> Any:
        self._own.add(id(item))
        return item

    def _like(self, items: Any) -> Any:
        twin = lazy(items, self._copy)
        twin._own, twin._is_settled = self._own, self._is_settled
        return twin

    def _scan(self, items: Any) -> Iterator[Any]:
        """Gives all the copies. If that is done again and again, they are kept."""
        if self._passes >= _MOST_PASSES and self._base is not tuple:
            self.settle()
        return iter(items) if self._is_settled else chain(map(self._out, items), self._count_pass())

    def _count_pass(self) -> Iterator[Any]:
        self._passes += 1
        yield from ()

    def settle(self: Any) -> None:
        for key in () if self._is_settled else range(len(self)) if self._base is list else self:
            self._base.__setitem__(self, key, self[key])
        self._is_settled = True

    def plain(self) -> Any:
        """An ordinary container of the worker's copies."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.plain(),), 0)

    def __copy__(self) -> Any:
        return self.plain()


def _through_plain(kind: Any, *names: str) -> None:
    def forward(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            return getattr(self.plain(), name)(*(x.plain() if is_lazy(x) else x for x in args))

        return method

    for name in names:
        setattr(kind, name, forward(name))


class _LazySequence(_Lazy):
    def __getitem__(self, index: Any) -> Any:
        found = self._base.__getitem__(self, index)
        if type(index) is not slice:
            return self._out(found)
        return self._like(found) if len(found) > 256 else self._base(map(self._out, found))

    def __iter__(self) -> Iterator[Any]:
        return self._scan(self._base.__iter__(self))

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    def __contains__(self, item: Any) -> bool:
        return item in iter(self)

    def index(self, item: Any, *bounds: Any) -> int:
        return self.plain().index(item, *bounds) if bounds else operator.indexOf(iter(self), item)

    def __radd__(self, other: Any) -> Any:
        return other + self.plain()

    def plain(self) -> Any:
        return self._base(iter(self))


_through_plain(_LazySequence, "__add__", "__mul__", "__rmul__", "count")
_through_plain(_LazySequence, *_COMPARISONS, "__repr__")


class LazyTuple(_LazySequence, tuple[Any, ...]):
    _base = tuple


class LazyList(_LazySequence, list[Any]):
    _base = list

    def __setitem__(self, index: Any, item: Any) -> None:
        item = list(map(self._in, item)) if type(index) is slice else self._in(item)
        list.__setitem__(self, index, item)

    def __iadd__(self, items: Any) -> Any:  # type: ignore[misc]
        self[len(self) :] = items
        return self

    def extend(self, items: Any) -> None:
        self[len(self) :] = items

    def append(self, item: Any) -> None:
        list.append(self, self._in(item))

    def insert(self, index: Any, item: Any) -> None:
        list.insert(self, index, self._in(item))

    def pop(self, index: Any = -1) -> Any:
        return self._out(list.pop(self, index))

    def remove(self, item: Any) -> None:
        del self[self.index(item)]

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        list.sort(self, key=lambda x: key(self._out(x)) if key else self._out(x), reverse=reverse)

    def copy(self) -> Any:
        return self[:]


class _Values(ValuesView[Any]):
    _mapping: Any

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._scan(self._mapping._base.values(self._mapping))


class _Items(ItemsView[Any, Any]):
    _mapping: Any

    def __iter__(self) -> Iterator[Any]:
        return zip(self._mapping, _Values(self._mapping), strict=True)


class _LazyMapping(_Lazy):
    def __getitem__(self, key: Any) -> Any:
        return self._out(self._base.__getitem__(self, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self, key, self._in(value))

    def __iter__(self) -> Iterator[Any]:  # overridden so that dict(self) goes through __getitem__
        return self._base.__iter__(self)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self: Any, key: Any, *default: Any) -> Any:
        if key in self:
            default = (self[key],)
            del self[key]
        return {}.pop(key, *default)

    def popitem(self, *args: Any, **kwargs: Any) -> Any:
        key, value = self._base.popitem(self, *args, **kwargs)
        return key, self._out(value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def items(self: Any) -> Any:
        return _Items(self)

    def values(self: Any) -> Any:
        return _Values(self)

    def plain(self: Any) -> Any:
        factory = [self.default_factory] if self._base is defaultdict else []
        return self._base(*factory, self.items())


_through_plain(_LazyMapping, "__eq__", "__ne__", "__or__", "__ror__", "__repr__", "copy")

_CLASSES: dict[type, Any] = {list: LazyList, tuple: LazyTuple} | {
    base: type(base.__name__, (_LazyMapping, base), {"_base": base})
    for base in (dict, defaultdict, OrderedDict)
}


def lazy(items: Any, copy: Copy) -> Any:
    """Returns a container like `items`, which gives `copy(item)` for each."""
    base: Any = type(items)
    has_factory, is_ordered = base is defaultdict, base is OrderedDict
    twin = base.__new__(_CLASSES[base], items if base is tuple else ())
    twin._copy, twin._own = copy, set()
    if has_factory:
        base.__init__(twin, copy(items.default_factory), items)
    elif is_ordered:
        for key, value in items.items():
            base.__setitem__(twin, key, value)
    elif base is not tuple:
        base.__init__(twin, items)
    return twin


class Huge:
    """Stands for a container that is too long to have once for each worker, until one changes it.

    It is no subclass, so that C code which reads a list directly fails, and does not find it empty.
    """

    __slots__ = ("_items", "_copy", "_is_own")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, items: Any, copy: Copy) -> None:
        self._items, self._copy, self._is_own = items, copy, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._items.__class__

    def whole(self) -> Any:
        """The worker's own container."""
        if not self._is_own:
            items = self._items
            self._items = items.copy() if isinstance(items, set) else lazy(items, self._copy)
            self._is_own = True
        return self._items

    def plain(self) -> Any:
        return self.whole().plain() if is_lazy(self.whole()) else self.whole().copy()

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: Any) -> bool:
        is_direct = type(item) in ATOMS or not isinstance(self._items, list)
        return item in (self._items if is_direct else self.whole())

    def __getitem__(self, key: Any) -> Any:
        items = self._items
        if self._is_own or (type(items) is defaultdict and key not in items):
            return self.whole()[key]
        found = items[key]
        if type(found) in ATOMS:
            return found
        if type(key) is not slice:
            return self._copy(found)
        return found if is_flat(found) else lazy(found, self._copy)[:]

    def __iter__(self) -> Iterator[Any]:
        if self._is_own or not isinstance(self._items, list):
            return iter(self._items)
        return map(self._copy, self._items)

    def __getattr__(self, name: str) -> Any:
        getattr(self._items, name)
        return getattr(self.whole(), name)


class HugeDict(Huge):
    __slots__ = ()

    def get(self, key: Any, default: Any = None) -> Any:
        found = self._items.get(key, MISSING)
        return default if found is MISSING else found if self._is_own else self._copy(found)

    def keys(self) -> Any:
        return self._items.keys()

    def items(self: Any) -> Any:
        return ItemsView(self)

    def values(self: Any) -> Any:
        return ValuesView(self)


def _forward(name: str) -> Any:
    def method(self: Huge, *args: Any) -> Any:
        if not hasattr(self.__class__, name) and name != "__radd__":
            return NotImplemented
        others = (each.whole() if isinstance(each, Huge) else each for each in args)
        result = getattr(self.whole(), name)(*others)
        return self if result is self.whole() else result

    return method


for _name in (
    *(*_COMPARISONS, "__setitem__", "__delitem__", "__reversed__", "__repr__", "__reduce_ex__"),
    *(
        f"__{side}{x}__"
        for x in ("add", "mul", "sub", "and", "or", "xor")
        for side in ("", "r", "i")
    ),
):
    setattr(Huge, _name, _forward(_name))


def is_lazy(value: Any) -> bool:
    return issubclass(type(value), (_Lazy, Huge))


def settled(items: Any) -> Any:
    """Returns a container that C code may change directly, for one that may be lazy."""
    items = items.whole() if type(items) is Huge else items
    if type(items) is LazyList:
        items.settle()
    return items


def shuffle_lazily(shuffle: Callable[[Any], None], items: Any) -> None:
    """Shuffles a lazy list without copying its records."""
    items = items.whole() if type(items) is Huge else items
    originals = list.copy(items)
    shuffle(originals)
    list.__setitem__(items, slice(None), originals)
