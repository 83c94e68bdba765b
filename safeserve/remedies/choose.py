"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from safeserve.budget.estimate import CONTEXT_BYTES
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import SHORTAGES, Diagnosis, Stage
from safeserve.engine.knobs import AUTO, FLAGS, Knobs
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.costs import describe
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.evidence import NEIGHBOUR_BYTES
from safeserve.remedies.fitting import fit
from safeserve.remedies.moves import AUTO_LENGTH, Moves
from safeserve.remedies.steps import STEPS
from safeserve.remedies.types import PERMISSIONS, Attempt, DeadEnd, Policy, Remedy, WayOut

# By then the figures do not explain the failure, and steps sized from them would only creep.
_MOST_FAILURES_OF_A_STAGE = 8
# How vLLM's errors refer to a knob, besides by its flag.
_OTHER_NAMES = {
    "max_capture_size": "cudagraph.capture|capture.size",
    "graph_mode": "cudagraph.?mode",
    "kv_cache_dtype": "fp8",
    "tensor_parallel": "tensor.parallel|world.size|available GPUs",
    "cpu_offload_gb": "offload",
    "expandable_segments": "expandable.segments",
}


def _rejected(attempt: Attempt, accepted: Knobs) -> str | None:
    """The knob that safeserve changed and vLLM then refused, if that is why the attempt failed."""
    if attempt.diagnosis.stage is not Stage.NOT_MEMORY:
        return None
    mentions = []
    for knob in accepted.differences(attempt.knobs):
        names = [flag.replace("-", "[-_]") for flag in FLAGS[knob]] + [_OTHER_NAMES.get(knob, knob)]
        if found := re.search("|".join(names), attempt.diagnosis.cause, re.IGNORECASE):
            mentions.append((found.start(), knob))
    knob = min(mentions, default=(0, ""))[1]
    return AUTO_LENGTH if knob == "max_model_len" and attempt.knobs.max_model_len == AUTO else knob or None


def _transient(moves: Moves) -> str | None:
    """Why the very same launch is worth one more try."""
    last, now = moves.last, moves.beliefs.card
    if sum(attempt.knobs == last.knobs for attempt in moves.history) > 1:
        return None
    if last.diagnosis.stage is Stage.PROFILING_RACE:
        return "the same settings again, now that memory is steady"
    released = last.card and now.measured and now.free_bytes > last.card.free_bytes + NEIGHBOUR_BYTES
    enough = now.free_bytes - CONTEXT_BYTES >= last.diagnosis.figures.get("requested_bytes", 0)
    if last.diagnosis.stage in (Stage.FREE_MEMORY, Stage.WEIGHTS) and released and enough:
        return "the same settings again, since another process has released its memory"
    return None


def _next_step(moves: Moves) -> Remedy | None:
    knobs, stage = moves.last.knobs, moves.last.diagnosis.stage
    if moves.beliefs.failures(stage) >= _MOST_FAILURES_OF_A_STAGE:
        return None
    for step in STEPS.get(stage, ()):
        stepped = step.apply(moves, knobs)
        if stepped == knobs and stage not in SHORTAGES:
            continue
        fitted = fit(moves, stepped) if step.fits_context else stepped
        if fitted and moves.is_new(fitted) and (changes := describe(moves.beliefs, knobs, fitted)):
            return Remedy(fitted, step.text, changes)
    return None


def choose(setup: Setup, asked: Knobs, policy: Policy, history: Sequence[Attempt]) -> Remedy | DeadEnd:
    """`setup.card` is the card as it is now; `history` ends with the attempt that has just failed."""
    counted: list[Attempt] = []
    withdrawn: set[str] = set()
    rejected = None
    for attempt in history:
        if rejected := _rejected(attempt, counted[-1].knobs if counted else asked):
            withdrawn.add(rejected)
        else:
            counted.append(attempt)
    last = history[-1]
    if not counted:
        return Remedy(asked, "vLLM rejected a change", describe(Beliefs(setup, history), last.knobs, asked))
    if length := last.diagnosis.figures.get("room_for_len"):
        longer = replace(last.knobs, max_model_len=int(length))
        return Remedy(longer, "the context that the cache holds", describe(Beliefs(setup, history), last.knobs, longer))
    if not rejected and last.diagnosis.stage not in (*STEPS, Stage.PROFILING_RACE):
        fix = last.diagnosis.fix
        return DeadEnd(last.diagnosis.cause, (WayOut(fix),) if fix else ())
    moves = Moves(setup, asked, policy, counted, frozenset(withdrawn))
    if not rejected and (why := _transient(moves)):
        return Remedy(last.knobs, why)
    if last.diagnosis.stage is Stage.PROFILING_RACE:
        way_out = WayOut("start when the other processes on the GPU are steady, or pin --kv-cache-memory-bytes")
        return DeadEnd("another process keeps changing how much GPU memory is free", (way_out,))
    remedy = _next_step(moves)
    if not remedy or any(remedy.knobs == attempt.knobs for attempt in history):
        return dead_end(moves)
    if rejected:
        why = "vLLM rejected a change, so it is withdrawn"
        return Remedy(remedy.knobs, why, describe(moves.beliefs, last.knobs, remedy.knobs))
    return remedy


def alternatives(setup: Setup, asked: Knobs, diagnosis: Diagnosis) -> Iterator[Remedy]:
    """Independent remedies for one failure, cheapest first: each is the best that avoids those before it."""
    served = diagnosis.figures.get("final_len") or asked.max_model_len if diagnosis.stage is Stage.SERVING else None
    history = [Attempt(asked, diagnosis, served_length=int(served) if served and served != AUTO else None)]
    locked: frozenset[str] = frozenset()
    seen = set()
    for allowed in (frozenset[str](), frozenset(PERMISSIONS)):
        while isinstance(remedy := choose(setup, asked, Policy(locked=locked, allowed=allowed), history), Remedy):
            if remedy.knobs not in seen:
                seen.add(remedy.knobs)
                yield remedy
            # The context is refitted along with most remedies; lock it only when it was the whole remedy.
            knobs = [change.knob for change in remedy.changes]
            main = [knob for knob in knobs if knob != "max_model_len"] or knobs
            flags = {(FLAGS[knob] or (knob,))[0] for knob in main}
            if flags <= locked:
                break
            locked |= flags
