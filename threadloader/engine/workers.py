"""An iterator's workers, with the isolation that their route calls for."""

from ..fetch.route import Route
from ..fetch.worker import Worker
from ..images.rows import Layout
from ..isolation.gate import Crew, IsolationError
from ..isolation.scope import FrozenScope, InlineScope, Scope, UserCode, isolated_scopes, new_crew
from ..settings import Settings
from .pool import InlinePool, Pool


class WorkerGroup:
    """The workers and their thread pool."""

    def __init__(self, settings: Settings, route: Route, base_seed: int, layout: Layout) -> None:
        code = UserCode(settings.dataset, settings.collate_fn, settings.worker_init_fn)
        count, isolation = settings.num_workers, settings.isolation
        self.route, self._snapshot, isolates = route, route.snapshot, not route.is_frozen
        self.crew = new_crew(isolates) if count and isolation != "none" else Crew()
        scopes: list[Scope]
        if count == 0:
            scopes = [InlineScope(code, settings.seeded)]
        elif route.is_frozen:
            code = code._replace(dataset=route.catalog.dataset)
            scopes = [FrozenScope(code, self.crew, base_seed + number) for number in range(count)]
        elif isolation != "none":
            deep, seeded = isolation == "deep", settings.seeded
            scopes, self._snapshot = isolated_scopes(
                code, self.crew, count, base_seed, deep, seeded
            )
        else:
            # Without worker info, every further worker would repeat the whole stream.
            count = 1 if settings.iterable else count
            scopes = [Scope(code, self.crew) for _ in range(count)]
        self.workers = [Worker(at, len(scopes), scope, layout) for at, scope in enumerate(scopes)]
        self.pool = Pool(self.workers, self.crew) if count else InlinePool(self.workers)

    def is_stale(self) -> bool:
        """Whether the program has edited data that the workers have no copy of."""
        return bool(self._snapshot and self._snapshot.edited(thoroughly=True))

    def require_unedited(self) -> None:
        if self._snapshot and (name := self._snapshot.edited()):
            raise IsolationError(
                f"{name} was edited in place during the epoch. It is too large to have been copied "
                "at the start, so workers would see the edit, which worker processes do not. Edit "
                'it between epochs, or pass isolation="deep" to copy it. If workers are meant to '
                "see the edit, pass it to threadloader.shared()."
            )

    def close(self) -> None:
        self.pool.close()
        self._snapshot = None
