"""What settings take of a card: the budget's estimate, with the corrections that launches have taught."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from safeserve.budget.cache import ONE_REQUEST, CacheLayout, Workload, cache_layout
from safeserve.budget.estimate import overhead
from safeserve.budget.setup import Card, Limits, Model, Setup
from safeserve.budget.weights import weight_bytes
from safeserve.diagnosis.sites import ScalesWith
from safeserve.engine.release import Feature
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.compiling import compile_key
from safeserve.units import GIB, MIB

# The estimate knows only part of what compiling takes. Starts of one command differ by up to 0.9 GiB through it.
_LEAST_COMPILE_BYTES = 700 * MIB
# In Qwen's models, the commonest that keep an image's resolution.
_PIXELS_PER_TOKEN, _USUAL_MOST_PIXELS = 32**2, 4096**2
# Where the model is unknown: a draft model's weights, as a share of its target's.
_USUAL_DRAFT_SHARE = 0.1
_USUAL_MEDIA_ITEMS = 4  # that vLLM profiles its encoder with, where no limit stops it
Units = Mapping[ScalesWith, float]  # how much there is of each thing that an unforeseen cost may grow with


class Step(str, Enum):
    """The parts of a start that can run out of memory."""

    WEIGHTS = "weights"
    PROFILE = "profile"
    CUDAGRAPH_PROFILING = "trial"  # the capture from which some releases estimate the graphs' memory
    CAPTURE = "capture"
    WARMUP = "warm-up"
    CACHE = "cache"
    SERVING = "serving"
    UNKNOWN = "unknown"


class Guess(NamedTuple):
    """One explanation of an OOM: the step takes `bytes_each` more than estimated for each unit of `scales_with`."""

    share: float  # of all the guesses for its step
    scales_with: ScalesWith
    bytes_each: float


class OverheadHypothesis(NamedTuple):
    """One explanation of the cache sizes that were logged: what vLLM set aside, besides the weights and the graphs."""

    share: float  # of all the explanations
    compile_scale: float = 1  # zero for a compile cache that was warm without the log saying so
    batch_scale: float = 1
    step: Step = Step.PROFILE  # which takes `bytes_each` more for each unit of `scales_with`
    scales_with: ScalesWith = ScalesWith.NOTHING
    bytes_each: float = 0
    outside_bytes: float = 0  # beyond the estimate


class Circumstances(NamedTuple):
    """The fields of `CalibratedEstimate` that differ from one launch to the next."""

    card: Card
    late_bytes: float
    warm: frozenset[VllmSettings]


@dataclass(frozen=True)
class CalibratedEstimate:
    """The corrections to the budget's estimate. Without any, `predict` gives the cache that `plan` shows."""

    setup: Setup
    card: Card  # as vLLM will find it. Where nothing shows its size, an assumed one
    spread_bytes: float  # how far the cache may be from its prediction, at the least
    late_bytes: float = 0  # what other processes take after vLLM has sized its cache
    weight_scale: float = 1
    request_scale: float = 1
    graph_scale: float = 1
    graph_estimate_scale: float = 1
    state_bytes: float = 0  # the cache that each sequence must have, where vLLM has failed for lack of it
    overheads: tuple[OverheadHypothesis, ...] = (OverheadHypothesis(1),)
    is_measured: bool = False  # whether a launch has shown its cache size
    measured_graph_bytes: float = 0  # what the graphs took from the cache in that launch
    guesses: Mapping[Step, tuple[Guess, ...]] = field(default_factory=dict)
    passed_with: Mapping[Step, float] = field(default_factory=dict)  # the least spare bytes with which a step passed
    # Cutting these left the allocation at which that step failed as large as it was.
    ruled_out: frozenset[tuple[Step | None, ScalesWith]] = frozenset()
    warm: frozenset[VllmSettings] = frozenset()  # the keys that are in vLLM's compile cache
    found_by: tuple[Circumstances, ...] = ()  # each attempt that has been learnt from

    def during(self, number: int) -> "CalibratedEstimate":
        """With the card and the compile cache as that attempt found them."""
        return replace(self, **self.found_by[number]._asdict())


class SetAside(NamedTuple):
    """The average over the explanations of the overhead, and how much they disagree."""

    outside_bytes: float
    profile_bytes: float
    warmup_bytes: float
    spread_bytes: float


def set_aside(overheads: Sequence[OverheadHypothesis], batch: float, compiling: float, units: Units) -> SetAside:
    outside = profile = warmup = mean = squares = 0.0
    for one in overheads:
        usual, more = one.batch_scale * batch, one.bytes_each * units[one.scales_with]
        in_profile = max(usual + more * (one.step is Step.PROFILE), one.compile_scale * compiling)
        in_warmup = usual + more * (one.step is Step.WARMUP)
        whole = one.outside_bytes + max(in_profile, in_warmup)
        outside += one.share * one.outside_bytes
        profile += one.share * in_profile
        warmup += one.share * in_warmup
        mean += one.share * whole
        squares += one.share * whole**2
    return SetAside(outside, profile, warmup, math.sqrt(max(0, squares - mean**2)))


