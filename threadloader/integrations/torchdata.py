"""torchdata's StatefulDataLoader keeps its state in its iterator, for which ours stands in."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from ..engine.iterator import ThreadIterator
from ..order import state
from ..order.stateful import is_stateful
from ..settings import Settings
from .takeover import Takeover

ITERATORS = (
    ("torchdata", "_StatefulMultiProcessingDataLoaderIter"),
    ("torchdata", "_StatefulSingleProcessDataLoaderIter"),
)
_FINISHED = "_iterator_finished"  # Accelerate writes it too


def can_stand_in(loader: Any, takeover: Takeover, saved: Mapping[str, Any] | None = None) -> bool:
    """False where only torchdata's iterator keeps the state whole, or ours would add nothing."""
    if saved is not None:
        return "version" in saved
    if is_stateful(loader.dataset) and not isinstance(loader.dataset, IterableDataset):
        return False  # our state leaves out that of a map-style dataset
    return bool(loader.num_workers or takeover.workers_of(loader) or takeover.options)


class StatefulIterator(ThreadIterator):
    """Has the state and the `_finished` flag that torchdata's loader asks its iterator for."""

    def __init__(
        self, loader: Any, takeover: Takeover, saved: Mapping[str, Any] | None = None
    ) -> None:
        self._settings = Settings.of(takeover.view(loader))
        if saved is not None:
            state.load(self._settings, takeover.control.history, saved, strict=True)
        super().__init__(loader, takeover.control, takeover.view)
        # Without a position, the next epoch has begun already.
        self._finished = bool(saved and saved.get(_FINISHED) and self.resumed_at_end)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._finished = False

    def _next_data(self) -> Any:
        try:
            return super()._next_data()
        except StopIteration:
            self._finished = True
            raise

    def state_dict(self) -> dict[str, Any]:
        return state.save(self._settings, self._history) | {_FINISHED: self._finished}
