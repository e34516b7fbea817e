"""The iterator. It starts an epoch with exactly the draws that torch's own would make."""

import sys
import traceback
import weakref
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.autograd import profiler
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..isolation.generators import keeping_global_states
from ..isolation.random_patches import patch_random_functions
from ..isolation.streams import Streams, derive_seed
from ..routes.base import Epoch
from ..routes.choice import choose
from ..routes.stream import state_between_epochs
from .crew import Crew
from .feed import END, Feed
from .meter import Meter
from .order import Order, draw_base_seed
from .position import Position
from .ranks import rank_and_world_size
from .skipping import Skipper

if TYPE_CHECKING:
    from .history import History


class ThreadIterator(_BaseDataLoaderIter):
    """No worker holds a reference to it, so dropping it ends the threads."""

    def __init__(self, loader: Any, history: "History") -> None:
        if loader.num_workers == 0 and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if loader.num_workers > 0 and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._history = history
        self._crew: Crew | None = None
        self._feed: Feed | None = None
        self._closed = False
        self._reset(loader, first_iter=True)

    @property
    def is_reusable(self) -> bool:
        return self._crew is not None and not (self._crew.pool.stopped or self._crew.pool.inherited)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._meter = Meter(self._history.tally)
        try:
            if self._feed is not None:
                self._feed.drain()
            saved = self._history.saved
            # A resumed run has restored the program's streams to the middle of the epoch.
            with keeping_global_states() if saved else nullcontext():
                self._begin(loader, first_iter, saved)
            assert self._feed is not None
            self.resumed_at_end = saved is not None and self._feed.is_empty()
        except BaseException:
            self.close()
            raise
        finally:
            self._meter.leave()

    def _begin(self, loader: Any, first: bool, saved: Position | None) -> None:
        choice, history = choose(loader), self._history
        rank, world_size = rank_and_world_size()
        position = self._position_for(rank, saved, first)
        order = self._order = self._draw_order(loader, position, first, saved)
        _, draw_rank = loader._seed_ranks or (rank, rank)
        epoch = Epoch(
            key=derive_seed(
                position.base_seed, 0 if loader.seed is not None else position.reuses, draw_rank
            ),
            seeded=loader.seed is not None,
            skips=loader.on_error == "skip",
            batched=self._auto_collation,
            drop_last=self._drop_last,
            threaded=loader.num_workers > 0,
            delivery=history.delivery_for(loader, self._pin_memory),
            pipe_seed=position.pipe_seed,
            rank=self._rank,
            world_size=self._world_size,
            streams=list(position.streams) if saved else None,
        )
        route = choice.make(epoch)
        if self._crew is None or saved or not self._crew.suits(choice, route.runs_user_code):
            self._stop_workers()
            self._crew = Crew(loader, choice, route.runs_user_code, position.base_seed)
            self._finalizer = weakref.finalize(self, self._crew.pool.close)
            self._finalizer.atexit = False  # engine/shutdown.py is more thorough
        if isinstance(loader.dataset, IterableDataset) and not saved:
            used = position.reuses or not epoch.threaded  # or each has a fresh copy
            position.streams = [state_between_epochs(w) if used else {} for w in self._crew.workers]
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        paced, workers = epoch.threaded and route.may_hold_gil and has_gil, len(self._crew.workers)
        self._pacer = history.pacer_for(workers, workers * loader.prefetch_factor if paced else 0)
        self._crew.pool.set_pace(self._pacer.pace if self._pacer else workers)
        resumed = bool(saved and (saved.delivered or saved.also_delivered))
        skipper = Skipper(history.tally.skipped, world_size > 1, resumed)
        self._feed = Feed(loader, epoch, route, order, self._crew, self._meter, skipper)
        self._feed.start()
        history.begin(order)

    def _position_for(self, rank: int, saved: Position | None, first: bool) -> Position:
        if saved is None:
            reuses = 0 if first else self._order.position.reuses + 1
            return Position(self._history.epochs_begun, rank, reuses=reuses)
        streams = saved.streams
        if rank != saved.rank:  # as under Lightning, which saves the first rank's state alone
            streams = [{"batches": each.get("batches", 0)} for each in streams]
        return replace(
            saved, rank=rank, also_delivered=list(saved.also_delivered), streams=list(streams)
        )

    def _draw_order(
        self, loader: Any, position: Position, first: bool, saved: Position | None
    ) -> Order:
        seeded, streams = loader.seed is not None, None
        order_rank, draw_rank = loader._seed_ranks or (position.rank, position.rank)
        if seeded:
            patch_random_functions()
            streams = Streams(derive_seed(loader.seed, position.epoch, order_rank, "order"))
        order = Order(loader._index_sampler, loader.generator, position, streams)
        # With workers, torch calls iter(sampler) twice in an iterator's first epoch.
        twice = first and loader.num_workers > 0 and not seeded
        with order.drawing():
            if twice:
                super().__init__(loader)
            pipe_seed = self._shared_seed if twice else None
            if not saved:
                order.note_start()
            if first and not twice:
                super().__init__(loader)
            else:
                super()._reset(loader, first)
                if seeded:
                    draw_base_seed(loader.generator)
            if saved:
                order.resume(saved)
                self._base_seed = saved.base_seed
            else:
                inline_stream = not loader.num_workers and isinstance(
                    loader.dataset, IterableDataset
                )
                order.start(self._sampler_iter, keeps_all_random=inline_stream)
                order.pass_over(loader._batches_to_skip)
                position.base_seed_drawn_late = seeded or not loader.num_workers
                position.pipe_seed = pipe_seed if twice else self._shared_seed
        position.base_seed = int(self._base_seed)
        if seeded:
            position.base_seed = derive_seed(loader.seed, position.epoch, draw_rank)
        return order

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
            _forget_iterator(error)
            raise

    def _next_data(self) -> Any:
        if self._closed:
            raise RuntimeError("the loader was closed during this epoch")
        if self._feed is None or self._crew is None:
            raise StopIteration
        self._meter.enter()
        try:
            batch = self._feed.next()
        except BaseException:
            if not self._persistent_workers:
                self._crew.pool.rest()
            raise
        finally:
            self._meter.leave()
        if batch is END:
            self._feed = None
            if not self._persistent_workers:
                self._stop_workers()
            raise StopIteration
        if self._pacer and not self._order.exhausted:
            self._crew.pool.set_pace(self._meter.consult(self._pacer))
        return batch

    def close(self) -> None:
        self._closed |= self._feed is not None
        self._feed = None
        self._stop_workers()

    _shutdown_workers = close  # torch's name, which people call to end persistent workers

    def _stop_workers(self) -> None:
        if self._crew is not None:
            self._finalizer()


def _forget_iterator(error: BaseException) -> None:
    holders = _BaseDataLoaderIter.__next__.__code__, ThreadIterator._next_data.__code__
    for frame, _ in islice(traceback.walk_tb(error.__traceback__), 3):
        if frame.f_code in holders:
            frame.clear()
