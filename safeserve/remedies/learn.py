"""One rule for each figure that a log can teach. What an OOM teaches is in `evidence.py`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from safeserve.budget.estimate import unmodelled
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import SHORTAGES, FailureDetail, LogFact, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.cache_sizes import explain_cache_sizes, implied_cache_bytes
from safeserve.remedies.evidence import with_excesses
from safeserve.remedies.neighbours import free_at_startup, free_memory, with_free
from safeserve.remedies.prediction import CalibratedEstimate, Circumstances, Step, compile_key, memory_use, predict
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Where neither NVML, the model's files nor the log tells, a start is taken to be like most: a GPU of this size, this
# share of it for the weights, and this share of the cache for a context of this length.
USUAL_CARD_BYTES, USUAL_WEIGHT_SHARE, USUAL_CONTEXT_SHARE, USUAL_LENGTH = 24 * GIB, 0.55, 0.4, 8192
# A log that gives the GPU another size than NVML does, by more than this share, is about another GPU.
_OTHER_CARD_SHARE = 0.05
# How far the cache may be from its prediction until a launch has logged it: by the estimate alone, and as a share of
# the GPU where even the estimate is a guess.
_ESTIMATED_SPREAD_BYTES, _GUESSED_SPREAD_SHARE = 500 * MIB, 0.06
# vLLM logs sizes to a hundredth of a GiB.
_ROUNDING_BYTES = 0.02 * GIB

# `LLM(...)` batches more tokens than the server on every GPU. Only from this many does it run more sequences too.
_OFFLINE_LARGE_TOKENS, _OFFLINE_SMALL_SEQS = 16384, 256


def with_logged_defaults(setup: Setup, history: Sequence[Attempt]) -> Setup:
    """The setup with the sizing mode and the defaults that the logs have shown."""
    for attempt in history:
        figures, signs, settings = attempt.diagnosis.figures, attempt.diagnosis.signs, attempt.settings
        failed_check = attempt.diagnosis.stage is Stage.FREE_MEMORY and "requested_bytes" in figures
        is_by_choice = settings.kv_cache_bytes or settings.extensible_cache is False
        if (failed_check or LogFact.NOT_EXTENSIBLE in signs) and LogFact.EXTENSIBLE not in signs and not is_by_choice:
            setup = replace(setup, fixed_flags=replace(setup.fixed_flags, extensible=False))
        # The engine before V1 reads prompts whole, unless it logs a batch limit for their chunks.
        whole_prompts = LogFact.OLD_ENGINE in signs and "max_num_batched_tokens" not in figures
        if LogFact.NO_CHUNKED_PREFILL in signs or (whole_prompts and not setup.fixed_flags.chunked_prefill):
            setup = replace(setup, fixed_flags=replace(setup.fixed_flags, chunked_prefill=False))
        if LogFact.COMPILED_IN_PROFILE in signs:
            setup = replace(setup, fixed_flags=replace(setup.fixed_flags, aot_compile=False))
        if LogFact.CPU in signs or attempt.diagnosis.part is FailureDetail.CPU:
            setup = replace(setup, cpu=True, card=None)
        length = figures.get("model_max_len", figures.get("max_model_len"))
        length = length or (None if settings.max_model_len else figures.get("final_len"))
        if length and not settings.fixed_length:
            setup = replace(setup, logged_length=int(length))
        default_batch = not (settings.max_num_batched_tokens or settings.max_num_seqs)
        if default_batch and figures.get("max_num_batched_tokens"):
            setup = replace(setup, logged_batched_tokens=int(figures["max_num_batched_tokens"]))
        if LogFact.OFFLINE in signs and 0 < figures.get("max_num_batched_tokens", 0) < _OFFLINE_LARGE_TOKENS:
            setup = replace(setup, logged_seqs=_OFFLINE_SMALL_SEQS)
        if default_batch and figures.get("max_num_seqs"):
            setup = replace(setup, logged_seqs=int(figures["max_num_seqs"]))
        if not settings.max_capture_size and figures.get("max_capture_size"):
            setup = replace(setup, logged_capture_size=int(figures["max_capture_size"]))
        # The encoder's budget is the batch limit, unless one item is larger.
        video = int(figures.get("encoder_tokens", 0)) if LogFact.PROFILED_VIDEO in signs else 0
        if video > max(setup.logged_video_tokens, setup.limits(settings).batched_tokens):
            setup = replace(setup, logged_video_tokens=video)
    return setup


def _logged(history: Sequence[Attempt], figure: str) -> Iterator[tuple[Attempt, float]]:
    """The attempts that logged a figure above zero, newest first."""
    return ((one, value) for one in reversed(history) if (value := one.diagnosis.figures.get(figure, 0)) > 0)


def _card(setup: Setup, history: Sequence[Attempt]) -> Card | None:
    total = next((int(total) for _, total in _logged(history, "total_bytes")), None)
    if total and not (setup.card and abs(total - setup.card.total_bytes) <= _OTHER_CARD_SHARE * total):
        return Card("", total, total, measured=False)
    return setup.card


def _assumed_card(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> Card:
    """One of the size that gives the cache, or the free memory, that was logged."""
    weights = memory_use(calibrated, history[0].settings).weight_bytes
    total = max(USUAL_CARD_BYTES, weights / USUAL_WEIGHT_SHARE)
    for attempt in history:
        total = free_at_startup(attempt) or total
        implied = implied_cache_bytes(calibrated, attempt) if calibrated.setup.model else None
        available = attempt.diagnosis.figures.get("available_kv_bytes", implied)
        if available is not None and not attempt.settings.kv_cache_bytes:
            missing = available - predict(calibrated, attempt.settings).ceiling_bytes
            total = max(GIB, calibrated.card.total_bytes + missing / calibrated.setup.utilization(attempt.settings))
    return Card("", int(total), int(total), measured=False)


def _weights(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    attempt, logged = next(_logged(history, "weights_bytes"), (history[0], None))
    if logged is None and calibrated.setup.model:
        return calibrated
    if logged is None:
        # LoRA slots and a draft model come after the model's own weights, which therefore fitted.
        came_after = attempt.diagnosis.part in (FailureDetail.LORA, FailureDetail.DRAFT)
        share = 1 if attempt.diagnosis.stage is Stage.WEIGHTS and not came_after else USUAL_WEIGHT_SHARE
        logged = share * calibrated.card.total_bytes * calibrated.setup.utilization(attempt.settings)
    offloaded = (attempt.settings.cpu_offload_gb or 0) * GIB
    scale = (logged + offloaded) / max(1, memory_use(calibrated, attempt.settings).weight_bytes + offloaded)
    return replace(calibrated, weight_scale=scale)


def _graphs(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    for attempt in history:
        figures, estimated = attempt.diagnosis.figures, memory_use(calibrated, attempt.settings).graph_bytes
        set_aside = figures.get("estimated_graph_bytes", 0)
        if not set_aside and "equivalent_utilization" in figures:
            share = figures.get("utilization", 0) - figures["equivalent_utilization"]
            set_aside = share * calibrated.card.total_bytes
        if estimated and (scale := set_aside / estimated) > 0:
            calibrated = replace(calibrated, graph_estimate_scale=scale, graph_scale=scale)
        if estimated and figures.get("graph_bytes", 0) > 0:
            calibrated = replace(calibrated, graph_scale=figures["graph_bytes"] / estimated)
    return calibrated


def _stated_need(figures: Mapping[str, float]) -> tuple[float, float] | None:
    """A length, and the cache that one request of that length takes."""
    available = figures.get("available_kv_bytes", 0)
    cache, concurrency = figures.get("kv_cache_bytes", available), figures.get("max_concurrency")
    pairs = [
        (figures.get("estimated_max_model_len", 0), available),
        (figures.get("max_model_len", 0), figures.get("needed_kv_bytes", 0)),
        (figures.get("final_len", 0), cache / concurrency if concurrency else 0),
        (figures.get("fitted_len", 0), available),
    ]
    return next(((length, needed) for length, needed in pairs if length >= 1 and needed > 0), None)


def _requests(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    for attempt in reversed(history) if calibrated.setup.shape.caches else ():
        if stated := _stated_need(attempt.diagnosis.figures):
            use = memory_use(calibrated, attempt.settings)
            expected = use.blocks.request_bytes(int(stated[0]))
            agrees = calibrated.setup.model and abs(expected - stated[1]) <= _ROUNDING_BYTES + use.blocks.block_bytes
            return calibrated if agrees else replace(calibrated, request_scale=stated[1] / expected)
    if calibrated.setup.model or any(attempt.diagnosis.stage in SHORTAGES for attempt in history):
        return calibrated
    use = memory_use(calibrated, history[0].settings)
    needed = USUAL_CONTEXT_SHARE * max(GIB, predict(calibrated, history[0].settings).cache_bytes)
    return replace(calibrated, request_scale=needed / use.blocks.request_bytes(use.limits.length or USUAL_LENGTH))


def _state_blocks(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    for attempt in history:
        if attempt.diagnosis.stage is Stage.STATE_BLOCKS and not attempt.predicted:
            blocks = attempt.diagnosis.figures.get("state_blocks", calibrated.setup.limits(attempt.settings).seqs / 2)
            cache = predict(calibrated, attempt.settings).ceiling_bytes
            calibrated = replace(calibrated, state_bytes=max(1, cache) / max(1, blocks))
    return calibrated


def _reused(setup: Setup, attempts: Sequence[Attempt]) -> frozenset[VllmSettings]:
    return frozenset(compile_key(setup, attempt.settings) for attempt in attempts if attempt.was_warm)


def learn(setup: Setup, history: Sequence[Attempt]) -> CalibratedEstimate:
    """`setup.card` is the GPU as NVML shows it now."""
    setup = with_logged_defaults(setup, history)
    setup = replace(setup, card=_card(setup, history))
    card = setup.card or Card("", USUAL_CARD_BYTES, USUAL_CARD_BYTES, measured=False)
    calibrated = CalibratedEstimate(setup, card, _ESTIMATED_SPREAD_BYTES)
    if not history:
        return calibrated
    calibrated = _weights(calibrated, history)
    card = setup.card or _assumed_card(calibrated, history)
    if not (setup.card and setup.model) or unmodelled(setup, history[0].settings):
        calibrated = replace(calibrated, spread_bytes=_GUESSED_SPREAD_SHARE * card.total_bytes)
    *during, now = free_memory(setup, card, history)
    found_by = tuple(
        Circumstances(with_free(card, free), free.late_bytes, _reused(setup, [attempt]))
        for attempt, free in zip(history, during, strict=True)
    )
    calibrated = replace(calibrated, card=with_free(card, now), late_bytes=now.late_bytes, found_by=found_by)
    calibrated = replace(calibrated, warm=_reused(setup, history))
    calibrated = _requests(_graphs(calibrated, history), history)
    # Each step's room depends on what the steps before it take, and on the cache where that comes first.
    for step in Step:
        if step is Step.CUDAGRAPH_PROFILING:
            calibrated = explain_cache_sizes(calibrated, history)
        calibrated = with_excesses(calibrated, history, step)
    return _state_blocks(explain_cache_sizes(calibrated, history) if calibrated.excesses else calibrated, history)
