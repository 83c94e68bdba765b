"""Everything that is fixed while settings turn, and the values that vLLM gives to the settings left unset."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cache

from safeserve.budget.parts import Weights
from safeserve.budget.shape import Shape, read_shape
from safeserve.engine.capture_sizes import default_capture_sizes
from safeserve.engine.fixed_flags import FixedFlags
from safeserve.engine.release import Feature, Release, Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.units import GIB

_TYPICAL_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 131072,
}
# vLLM's default utilization: with an extensible cache, where the budget includes the graphs, and before either.
_EXTENSIBLE_UTILIZATION, _UTILIZATION_WITH_GRAPHS, _OLD_UTILIZATION = 1.0, 0.92, 0.9
# vLLM's default batched tokens and sequences: for each rank on a CPU, and by the size of the GPU.
_CPU_BATCH, _SMALL_BATCH, _LARGE_BATCH, _HUGE_BATCH = (2048, 128), (2048, 256), (8192, 1024), (16384, 1024)
_LARGE_CARD_BYTES, _HUGE_CARD_BYTES = 70 * GIB, 160 * GIB
# vLLM logs its default for batched tokens but not for sequences, which it picks with them.
_SEQS_FOR_BATCH = dict((_SMALL_BATCH, _LARGE_BATCH, _HUGE_BATCH))
# The largest graph by default, and the most that it is where prefill and decode share one list of sizes.
USUAL_CAPTURE_TOKENS, _MOST_SHARED_CAPTURE_TOKENS = 512, 1024
_CAPTURE_SIZES = default_capture_sizes(_MOST_SHARED_CAPTURE_TOKENS)
# On compute capability 10, prefill graphs go up to this many tokens, whatever the sequences.
_BLACKWELL_CAPTURE_TOKENS = 8192
# From 0.34 a limit on capture sizes selects grids that are denser at small sizes. Their graphs are approximated as this
# factor times the square root of the limit, and taken to grow no more beyond this limit.
_GRID_GRAPHS_FACTOR, _GRID_FLAT_TOKENS = 2.5, 380


@cache
def _typical_shape() -> Shape:
    """Stands in where the model is unknown: a remedy then needs only the proportions between settings."""
    shape = read_shape(_TYPICAL_CONFIG)
    assert shape
    return shape


@dataclass(frozen=True)
class Card:
    """The tightest of the GPUs that the ranks will use."""

    name: str
    total_bytes: int
    free_bytes: int
    dedicated: bool | None = None  # None when NVML cannot tell
    desktop: bool = False
    unified: bool = False
    usable_count: int = 1  # the visible GPUs that have at least as much free
    measured: bool = True  # False when the figures come from a log
    mixed: bool = False  # the ranks' GPUs differ in size, so these figures describe none of them exactly
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    rocm: bool = False
    count: int | None = None  # all the GPUs that there are; None for as many as the flags need

    @property
    def neighbour_bytes(self) -> int:
        return self.total_bytes - self.free_bytes


@dataclass(frozen=True)
class Model:
    shape: Shape
    stored: Weights | None = None  # as the checkpoint shows them; None when only the config is known
    draft: "Model | None" = None


@dataclass(frozen=True)
class Limits:
    """What vLLM runs with, once it has filled in its defaults."""

    utilization: float
    length: int | None
    seqs: int
    batched_tokens: int
    capture_size: int  # zero without CUDA graphs
    graph_count: int
    # The most in a step while serving, which a cap can hold below what vLLM has profiled and compiled for.
    step_tokens: int
    step_seqs: int


@dataclass(frozen=True)
class Setup:
    release: Release
    fixed_flags: FixedFlags = field(default_factory=FixedFlags)
    card: Card | None = None
    model: Model | None = None
    # What a log has shown, which overrules what the release and the GPU suggest.
    logged_length: int | None = None
    logged_batched_tokens: int | None = None
    logged_capture_size: int | None = None
    cpu: bool = False
    logged_seqs: int | None = None
    logged_video_tokens: int = 0  # vLLM profiles its encoder on a video this long, as far as the context holds it
    is_emulated: bool = False  # Its launches are rehearsals, each of which begins with an empty compile cache.

    @property
    def shape(self) -> Shape:
        return self.model.shape if self.model else _typical_shape()

    @property
    def length_limit(self) -> int | None:
        """The longest context that vLLM allows for this model."""
        shape = self.shape
        limit = shape.lengths.limit
        if shape.lengths.yarn_limit and not self.release.has(Feature.YARN_PRESCALED):
            limit = shape.lengths.yarn_limit
        if shape.lengths.proportional_limit and not self.release.has(Feature.PROPORTIONAL_ROPE):
            limit = shape.lengths.proportional_limit
        if limit and shape.window and not self.fixed_flags.sliding_window:
            limit = min(limit, shape.window)
        return limit

    @property
    def default_length(self) -> int | None:
        return self.logged_length or self.shape.lengths.default or self.length_limit

    @property
    def generation(self) -> int | None:
        """The major compute capability: 9 is Hopper, and 10 is Blackwell for data centres."""
        return self.card.capability[0] if self.card and self.card.capability else None

    @property
    def compile_takes_from_cache(self) -> bool:
        """Whether vLLM counts a compile's peak as activations, so that a first start gets a smaller KV cache."""
        return not (self.release.has(Feature.UNCOUNTED_COMPILE) and self.fixed_flags.aot_compile)

    def sizing(self, settings: VllmSettings) -> Sizing:
        if settings.kv_cache_bytes:
            return Sizing.FIXED
        possible = self.release.has(Feature.EXTENSIBLE_CACHE) and not self.fixed_flags.fixed_blocks and not self.cpu
        possible = possible and bool(self.shape.caches)
        is_off = self.fixed_flags.extensible is False or settings.extensible_cache is False
        return Sizing.EXTENSIBLE if possible and not is_off else Sizing.ESTIMATE

    def ranks(self, settings: VllmSettings) -> int:
        return settings.tensor_parallel * self.fixed_flags.pipeline_parallel * self.fixed_flags.data_parallel

    def checks_free_memory(self, settings: VllmSettings) -> bool:
        if self.fixed_flags.weights_held_elsewhere:
            return False  # vLLM first adds those weights to what is free, and their size is not known here.
        return self.release.has(Feature.FREE_MEMORY_CHECK) and self.sizing(settings) is not Sizing.EXTENSIBLE

    def utilization(self, settings: VllmSettings) -> float:
        if settings.utilization:
            return settings.utilization
        if self.sizing(settings) is Sizing.EXTENSIBLE:
            return _EXTENSIBLE_UTILIZATION
        return _UTILIZATION_WITH_GRAPHS if self.release.has(Feature.GRAPH_ESTIMATE) else _OLD_UTILIZATION

    def limits(self, settings: VllmSettings) -> Limits:
        length = settings.fixed_length or self.default_length
        batched, seqs = self._default_batch(settings)
        seqs = settings.max_num_seqs or seqs
        if length and not settings.max_num_batched_tokens:
            whole_prompts = self.fixed_flags.chunked_prefill is False or not self.shape.caches
            batched = min(max(batched, length) if whole_prompts else batched, seqs * length)
        batched = settings.max_num_batched_tokens or batched
        seqs = settings.max_num_seqs or min(seqs, batched)
        largest = self._capture_size(settings, seqs, batched)
        graphs = bisect_right(_CAPTURE_SIZES, largest)
        if settings.max_capture_size and self.release.has(Feature.SPLIT_CAPTURE_SIZES):
            graphs = round(_GRID_GRAPHS_FACTOR * min(largest, _GRID_FLAT_TOKENS) ** 0.5)
        step = min(batched, settings.scheduled_tokens or batched), min(seqs, settings.active_seqs or seqs)
        return Limits(self.utilization(settings), length, seqs, batched, largest, graphs, *step)

    def _default_batch(self, settings: VllmSettings) -> tuple[int, int]:
        """The batched tokens and sequences of a command that sets neither."""
        batched, seqs = self._usual_batch(settings)
        if self.logged_batched_tokens in _SEQS_FOR_BATCH and not (self.cpu or self.fixed_flags.throughput_mode):
            seqs = _SEQS_FOR_BATCH[self.logged_batched_tokens]
        return self.logged_batched_tokens or batched, self.logged_seqs or seqs

    def _usual_batch(self, settings: VllmSettings) -> tuple[int, int]:
        total, name = (self.card.total_bytes, self.card.name.lower()) if self.card else (0, "")
        # vLLM exempts these from its large batch. The features only date the releases that began to.
        exempt = ("a100" in name and self.release.has(Feature.FREE_MEMORY_CHECK)) or (
            "gb10" in name and self.release.has(Feature.EXTENSIBLE_CACHE)
        )
        if self.cpu:
            batched, seqs = (each * self.ranks(settings) for each in _CPU_BATCH)
        elif total >= _HUGE_CARD_BYTES and self.release.has(Feature.LARGE_BATCH_DEFAULT):
            batched, seqs = _HUGE_BATCH
        else:
            batched, seqs = _LARGE_BATCH if total >= _LARGE_CARD_BYTES and not exempt else _SMALL_BATCH
        return (2 * batched, 2 * seqs) if self.fixed_flags.throughput_mode else (batched, seqs)

    def _capture_size(self, settings: VllmSettings, seqs: int, batched: int) -> int:
        if settings.eager or settings.graph_mode == "NONE" or self.fixed_flags.optimization_level == 0 or self.cpu:
            return 0
        large = self.generation == 10 and self.release.has(Feature.SPLIT_CAPTURE_SIZES)
        default = max(_BLACKWELL_CAPTURE_TOKENS if large else USUAL_CAPTURE_TOKENS, self.logged_capture_size or 0)
        if self.release.has(Feature.SIZES_FOLLOW_SEQS) and default <= _MOST_SHARED_CAPTURE_TOKENS:
            default = min(default, 2 * seqs * (1 + self.fixed_flags.speculative_tokens))
        return min(settings.max_capture_size or default, batched)
