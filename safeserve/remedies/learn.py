"""One rule for each thing that a log can teach. A figure fixes a cost; an OOM leaves guesses about one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from safeserve.budget.estimate import unmodelled
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, SHORTAGES, Stage
from safeserve.remedies.card_evidence import free_at_startup, free_memory, with_free
from safeserve.remedies.overheads import explain_overhead
from safeserve.remedies.predict import Costs, Guess, Load, Step, load_of, predict
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Where neither NVML, the model's files nor the log tells, a start is taken to be like most: a card of this size, this
# share of it for the weights, and this share of the cache for a context of this length.
USUAL_CARD_BYTES, USUAL_WEIGHT_SHARE, USUAL_CONTEXT_SHARE, USUAL_LENGTH = 24 * GIB, 0.55, 0.4, 8192
# A log that gives the card another size than NVML does, by more than this share, is about another card.
_OTHER_CARD_SHARE = 0.05
# How far the cache may be from its prediction until a launch has logged it: by the estimate alone, and as a share of
# the card where even the estimate is a guess.
_ESTIMATED_SPREAD_BYTES, _GUESSED_SPREAD_SHARE = 500 * MIB, 0.06
# vLLM logs sizes to a hundredth of a GiB.
_ROUNDING_BYTES = 0.02 * GIB

_STEPS = {
    Stage.WEIGHTS: Step.WEIGHTS,
    Stage.PROFILE: Step.PROFILE,
    Stage.GRAPH_CAPTURE: Step.CAPTURE,
    Stage.WARMUP: Step.WARMUP,
    Stage.KV_ALLOC: Step.CACHE,
    Stage.SERVING: Step.SERVING,
    Stage.UNKNOWN_OOM: Step.UNKNOWN,
}
_BEFORE_SIZING = (Step.WEIGHTS, Step.PROFILE)
# What the unforeseen cost of each step may grow with, and the odds of each.
_IN_A_BATCH = {"tokens": 4, "sequences": 3, "context": 1.5, "nothing": 1.5}
_IN_GRAPHS = {"largest graph": 5, "graphs": 4, "nothing": 1}
_SUSPECTS: Mapping[Step, Mapping[str, float]] = {
    Step.WEIGHTS: {"weights": 1},
    Step.PROFILE: _IN_A_BATCH | {"compiling": 0.3},
    Step.TRIAL: _IN_GRAPHS,
    Step.CAPTURE: _IN_GRAPHS,
    Step.WARMUP: _IN_A_BATCH,
    Step.CACHE: {"nothing": 1},
    Step.SERVING: _IN_A_BATCH,
    Step.UNKNOWN: {"nothing": 4, "tokens": 2, "sequences": 2, "largest graph": 2, "context": 1, "compiling": 1},
}
# The place in the traceback adds to the odds of one suspect.
_ACCUSED = {
    "sampler": {"sequences": 5},
    "forward": {"tokens": 5},
    "compile": {"compiling": 10},
    "encoder": {"media": 40},
    "autotune": {"tokens": 5},
    "lora": {"adapters": 20},
    "draft": {"draft model": 20},
    "wake": {"nothing": 200},  # Waking takes back the weights and the cache, whatever the batch.
}
# How much more a step wanted than it had, as a multiple of what it had (or of a GiB), and the odds of each: from a
# twentieth to 30 times, most often a half.
_SHORTFALLS = {0.5 * 1.5**power: 1 / (1 + (power / 5) ** 2) ** 2 for power in range(-6, 11)}
# The odds that a step took no more than its estimate, where the estimate alone did not fit.
_AS_ESTIMATED_ODDS = 20


def _failed_step(attempt: Attempt) -> Step | None:
    found = attempt.diagnosis
    if found.part == "workspace":  # It has a fixed size, so the card may well have had room.
        return None
    return Step.TRIAL if found.part == "trial" else _STEPS.get(found.stage)


def is_about_gpu_bytes(attempt: Attempt) -> bool:
    found = attempt.diagnosis
    if found.stage is Stage.FREE_MEMORY:
        return found.part != "context"  # No flag makes the CUDA context smaller.
    return bool(_failed_step(attempt)) or found.stage in (*NEEDS_MORE_CACHE, Stage.NONE)


def informed(setup: Setup, history: Sequence[Attempt]) -> Setup:
    """The setup with the sizing mode and the defaults that the logs have shown."""
    for attempt in history:
        figures, knobs = attempt.diagnosis.figures, attempt.knobs
        failed_check = attempt.diagnosis.stage is Stage.FREE_MEMORY and "requested_bytes" in figures
        if (failed_check or "not_extensible" in figures) and "extensible" not in figures and not knobs.kv_cache_bytes:
            setup = replace(setup, options=replace(setup.options, extensible=False))
        # The engine before V1 reads prompts whole, unless it logs a batch limit for their chunks.
        whole_prompts = "old_engine" in figures and "max_num_batched_tokens" not in figures
        if "no_chunked_prefill" in figures or (whole_prompts and not setup.options.chunked_prefill):
            setup = replace(setup, options=replace(setup.options, chunked_prefill=False))
        if "cpu" in figures or attempt.diagnosis.part == "cpu":
            setup = replace(setup, cpu=True, card=None)
        length = figures.get("model_max_len", figures.get("max_model_len"))
        length = length or (None if knobs.max_model_len else figures.get("final_len"))
        if length and not knobs.fixed_length:
            setup = replace(setup, logged_length=int(length))
        default_batch = not (knobs.max_num_batched_tokens or knobs.max_num_seqs)
        if default_batch and figures.get("max_num_batched_tokens"):
            setup = replace(setup, logged_batched_tokens=int(figures["max_num_batched_tokens"]))
        if default_batch and figures.get("max_num_seqs"):
            setup = replace(setup, logged_seqs=int(figures["max_num_seqs"]))
        if not knobs.max_capture_size and figures.get("max_capture_size"):
            setup = replace(setup, logged_capture_size=int(figures["max_capture_size"]))
    return setup


def _logged(history: Sequence[Attempt], figure: str) -> Iterator[tuple[Attempt, float]]:
    """The attempts that logged a figure above zero, newest first."""
    return ((one, value) for one in reversed(history) if (value := one.diagnosis.figures.get(figure, 0)) > 0)


def _card(setup: Setup, history: Sequence[Attempt]) -> Card | None:
    total = next((int(total) for _, total in _logged(history, "total_bytes")), None)
    if total and not (setup.card and abs(total - setup.card.total_bytes) <= _OTHER_CARD_SHARE * total):
        return Card("", total, total, measured=False)
    return setup.card


def _assumed_card(costs: Costs, history: Sequence[Attempt]) -> Card:
    """One of the size that gives the cache, or the free memory, that was logged."""
    total = max(USUAL_CARD_BYTES, load_of(costs, history[0].knobs).weight_bytes / USUAL_WEIGHT_SHARE if history else 0)
    for attempt in history:
        total = free_at_startup(attempt) or total
        available = attempt.diagnosis.figures.get("available_kv_bytes")
        if available is not None and not attempt.knobs.kv_cache_bytes:
            missing = available - predict(costs, attempt.knobs).ceiling_bytes
            total = max(GIB, costs.card.total_bytes + missing / costs.setup.limits(attempt.knobs).utilization)
    return Card("", int(total), int(total), measured=False)


def _weights(costs: Costs, history: Sequence[Attempt]) -> Costs:
    attempt, logged = next(_logged(history, "weights_bytes"), (history[0], None))
    if logged is None and costs.setup.model:
        return costs
    if logged is None:
        # LoRA slots and a draft model come after the model's own weights, which therefore fitted.
        too_large = attempt.diagnosis.stage is Stage.WEIGHTS and attempt.diagnosis.part not in ("lora", "draft")
        share = 1 if too_large else USUAL_WEIGHT_SHARE
        logged = share * costs.card.total_bytes * costs.setup.limits(attempt.knobs).utilization
    offloaded = (attempt.knobs.cpu_offload_gb or 0) * GIB
    scale = (logged + offloaded) / max(1, load_of(costs, attempt.knobs).weight_bytes + offloaded)
    return replace(costs, weight_scale=scale)


def _graphs(costs: Costs, history: Sequence[Attempt]) -> Costs:
    for attempt in history:
        figures, estimated = attempt.diagnosis.figures, load_of(costs, attempt.knobs).graph_bytes
        set_aside = figures.get("estimated_graph_bytes", 0)
        if not set_aside and "equivalent_utilization" in figures:
            set_aside = (figures.get("utilization", 0) - figures["equivalent_utilization"]) * costs.card.total_bytes
        if estimated and set_aside > 0:
            costs = replace(costs, graph_estimate_scale=set_aside / estimated, graph_scale=set_aside / estimated)
        if estimated and figures.get("graph_bytes", 0) > 0:
            costs = replace(costs, graph_scale=figures["graph_bytes"] / estimated)
    return costs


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


def _requests(costs: Costs, history: Sequence[Attempt]) -> Costs:
    for attempt in reversed(history) if costs.setup.shape.caches else ():
        if stated := _stated_need(attempt.diagnosis.figures):
            load = load_of(costs, attempt.knobs)
            expected = load.blocks.request_bytes(int(stated[0]))
            agrees = costs.setup.model and abs(expected - stated[1]) <= _ROUNDING_BYTES + load.blocks.block_bytes
            return costs if agrees else replace(costs, request_scale=stated[1] / expected)
    if costs.setup.model or any(attempt.diagnosis.stage in SHORTAGES for attempt in history):
        return costs
    load = load_of(costs, history[0].knobs)
    needed = USUAL_CONTEXT_SHARE * max(GIB, predict(costs, history[0].knobs).cache_bytes)
    return replace(costs, request_scale=needed / load.blocks.request_bytes(load.limits.length or USUAL_LENGTH))


def _state_blocks(costs: Costs, history: Sequence[Attempt]) -> Costs:
    for attempt in history:
        if attempt.diagnosis.stage is Stage.STATE_BLOCKS and not attempt.predicted:
            blocks = attempt.diagnosis.figures.get("state_blocks", costs.setup.limits(attempt.knobs).seqs / 2)
            costs = replace(costs, state_bytes=max(1, predict(costs, attempt.knobs).ceiling_bytes) / max(1, blocks))
    return costs


def _first_guesses(step: Step, attempt: Attempt, load: Load, spare: float) -> list[Guess]:
    suspects: dict[str, float] = dict(_SUSPECTS[step])
    for accused, odds in _ACCUSED.get(attempt.diagnosis.part, {}).items():
        suspects[accused] = suspects.get(accused, 0) + odds
    suspects = {follows: odds for follows, odds in suspects.items() if load.units[follows]}
    least, scale = max(0, spare + attempt.diagnosis.refused_bytes), max(GIB, spare)
    return [Guess(_AS_ESTIMATED_ODDS * sum(suspects.values()), "nothing", 0)] + [
        Guess(odds * size_odds, follows, (least + multiple * scale) / load.units[follows])
        for follows, odds in suspects.items()
        for multiple, size_odds in _SHORTFALLS.items()
    ]


def _passed(attempt: Attempt, steps: Sequence[Step]) -> Sequence[Step]:
    failed, stage = _failed_step(attempt), attempt.diagnosis.stage
    if attempt.predicted:
        return ()
    if failed in steps and failed is not Step.UNKNOWN:
        return steps[: steps.index(failed)]
    if stage is Stage.NONE:
        return [step for step in steps if attempt.held_load or step not in (Step.SERVING, Step.UNKNOWN)]
    return _BEFORE_SIZING if stage in NEEDS_MORE_CACHE else ()


def _step(costs: Costs, history: Sequence[Attempt], at: Callable[[Costs, int], Costs], step: Step) -> Costs:
    """Keep the guesses under which the step fails where it failed, and passes where it has passed since."""
    guesses: list[Guess] | None = None
    passed_with = dict(costs.passed_with)
    for number, attempt in enumerate(history):
        load, marked = load_of(costs, attempt.knobs), replace(at(costs, number), guesses={**costs.guesses, step: ()})
        spares = predict(marked, attempt.knobs, load).spare_bytes
        if (spare := spares.get(step)) is None:
            continue
        if _failed_step(attempt) is step:
            guesses = _first_guesses(step, attempt, load, spare) if guesses is None else guesses
            least = spare + (0 if attempt.predicted else attempt.diagnosis.refused_bytes)
            guesses = [guess for guess in guesses if guess.extra_bytes(load) >= least]
        elif step in _passed(attempt, list(spares)):
            passed_with[step] = min(spare, passed_with.get(step, spare))
            if guesses:  # If no guess lets it pass, the failure had a passing cause and is forgotten.
                guesses = [guess for guess in guesses if guess.extra_bytes(load) <= spare] or None
    if guesses is None:
        return replace(costs, passed_with=passed_with)
    total = sum(guess.share for guess in guesses)
    kept = tuple(guess._replace(share=guess.share / total) for guess in guesses)
    return replace(costs, guesses={**costs.guesses, step: kept})


def learn(setup: Setup, history: Sequence[Attempt]) -> Costs:
    """`setup.card` is the card as NVML shows it now."""
    setup = informed(setup, history)
    setup = replace(setup, card=_card(setup, history))
    card = setup.card or Card("", USUAL_CARD_BYTES, USUAL_CARD_BYTES, measured=False)
    costs = Costs(setup, card, _ESTIMATED_SPREAD_BYTES)
    if not history:
        return costs
    costs = _weights(costs, history)
    card = setup.card or _assumed_card(costs, history)
    if not (setup.card and setup.model) or unmodelled(setup, history[0].knobs):
        costs = replace(costs, spread_bytes=_GUESSED_SPREAD_SHARE * card.total_bytes)
    free = list(free_memory(setup, card, history))

    def at(costs: Costs, number: int) -> Costs:
        """The costs with the card as it was during that attempt."""
        return replace(costs, card=with_free(card, free[number]), late_bytes=free[number].late_bytes)

    costs = _requests(_graphs(at(costs, -1), history), history)
    # Each step's room depends on what the steps before it take, and on the cache where that comes first.
    for step in Step:
        if step is Step.TRIAL:
            costs = explain_overhead(costs, history, at)
        costs = _step(costs, history, at, step)
    return _state_blocks(explain_overhead(costs, history, at) if costs.guesses else costs, history)
