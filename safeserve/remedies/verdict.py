"""What `plan` concludes from the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.cache import most_seqs
from safeserve.budget.estimate import Budget, estimate, shrinkage_bytes, unmodelled
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import SHORTAGES, Diagnosis, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies.ceilings import within_ceilings
from safeserve.remedies.changes import describe
from safeserve.remedies.choose import choose
from safeserve.remedies.dead_ends import more_room
from safeserve.remedies.first_launch import forecast
from safeserve.remedies.learn import learn
from safeserve.remedies.measured import measured_budget
from safeserve.remedies.predict import load_of, longest
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import CERTAIN_FAILURES, certain_failure
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy, WayOut
from safeserve.units import size

Verdict = Literal["fits", "fits_with_changes", "uncertain", "does_not_fit"]
_EVEN_CHANCE = 0.5
_USUAL_LENGTHS = (2048, 8192, 32768, 131072)


@dataclass(frozen=True)
class Plan:
    verdict: Verdict
    reason: str
    budget: Budget | None = None
    length: int | None = None
    max_concurrency: float | None = None
    typical_concurrency: float | None = None  # over all replicas
    longest: int | None = None
    capacity: tuple[tuple[int, float], ...] = ()  # contexts, and the full requests of each that the cache holds
    shortfall_bytes: int | None = None
    short_of: Literal["weights", "cache"] | None = None
    remedy: Remedy | None = None
    ways_out: tuple[WayOut, ...] = ()
    measured: bool = False


def make_plan(setup: Setup, typed: Knobs, policy: Policy, earlier: Sequence[Attempt] = ()) -> Plan:
    """`earlier` holds launches of this model on this card and release, which overrule the estimate."""
    costs, ceiling = learn(setup, earlier), within_ceilings(setup, typed, policy)
    asked, workload = ceiling.knobs, policy.workload(setup)
    budget = measured_budget(costs, asked, earlier) if earlier else estimate(setup, asked)
    length = costs.setup.limits(asked).length
    if not (budget and length):
        return Plan("uncertain", "too little is known of the GPU or the model to estimate", budget)
    load = load_of(costs, asked)
    fitting = longest(costs, load, budget.kv_cache_bytes, setup.length_limit or length, workload)
    if asked.max_model_len == AUTO:
        length = max(min(fitting, length), min(policy.least_length, length))
    need = int(costs.request_scale * load.blocks.workload_bytes(length, workload))
    weights_short = budget.weights_bytes - costs.card.free_bytes
    shortfall = weights_short if weights_short > 0 else need - budget.kv_cache_bytes
    verdict, reason, outcome = _judge(setup, asked, policy, earlier, budget, need)
    ways_out = outcome.ways_out if isinstance(outcome, DeadEnd) else ()
    if shortfall > 0 and not ways_out:
        history = [Attempt(asked, Diagnosis(Stage.KV_TOO_SMALL), setup.card, predicted=True)]
        whole = replace(policy, locked=policy.locked | {"max-model-len"})
        ways_out = tuple(more_room(Problem(learn(setup, [*earlier, *history]), asked, whole, history)))
    remedy = outcome if isinstance(outcome, Remedy) else ceiling if ceiling.changes and not outcome else None
    if remedy and ceiling.changes:
        remedy, reason = replace(remedy, changes=describe(costs, typed, remedy.knobs)), f"{ceiling.why}; {reason}"
    typical = workload.length_within(length)
    lengths = sorted({*(usual for usual in _USUAL_LENGTHS if usual < fitting), fitting, typical, length} - {0})
    held = {one: load.blocks.concurrency(budget.kv_cache_bytes / costs.request_scale, one) for one in lengths}
    return Plan(
        verdict=verdict,
        reason=reason,
        budget=budget,
        length=length,
        max_concurrency=round(held[length], 3),
        typical_concurrency=round(setup.options.data_parallel * held[typical], 3),
        longest=fitting,
        capacity=tuple(held.items()) if fitting else (),
        shortfall_bytes=shortfall if shortfall > 0 else None,
        short_of=None if shortfall <= 0 else "weights" if weights_short > 0 else "cache",
        remedy=remedy,
        ways_out=ways_out,
        measured=bool(earlier),
    )


def as_measured(setup: Setup, typed: Knobs, policy: Policy, starts: Sequence[Attempt], end: Remedy | DeadEnd) -> Plan:
    """The verdict is what became of real launches, and the budget is that of the last one."""
    last = starts[-1]
    plan = make_plan(setup, last.knobs, policy, starts)
    first = f"as given, vLLM {starts[0].diagnosis.summary()}"
    if isinstance(end, DeadEnd):
        return replace(
            plan, verdict="does_not_fit", reason=f"{first}; {end.reason}", remedy=None, ways_out=end.ways_out
        )
    changes = describe(learn(setup, starts), typed, end.knobs)
    if not last.came_up:
        reason = f"{first}; the attempts ran out before these could be tried"
        return replace(plan, verdict="uncertain", reason=reason, remedy=replace(end, changes=changes))
    return replace(
        plan,
        verdict="fits_with_changes" if len(starts) > 1 else "fits",
        reason=f"{first}, and it started with these" if len(starts) > 1 else "vLLM started",
        max_concurrency=last.diagnosis.figures.get("max_concurrency", plan.max_concurrency),
        shortfall_bytes=None,
        short_of=None,
        remedy=replace(end, changes=changes),
        ways_out=(),
    )


def as_tenant(setup: Setup, typed: Knobs, policy: Policy, share: Knobs) -> Plan:
    """The plan for a server that must stay within its share of the card."""
    fixed = replace(policy, locked=policy.locked | {"gpu-memory-utilization"}, host_reserve_bytes=0)
    plan = make_plan(setup, share, fixed)
    if plan.verdict == "does_not_fit":
        return plan
    knobs = plan.remedy.knobs if plan.remedy else share
    changes = describe(learn(setup, []), typed, knobs)
    changes = tuple(replace(one, cost="its share of the card") if one.knob == "utilization" else one for one in changes)
    return replace(plan, remedy=Remedy(knobs, "", changes))


def _judge(
    setup: Setup, asked: Knobs, policy: Policy, earlier: Sequence[Attempt], budget: Budget, need: int
) -> tuple[Verdict, str, Remedy | DeadEnd | None]:
    expected = forecast(setup, asked, policy, earlier)
    outcome, failure = expected.outcome, certain_failure(setup, asked, policy)
    if isinstance(outcome, DeadEnd):
        return "does_not_fit", outcome.reason, outcome
    if not earlier and (guesses := unmodelled(setup, asked)):
        return "uncertain", f"the estimate does not model {', '.join(guesses)}", outcome
    needs = "the workload needs" if policy.concurrency else "the context needs"
    sizes = f"{needs} {size(need)} of cache, and about {size(max(0, budget.kv_cache_bytes))} is left for it"
    sizes = sizes if setup.shape.caches else "the model keeps no KV cache"
    seqs = setup.limits(asked).seqs
    shrinkage = shrinkage_bytes(setup, asked, budget)
    if not failure and need <= budget.kv_cache_bytes_low:
        fewest = most_seqs(setup, asked, budget.kv_cache_bytes_low + shrinkage)
        if fewest is None or seqs <= fewest:
            return "fits", sizes, None
        likely = most_seqs(setup, asked, budget.kv_cache_bytes + shrinkage)
        reason = f"vLLM needs a Mamba state block for each of {seqs} sequences, and has about {likely}"
        return "uncertain", reason, outcome
    if not failure and need <= budget.kv_cache_bytes_high:
        return "uncertain", f"{sizes}, which is too close to call", outcome
    if not expected.failure:
        attempt = Attempt(asked, failure or Diagnosis(Stage.KV_TOO_SMALL), setup.card, predicted=True)
        outcome = choose(setup, asked, policy, [attempt], earlier)
    if isinstance(outcome, DeadEnd):
        return "does_not_fit", outcome.reason, outcome
    assert outcome
    if failure and failure.stage not in SHORTAGES:
        sizes = f"as given, the command {CERTAIN_FAILURES[failure.stage]}"
    # A remedy that needs less overhead than the estimate expects is a hope, not a fit.
    return "fits_with_changes" if outcome.chance >= _EVEN_CHANCE else "uncertain", sizes, outcome
