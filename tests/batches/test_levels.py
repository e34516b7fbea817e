import pytest
import torch

from threadloader.batches import levels
from threadloader.batches.levels import Levels


@pytest.mark.parametrize("piece_values", [1, 130, 1 << 20])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint16, torch.float32, torch.float64])
def test_each_value_is_the_tables(monkeypatch, dtype, layout, channels, piece_values):
    monkeypatch.setattr(levels, "_PIECE_VALUES", piece_values)
    values = torch.rand(channels, 256, dtype=torch.float64).mul(1000).to(dtype)
    pixels = torch.randint(256, (7, channels, 4, 5), dtype=torch.uint8).clone(memory_format=layout)
    pixels[0], pixels[-1] = 0, 255
    images = Levels(pixels, values, layout is torch.channels_last).look_up()
    expected = values.double()[torch.arange(channels).view(-1, 1, 1), pixels.long()]
    assert (images.dtype, images.stride()) == (dtype, pixels.stride())
    assert torch.equal(images.double(), expected)
