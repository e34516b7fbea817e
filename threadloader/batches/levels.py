"""Images that go to the GPU as uint8 levels, with a table of the value of each level."""

from dataclasses import dataclass

import torch

# The lookup needs a 4-byte index for each value, so it takes a batch in pieces of this many.
_PIECE_VALUES = 8 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Levels:
    levels: torch.Tensor  # uint8, shape (N, C, H, W)
    values: torch.Tensor  # shape (C, 256)
    channels_last: bool

    def look_up(self) -> torch.Tensor:
        """Returns the images, with each level replaced by the table's value, bit for bit."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        images = torch.empty_like(self.levels, dtype=self.values.dtype, memory_format=layout)
        bits = _INTEGERS[images.element_size()]  # index_select lacks some dtypes
        levels, out, table = self.levels, images.view(bits), self.values.view(bits).reshape(-1)
        starts = torch.arange(0, len(table), 256, dtype=torch.int32, device=levels.device)
        if self.channels_last:
            levels, out = levels.permute(0, 2, 3, 1), out.permute(0, 2, 3, 1)
        else:
            starts = starts.view(-1, 1, 1)
        rows = max(1, _PIECE_VALUES // levels.shape[1:].numel())
        for source, target in zip(levels.split(rows), out.split(rows), strict=True):
            torch.index_select(table, 0, (source + starts).reshape(-1), out=target.view(-1))
        return images
