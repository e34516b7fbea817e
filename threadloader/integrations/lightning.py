"""Keeps Lightning's counts, checkpoints, metrics and predictions in step with a loader."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from torch.utils._pytree import tree_leaves

from ..engine.history import History
from ..engine.iterator import DeferredEpoch
from ..loader import DataLoader
from ..order.state import automatic_resume
from ..patching import Loss, When, divert, patch
from ..settings import Settings
from .takeover import options_and_control

_ATTRIBUTES = (
    "_combined_loader",
    "_combined_loader_states_to_load",
    "epoch_progress",
    "epoch_loop",
)
_NAMES = (
    "_FitLoop.restarting",
    *(f"_FitLoop.__init__:{name}" for name in _ATTRIBUTES),
    "_TrainingEpochLoop.__init__:batch_progress",
    "CombinedLoader.flattened",
    "CombinedLoader.limits",
)
_FETCHER_NAMES = (
    "_DataFetcher.__next__:length",
    "_DataFetcher.__iter__:iterator",
    "_PrefetchDataFetcher.__iter__:prefetch_batches",
    "_PrefetchDataFetcher.__next__:batches",
    "CombinedLoader.__iter__:_iterator",
)
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _in_both(module: str, changes: Sequence[str], **declaration: Any) -> Any:
    """Declares a patch for Lightning under each of its names."""

    def declare(apply: Callable[[Any], None]) -> None:
        for package in _PACKAGES:
            patch(f"{package}.{module}", When.LOADER, changes, **declaration)(apply)

    return declare


@_in_both(
    "loops.fit_loop",
    ["_FitLoop._load_combined_loader_states"],
    needs=_NAMES,
    without="a resumed fit could repeat an epoch's draws",
    matters_to=lambda settings: settings.seeded or settings.shard,
)
def _patch_resuming(module: Any) -> None:
    """It ignores a state that was saved between epochs, cannot pass `strict=False`, and ends an
    epoch by its own count of batches, which another batch size or other ranks make wrong."""
    loop = module._FitLoop
    loop._load_combined_loader_states = _patched(loop._load_combined_loader_states)


def _patched(load: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(load)
    def load_states(loop: Any) -> None:
        if loop._combined_loader is None:
            return load(loop)
        states, loaders = loop._combined_loader_states_to_load, loop._combined_loader.flattened
        stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
        all_ours = stateful and all(isinstance(each, DataLoader) for each in stateful)
        if all_ours and loop.restarting and len(states) not in (0, len(stateful)):
            warnings.warn(
                "The checkpoint has another number of loaders; ignoring their states.", stacklevel=1
            )
            states = loop._combined_loader_states_to_load = []
        with automatic_resume():
            load(loop)
        if not loop.restarting:
            _count_epochs(loop, dict(zip(map(id, stateful), states, strict=False)))
        elif states and all_ours and len(loaders) == 1:
            _count_batches(loop, loaders[0])

    return load_states


def _count_epochs(loop: Any, states: dict[int, Any]) -> None:
    epoch = loop.epoch_progress.current.processed
    for loader in loop._combined_loader.flattened:
        if isinstance(loader, DataLoader):
            settings, history = Settings.of(loader), loader._epoch_control.history
            if settings.seeded or settings.shard:
                begun = states.get(id(loader), {}).get("epochs_begun", 0)
                history.set_next_epoch(max(epoch, begun), forward_only=True)
                # Its next iter() comes before it sets the sampler's epoch, and may come twice.
                history.starts_late = epoch > 0


def _count_batches(loop: Any, loader: DataLoader[Any]) -> None:
    """Sets Lightning's count within the epoch to the loader's, if that has changed."""
    progress, history = loop.epoch_loop.batch_progress, loader._epoch_control.history
    saved, (limit,) = history.saved, loop._combined_loader.limits
    count = limit if progress.is_last_batch else min(saved.delivered if saved else 0, limit - 1)
    if history.refitted and progress.current.ready and math.isfinite(count):
        shift = count - progress.current.ready
        for name, value in list(vars(progress.current).items()):
            setattr(progress.current, name, value + shift)


@_in_both(
    "loops.fetchers",
    ["_DataFetcher.__next__", "_PrefetchDataFetcher.__iter__", "_PrefetchDataFetcher.__next__"],
    needs=_FETCHER_NAMES,
    without="a fit that resumes a stream would leave out one batch",
    matters_to=lambda settings: settings.iterable,
)
def _patch_read_ahead(module: Any) -> None:
    """They hold one batch of a stream back, which the state must not count."""
    base, kind = module._DataFetcher, module._PrefetchDataFetcher
    fetch, start, hand_on = base.__next__, kind.__iter__, kind.__next__

    def fetch_ahead(fetcher: Any) -> Any:
        histories = _histories_read_ahead_by(fetcher)
        before = [history.as_of_now() for history in histories]
        try:
            return fetch(fetcher)
        finally:
            for history, earlier in zip(histories, before, strict=True):
                history.as_handed_on = None if fetcher.done else earlier

    def fill(fetcher: Any) -> None:
        if _histories_read_ahead_by(fetcher) and not (fetcher.batches or fetcher.done):
            with suppress(StopIteration):
                fetcher.batches.append(fetch_ahead(fetcher))

    def start_unless_deferred(fetcher: Any) -> Any:
        if not (fetcher.prefetch_batches and _ours_in(fetcher)):
            return start(fetcher)
        base.__iter__(fetcher)
        iterators = fetcher.iterator._iterator.iterators
        if not any(isinstance(each, DeferredEpoch) for each in iterators):
            fill(fetcher)
        return fetcher

    def fill_and_hand_on(fetcher: Any) -> Any:
        fill(fetcher)
        return hand_on(fetcher)

    base.__next__ = fetch_ahead
    kind.__iter__, kind.__next__ = start_unless_deferred, fill_and_hand_on


def _ours_in(fetcher: Any) -> list[DataLoader[Any]]:
    loaders = fetcher.combined_loader.flattened
    return [each for each in loaders if isinstance(each, DataLoader)]


def _histories_read_ahead_by(fetcher: Any) -> list[History]:
    reads_ahead = fetcher.length is None and vars(fetcher).get("prefetch_batches")
    return [each._epoch_control.history for each in _ours_in(fetcher)] if reads_ahead else []


@_in_both(
    "trainer.connectors.logger_connector.result",
    ["_ResultMetric.compute"],
    needs=["_ResultMetric.compute:cumulated_batch_size"],
    without="a mean would be too high where ranks have had unequal shares",
    matters_to=lambda settings: settings.shard or settings.on_error == "skip",
)
def _patch_means(module: Any) -> None:
    """It averages the ranks' counts of samples as integers. The fix holds for every loader."""
    compute = module._ResultMetric.compute

    @wraps(compute)
    def compute_exactly(metric: Any) -> Any:
        if (count := getattr(metric, "cumulated_batch_size", None)) is None:
            return compute(metric)
        metric.cumulated_batch_size = count.to(metric.value.dtype)
        try:
            return compute(metric)
        finally:
            metric.cumulated_batch_size = count

    module._ResultMetric.compute = compute_exactly


