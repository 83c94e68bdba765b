"""Plays a start of vLLM, step by step in the order of its sizing mode, under the costs learnt so far."""

import math
from dataclasses import dataclass, field

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES, BesideCache, allowance, fixed_cache_bytes, graphs_are_budgeted
from safeserve.diagnosis.sites import ScalesWith
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.costs import CalibratedEstimate, GpuMemoryUse, Step, memory_use
from safeserve.units import MIB

# How far a step that has never failed may be from its estimate: with this much to spare, it passes three times in four.
_STEP_SPREAD_BYTES = 150 * MIB
# A step that has failed counts as cured in full once it has this much to spare.
_CUSHION_BYTES = 100 * MIB
# What graphs, and steps that have failed, take from the cache is an estimate, which may be off by this share.
_ESTIMATE_SPREAD = 0.4
# A pinned cache is exact, but what a request needs of it may be off by this share.
_NEED_SPREAD = 0.003


@dataclass
class Prediction:
    cache_bytes: float = 0
    ceiling_bytes: float = 0  # what vLLM logs as available, which an extensible cache does not reach
    allowance_bytes: float = 0
    graph_bytes: float = 0  # the part that comes out of the cache
    spread_bytes: float = 0
    chance: float = 1  # that no step runs out of memory
    spare_bytes: dict[Step, float] = field(default_factory=dict)  # beyond each step's estimate, in their order


def _passes(spare_bytes: float) -> float:
    """A logistic curve, whose exponent is capped so that it cannot overflow."""
    return 1 / (1 + math.exp(min(50, -spare_bytes / _STEP_SPREAD_BYTES)))


