"""The format of `state_dict()`. A state that a release has written must load in all later ones."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..settings import Settings
from .layout import Layout, as_counted, is_at_end, layout_of, move
from .position import Position, rank_and_world_size
from .progress import Progress
from .sampler import SamplerState
from .setup_warnings import unseeded_source_in

VERSION = 2
STRICT_ADVICE = "Pass strict=False to load_state_dict to start that epoch again instead."

_automatic = ContextVar("automatic", default=False)


class _Saved(NamedTuple):
    loader: dict[str, Any]
    layout: Layout | None  # None in version 1
    epochs_begun: int
    position: Position | None
    read_ahead: bool


@contextmanager
def automatic_resume() -> Iterator[None]:
    """Makes `strict=False` the default while a framework loads a state for the user."""
    token = _automatic.set(True)
    try:
        yield
    finally:
        _automatic.reset(token)


def _must_match(settings: Settings) -> dict[str, Any]:
    """The settings without which a saved position would mean something else, unless it is moved."""
    dataset, iterable = settings.dataset, settings.iterable
    return {
        "iterable": iterable,
        "dataset_length": len(dataset) if not iterable and hasattr(dataset, "__len__") else None,
        "batch_size": settings.batch_size,
        "drop_last": bool(settings.drop_last),
        "sampler": None if iterable else type(settings.sampler).__name__,
        "seed": settings.seed,
        "world_size": rank_and_world_size()[1],
        # Each worker of an iterable dataset reads a shard of its own.
        "num_workers": max(settings.num_workers, 1) if iterable else None,
    }


def save(settings: Settings, progress: Progress) -> dict[str, Any]:
    marks = {"read_ahead": True} if progress.is_read_ahead else {}
    progress = progress.as_handed_on or progress
    position = progress.position
    return {
        "version": VERSION,
        "loader": _must_match(settings),
        "layout": dict(vars(as_counted(layout_of(settings), position))),
        "epochs_begun": progress.epochs_begun,
        "position": None if position is None else copy.deepcopy(vars(position)),
        **marks,
    }


def load(settings: Settings, progress: Progress, state: object, strict: bool) -> None:
    """Makes the next epoch go on from `state`. If it raises, nothing has changed."""
    strict = strict and not _automatic.get()
    now, layout = _must_match(settings), layout_of(settings)
    try:
        saved = _read(state, list(now))
    except ValueError as error:
        if strict:
            raise
        warnings.warn(f"The loader ignores the state, since {error}.", stacklevel=3)
        return
    position, changes = saved.position, _changes(saved, now, layout)
    at_end = is_at_end(position, saved.layout) if position else saved.epochs_begun > 0
    misfits = _misfits(saved, layout, changes, strict) or _why_no_replay(settings, position)
    misfits = misfits or _why_not_for_other_ranks(position, now["world_size"], strict)
    if saved.read_ahead:
        misfits, at_end = "the __iter__ of its class had read ahead of the training loop", False
    if misfits and strict and not at_end:
        raise ValueError(f"the state does not fit this loader: {misfits}. {STRICT_ADVICE}")
    if position is None or at_end and (misfits or settings.shard):
        progress.restore(saved.epochs_begun, None)
    elif misfits:
        start_again(settings, progress, position, misfits)
    elif changes and saved.layout:
        progress.restore(saved.epochs_begun, _moved(position, saved.layout, layout))
    else:
        if saved.layout and saved.layout.rank != layout.rank:  # it is of another rank's indices
            position.last_checksum = None
        progress.restore(saved.epochs_begun, position)
    progress.strict, progress.refitted = strict, bool(changes or misfits)
    # A framework that resumes may call iter() before it sets the sampler's epoch, or twice.
    progress.starts_late = progress.saved is None and saved.position is not None


def fit_to_group(settings: Settings, progress: Progress) -> None:
    """Moves a sharded position that was loaded before the process group was made."""
    if progress.saved and (old := as_counted(new := layout_of(settings), progress.saved)) != new:
        progress.saved = _moved(progress.saved, old, new)


def _moved(position: Position, old: Layout, new: Layout) -> Position | None:
    """Returns the position in the new layout, or None if `drop_last` leaves no step."""
    position = move(position, old, new)
    return None if new.kind == "shard" and position.delivered == new.steps() else position


def start_again(settings: Settings, progress: Progress, position: Position, why: str) -> None:
    """Gives up a saved position for the start of its epoch."""
    warnings.warn(
        f"The loader cannot resume exactly, and starts epoch {position.epoch} again: {why}",
        stacklevel=4,
    )
    SamplerState(settings.index_sampler, None).set_epoch(position.sampler_epoch)
    progress.restore(position.epoch, None)


def _read(state: object, names: list[str]) -> _Saved:
    """Reads a state of any version. Version 1 lacks `layout`, and the fields that have defaults."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(
            "this is not the state_dict() of a threadloader.DataLoader: it has no version"
        )
    if state["version"] not in (1, VERSION):
        raise ValueError(
            f"the state has format version {state['version']!r}, and this release of threadloader "
            f"reads up to version {VERSION}; upgrade threadloader"
        )
    try:
        return _Saved(
            {name: state["loader"][name] for name in names},
            None if state["version"] == 1 else Layout(**state["layout"]),
            int(state["epochs_begun"]),
            state["position"] and _position(state["position"]),
            bool(state.get("read_ahead")),
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None


def _position(fields: Mapping[str, Any]) -> Position:
    """Older states have a `first_checksum`, which decided nothing."""
    kept = {name: value for name, value in fields.items() if name != "first_checksum"}
    return Position(**copy.deepcopy(kept))


def _changes(saved: _Saved, now: dict[str, Any], layout: Layout) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs."""
    pairs = {name: (saved.loader[name], value) for name, value in now.items()}
    if saved.layout:
        for name, value in vars(layout).items():
            # Some samplers have another length in each epoch.
            if name not in ("in_order", "rank") and (name != "length" or layout.is_global):
                pairs[f"the sampler's {name}"] = getattr(saved.layout, name), value
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _misfits(saved: _Saved, new: Layout, changes: dict[str, tuple[Any, Any]], strict: bool) -> str:
    """Says what keeps the loader from giving exactly the remaining samples."""
    old, position = saved.layout, saved.position
    allowed = _may_change(old, new) if old else set()
    misfits = {
        name.removeprefix("the sampler's "): f"{name} was {before!r} and is {after!r}"
        for name, (before, after) in reversed(changes.items())
        if name not in allowed
    }
    if old and position and old.ranks > 1 and not old.in_order:
        is_own = (position.rank, old.rank) == (rank_and_world_size()[0], new.rank)
        # Without `strict`, every rank must come to the same decision, the one that saved it too.
        if changes or not (strict and is_own):
            misfits["in_order"] = "with in_order=False, a state does not tell what other ranks had"
    return "; ".join(reversed(misfits.values()))


def _why_no_replay(settings: Settings, position: Position | None) -> str:
    """Says what keeps a replay from finding the delivered samples again."""
    streams = position.streams if position and settings.iterable else []
    begun = [each for each in streams if each.get("batches") and not each.get("ended")]
    replays = any(not {"dataset", "iterator"} & each.keys() for each in begun)
    if replays and (remedy := unseeded_source_in(settings.dataset)):
        name = type(settings.dataset).__qualname__
        return f"{name} draws from a random source of its own. {remedy.removesuffix('.')}"
    return ""


def _why_not_for_other_ranks(position: Position | None, ranks: int, strict: bool) -> str:
    """Without `strict`, every rank must come to the same decision, the one that saved it too."""
    if position is None or ranks == 1 or (strict and position.rank == rank_and_world_size()[0]):
        return ""
    if any(each.get("has_drawn") for each in position.streams):
        return "the stream draws random numbers, which another rank can repeat only with seed="
    return ""


def _may_change(old: Layout, new: Layout) -> set[str]:
    """The settings whose change `move` makes up for."""
    kinds, names = {old.kind, new.kind}, set[str]()
    if kinds & {"batches", "stream"}:
        return names
    if kinds == {"shard"} or (old.batch_size is None) == (new.batch_size is None):
        names |= {"batch_size", "the sampler's batch_size"}
    if kinds in ({"shard"}, {"distributed"}, {"distributed", "plain"}):
        names |= {"world_size", "sampler"}
        names |= {f"the sampler's {name}" for name in ("kind", "ranks", "seed", "pads", "spreads")}
    return names
