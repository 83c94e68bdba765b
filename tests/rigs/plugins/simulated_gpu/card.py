"""The memory of one simulated card, as one worker process sees it."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

MIB, GIB = 2**20, 2**30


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
    warmup_factor: float = 1  # likewise for the last sampler run


def spell(size):
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.2f} MiB"


class Card:
    def __init__(self, spec):
        self.spec = spec
        self.index = 0
        self.total = int(spec.gib * GIB)
        self.foreign = int(spec.neighbour_gib * GIB)
        self.mapped = 0  # taken through the driver, outside PyTorch's allocator
        self.allocated = 0
        self.peak = 0
        self.allocator_limit = self.total

    @property
    def own(self):
        return int(self.spec.context_gib * GIB) + self.mapped + self.allocated

    @property
    def free(self):
        return max(0, self.total - self.foreign - self.own)

    def reach(self, moment):
        self.foreign += min(self.free, int(self.spec.arrivals.pop(moment, 0) * GIB))

    def take(self, size):
        if size > min(self.free, self.allocator_limit - self.allocated):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {spell(size)}. GPU {self.index} has a total capacity of "
                f"{spell(self.total)} of which {spell(self.free)} is free. Including non-PyTorch memory, this "
                f"process has {spell(self.own)} memory in use."
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def give_back(self, size):
        self.allocated -= size

    @contextmanager
    def borrow(self, size):
        self.take(int(size))
        try:
            yield
        finally:
            self.give_back(int(size))


CARD = Card(Spec(**json.loads(os.environ["SIMULATED_GPU"])))
