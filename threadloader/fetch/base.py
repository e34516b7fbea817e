"""What the three fetchers have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..batches.staging import Staging, is_plain_stack
from ..images import hooks, kernel
from ..images.local import DECODE_SECONDS, RAN, SAMPLES, SECONDS, caching, local, reporting
from .records import Epoch, Failure, Loaded, Request
from .route import Route
from .worker import Worker


class Work(NamedTuple):
    """How to make one batch."""

    load: Callable[[Worker, Any], Loaded]  # takes the worker, and what `Fetcher.open` gave it
    runs_inline: bool = False  # so small that the training thread makes it in the worker's place


class Fetcher:
    """Makes the batches of one epoch."""

    def __init__(self, epoch: Epoch, route: Route) -> None:
        self.epoch, self.settings, self.route = epoch, epoch.settings, route
        self.catalog = route.catalog

    def begin(self, worker: Worker) -> None:
        worker.begin(self.epoch, self.open)

    def open(self, worker: Worker) -> object:
        """Runs on each worker as the epoch starts."""
        return None

    def work(self, request: Request) -> Work:
        """Plans one batch, on the training thread."""
        raise NotImplementedError

    def _deferring(
        self, load: Callable[[Staging | None], Loaded], worker: Worker, count: int, staging: Staging
    ) -> Loaded:
        """Runs the dataset's own code for `count` samples, with the kernel doing Pillow's work."""
        settings, defers, progress = self.settings, self.route.defers_images, kernel.progress()
        cache = self.epoch.cache if defers else None
        before, outer = progress[:], local.empty
        has_rows = count and settings.batched and is_plain_stack(settings.collate_fn)
        try:
            worker.rows.begin(count, staging.stack if has_rows else None)
            local.empty = worker.rows.empty
            with reporting() as report, caching(cache), hooks.deferred_images(defers):
                # Without workers a batch may share the dataset's memory, as torch's does.
                loaded = load(staging if settings.threaded else None)
                hooks.finish(loaded.batch)
        finally:
            local.empty = outer
            worker.rows.end()
        spent = progress.since(before)
        loaded.images, loaded.kernel_seconds = report, sum(spent.values())
        loaded.fastest_sample = worker.fastest_sample
        report.update((RAN, name) for name in progress.take_operations())
        seconds = sum(loaded.seconds.values())
        report.update({SAMPLES: loaded.size, SECONDS: seconds, DECODE_SECONDS: spent["decode"]})
        return loaded

    def _may_skip(self, error: Exception) -> bool:
        """Whether `on_error="skip"` covers it. Running out of memory is not a sample's fault."""
        return self.settings.on_error == "skip" and not isinstance(error, MemoryError)

    def skip_or_raise(self, offset: int, index: Any, error: Exception) -> Failure:
        if not self._may_skip(error):
            raise error
        return Failure(offset, index, self.catalog.path_of(index), error)
