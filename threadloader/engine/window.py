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
    """Take one, submit one. With a size of 0 a job is made only when it is asked for."""

    def __init__(
        self,
        pool: Pool,
        make_job: Callable[[int], J | None],
        size: int,
        in_order: bool,
        timeout: float,
        first_worker: int = 0,
    ) -> None:
        """`make_job` is given the worker whose turn it is, and returns None at the end."""
        self._pool = pool
        self._make_job = make_job
        self._size = size
        self._in_order = in_order
        self._timeout = timeout
        self._jobs: deque[tuple[J, int]] = deque()
        self._load = [0] * len(pool.workers)
        self._turns = deque(range(len(pool.workers)))
        self._turns.rotate(-first_worker)
        self._logged_long_wait = False

    def __len__(self) -> int:
        return len(self._jobs)

    def fill(self) -> None:
        while len(self._jobs) < self._size and self._submit():
            pass

    def retire(self, worker: int) -> None:
        """Gives no more jobs to a worker whose stream has ended."""
        if worker in self._turns:
            self._turns.remove(worker)

    def ready(self) -> J | None:
        """The job to deliver next, if it has finished."""
        for job, _ in self._jobs:
            if not job.unfinished:
                return job
            if self._in_order:
                break
        return None

    def next(self) -> J | None:
        """Waits for the job to deliver next, and leaves it in the window. None at the end."""
        if not self._jobs and not self._submit():
            return None
        self.wait(self.ready, self._jobs[0][0])
        return self.ready()

    def remove(self, job: J) -> None:
        entry = next(entry for entry in self._jobs if entry[0] is job)
        self._jobs.remove(entry)
        self._load[entry[1]] -= 1

    def drain(self) -> None:
        """Lets what was submitted run to its end, and drops it."""
        while self._jobs:
            self.finish(self._jobs[0][0])
            self._jobs.popleft()

    def finish(self, job: Job) -> None:
        self.wait(lambda: not job.unfinished, job)

    def wait(self, ready: Callable[[], object], culprit: Job) -> None:
        if self._timeout:
            if not self._pool.wait(ready, self._timeout):
                report = self._pool.report(culprit)
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds. {report}")
        elif not self._pool.wait(ready, None if self._logged_long_wait else LONG_WAIT_SECONDS):
            self._logged_long_wait = True
            report = self._pool.report(culprit)
            _log.warning(
                "Still waiting for a batch after %g seconds. %s", LONG_WAIT_SECONDS, report
            )
            self._pool.wait(ready, None)

    def _submit(self) -> bool:
        if not self._turns:
            return False
        if not self._in_order:  # pass over workers that have more than their share
            least = min(self._load[worker] for worker in self._turns)
            while self._load[self._turns[0]] > least:
                self._turns.rotate(-1)
        worker = self._turns[0]
        job = self._make_job(worker)
        if job is None:
            return False
        self._turns.rotate(-1)
        self._pool.submit(job)
        self._jobs.append((job, worker))
        self._load[worker] += 1
        return True
