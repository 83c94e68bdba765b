"""Why nothing more can be done, and what the user could do instead."""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.footprint import footprint_bytes, host_reserve_bytes, limit_margin_bytes, needed_cache_bytes
from safeserve.budget.policy import ALL_FLAGS, MemoryLimit, Policy
from safeserve.budget.setup import Model
from safeserve.budget.weights import weight_bytes
from safeserve.diagnosis.stages import SHORTAGES, FailureDetail, LogFact, Stage
from safeserve.engine.command import Command
from safeserve.engine.vllm_settings import VllmSettings, changed_words
from safeserve.errors import Suggestion
from safeserve.remedies.changes import describe
from safeserve.remedies.headroom import highest_utilization
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.prediction import memory_use, predict
from safeserve.remedies.problem import SHORTER_CONTEXT, Problem
from safeserve.remedies.search import Candidate, Search
from safeserve.remedies.setting_table import LIMITS, MORE_GPUS, MORE_MEMORY, PERMISSIONS, permission_of
from safeserve.remedies.types import NoRemedy
from safeserve.units import GIB, size

# A way out that is less likely to work than this is not named.
LIKELY = 0.4
# A way out gives at least this context, where one that long was wanted.
USEFUL_LENGTH = 8192
_MOST_GPUS = 64
# Bits for each weight, with the scales, in the checkpoints that most models have. The first is the usual answer.
_CHECKPOINTS = {"a 4-bit (AWQ or GPTQ)": 4.25, "an FP8": 8.0}
# A checkpoint that is no lighter than this has as few bits already, and differs only in what it leaves unquantized.
_MOST_LIGHTER_SHARE = 0.7


def shortfall(problem: Problem) -> str:
    calibrated, found = problem.calibrated, problem.last.diagnosis
    use, free = memory_use(calibrated, problem.last.settings), calibrated.card.free_bytes
    weights = use.weight_bytes if problem.setup.model or problem.logged("weights_bytes") else 0
    if problem.setup.card and weights > free:
        return f"the weights need {size(weights)} on each GPU and {size(free)} is free: {size(weights - free)} short"
    if found.stage is Stage.WEIGHTS:
        amount = f" (at least {size(found.refused_bytes)} short)" if found.refused_bytes else ""
        return f"the weights do not fit{amount}, and no context, batch or utilization setting makes them smaller"
    if found.stage is Stage.FREE_MEMORY and found.part is FailureDetail.CONTEXT:
        return "the GPU has no room even for a CUDA context"
    if found.stage not in SHORTAGES:
        return "every remedy for this stage has been tried, is locked or cannot be enough"
    length, workload, leanest = problem.least_length, problem.workload, Search(problem).leanest()
    short = memory_use(calibrated, leanest).request_bytes(length, workload) - predict(calibrated, leanest).cache_bytes
    several = f"{workload.requests} requests of {workload.length_within(length):,} tokens"
    wanted = several if workload.requests > 1 else f"{length:,} tokens"
    return f"the KV cache is {max(0.01, short / GIB):.2f} GiB short of {wanted}, even with the leanest allowed settings"


def _likely(problem: Problem) -> bool:
    return Search(problem).best_chance() >= LIKELY


def _flags(problem: Problem, settings: VllmSettings) -> tuple[str, ...]:
    return tuple(changed_words(Command.parse([], problem.setup.release), problem.permitted, settings))


def lighter_checkpoints(problem: Problem) -> Iterator[Suggestion]:
    setup, settings = problem.setup, problem.last.settings
    if not setup.model:
        if problem.last.diagnosis.stage is Stage.WEIGHTS:
            is_quantized = LogFact.STATES_QUANTIZATION in problem.signs and LogFact.UNQUANTIZED not in problem.signs
            yield Suggestion("a smaller model" if is_quantized else "a quantized checkpoint (FP8, AWQ or GPTQ)")
        return
    for name, bits in _CHECKPOINTS.items():
        lighter = Model(replace(setup.shape, weight_bits=bits))
        weights = weight_bytes(setup, settings, lighter)
        is_lighter = weights < _MOST_LIGHTER_SHARE * weight_bytes(setup, settings, setup.model)
        if is_lighter and _likely(problem.supposing(setup=replace(setup, model=lighter), weight_scale=1)):
            yield Suggestion(f"{name} checkpoint, with about {size(weights)} of weights on each GPU")


def _uses(problem: Problem, settings: VllmSettings, permission: str) -> bool:
    if permission == SHORTER_CONTEXT:
        return bool(problem.promised_length and (settings.fixed_length or math.inf) < problem.promised_length)
    if permission != MORE_MEMORY:
        return any(permission_of(setting) == permission for setting in problem.first.differences(settings))
    larger_cache = (settings.kv_cache_bytes or 0) > (problem.first.kv_cache_bytes or 0)
    return larger_cache or (settings.utilization or 0) > highest_utilization(problem, settings)


def _best_with(problem: Problem, permission: str) -> Candidate | None:
    search = Search(problem.with_policy(allowed=problem.policy.allowed | {permission}))
    may_help = (
        problem.promised_length if permission == SHORTER_CONTEXT else _uses(problem, search.leanest(), permission)
    )
    best = search.best() if may_help and search.best_chance() >= LIKELY else None
    return best if best and _uses(problem, best.settings, permission) else None


