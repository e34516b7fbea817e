"""An iterator's workers, with the isolation that their route calls for."""

import warnings
from typing import NamedTuple

from ..engine.pool import InlinePool, Pool
from ..isolation.diagnostics import IsolationWarning
from ..isolation.mutations import MutationDetector
from ..isolation.scope import Scope, UserCode, inline_scope, isolated_scopes
from ..routes.choice import RouteChoice
from ..routes.python import NativeSamplesRoute
from ..routes.tables import versions
from ..routes.worker import Worker
from ..settings import Settings


class DatasetState(NamedTuple):
    """What a native route finds in the dataset, to be compared from one epoch to the next."""

    isolates: bool
    signature: list[object]
    callables: list[object]

    @classmethod
    def of(cls, choice: RouteChoice, isolates: bool) -> "DatasetState":
        if (catalog := choice.native_catalog) is None:
            return cls(isolates, [], [])
        tables = [] if choice.route is NativeSamplesRoute else versions(catalog.dataset)
        return cls(isolates, catalog.signature() + tables, catalog.callables())

    def equals(self, other: "DatasetState") -> bool:
        same_callables = list(map(id, self.callables)) == list(map(id, other.callables))
        return same_callables and self[:2] == other[:2]


class WorkerGroup:
    """The workers and their thread pool. `isolates` says whether they run the user's code, and
    `state` is given if they are persistent."""

    def __init__(
        self, settings: Settings, state: DatasetState | None, isolates: bool, base_seed: int
    ) -> None:
        code = UserCode(settings.dataset, settings.collate_fn, settings.worker_init_fn)
        count, isolation = settings.num_workers, settings.isolation
        self.detector: MutationDetector | None = None
        if count == 0:
            scopes = [inline_scope(code, settings.seeded)]
        elif isolates and isolation != "none":
            deep = isolation == "deep"
            scopes, self.detector = isolated_scopes(code, count, base_seed, deep, settings.seeded)
        else:
            # Without worker info, every further worker would repeat the whole stream.
            count = 1 if settings.iterable else count
            scopes = [Scope(code, has_own_thread=True) for _ in range(count)]
        self.workers = [Worker(number, len(scopes), scope) for number, scope in enumerate(scopes)]
        self.pool = Pool(self.workers) if count else InlinePool(self.workers)
        self._state = state

    def can_reuse(self, state: DatasetState | None) -> bool:
        """False once a native route's dataset has been edited, if the workers hold copies of it."""
        old, self._state = self._state, state
        if old is None or state is None or old.equals(state):
            return True
        warnings.warn(
            "The dataset or its transform has changed since the last epoch, and the native route "
            "follows that. torch's persistent workers would go on with the old one, as they do "
            "here with native=False. If the change is meant, leave out persistent_workers.",
            IsolationWarning,
            stacklevel=2,
        )
        return not (old.isolates or state.isolates)
