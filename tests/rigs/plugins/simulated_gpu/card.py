"""The memory of one simulated card, as one worker process sees it."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from shared_card import SharedCard

MIB, GIB = 2**20, 2**30
CAPABILITY = (8, 9)  # Ada, as in an RTX 4090


@dataclass
class Spec:
    gib: float = 24
    count: int = 1
    context_gib: float = 0.4
    neighbour_gib: float = 0
    # A neighbour that arrives at "profile", "kv", "capture", "extend" or "serve": {moment: GiB}.
    arrivals: dict = field(default_factory=dict)
    graph_mib: float = 10  # for each capture size
    graph_estimate_ratio: float = 1
    forward_factor: float = 1
    serving_factor: float = 1  # how much more a real step takes than the profile run saw
    warmup_factor: float = 1  # likewise for the sampler in warm-up
    shared_card: str | None = None  # the ledger of a `SharedCard`, on which other processes book their memory too


def spell(size):
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.2f} MiB"


class Card:
    def __init__(self, spec):
        self.spec = spec
        self.index = 0
        self.shared = None
        self.total = int(spec.gib * GIB)
        self.neighbour = int(spec.neighbour_gib * GIB)
        self.mapped = 0  # taken through the driver, outside PyTorch's allocator
        self.allocated = 0
        self.peak = 0
        self.allocator_limit = self.total

    @property
    def own(self):
        return int(self.spec.context_gib * GIB) + self.mapped + self.allocated

    @property
    def free(self):
        others = self.shared.held_by_others() if self.shared else 0
        return max(0, self.total - self.neighbour - others - self.own)

    def select(self, index):
        """Create this process's CUDA context on a card."""
        self.index = index
        if self.spec.shared_card:
            self.shared = SharedCard(self.spec.shared_card, index)
            if not self._grow(0):
                raise RuntimeError("CUDA error: out of memory")

    def reach(self, moment):
        self.neighbour += min(self.free, int(self.spec.arrivals.pop(moment, 0) * GIB))

    def _grow(self, size):
        """Whether this process may hold `size` more bytes. On a shared card they are then its own."""
        if self.shared:
            return self.shared.hold(self.own + size, self.total - self.neighbour)
        return size <= self.free

    def map(self, size):
        if granted := self._grow(size):
            self.mapped += size
        return granted

    def take(self, size):
        if self.allocated + size > self.allocator_limit or not self._grow(size):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {spell(size)}. GPU {self.index} has a total capacity of "
                f"{spell(self.total)} of which {spell(self.free)} is free. Including non-PyTorch memory, this "
                f"process has {spell(self.own)} memory in use."
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def give_back(self, size):
        """Other processes see this at the next booking: the garbage collector calls it, and must take no lock."""
        self.allocated -= size

    @contextmanager
    def borrow(self, size):
        self.take(int(size))
        try:
            yield
        finally:
            self.give_back(int(size))
            self._grow(0)


CARD = Card(Spec(**json.loads(os.environ["SIMULATED_GPU"])))