def with_permission(problem: Problem) -> list[tuple[str, Candidate]]:
    """The settings that each permission not yet given would make possible, where they use it. Cheapest first."""
    card = replace(problem.calibrated.card, usable_count=_MOST_GPUS)
    on_another_machine, found = problem.supposing(card=card), []
    for permission in (permission for permission in PERMISSIONS if permission not in problem.policy.allowed):
        best = _best_with(problem, permission)
        if not best and permission == MORE_GPUS:
            best = _best_with(on_another_machine, permission)
        found += [(permission, best)] if best else []
    return sorted(found, key=lambda pair: pair[1].score)


def _more_room(problem: Problem) -> Iterator[Suggestion]:
    """Changes of checkpoint, hardware or precision with which the problem has a solution."""
    yield from lighter_checkpoints(problem)
    problem = problem.with_policy(min_len=max(problem.policy.min_len, USEFUL_LENGTH))
    # A way out reads best as one change, so the batch limits and graphs join it only where it needs them.
    alone = dict(with_permission(problem.without(*LIMITS)))
    for permission, with_limits in with_permission(problem):
        found = alone.get(permission, with_limits)
        text = f"{PERMISSIONS[permission]}: {_cost_of(problem, found.settings, permission)}"
        if _lacks_gpus(problem, found.settings):
            text += f", but this machine has only {problem.calibrated.card.usable_count} with that much free"
        yield Suggestion(f"{text} (--safe-allow {permission})", _flags(problem, found.settings))


def _permits(permission: str, setting: str) -> bool:
    return setting == "max_model_len" if permission == SHORTER_CONTEXT else permission_of(setting) == permission


def _cost_of(problem: Problem, settings: VllmSettings, permission: str) -> str:
    changes = describe(problem.calibrated, problem.permitted, settings)
    return "; ".join(change.cost for change in changes if _permits(permission, change.knob))


def _lacks_gpus(problem: Problem, settings: VllmSettings) -> bool:
    card, ranks = problem.calibrated.card, problem.setup.ranks(settings)
    return card.measured and ranks > max(card.usable_count, problem.setup.ranks(problem.first))


def limit_that_holds(problem: Problem, length: int) -> str | None:
    """A size for --safe-memory, where one that was given is all that stands in the way of this context."""
    setup, policy, settings = problem.setup, problem.policy, problem.permitted
    if not (setup.card and setup.model and (policy.memory.size_bytes or policy.memory.share)):
        return None
    cache = needed_cache_bytes(setup, settings, length, policy)
    taken = footprint_bytes(setup, replace(settings, kv_cache_bytes=None), cache) + limit_margin_bytes(setup, settings)
    gib, now = math.ceil(taken / GIB), policy.memory.bytes_of(setup.card)
    return f"{gib}GiB" if now < gib * GIB <= setup.card.free_bytes - host_reserve_bytes(setup.card, policy) else None


def without_neighbours(problem: Problem) -> Iterator[Suggestion]:
    calibrated, card = problem.calibrated, problem.calibrated.card
    others = card.neighbour_bytes + calibrated.late_bytes
    idle = problem.supposing(card=replace(card, free_bytes=card.total_bytes), late_bytes=0)
    if others > NEIGHBOUR_BYTES and (problem.last.diagnosis.part is FailureDetail.CONTEXT or _likely(idle)):
        amount = f"the {size(others)}" if problem.setup.card else "the memory"  # Of an assumed GPU it is a guess.
        yield Suggestion(f"free {amount} that other processes hold on the GPU")


def _relaxations(problem: Problem) -> Iterator[Suggestion]:
    """What the user has ruled out, where giving that up would be enough."""
    calibrated, policy, card = problem.calibrated, problem.policy, problem.calibrated.card
    if problem.last.diagnosis.stage in SHORTAGES:
        settings = problem.last.settings
        cache = predict(calibrated, settings).cache_bytes
        length = memory_use(calibrated, settings).longest(cache, problem.least_length, problem.workload)
        if policy.memory != MemoryLimit():
            limit = limit_that_holds(problem, problem.least_length)
            yield Suggestion(f"raise --safe-memory from {policy.memory.text}{f' to {limit}' if limit else ''}")
        if card.unified and policy.host_reserve_bytes:
            yield Suggestion(f"lower --safe-host-reserve from {size(policy.host_reserve_bytes)}")
        if policy.concurrency and not policy.typical_len:
            yield Suggestion("give --safe-typical-len, if most requests are shorter than the context")
        elif (policy.typical_len or 1) <= length < problem.least_length:
            yield Suggestion(
                f"accept a context of {length:,} tokens", _flags(problem, replace(settings, max_model_len=length))
            )
    locks = ", ".join(flag if flag == ALL_FLAGS else f"--{flag}" for flag in sorted(policy.locked))
    looser = {
        "lower --safe-concurrency": replace(policy, concurrency=None),
        "lower --safe-min-seqs": replace(policy, min_seqs=1) if policy.min_seqs != Policy.min_seqs else policy,
        f"unlock {locks} (held by --safe-lock, or the context by --safe-profile)": replace(policy, locked=frozenset()),
    }
    for text, other in looser.items():
        best = Search(replace(problem, policy=other)).best() if other != policy else None
        if best and best.chance >= LIKELY:
            yield Suggestion(text, _flags(problem, best.settings) if other.locked != policy.locked else ())


def dead_end(problem: Problem) -> NoRemedy:
    """With the model and the GPU known, `planning/offers.py` finds whole commands in place of the ways in words."""
    in_words = () if problem.can_be_planned else (*_relaxations(problem), *_more_room(problem))
    return NoRemedy(shortfall(problem), (*without_neighbours(problem), *in_words))
