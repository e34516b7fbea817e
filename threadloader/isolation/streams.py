"""A worker's own torch, Python and numpy generators, which are together called its streams."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .current import current
from .generators import state_of
from .lazy import is_lazy, shuffle_lazily

# A key that torch reserves for random generators and does not use itself. Threads that switch it
# on reach our kernels in torch_random.py; no other thread and no other operator pays for it.
DISPATCH_KEY_NAME = "CustomRNGKeyId"


@cache
def dispatch_key() -> Any:
    return torch._C._parse_dispatch_key(DISPATCH_KEY_NAME)


def _own_references() -> int:
    holder = SimpleNamespace(generator=torch.Generator())
    return sys.getrefcount(holder.generator)


_OWN_REFERENCES = _own_references()


def derive_seed(*parts: int | str) -> int:
    """Hashes the parts into a 63-bit seed. Saved states rely on this never changing."""
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class _Random(random.Random):
    def shuffle(self, x: Any) -> None:
        shuffle_lazily(super().shuffle, x) if is_lazy(x) else super().shuffle(x)


class Streams:
    """Three generators that `random`, `numpy.random` and torch draw from inside `active()`."""

    def __init__(self, seed: int, numpy_seed: Sequence[int] | None = None) -> None:
        self._torch = torch.Generator()
        self._lent: tuple[torch.Tensor, np.ndarray] | None = None  # its state, which is ahead of it
        self._python = _Random(0)
        self._devices: dict[torch.device, torch.Generator] = {}
        self._numpy: np.random.RandomState | None = None
        self._first_seeds = seed, numpy_seed
        self.rewind()

    def rewind(self) -> None:
        """Seeds the generators as they were first seeded."""
        self.restart(*self._first_seeds)

    def restart(self, seed: int, numpy_seed: Sequence[int] | None = None) -> None:
        # Seeding these two is slow and most samples use neither, so it waits for their first use.
        self._python_seed: int | None = seed
        self._numpy_seed: Sequence[int] | None = numpy_seed or divmod(seed, 1 << 32)
        self._lent = None
        self._torch.manual_seed(seed)
        self.seed_devices(seed)

    def seed_devices(self, seed: int) -> None:
        self._device_seed = seed
        for generator in self._devices.values():
            generator.manual_seed(seed)

    def on(self, device: "torch.device") -> "torch.Generator":
        """The generator for an accelerator, whose own is the model's."""
        if device not in self._devices:
            self._devices[device] = torch.Generator(device).manual_seed(self._device_seed)
        return self._devices[device]

    def lend_state(self) -> np.ndarray:
        """The state of torch's generator, to draw from in place. Call `settle` afterwards."""
        if (lent := self._lent) is None:
            state = self._torch.get_state()
            lent = self._lent = state, state.numpy()
        return lent[1]

    def settle(self) -> None:
        """Updates the generator now if anyone else holds it, and else when it is next asked for."""
        if sys.getrefcount(self._torch) > _OWN_REFERENCES:
            _ = self.torch

    @property
    def torch(self) -> "torch.Generator":
        if lent := self._lent:
            self._lent = None
            self._torch.set_state(lent[0])
        return self._torch

    @property
    def python(self) -> random.Random:
        if self._python_seed is not None:
            self._python.seed(self._python_seed)
            self._python_seed = None
        return self._python

    @property
    def numpy(self) -> np.random.RandomState:
        if self._numpy is None:
            self._numpy = np.random.RandomState(0)
        if self._numpy_seed is not None:
            self._numpy.seed(self._numpy_seed)
            self._numpy_seed = None
        return self._numpy

    def have_drawn(self) -> bool:
        """Whether anything has been drawn since they were seeded."""
        fresh = torch.Generator().manual_seed(self.torch.initial_seed()).get_state()
        is_used = self._python_seed is None or self._numpy_seed is None
        return is_used or not torch.equal(fresh, self.torch.get_state())

    def states(self) -> dict[str, Any]:
        """Returns states for `set_global_states`, less those of generators unused since seeding."""
        states = {"torch": state_of(self.torch)}
        if self._python_seed is None:
            states["python"] = state_of(self._python)
        if self._numpy_seed is None:
            states["numpy"] = state_of(self._numpy)
        return states

    # The names under which torch's WorkerInfo.rng offers them.
    random_generator = python
    torch_generator = property(lambda self: self.torch)
    numpy_generator = property(lambda self: np.random.Generator(self.numpy._bit_generator))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes the calling thread draw from these generators. It needs the patches for draws."""
        before, current.streams = current.streams, self
        torch._C._dispatch_tls_set_dispatch_key_included(dispatch_key(), True)
        try:
            yield
        finally:
            current.streams = before
            torch._C._dispatch_tls_set_dispatch_key_included(dispatch_key(), before is not None)
