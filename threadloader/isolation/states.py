"""The state of an object at one moment, from which any number of copies can be built.

A state refers to the program's objects, and does not copy them. `copier[part]` does that later.
"""

import operator
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from . import kinds
from .kinds import ATOMS, MISSING
from .lazy import Huge, HugeDict, lazy
from .memory import Arena, Mappings, Memory

Part = tuple[str, Any, Any]  # how a message writes the step to it, the step's key, and the value

# These decide when something is copied, and how many copies there are at once.
_MOST_FROZEN_BYTES = 64 << 20  # of arrays and images, once for all workers
_MOST_POINTERS = 8_000_000  # in the containers of all workers together
_LEAST_HUGE = 4096  # items
_MOST_EAGER_OBJECTS = 2048  # in a container that a worker copies with all that it holds


class Budget:
    """How much a snapshot may still freeze. Without bytes, states are of the program as it runs."""

    def __init__(self, copies: int, frozen_bytes: float = _MOST_FROZEN_BYTES) -> None:
        self.is_live = not frozen_bytes
        self.mappings = Mappings()
        self.memories: weakref.WeakValueDictionary[Any, Memory] = weakref.WeakValueDictionary()
        self._copies, self._bytes, self._pointers = copies, frozen_bytes, _MOST_POINTERS
        self._arena: Arena | None = None

    def arena(self) -> Arena:
        self._arena = self._arena or Arena()
        return self._arena

    def affords_bytes(self, size: int) -> bool:
        fits = size <= self._bytes and not self.is_live
        self._bytes -= size * fits
        return fits

    def affords_pointers(self, count: int) -> bool:
        fits = count < _LEAST_HUGE or count * self._copies <= self._pointers
        self._pointers -= count * self._copies * (fits and not self.is_live)
        return fits


class State:
    __slots__ = ("original",)

    original: Any

    def parts(self) -> Iterable[Part]:
        """The objects that it refers to."""
        return ()

    def build(self, copier: Any) -> Any:
        """Returns a copy. What may lead back to it is filled in through `copier.later`."""
        raise NotImplementedError

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        """Whether `value` is still as it was built, so that it could be built again."""
        return False

    def is_in_use(self) -> bool:
        """Whether something refers to a part of its copy that has no state of its own."""
        return False

    def has_changed(self) -> bool:
        """Whether the original is known to differ by now."""
        return False


def _same(these: Any, those: Any, version_of: Callable[[Any], Any] | None = None) -> bool:
    mapped = those if version_of is None else map(version_of, those)
    return len(these) == len(those) and all(map(operator.is_, these, mapped))


class Rebuilt(State):
    """An object that `make` builds from copies of its parts."""

    __slots__ = ("_make", "_parts")

    def __init__(self, original: Any, make: Callable[..., Any], *parts: Any) -> None:
        self.original, self._make, self._parts = original, make, parts

    def parts(self) -> Iterable[Part]:
        return (("", None, part) for part in self._parts)

    def build(self, copier: Any) -> Any:
        parts = copier.complete(self._parts)
        made = copier.version_of(self.original)  # a part may have led back here
        return self._make(*parts) if made is self.original else made


class Immutable(Rebuilt):
    """The same for one that does not look into its parts. It is kept if none of them is copied."""

    __slots__ = ()

    def build(self, copier: Any) -> Any:
        parts = [copier.shell(part) for part in self._parts]
        return self.original if _same(parts, self._parts) else self._make(*parts)

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        return True


class _OrderedSet(set[Any]):
    """A copy of a set that iterates as the original does, where an ordinary copy would not."""

    order: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        is_intact = len(self) == len(self.order) and self.issuperset(self.order)
        return iter(self.order) if is_intact else super().__iter__()

    def copy(self) -> Any:
        twin = _OrderedSet(self)
        twin.order = self.order
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


def _copy_of(container: Any) -> Any:
    twin = container if type(container) is tuple else container.copy()
    if type(twin) is set and not _same(twin, container):
        twin = _OrderedSet(twin)
        twin.order = list(container)
    return twin


class Flat(State):
    """A list, dict or set of numbers and strings."""

    __slots__ = ("_items",)

    def __init__(self, original: Any, budget: Budget) -> None:
        self.original, self._items = original, original if budget.is_live else _copy_of(original)

    def build(self, copier: Any) -> Any:
        return _copy_of(self._items)

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        items = self._items
        if isinstance(items, set):
            return value == items
        return _same(value, items) and (
            type(items) is list or _same(value.values(), items.values())
        )

    def has_changed(self) -> bool:
        if type(self._items) is dict:  # a new key is taken for a cache
            now = map(self.original.get, self._items)
            return not all(map(operator.is_, now, self._items.values()))
        return not self.describes(self.original, lambda part: part)


class Long(State):
    """A container whose items a worker copies only when it takes them out."""

    __slots__ = ("items", "is_huge", "is_eager", "was_read")

    def __init__(self, original: Any, budget: Budget, is_huge: bool) -> None:
        self.original, self.items = original, original if budget.is_live else _copy_of(original)
        self.is_huge, self.is_eager, self.was_read = is_huge, False, False

    def build(self, copier: Any) -> Any:
        self.was_read, items = True, self.items
        if self.is_eager:
            return Structure(items).build(copier)
        if self.is_huge:
            return (HugeDict if isinstance(items, dict) else Huge)(items, copier.record)
        return lazy(items, copier.record)


