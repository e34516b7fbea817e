"""The interface of a route."""

from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from ..batches.staging import Staging
from ..engine.jobs import Part
from ..images import hooks, kernel
from ..images.local import DECODE_SECONDS, SAMPLES, SECONDS, allocating, caching, reporting
from ..images.memory import SampleMemory
from .catalog import Catalog
from .records import Epoch, Failure, Loaded, Request
from .worker import Worker


class Work(NamedTuple):
    """How to make one batch: workers run `parts`, and the training thread joins their results."""

    parts: list[Part]
    finish: Callable[[list[Any]], Loaded] = lambda results: results[0]
    runs_inline: bool = False  # so small that the training thread runs the parts itself


class Route:
    """One way to make batches. A new instance serves each epoch."""

    runs_user_code = True  # False: the workers get no copy of the dataset, and nothing is patched
    may_hold_gil = True  # False disables pacing: this route releases the GIL

    def __init__(self, epoch: Epoch, catalog: Catalog) -> None:
        self.epoch, self.settings, self.catalog = epoch, epoch.settings, catalog
        self._memory = SampleMemory()

    def prepare_cache(self) -> None:
        """Starts the cache's epoch. Called once, on the epoch's first route."""
        if cache := self.epoch.cache:
            limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
            cache.begin_epoch(self.settings.dataset_length, (self.cached_form(), limits))

    def cached_form(self) -> object:
        """A key for what this route puts in the cache. When it changes, the entries are dropped."""
        return None

    def begin(self, worker: Worker) -> None:
        worker.begin(self.epoch, self.open, reseeds=self.runs_user_code)

    def open(self, worker: Worker) -> object:
        """Runs on each worker as the epoch starts. Its parts get the result as an argument."""
        return None

    def work(self, request: Request) -> Work:
        """Plans one batch, on the training thread."""
        raise NotImplementedError

    def _with_deferred_images(self, load: Callable[..., Loaded]) -> Callable[..., Loaded]:
        """Wraps a part that runs the dataset's own code, so that the kernel does Pillow's work."""

        def run(*arguments: object) -> Loaded:
            start, decoding = kernel.seconds_spent(), kernel.seconds_decoding()
            with (
                reporting() as report,
                allocating(self._memory.empty),
                caching(self.epoch.cache if self.settings.defers_images else None),
                hooks.deferred_images(self.settings.defers_images),
            ):
                loaded = load(*arguments)
                hooks.finish(loaded.batch)
            loaded.images, loaded.kernel_seconds = report, kernel.seconds_spent() - start
            decoding, seconds = kernel.seconds_decoding() - decoding, sum(loaded.seconds.values())
            report.update({SAMPLES: loaded.size, SECONDS: seconds, DECODE_SECONDS: decoding})
            return loaded

        return run

    def _may_skip(self, error: Exception) -> bool:
        """Whether `on_error="skip"` covers the error. Running out of memory is not a sample's
        fault.
        """
        return self.settings.on_error == "skip" and not isinstance(error, MemoryError)

    def _skip_or_raise(self, offset: int, index: Any, error: Exception) -> Failure:
        if not self._may_skip(error):
            raise error
        return Failure(offset, index, self.catalog.path_of(index), error)

    def _reserve_staging(self) -> Staging | None:
        """Reserves a batch's memory. None without workers: it may then share the dataset's."""
        return self.epoch.delivery.reserve() if self.settings.threaded else None
