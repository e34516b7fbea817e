"""The workers of an iterator, with the isolation that their route calls for."""

from typing import Any

from torch.utils.data import IterableDataset

from ..engine.pool import InlinePool, Pool
from ..isolation.scope import Scope, UserCode, inline_scope, isolated_scopes
from ..isolation.watch import Watch
from ..routes.choice import Choice
from ..routes.worker import Worker


class Crew:
    def __init__(self, loader: Any, choice: Choice, isolates: bool, base_seed: int) -> None:
        code = UserCode(loader.dataset, loader.collate_fn, loader.worker_init_fn)
        count = loader.num_workers
        self.watch: Watch | None = None
        if count == 0:
            scopes = [inline_scope(code, seeded=isolates and loader.seed is not None)]
        elif isolates and loader.isolation != "none":
            scopes, self.watch = isolated_scopes(code, count, base_seed, loader.isolation == "deep")
        else:
            # Without worker info, every further worker would repeat the whole stream.
            count = 1 if isinstance(loader.dataset, IterableDataset) else count
            scopes = [Scope(code, has_own_thread=True) for _ in range(count)]
        self.workers = [Worker(number, len(scopes), scope) for number, scope in enumerate(scopes)]
        self.pool = Pool(self.workers) if count else InlinePool(self.workers)
        self._made_for = self._identify(choice, isolates)

    def suits(self, choice: Choice, isolates: bool) -> bool:
        """False once a native route's dataset has changed under persistent workers' copies."""
        (settings, objects), (new_settings, new_objects) = (
            self._made_for,
            self._identify(choice, isolates),
        )
        return settings == new_settings and list(map(id, objects)) == list(map(id, new_objects))

    @staticmethod
    def _identify(choice: Choice, isolates: bool) -> tuple[Any, list[Any]]:
        if not isolates or choice.catalog is None:
            return isolates, []
        return choice.catalog.settings(), choice.catalog.user_objects()
