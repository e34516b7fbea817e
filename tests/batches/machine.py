"""A model of a machine with two asynchronous devices and torch's two caching allocators.

The devices are as slow as they can be: work finishes only when the host waits for it. The
allocators reuse a block as early as torch's may. Each stream has a vector clock, so a race is any
two uses of a block that no event or wait puts in order. None of that depends on timing.
"""

import threading
import weakref
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch


class Event:
    def __init__(self, machine, clock):
        self.machine, self.clock = machine, clock

    def synchronize(self):
        self.machine.wait_for(self.clock)


class Stream:
    def __init__(self, machine, index):
        self.machine, self.index = machine, index
        self.clock = Counter()  # the work of each stream that precedes this one's next

    def enqueue(self):
        self.machine.use(self.index)
        self.clock |= self.machine.finished
        self.clock[self] += 1
        return Counter({self: self.clock[self]})

    def record_event(self):
        self.machine.use(self.index)
        return Event(self.machine, self.clock.copy())

    def wait_event(self, event):
        self.machine.use(self.index)
        self.clock |= event.clock

    def synchronize(self):
        self.record_event().synchronize()


@dataclass(eq=False)
class Block:
    size: int
    home: Stream | None  # None for pinned memory
    memory: np.ndarray | None = None
    address: int = 0
    recorded: set = field(default_factory=set)  # the streams that the allocator was told of
    free_after: Counter = field(default_factory=Counter)
    reads: Counter = field(default_factory=Counter)
    writes: Counter = field(default_factory=Counter)


class Machine:
    def __init__(self):
        self.faults = []
        self.contexts = set()
        self.copies = []  # (stream, bytes) of each copy to a device
        self.host_waits = 0
        self.finished = Counter()
        self.current = 0
        self.default_streams = [Stream(self, 0), Stream(self, 1)]
        self._current_streams = defaultdict(self.default_streams.copy)  # by thread
        self.streams = list(self.default_streams)
        self.blocks = []
        self.leases = weakref.WeakKeyDictionary()  # from storage to block
        self._free = deque()
        self._copies_under_way = []
        self._admitted = {threading.current_thread()}

    @property
    def current_streams(self):
        return self._current_streams[threading.current_thread()]

    def admit_this_thread(self):
        """For a worker on which the test's own code uses the device."""
        self._admitted.add(threading.current_thread())
        self.intercept.__enter__()

    def use(self, index=None):
        if threading.current_thread() not in self._admitted:
            self.faults.append("accelerator call on a worker")
        if index is not None:
            self.contexts.add(index)

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current if index is None else index

    def current_stream(self, device=None):
        self.use()
        return self.current_streams[self.index_of(device)]

    def new_stream(self, device=None):
        self.use(self.index_of(device))
        self.streams.append(Stream(self, self.index_of(device)))
        return self.streams[-1]

    def set_device(self, device):
        self.current = self.index_of(device)
        self.use(self.current)

    @contextmanager
    def on_device(self, device):
        before = self.current
        self.set_device(device)
        try:
            yield
        finally:
            self.current = before  # as in torch, this creates no context

    @contextmanager
    def on_stream(self, stream):
        device, before = self.current, self.current_streams[stream.index]
        self.set_device(stream.index)
        self.current_streams[stream.index] = stream
        try:
            yield
        finally:
            self.current_streams[stream.index] = before
            self.set_device(device)  # as in torch, this does

    def wait_for(self, clock):
        self.use()
        self.host_waits += 1
        self.finished |= clock
        under_way, self._copies_under_way = self._copies_under_way, []
        for copy in under_way:
            work, source, snapshot = copy
            if not work <= self.finished:
                self._copies_under_way.append(copy)
            elif not np.array_equal(source, snapshot):
                self.faults.append("pinned memory changed before its copy had finished")

    def synchronize(self, device=None):
        for stream in self.streams:
            self.wait_for(stream.clock)

    def pin(self, size):
        self.use(self.current)
        block = self._take(size, None)
        if block.memory is None:
            block.memory = np.empty(block.size, np.uint8)
            block.address = block.memory.ctypes.data
        block.memory[:] = 0xA5  # what its next user may do at once
        tensor = torch.from_numpy(block.memory[:size])
        self._lease(tensor, block)
        return tensor

    def allocate(self, tensor, stream):
        """Lets a CPU tensor stand for new memory on the stream's device."""
        self._lease(tensor, self._take(tensor.untyped_storage().nbytes(), stream))

    def device_block(self, tensor):
        strided = tensor.layout is torch.strided
        block = self.leases.get(tensor.untyped_storage()) if strided else None
        return block if block and block.home else None

    def pinned_block(self, tensor):
        address = tensor.data_ptr()
        for block in self.blocks:
            if not block.home and 0 <= address - block.address < block.size:
                return block
        return None

    def run(self, stream, reads=(), writes=()):
        """Enqueues a kernel or a copy that uses these device blocks."""
        work = stream.enqueue()
        if not all(block.writes <= stream.clock for block in reads):
            self.faults.append("device memory read before it was written")
        if not all(block.writes | block.reads <= stream.clock for block in writes):
            self.faults.append("device memory overwritten while in use")
        for block in reads:
            block.reads |= work
        for block in writes:
            block.writes |= work
        return work

    def upload(self, source, target, stream, non_blocking):
        work = self.run(stream, writes=[self.device_block(target)])
        self.copies.append((stream, source.nbytes))
        block = self.pinned_block(source)
        if not (non_blocking and block):  # the driver may wait before it stages other memory
            stream.synchronize()
            return
        start = source.data_ptr() - block.address
        if start == 0 or self.leases.get(source.untyped_storage()) is block:
            block.recorded.add(stream)
        memory = block.memory[start : start + source.nbytes]
        self._copies_under_way.append((work, memory, memory.copy()))

    def memory_allocated(self, device=None):
        return sum(block.size for block in list(self.leases.values()) if block.home)

    def memory_reserved(self, device=None):
        return sum(block.size for block in self.blocks if block.home)

    def _take(self, size, home):
        size = 1 << (max(size, 1) - 1).bit_length()
        for block in self._free.copy():
            if block.size == size and block.home is home and block.free_after <= self.finished:
                self._free.remove(block)
                return block
        self.blocks.append(Block(size, home))
        return self.blocks[-1]

    def _lease(self, tensor, block):
        self.leases[tensor.untyped_storage()] = block
        weakref.finalize(tensor.untyped_storage(), self._release, block)

    def _release(self, block):
        block.free_after = Counter({stream: stream.clock[stream] for stream in block.recorded})
        block.recorded = set()
        self._free.append(block)