@_in_both(
    "loops.prediction_loop",
    ["_PredictionLoop._store_data_for_prediction_writer"],
    needs=["_PredictionLoop._store_data_for_prediction_writer:_combined_loader"],
    without="batch_indices would be wrong",
    matters_to=lambda settings: settings.on_error == "skip",
)
def _patch_predictions(module: Any) -> None:
    """It labels a batch with the indices of skipped samples too."""
    store = module._PredictionLoop._store_data_for_prediction_writer

    @wraps(store)
    def store_delivered(loop: Any, batch_idx: int, dataloader_idx: int) -> Any:
        loader = loop._combined_loader.flattened[dataloader_idx]
        seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)
        _, control = options_and_control(loader)
        if seen and control and (order := control.history.order):
            is_held_back = any(each[2] == dataloader_idx for each in loop._data_fetcher.batches)
            batch = order.recent[-1 - is_held_back]
            seen[batch_idx] = [i for at, i in enumerate(batch.indices) if at not in batch.skipped]
        return store(loop, batch_idx, dataloader_idx)

    module._PredictionLoop._store_data_for_prediction_writer = store_delivered


@_in_both("trainer.connectors.data_connector", ["_process_dataloader"], loss=Loss.SPEED)
def _patch_rebuilding(module: Any) -> None:
    """The loader that it rebuilds or reloads takes over the cache."""

    def process(trainer: Any, function: Any, stage: Any, dataloader: Any) -> Any:
        result = original(trainer, function, stage, dataloader)
        if _bound_of(dataloader) and _bound_of(result):
            if not dataloader._epoch_control.history.cache.used:
                dataloader._share_cache_of(_predecessor(trainer, stage, dataloader))
            result._share_cache_of(dataloader)
        return result

    divert(module._process_dataloader, lambda: process)
    original = module._process_dataloader.__wrapped__


def _bound_of(loader: Any) -> int | None:
    return Settings.of(loader).cache if isinstance(loader, DataLoader) else None


def _predecessor(trainer: Any, stage: Any, loader: Any) -> Any:
    """The loader that this one is about to replace, or else itself."""
    prefix = stage.dataloader_prefix
    name = "train_dataloader" if prefix == "train" else f"{prefix}_dataloaders"
    earlier = tree_leaves(getattr(trainer, name, None))
    for each in earlier:
        if _bound_of(each) == _bound_of(loader) and (
            len(earlier) == 1 or each.dataset is loader.dataset
        ):
            return each
    return loader