class _PlayedStart:
    """Each public method is one step of a start. It takes its memory from the room that the earlier ones have left."""

    def __init__(self, calibrated: CalibratedEstimate, settings: VllmSettings, use: GpuMemoryUse) -> None:
        self.result, self.sizing = Prediction(), calibrated.setup.sizing(settings)
        self._calibrated, self._settings, self._use = calibrated, settings, use
        self._room_bytes: float = calibrated.card.free_bytes - CUDA_CONTEXT_BYTES
        self._weight_bytes = self._peak_bytes = self._explained_peak_bytes = 0.0
        is_budgeted = graphs_are_budgeted(calibrated.setup, settings)
        self._graph_bytes = calibrated.graph_estimate_scale * use.graph_bytes if is_budgeted else 0
        self._outside_bytes = use.outside_bytes + use.set_aside.outside_bytes

    def _take(self, step: Step, usual_bytes: float, held_bytes: float = 0) -> float:
        """Notes the step's chance, and returns what it is likely to take if it passes."""
        calibrated, result = self._calibrated, self.result
        result.spare_bytes[step] = spare = self._room_bytes - held_bytes - usual_bytes
        if step not in calibrated.guesses:
            result.chance *= min(1, _passes(spare) / _passes(calibrated.passed_with.get(step, math.inf)))
            return usual_bytes
        chance, excess, units = 0.0, 0.0, self._use.units_in(step)
        for share, scales_with, bytes_each in calibrated.guesses[step]:
            if (more := bytes_each * units[scales_with]) < spare:
                passing = share * min(1, (spare - more) / _CUSHION_BYTES)
                chance, excess = chance + passing, excess + passing * more
        result.chance *= chance
        return usual_bytes + (excess / chance if chance else 0)

    def _capture(self, step: Step, held_bytes: float = 0) -> float:
        graphs = self._calibrated.graph_scale * self._use.graph_bytes
        return self._take(step, graphs, held_bytes) if self._use.limits.capture_size else 0

    def load_weights(self) -> None:
        self._weight_bytes = self._take(Step.WEIGHTS, self._use.weight_bytes)
        self._room_bytes -= self._weight_bytes + self._use.outside_bytes

    def profile(self) -> None:
        calibrated, aside = self._calibrated, self._use.set_aside
        usual = max(self._use.batch_bytes, self._use.compile_bytes)
        excess = self._take(Step.PROFILE, usual) - usual
        self._explained_peak_bytes = aside.profile_bytes
        self._peak_bytes = aside.profile_bytes + (0 if calibrated.is_measured else excess)
        self._room_bytes -= aside.outside_bytes + calibrated.late_bytes

    def note_the_ceiling(self) -> None:
        """vLLM logs what its utilization would allow, before it knows what is really free."""
        requested = (self._settings.utilization or self._use.limits.utilization) * self._calibrated.card.total_bytes
        self.result.ceiling_bytes = requested - self._weight_bytes - self._outside_bytes - self._peak_bytes

    def try_out_graphs(self) -> None:
        """Its cache has a block for each request of the largest graph, and a hybrid model's block is tens of MiB."""
        if Step.CUDAGRAPH_PROFILING in self._calibrated.guesses or (
            self._graph_bytes and self.sizing is Sizing.ESTIMATE
        ):
            self._capture(
                Step.CUDAGRAPH_PROFILING, self._use.units[ScalesWith.TRIAL_BLOCKS] * self._use.blocks.block_bytes
            )

    def capture_graphs(self) -> None:
        self._graph_bytes = self._capture(Step.CAPTURE)
        self._room_bytes -= self._graph_bytes

    def warm_up(self) -> None:
        self._explained_peak_bytes = max(self._explained_peak_bytes, self._use.set_aside.warmup_bytes)
        taken = self._take(Step.WARMUP, self._use.warmup_bytes)
        self._peak_bytes = max(self._peak_bytes, self._explained_peak_bytes, taken)

    def allocate_the_cache(self) -> None:
        """It is sized by the graphs and the peak that the steps so far have shown."""
        calibrated, settings, result = self._calibrated, self._settings, self.result
        beside = BesideCache(self._weight_bytes, self._outside_bytes, self._peak_bytes, self._graph_bytes)
        result.cache_bytes, result.graph_bytes = (
            beside.cache_bytes(calibrated.setup, settings, calibrated.card),
            beside.graph_bytes,
        )
        result.allowance_bytes = allowance(calibrated.setup, settings, calibrated.card, beside.peak_bytes)
        if self.sizing is not Sizing.EXTENSIBLE:
            result.ceiling_bytes = result.cache_bytes
        guessed = (
            abs(beside.graph_bytes - calibrated.measured_graph_bytes) + beside.peak_bytes - self._explained_peak_bytes
        )
        spread = math.hypot(calibrated.spread_bytes, self._use.set_aside.spread_bytes, _ESTIMATE_SPREAD * guessed)
        result.spread_bytes = (
            _NEED_SPREAD * result.cache_bytes if fixed_cache_bytes(calibrated.setup, settings) else spread
        )
        self._room_bytes -= max(0, result.cache_bytes)
        self._take(Step.CACHE, 0)

    def serve(self) -> None:
        self._take(Step.SERVING, self._use.serving_bytes)
        if Step.UNKNOWN in self._calibrated.guesses:
            self._take(Step.UNKNOWN, self._use.warmup_bytes)


_CACHE_FIRST = (
    _PlayedStart.load_weights,
    _PlayedStart.profile,
    _PlayedStart.try_out_graphs,
    _PlayedStart.allocate_the_cache,
    _PlayedStart.capture_graphs,
    _PlayedStart.warm_up,
    _PlayedStart.serve,
)
_CACHE_LAST = (
    _PlayedStart.load_weights,
    _PlayedStart.profile,
    _PlayedStart.note_the_ceiling,
    _PlayedStart.try_out_graphs,
    _PlayedStart.capture_graphs,
    _PlayedStart.warm_up,
    _PlayedStart.allocate_the_cache,
    _PlayedStart.serve,
)
_STEPS = {Sizing.ESTIMATE: _CACHE_FIRST, Sizing.FIXED: _CACHE_FIRST, Sizing.EXTENSIBLE: _CACHE_LAST}


def predict(calibrated: CalibratedEstimate, settings: VllmSettings, use: GpuMemoryUse | None = None) -> Prediction:
    start = _PlayedStart(calibrated, settings, use or memory_use(calibrated, settings))
    for step in _STEPS[start.sizing]:
        step(start)
    return start.result
