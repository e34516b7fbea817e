"""The bounded set of batches under way, dealt to the workers in torch's order."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from .jobs import Job
from .pool import Pool

LONG_WAIT_SECONDS = 60.0

_log = logging.getLogger("threadloader")

J = TypeVar("J", bound=Job)


class Window(Generic[J]):
    """The jobs that have been submitted and not yet delivered, and whose turn comes next."""

    def __init__(self, pool: Pool, in_order: bool, timeout: float, first_worker: int) -> None:
        self._pool = pool
        self._in_order = in_order
        self._timeout = timeout
        self._jobs: deque[J] = deque()
        self._load = [0] * len(pool.workers)
        self._turns = deque(range(len(pool.workers)))
        self._turns.rotate(-first_worker)
        self._logged_long_wait = False

    def __len__(self) -> int:
        return len(self._jobs)

    def next_worker(self) -> int | None:
        """Returns the worker that the next job is for, or None if all have been retired."""
        if not self._turns:
            return None
        if not self._in_order:  # pass over workers that have more than their share
            least = min(self._load[worker] for worker in self._turns)
            while self._load[self._turns[0]] > least:
                self._turns.rotate(-1)
        return self._turns[0]

    def submit(self, job: J) -> None:
        """Gives the pool the job that was made for `next_worker()`."""
        worker = self._turns[0]
        self._turns.rotate(-1)
        self._pool.submit(job)
        self._jobs.append(job)
        self._load[worker] += 1

    def retire(self, worker: int) -> None:
        """Gives no more jobs to a worker whose stream has ended."""
        if worker in self._turns:
            self._turns.remove(worker)

    def ready(self) -> J | None:
        """Returns the job to deliver next, if it has finished."""
        for job in self._jobs:
            if job.is_done:
                return job
            if self._in_order:
                break
        return None

    def next(self) -> J | None:
        """Waits for the job to deliver next, and leaves it in the window. None if it is empty."""
        if not self._jobs:
            return None
        self._wait(self.ready, self._jobs[0])
        return self.ready()

    def remove(self, job: J) -> None:
        self._jobs.remove(job)
        self._load[job.worker] -= 1

    def drain(self) -> None:
        """Lets what was submitted run to its end, and drops it."""
        while self._jobs:
            self.finish(self._jobs[0])
            self._jobs.popleft()

    def finish(self, job: Job) -> None:
        self._wait(lambda: job.is_done, job)

    def _wait(self, ready: Callable[[], object], culprit: Job) -> None:
        if self._timeout:
            if not self._pool.wait(ready, self._timeout):
                report = self._pool.report(culprit)
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds. {report}")
        elif not self._pool.wait(ready, None if self._logged_long_wait else LONG_WAIT_SECONDS):
            self._logged_long_wait = True
            message = "Still waiting for a batch after %g seconds. %s"
            _log.warning(message, LONG_WAIT_SECONDS, self._pool.report(culprit))
            self._pool.wait(ready, None)
