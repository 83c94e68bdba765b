"""The terms in which a family of models is described: matrices of weights, and what a layer keeps in the cache."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from safeserve.engine.release import Feature

ANY_RANKS = 2**30  # Tensor parallelism splits it however many ranks there are.
PLAIN_BYTES = 2  # Weights and activations take 16 bits, unless they are quantized or --dtype says float32.


class Kind(Enum):
    """What a layer is."""

    FULL = auto()  # attention over the whole context
    SLIDING = auto()  # attention over a window
    CHUNKED = auto()  # attention within the current chunk
    CROSS = auto()  # attention over an encoder's output
    STATE = auto()  # Mamba, linear attention or a short convolution
    MLP = auto()  # a feed-forward block and nothing else
    EXPERTS = auto()  # a mixture of experts and nothing else


@dataclass(frozen=True)
class Matrix:
    name: str  # as in a checkpoint, within its layer; quantization configs refer to it
    inputs: int
    outputs: int
    most_ranks: int = ANY_RANKS  # further tensor-parallel ranks hold copies
    splits_inputs: bool = False  # the ranks divide its inputs, not its outputs
    experts: int = 0  # how many there are of it, when it is a routed expert's
    quantizable: bool = True


@dataclass(frozen=True)
class Tokens:
    """A cache that holds something for each token."""

    kind: Kind
    elements: int  # for each head and token, in the cache's data type
    heads: int = 1
    window: int = 0  # the size of the window, the chunk or the encoder's output
    latent: bool = False  # MLA
    fixed_bytes: int = 0  # for each token, whatever the cache's data type
    packed_fp8_bytes: int = 0  # for each token, where an fp8 cache has a packed format of its own


@dataclass(frozen=True)
class State:
    """A cache that holds one state for each request, however long."""

    channels: int  # of the convolution
    kernel: int
    recurrent: int  # elements
    checkpoint_from: Feature  # with prefix caching, releases from this one hold one more state for each request
    groups: int = 1  # Mamba copies its groups when the ranks outnumber them
    group_channels: int = 0
    float32: bool = False


@dataclass(frozen=True)
class Pages:
    """A cache whose page has a fixed size, which vLLM packs side by side with pages of other sizes."""

    page_bytes: int
    block_tokens: int
    window: int = 0  # zero keeps the whole context


Cache = Tokens | State | Pages


@dataclass(frozen=True)
class Block:
    """The attention, state or feed-forward part of one layer."""

    matrices: tuple[Matrix, ...] = ()
    caches: tuple[Cache, ...] = ()
    rotary: int = 0  # the width of the table of rotary positions that it uses

    def __add__(self, other: "Block") -> "Block":
        return Block(self.matrices + other.matrices, self.caches + other.caches, self.rotary or other.rotary)


class Component(Enum):
    """Weights, by when vLLM loads them and how it spreads them over GPUs."""

    EMBEDDING = auto()
    HEAD = auto()  # absent when it is tied to the embedding
    LAYERS = auto()
    EXPERTS = auto()
    VISION = auto()
    DRAFT = auto()  # multi-token prediction layers, which load only for speculation
    COMPUTED = auto()  # such as rotary tables, which are in no checkpoint
    LORA = auto()  # for each slot and unit of rank
    EXPERT_LORA = auto()


class Share(NamedTuple):
    part: Component
    most_ranks: int
    size_bytes: float
    bits: float = 0  # for each weight, in matrices that can be quantized

    def with_bits(self, bits: float) -> "Share":
        return self._replace(size_bytes=self.size_bytes * bits / self.bits, bits=bits) if self.bits else self


Weights = tuple[Share, ...]


def add_up(shares: Iterable[Share]) -> Weights:
    totals: Counter[tuple[Component, int, float]] = Counter()
    for share in shares:
        totals[share.part, share.most_ranks, share.bits] += round(share.size_bytes)
    return tuple(Share(part, ranks, size, bits) for (part, ranks, bits), size in totals.items() if size)


def size_of(weights: Weights, *parts: Component) -> float:
    return sum(share.size_bytes for share in weights if share.part in parts)
