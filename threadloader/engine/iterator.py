"""The iterator. It starts an epoch with exactly the random draws that torch's own would make."""

import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.autograd import profiler
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from ..fetch.base import Fetcher
from ..fetch.epoch_counters import Baseline
from ..fetch.records import Epoch
from ..fetch.route import Route, choose_route
from ..fetch.samples import SampleFetcher
from ..fetch.stream import StreamFetcher, state_between_epochs
from ..fetch.whole_batch import BatchFetcher
from ..isolation.generators import keeping_global_states
from ..isolation.streams import derive_seed
from ..order.agreement import require_agreement, settle_last_pass, shares_one_order
from ..order.order import Order, draw_base_seed
from ..order.position import Position, rank_and_world_size
from ..order.progress import SeedRanks
from ..order.sampler import rank_of
from ..order.setup_warnings import warn_of_setup
from ..order.sharded_order import ShardedOrder, shard_sampler_of
from ..order.state import STRICT_ADVICE, fit_to_group, start_again
from ..patching.registry import require_patches_for
from ..settings import Settings
from .history import EpochControl
from .prefetcher import END, Prefetcher
from .workers import WorkerGroup


class ThreadIterator(_BaseDataLoaderIter):
    """What iter(loader) returns. No worker refers to it, so dropping it ends the threads."""

    _workers = ()  # torch's processes. ultralytics shuts down only an iterator that has the name.

    def __init__(
        self,
        loader: DataLoader[Any],
        control: EpochControl | None = None,
        view: Callable[[Any], Any] = lambda loader: loader,
    ) -> None:
        """`view` returns what to read in the place of the loader, as each epoch starts."""
        self._view, given, loader = view, loader, view(loader)
        loader.check_worker_number_rationality()
        if loader.num_workers == 0 and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if loader.num_workers > 0 and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._control = control or EpochControl()
        self._history = self._control.history
        self._group: WorkerGroup | None = None
        self._prefetcher: Prefetcher | None = None
        self._closed = False
        self._history.iterators.add(self)  # first, so that close() finds it after a Ctrl-C
        self._reset(given, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Starts an epoch. torch calls this again for each later epoch of persistent workers."""
        loader = self._view(loader)
        if self._group is None or self._group.pool.stopped or self._group.pool.is_forked_copy:
            self._group, self._prefetcher, first_iter = None, None, True
        self._closed = False
        settings = Settings.of(loader)
        require_patches_for(settings)
        if shares_one_order(settings, self._control.seed_ranks):
            settle_last_pass(settings, self._history)
            require_agreement(settings, self._history)
        if self._history.saved and self._history.saved.ranks:
            fit_to_group(settings, self._history)
        resumes = self._history.saved is not None
        self._history.counters.start_wait(is_first=True)
        try:
            if self._prefetcher is not None:
                self._prefetcher.drain()
            self.resumed_at_end = False
            if not (resumes and self._resume(loader, settings, first_iter)):
                self._prefetcher = self._start_epoch(loader, settings, first_iter or resumes)
        except BaseException:
            self.close()
            raise
        finally:
            self._history.counters.end_wait()

    def _resume(self, loader: DataLoader[Any], settings: Settings, first: bool) -> bool:
        """Starts at the saved position. False if that fails and `strict=False` lets it."""
        saved, strict = self._history.saved, self._history.strict
        assert saved is not None
        try:
            # A resumed run has restored the program's generators to the middle of the epoch.
            with keeping_global_states():
                self._prefetcher = self._start_epoch(loader, settings, first)
            if saved.streams:
                self._prefetcher.confirm_start()
        except Exception as error:
            if strict:
                error.add_note(f"Raised while resuming. {STRICT_ADVICE}")
                raise
            self._stop_workers()
            self._group = self._prefetcher = None
            start_again(settings, self._history, saved, str(error))
            return False
        # Under shard=True a rank may have nothing left while the others do.
        self.resumed_at_end = saved.order_key is None and self._prefetcher.is_empty()
        return True

    def _start_epoch(self, loader: DataLoader[Any], settings: Settings, first: bool) -> Prefetcher:
        """Sets up the order, the route and the workers, and submits the first jobs."""
        rank, _ = rank_and_world_size()
        if self._group and (self._history.saved or self._group.is_stale()):
            self._stop_workers()
            self._group = None
        route = self._group.route if self._group else choose_route(settings)
        ranks = self._control.seed_ranks or _seed_ranks(settings, rank)
        order = self._new_order(settings, rank, ranks.order, first)
        warn_of_setup(settings, order, self._history)
        self._start_sampler(loader, settings, order, first)
        epoch = self._seed_epoch(settings, route, order.position, ranks.samples)
        group = self._workers_for(epoch, route, order.position)
        self._announce = getattr(settings.index_sampler, "announce_batch", None)
        self._skips = settings.on_error == "skip"
        kind: type[Fetcher] = BatchFetcher if route.makes_whole_batches else SampleFetcher
        fetcher = (StreamFetcher if settings.iterable else kind)(epoch, group.route)
        self._order, prefetcher = order, Prefetcher(fetcher, order, group, self._history.counters)
        prefetcher.start(self._history.pacer_for(len(group.workers) * settings.prefetch_per_worker))
        self._history.begin(order)
        return prefetcher

    def _new_order(self, settings: Settings, rank: int, seed_rank: int, first: bool) -> Order:
        if not settings.shard:
            return Order(settings, self._first_position(rank, first), seed_rank)
        sampler = shard_sampler_of(settings)
        if sampler.epoch_was_set:
            # Lightning's Fabric counts from 0 again in a resumed run.
            last, was_resumed = self._history.position, self._history.strict is not None
            undoes_peek = last and last.epoch == sampler.epoch and last.is_peek
            self._history.set_next_epoch(sampler.epoch, was_resumed and not undoes_peek)
        position = self._first_position(rank, first)
        sampler.epoch, sampler.epoch_was_set = position.epoch, False
        return ShardedOrder(settings, position)

    def _first_position(self, rank: int, first: bool) -> Position:
        if saved := self._history.saved:
            return saved.resumed_on(rank)
        reuses = 0 if first else self._order.position.reuses + 1
        return Position(self._history.epochs_begun, rank, reuses=reuses)

    def _start_sampler(
        self, loader: DataLoader[Any], settings: Settings, order: Order, first: bool
    ) -> None:
        """Starts the sampler, at its beginning or at the saved position."""
        with order.drawing():
            if saved := self._history.saved:
                self._run_torchs_start(loader, settings, first, lambda: None)
                order.resume(saved)
                self._base_seed = saved.base_seed
            else:
                pipe_seed = self._run_torchs_start(loader, settings, first, order.record_start)
                order.position.pipe_seed = pipe_seed
                order.start(self._sampler_iter, self._control.batches_to_skip)

    def _run_torchs_start(
        self, loader: DataLoader[Any], settings: Settings, first: bool, record: Callable[[], None]
    ) -> int | None:
        """Runs torch's own code for the start of an epoch, and returns its seed for DataPipes.

        `record` is called just before the iter(sampler) whose indices the epoch uses.
        """
        if first and settings.threaded and not settings.seeded:
            super().__init__(loader)  # with workers, torch calls iter(sampler) twice at first
            pipe_seed = self._shared_seed
            record()
            super()._reset(loader, first)
            return pipe_seed
        record()
        if first:
            super().__init__(loader)
        else:
            super()._reset(loader, first)
            if settings.seeded:  # the order must not depend on persistent_workers
                draw_base_seed(settings.generator)
        return self._shared_seed

    def _seed_epoch(self, settings: Settings, route: Route, position: Position, rank: int) -> Epoch:
        """Decides the seeds of the workers and the samples, and returns what the fetcher needs."""
        position.base_seed = int(self._base_seed)
        if settings.seed is not None:
            position.base_seed = derive_seed(settings.seed, position.epoch, rank)
        key = derive_seed(position.base_seed, 0 if settings.seeded else position.reuses, rank)
        if settings.seed is not None and settings.shard:
            key = derive_seed(settings.seed, position.epoch, "shard")
        delivery = self._history.delivery_for(settings, self._pin_memory)
        streams = list(position.streams) if self._history.saved else []
        ranks, cache = (self._rank, self._world_size), self._history.cache_for(settings, route)
        baseline = self._baseline_for(settings, position) if settings.iterable else None
        return Epoch(settings, key, delivery, position.pipe_seed, *ranks, streams, cache, baseline)

    def _baseline_for(self, settings: Settings, position: Position) -> Baseline:
        """The stream's integers when its workers copied it, or without workers at its first use."""
        history = self._history
        has_new_copies = settings.threaded and (history.saved or not position.reuses)
        if history.stream_baseline is None or has_new_copies:
            history.stream_baseline = Baseline.of(settings.dataset)
        passes = position.reuses if settings.threaded else position.epoch
        return history.stream_baseline._replace(passes=passes)

    def _workers_for(self, epoch: Epoch, route: Route, position: Position) -> WorkerGroup:
        """Reuses persistent workers, and otherwise makes new ones."""
        settings, resumes, is_new = epoch.settings, self._history.saved, self._group is None
        if self._group is None:
            seed = position.base_seed
            if position.reuses and not (resumes or settings.seeded):  # or it would repeat its draws
                seed = derive_seed(seed, position.reuses) >> 1
            self._group = WorkerGroup(
                settings, route.for_workers(settings), seed, self._history.layout
            )
            self._group.pool.close_with(self)
        if settings.iterable and not resumes:
            used = not is_new or not settings.threaded  # otherwise each has a fresh copy
            position.streams = [
                state_between_epochs(each, epoch) if used else {} for each in self._group.workers
            ]
        return self._group

    def __next__(self) -> Any:
        try:
            # torch's adds a profiler range, which costs a tenth of a small batch's time even when
            # unused, and a warning about a stream's length.
            if profiler._is_profiler_enabled or self._IterableDataset_len_called is not None:
                return super().__next__()
            batch = self._next_data()
            self._num_yielded += 1
            return batch
        except BaseException as error:
            # A `for` loop that the error ends must drop the iterator, and so end its threads,
            # even while someone keeps the traceback.
            del self
            _clear_iterator_frames(error)
            raise

    def _next_data(self) -> Any:
        if self._closed:
            raise RuntimeError("the loader was closed during this epoch")
        if self._prefetcher is None or self._group is None:
            raise StopIteration
        self._history.counters.start_wait()
        try:
            batch = self._prefetcher.next()
        except BaseException:
            if not self._persistent_workers:
                self._group.pool.end_threads_when_idle()
            raise
        finally:
            self._history.counters.end_wait()
        if batch is END:
            self._prefetcher = None
            if not self._persistent_workers:
                self._stop_workers()
            raise StopIteration
        self._history.watch_the_gil(len(self._group.workers))
        if self._announce:  # the sampler has a message for the loop that goes with each batch
            if self._skips:
                self._prefetcher.is_empty()  # which passes over the batches that are dropped next
            self._announce(self._order.recent[-1])
        return batch

    def close(self) -> None:
        self._closed |= self._prefetcher is not None
        self._prefetcher = None
        self._stop_workers()

    _shutdown_workers = close  # torch's name, which people call to end persistent workers

    def _stop_workers(self) -> None:
        if self._group is not None:
            self._group.close()


class DeferredEpoch(Iterator[Any]):
    """An epoch that starts at its first next(). A framework that resumes calls iter() before it
    has set the sampler's epoch, and may drop the iterator unused."""

    def __init__(self, begin: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._begin, self._sampler = begin, sampler
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        try:
            return next(self._batches)
        finally:
            del self  # or a kept traceback would keep the threads

    def __len__(self) -> int:
        return len(self._sampler)


def _seed_ranks(settings: Settings, global_rank: int) -> SeedRanks:
    """Ranks that a sampler gives the same share get the same draws.

    Without a rank of the sampler's or `seed=`, the program's own seeds decide, as in torch.
    """
    rank = rank_of(settings.index_sampler)
    if rank is None:
        rank = global_rank if settings.seeded else 0
    return SeedRanks(rank, rank)


def _clear_iterator_frames(error: BaseException) -> None:
    holders = _BaseDataLoaderIter.__next__.__code__, ThreadIterator._next_data.__code__
    for frame, _ in islice(traceback.walk_tb(error.__traceback__), 3):
        if frame.f_code in holders:
            frame.clear()