class Structure(State):
    """An object that is its attributes and, if it is a built-in container, its items."""

    __slots__ = ("_kind", "_base", "_names", "_keys", "_values", "_items")

    def __init__(self, original: Any) -> None:
        self.original, self._kind = original, type(original)
        self._base: Any = kinds.copyable_base(self._kind)
        self._names, self._values, self._keys, self._items = self._read(original)

    def _read(self, value: Any) -> tuple[Any, ...]:
        base, names, keys, items = self._base, {}, (), ()
        if self._kind is not base:
            names = dict(kinds.attributes_of(value))
        if base is defaultdict:
            names["default_factory"] = value.default_factory
        if issubclass(base, dict):
            pairs = dict(base.items(value)) if base is OrderedDict else dict(dict.items(value))
            keys, items = list(pairs), list(pairs.values())  # type: ignore[assignment]
        elif base is not object:
            items = list(base.__iter__(value))  # type: ignore[assignment]
        return list(names), list(names.values()), keys, items

    def parts(self) -> Iterable[Part]:
        for key, item in zip(self._keys or range(len(self._items)), self._items, strict=True):
            yield "[{!r}]", key, item
        for name, value in zip(self._names, self._values, strict=True):
            yield ".{}", name, value
        for key in self._keys:
            yield " (one of its keys)", None, key

    def build(self, copier: Any) -> Any:
        kind, base = self._kind, self._base
        if base is tuple:
            items = [copier.shell(item) for item in self._items]
            if not self._names and _same(items, self._items):
                return self.original
            clone = tuple.__new__(kind, items)
        else:
            clone = kind() if kind is base else kinds.blank(kind)
        if self._names:
            copier.later(self._fill_attributes, clone)
        if self._items and base is not tuple or base is deque:
            hashes = base is set or not ATOMS.issuperset(map(type, self._keys))
            copier.later(self._fill_items, clone, hashes)
        return clone

    def _fill_attributes(self, clone: Any, copier: Any) -> None:
        attributes = dict(zip(self._names, map(copier.shell, self._values), strict=True))
        for slot in kinds.slots_of(self._kind):
            if slot.__name__ in attributes:
                slot.__set__(clone, attributes.pop(slot.__name__))
        if self._base is defaultdict:
            clone.default_factory = attributes.pop("default_factory")
        if kinds.instance_dict(self.original) is self.original:  # the `self.__dict__ = self` idiom
            object.__setattr__(clone, "__dict__", clone)
        kinds.instance_dict(clone).update(attributes)

    def _fill_items(self, clone: Any, copier: Any) -> None:
        base, items = self._base, [*map(copier.shell, self._items)]
        if issubclass(base, dict):
            for key, item in zip(map(copier.key, self._keys), items, strict=True):
                base.__setitem__(clone, key, item)
        elif base is set:
            set.update(clone, map(copier.key, self._items))
        else:
            base.__init__(clone, items, *([self.original.maxlen] if base is deque else []))

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        names, values, keys, items = self._read(value)
        now, then = [*values, *keys, *items], [*self._values, *self._keys, *self._items]
        return type(value) is self._kind and names == self._names and _same(now, then, version_of)

    def has_changed(self) -> bool:
        names, values, keys, items = self._read(self.original)
        if not self._keys and not _same(items, self._items):
            return True
        now = dict(chain(zip(names, values, strict=True), zip(keys, items, strict=False)))
        then = chain(*map(zip, (self._names, self._keys), (self._values, self._items)))
        # What is new, or was None, is taken for a cache.
        return any(old is not None and now.get(key, MISSING) is not old for key, old in then)


def container_state(container: Any, budget: Budget) -> State | None:
    """For exactly a list, tuple, set, dict, defaultdict or OrderedDict."""
    kind, count = type(container), len(container)
    is_dict = issubclass(kind, dict)
    values = container.values() if is_dict else container
    has_plain_keys = kinds.is_flat(container) if is_dict or kind is set else True
    if not has_plain_keys:
        return Structure(container)
    is_small = count < 9 or kind is tuple
    if not (is_small or budget.affords_pointers(count * (1 if kind is list else 4))):
        return Long(container, budget, is_huge=True)
    if kind is set or (
        kinds.is_flat([*islice(values, 9)]) and (count < 9 or kinds.is_flat(values))
    ):
        if kind is not defaultdict:
            return None if kind is tuple else Flat(container, budget)
    elif count < 9:
        return Structure(container)
    return Long(container, budget, False) if is_heavy(values) else Structure(container)


def is_heavy(values: Any, most: float | None = None) -> bool:
    """Whether it would take long to copy these with all that they hold, judged by the first few."""
    weight = len(values) * max(1, 0, *map(_weight, islice(values, 3)))
    return weight > (_MOST_EAGER_OBJECTS if most is None else most)


def _weight(value: Any, depth: int = 5) -> int:
    """About how many small objects take as long to copy."""
    kind = type(value)
    if kind in ATOMS or not depth:
        return 0
    if kind.__module__.partition(".")[0] in ("numpy", "torch", "PIL"):
        with suppress(AttributeError, RuntimeError):
            is_image = hasattr(kind, "getpixel")
            return 2 + (4 * value.width * value.height if is_image else value.nbytes) // 4096
    held = value if kind in (list, tuple, dict) else kinds.instance_dict(value)
    items = held.values() if type(held) is dict else held if type(held) in (list, tuple) else ()
    first = [_weight(item, depth - 1) for item in islice(items, 2 if len(items) > 16 else 16)]
    return 1 + len(items) // 256 + sum(first) * len(items) // max(len(first), 1)
