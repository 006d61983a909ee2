"""NumPy with a GPU's two memory spaces, so that the memory manager's decisions need no GPU."""

from contextlib import nullcontext
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from mgdense.backends.cpu.backend import CpuBackend
from mgdense.expr.work import SetMemorySpace


class SmallGpu(CpuBackend):
    device = "cuda"

    def __init__(self, limit):
        super().__init__(None)
        self.limit, self.overflows, self.host = limit, 0, self
        self.events = []
        """Each step, transfer and wait, in order."""
        self._on_gpu, self._in_host, self._fixed = (WeakValueDictionary() for _ in range(3))

    @property
    def in_use(self):
        return sum(block.nbytes for block in self._on_gpu.values())

    @property
    def uses_host(self):
        return bool(self._in_host)

    @property
    def is_crowded(self):
        return any(map(self.was_spilled, self._in_host.values()))

    def info(self):
        return replace(super().info(), memory=self.limit)

    def room(self, needed=None):
        """With no argument it answers for the host's pool."""
        return 1 << 40 if needed is None else self.limit - self.in_use

    def bind(self, work, fetch=False):
        plain = super().bind(work)

        def bound(inputs):
            if type(work) is SetMemorySpace:
                block = self._copy(inputs[0], work.where)
                self._fixed[id(block)] = block
                return block
            self.events.append("step in host memory" if any(map(self.in_host, inputs)) else "step")
            result = plain(inputs)
            if fetch or not isinstance(result, np.ndarray) or any(result is x for x in inputs):
                return result
            is_full = result.nbytes > self.room(0)
            self.overflows += is_full
            return self._copy(result, "host" if is_full else "gpu")

        return bound

    def can_replay(self, work):
        return False

    def run(self, work, inputs):
        return super().bind(work)(inputs)

    def _copy(self, block, where):
        copy = block.copy("K")
        (self._on_gpu if where == "gpu" else self._in_host)[id(copy)] = copy
        return copy

    def in_host(self, block):
        return id(block) in self._in_host

    def was_spilled(self, block):
        return self.in_host(block) and id(block) not in self._fixed

    def can_leave(self, block):
        return id(block) in self._on_gpu and id(block) not in self._fixed

    def to_host(self, block):
        self.events.append("to host")
        return self._copy(block, "host")

    def start_copy(self, block, spare):
        if block.nbytes + spare > self.room(0):
            return None
        self.events.append("to GPU")
        copy = self._copy(block, "gpu")
        return lambda: copy

    def wait(self):
        self.events.append("wait")

    def selected(self):
        return nullcontext()

    def active(self, waits=True):
        self.waited_at_the_end = waits
        return super().active()
