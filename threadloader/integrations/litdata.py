"""LitData's loader counts its epochs and samples itself, and needs only other workers."""

import copy
from functools import partial
from typing import Any

from ..engine.iterator import ThreadIterator
from ..order.position import Position
from .takeover import Takeover

ITERATOR = "litdata", "_StreamingMultiProcessingDataLoaderIter"


class LitDataIterator(ThreadIterator):
    """Stands in for LitData's iterator, and does what that does before it starts processes."""

    def __init__(self, loader: Any, takeover: Takeover) -> None:
        if takeover.options.get("on_error") == "skip":
            raise ValueError(
                'on_error="skip" cannot be used with LitData\'s loader, whose state counts every '
                "batch as full."
            )
        if hasattr(loader.dataset, "prepare_shared_plan"):
            size = loader.batch_size or 1
            loader.dataset.prepare_shared_plan(loader.num_workers, size, keep_reader=False)
        if hasattr(loader.dataset, "_ensure_cross_process_weights"):
            loader.dataset._ensure_cross_process_weights()
        self._turn = loader._latest_worker_idx % loader.num_workers if loader.restore else 0
        super().__init__(loader, takeover.control, partial(_view, takeover))

    def _first_position(self, rank: int, first: bool) -> Position:
        position = super()._first_position(rank, first)
        position.next_worker, self._turn = self._turn, 0
        return position


def _view(takeover: Takeover, loader: Any) -> Any:
    collate = loader.collate_fn
    if getattr(collate, "shm_coalesce", False):  # only unpickling would unpack such a batch
        collate = copy.copy(collate)
        collate.shm_coalesce = False
    return takeover.view(loader, collate_fn=collate)
