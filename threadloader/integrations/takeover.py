"""Shows a loader that is not ours to our iterator, with the options given to install()."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from ..engine.history import EpochControl
from ..loader import DataLoader
from ..settings import Options, Settings

ATTRIBUTE = "_threadloader_takeover"
_PREFETCH_FACTOR = 2  # torch's default


class Takeover:
    """What install() keeps for a loader from one epoch to the next."""

    def __init__(
        self, loader: Any, installation: object, options: Mapping[str, Any], num_workers: int | None
    ) -> None:
        self.installation = installation
        self.owner, self.options, self.control = weakref.ref(loader), options, EpochControl()
        # A stream that does not divide itself among workers would come once from each.
        self._num_workers = None if isinstance(loader.dataset, IterableDataset) else num_workers

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled loader holds nothing of ours."""
        return type(None), ()

    @staticmethod
    def of(loader: Any) -> "Takeover | None":
        takeover = getattr(loader, "__dict__", {}).get(ATTRIBUTE)
        return takeover if takeover and takeover.owner() is loader else None

    def workers_of(self, loader: Any) -> int:
        return loader.num_workers if self._num_workers is None else self._num_workers

    def view(self, loader: Any, **replaced: Any) -> Any:
        if (workers := self.workers_of(loader)) != loader.num_workers:
            replaced["num_workers"] = workers
            replaced["prefetch_factor"] = loader.prefetch_factor or _PREFETCH_FACTOR
            replaced["timeout"] = loader.timeout if workers else 0
        return LoaderView(loader, _threadloader_options=self.options, **replaced)


class LoaderView:
    """A loader with some attributes replaced. The loader itself stays as it is."""

    def __init__(self, viewed: Any, **replaced: Any) -> None:
        vars(self).update(replaced, viewed=viewed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.viewed, name)


def options_and_control(loader: Any) -> tuple[Options, EpochControl] | tuple[None, None]:
    """Returns those of a loader of ours, or of one that install() has given options."""
    if issubclass(type(loader), DataLoader):
        return Settings.of(loader), loader._epoch_control
    takeover = Takeover.of(loader)
    return (Options(**takeover.options), takeover.control) if takeover else (None, None)