@dataclass(frozen=True)
class GpuMemoryUse:
    """What settings take of a card, whatever their utilization or pinned bytes."""

    limits: Limits
    blocks: CacheLayout
    weight_bytes: float
    outside_bytes: float
    batch_bytes: float  # the peak of the profile run's full batch
    warmup_bytes: float  # that of a full batch which samples as requests do
    serving_bytes: float  # the same, within the caps on a step
    compile_bytes: float  # zero if there is nothing to compile
    counted_compile_bytes: float  # the part of that which vLLM takes from the cache
    graph_bytes: float  # as estimated
    units: Units
    set_aside: SetAside

    def units_in(self, step: Step) -> Units:
        if step is not Step.SERVING:
            return self.units
        sequences = self.units[ScalesWith.SEQUENCES] * self.limits.step_seqs / self.limits.seqs
        return {**self.units, ScalesWith.TOKENS: self.limits.step_tokens, ScalesWith.SEQUENCES: sequences}


def _with_extras(setup: Setup, settings: VllmSettings) -> Setup:
    """The budget reads LoRA and speculation from the command as it was typed, so a remedy's values are put in there."""
    fixed_flags, model = setup.fixed_flags, setup.model
    slots = min(fixed_flags.lora_slots, settings.max_loras or fixed_flags.lora_slots)
    drafts = min(fixed_flags.speculative_tokens, settings.draft_tokens or fixed_flags.speculative_tokens)
    if settings.speculation is False:
        fixed_flags = replace(fixed_flags, lora_slots=slots, speculative_tokens=0, own_draft_layers=False)
        return replace(setup, fixed_flags=fixed_flags, model=model and replace(model, draft=None))
    if (slots, drafts) == (fixed_flags.lora_slots, fixed_flags.speculative_tokens):
        return setup
    return replace(setup, fixed_flags=replace(fixed_flags, lora_slots=slots, speculative_tokens=drafts))


def _encoder_share(setup: Setup, settings: VllmSettings, limits: Limits) -> float:
    """What --mm-processor-kwargs leaves of the encoder's peak. It is given a full batch, however small the items."""
    if not settings.max_pixels or (setup.shape.vision and setup.shape.vision.fixed_tokens):
        return 1
    return min(1, max(limits.batched_tokens * _PIXELS_PER_TOKEN, settings.max_pixels) / _USUAL_MOST_PIXELS)


def memory_use(calibrated: CalibratedEstimate, settings: VllmSettings, *, is_warm: bool = False) -> GpuMemoryUse:
    setup = _with_extras(calibrated.setup, settings)
    limits, usual = setup.limits(settings), overhead(setup, settings)
    offloaded = (settings.cpu_offload_gb or 0) * GIB
    weights: float = weight_bytes(setup, settings, setup.model or Model(setup.shape))
    if settings.speculation and not setup.model:
        weights *= 1 + _USUAL_DRAFT_SHARE
    weights = max(0, calibrated.weight_scale * (weights + offloaded) - offloaded)
    items = 0 if settings.text_only else 1 if settings.media_limit == 1 else _USUAL_MEDIA_ITEMS
    trial_blocks = min(limits.capture_size, limits.seqs if setup.release.has(Feature.NEW_RUNNER) else math.inf)
    units = {
        ScalesWith.NOTHING: 1,
        ScalesWith.WEIGHTS: weights,
        ScalesWith.TOKENS: limits.batched_tokens,
        ScalesWith.SEQUENCES: limits.seqs * (1 + setup.fixed_flags.speculative_tokens),
        ScalesWith.CONTEXT: limits.length or 1,
        ScalesWith.GRAPHS: usual.graphs,
        ScalesWith.LARGEST_GRAPH: limits.capture_size,
        ScalesWith.TRIAL_BLOCKS: trial_blocks,
        ScalesWith.COMPILING: not settings.eager,
        ScalesWith.MEDIA: items * min(1, (settings.max_pixels or math.inf) / _USUAL_MOST_PIXELS),
        ScalesWith.ADAPTERS: setup.fixed_flags.lora_slots,
        ScalesWith.DRAFT_MODEL: bool(settings.speculation) / settings.tensor_parallel,
    }
    encoder = usual.encoder * _encoder_share(setup, settings, limits)
    batch = max(usual.forward, usual.sampler, encoder)
    token_share, seqs_share = limits.step_tokens / limits.batched_tokens, limits.step_seqs / limits.seqs
    serving = max(usual.forward * token_share, usual.real_sampler * seqs_share, encoder)
    compiles = usual.compile and not (is_warm or (calibrated.warm and compile_key(setup, settings) in calibrated.warm))
    compiling = max(usual.compile, _LEAST_COMPILE_BYTES) if compiles else 0
    counted = compiling if setup.compile_takes_from_cache else 0
    aside = set_aside(calibrated.overheads, batch, counted, units)
    blocks = cache_layout(setup, settings)
    peaks = batch, max(batch, usual.real_sampler, usual.prompt_logprobs), serving, compiling, counted
    return GpuMemoryUse(limits, blocks, weights, usual.non_torch, *peaks, usual.graphs, units, aside)


def request_bytes(
    calibrated: CalibratedEstimate, use: GpuMemoryUse, length: int, workload: Workload = ONE_REQUEST
) -> float:
    """The cache that a workload needs with this context. vLLM keeps one block back."""
    return calibrated.request_scale * (use.blocks.workload_bytes(length, workload) + use.blocks.block_bytes)


def longest(
    calibrated: CalibratedEstimate, use: GpuMemoryUse, cache_bytes: float, most: int, workload: Workload = ONE_REQUEST
) -> int:
    return use.blocks.longest(cache_bytes / calibrated.request_scale, most, workload)
