"""An iterator's workers, with the isolation that their route calls for."""

from ..engine.pool import InlinePool, Pool
from ..isolation.mutations import MutationDetector
from ..isolation.scope import Scope, UserCode, inline_scope, isolated_scopes
from ..routes.catalog import Catalog
from ..routes.worker import Worker
from ..settings import Settings


class WorkerGroup:
    """The workers and their thread pool. `isolates` says whether they run the user's code, and
    `catalog` is the dataset that a native route reads."""

    def __init__(
        self, settings: Settings, catalog: Catalog | None, isolates: bool, base_seed: int
    ) -> None:
        code = UserCode(settings.dataset, settings.collate_fn, settings.worker_init_fn)
        count, isolation = settings.num_workers, settings.isolation
        self.detector: MutationDetector | None = None
        if count == 0:
            scopes = [inline_scope(code, seeded=isolates and settings.seeded)]
        elif isolates and isolation != "none":
            deep = isolation == "deep"
            scopes, self.detector = isolated_scopes(code, count, base_seed, deep, settings.seeded)
        else:
            # Without worker info, every further worker would repeat the whole stream.
            count = 1 if settings.iterable else count
            scopes = [Scope(code, has_own_thread=True) for _ in range(count)]
        self.workers = [Worker(number, len(scopes), scope) for number, scope in enumerate(scopes)]
        self.pool = Pool(self.workers) if count else InlinePool(self.workers)
        self._signature, self._callables = _copied_state(catalog, isolates)

    def can_reuse(self, catalog: Catalog | None, isolates: bool) -> bool:
        """False once a native route's dataset differs from the copies that the workers hold."""
        signature, callables = _copied_state(catalog, isolates)
        same_callables = list(map(id, callables)) == list(map(id, self._callables))
        return signature == self._signature and same_callables


def _copied_state(catalog: Catalog | None, isolates: bool) -> tuple[object, list[object]]:
    return (catalog.signature(), catalog.callables()) if isolates and catalog else (isolates, [])
