"""What `plan` concludes: whether the command fits as given, and if not, whether the search's remedy does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.cache import in_whole_blocks
from safeserve.budget.estimate import UNMODELLED_DOUBT, Budget
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.budget.weights import certain_weight_bytes
from safeserve.diagnosis.sites import ScalesWith
from safeserve.diagnosis.stages import SHORTAGES, Diagnosis, Stage
from safeserve.engine.values import AUTO
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Suggestion
from safeserve.planning.ceilings import within_ceilings
from safeserve.planning.first_launch import auto_if_doubtful
from safeserve.planning.judge import Answer, Judgement, judge
from safeserve.remedies.changes import describe
from safeserve.remedies.choose import searched
from safeserve.remedies.dead_ends import shortfall
from safeserve.remedies.learn import learn
from safeserve.remedies.prediction import memory_use
from safeserve.remedies.problem import Problem
from safeserve.remedies.search import Search
from safeserve.remedies.setting_table import SEARCHED, permission_of, seqs
from safeserve.remedies.types import Attempt, Change, Remedy

Verdict = Literal["fits", "fits_with_changes", "uncertain", "does_not_fit"]
_AFTER_CHANGES: dict[Answer, Verdict] = {
    Answer.YES: "fits_with_changes",
    Answer.MAYBE: "uncertain",
    Answer.NO: "does_not_fit",
}
_SURE_CHANCE = 0.6  # Settings that the search gives this chance are inside the range that the judge allows.
SURE_CHANCE_WITH_AUTO = 0.9  # With this one, the shortest context fits at the low end of that range.
_USUAL_LENGTHS = (2048, 8192, 32768, 131072)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    given: Judgement  # of the command as it was given
    settings: VllmSettings  # of the command to run
    shown: Judgement  # of that command


@dataclass(frozen=True)
class Plan:
    verdict: Verdict
    reason: str
    settings: VllmSettings  # of the command to run
    changes: tuple[Change, ...] = ()
    served_length: int | None = None  # that command's context. With `auto`, the one to expect
    ways_out: tuple[Suggestion, ...] = ()  # only for a server that shares its GPU
    can_rehearsal_tell: bool = False  # what the estimate cannot
    measured: bool = False
    rehearsed: bool = False
    # These describe the command as it was given, or the last launch if there were any.
    budget: Budget | None = None
    length: int | None = None
    max_concurrency: float | None = None
    typical_concurrency: float | None = None  # over all replicas
    longest: int | None = None
    capacity: tuple[tuple[int, float], ...] = ()  # contexts, and the full requests of each that the cache holds
    shortfall_bytes: int | None = None
    short_of: Literal["weights", "cache"] | None = None

    def refused(self, reason: str) -> "Plan":
        """For a reason that no remedy answers."""
        return replace(self, verdict="does_not_fit", reason=reason, changes=(), served_length=None)

    def unrehearsed(self, *, may_be_real: bool) -> "Plan":
        """The estimate, in place of a rehearsal. If what ended that `may_be_real`, nothing is sure to start."""
        reason = f"by the estimate alone, since it could not be rehearsed: {self.reason}"
        verdict = "uncertain" if may_be_real and self.verdict != "does_not_fit" else self.verdict
        return replace(self, verdict=verdict, reason=reason, can_rehearsal_tell=False)


def failing(
    setup: Setup, permitted: VllmSettings, policy: Policy, failure: Diagnosis, earlier: Sequence[Attempt] = ()
) -> Problem:
    """The search's problem, had these settings been launched and failed."""
    return Problem.of(setup, permitted, policy, [Attempt.foreseen(setup, permitted, failure)], earlier)


def leanest(setup: Setup, permitted: VllmSettings, policy: Policy, *kept: str) -> VllmSettings:
    """With everything given up that may be, except these settings. It is much quicker than a search."""
    short = Attempt.foreseen(setup, permitted, Diagnosis(Stage.KV_TOO_SMALL))
    return Search(Problem(learn(setup, []), permitted, policy, [short]).without(*kept)).leanest()


def weights_cannot_fit(setup: Setup, permitted: VllmSettings, policy: Policy) -> bool:
    """Whatever the policy allows. It is quicker to tell than a judgement."""
    may_shrink = any(
        ScalesWith.WEIGHTS in row.shrinks and permission_of(row.name) in policy.allowed for row in SEARCHED
    )
    if may_shrink or not (setup.model and setup.card):
        return False
    certain = certain_weight_bytes(setup, permitted, setup.model)
    return certain * (1 - UNMODELLED_DOUBT if setup.shape.unmodelled else 1) > setup.card.free_bytes


def may_hold(setup: Setup, permitted: VllmSettings, policy: Policy, length: int) -> bool:
    """It spares the search wherever not even the leanest settings might."""
    if weights_cannot_fit(setup, permitted, policy):
        return False
    if (given := judge(setup, permitted, policy)).by_range is not Answer.NO or given.is_rejected:
        return not given.is_rejected
    lean = replace(leanest(setup, permitted, policy), max_model_len=length)
    return judge(setup, lean, policy).by_range is not Answer.NO


def with_sure_context(
    settings: VllmSettings, permitted: VllmSettings, policy: Policy, found: Judgement
) -> VllmSettings:
    """A context that safeserve shortens is made short enough for plain vLLM, which has no second attempt."""
    length = in_whole_blocks(found.surely_longest)
    is_ours = settings.fixed_length and settings.fixed_length != permitted.fixed_length
    is_shorter = policy.least_length <= length and found.surely_longest < found.length
    return replace(settings, max_model_len=length) if is_ours and is_shorter else settings


def decide(setup: Setup, permitted: VllmSettings, policy: Policy, earlier: Sequence[Attempt] = ()) -> Decision:
    given = judge(setup, permitted, policy, earlier)
    if given.answer is Answer.YES:
        return Decision("fits", given, permitted, given)
    if given.is_rejected:
        return Decision("does_not_fit", given, permitted, given)
    if given.by_range is not Answer.NO:
        auto = auto_if_doubtful(setup, permitted, policy, earlier)
        settings = auto.settings if auto else permitted
        return Decision("uncertain", given, settings, judge(setup, settings, policy, earlier) if auto else given)
    remedied = _remedied(setup, permitted, policy, earlier, given)
    return replace(remedied, verdict="uncertain") if given.is_guess else remedied


def _remedied(
    setup: Setup, permitted: VllmSettings, policy: Policy, earlier: Sequence[Attempt], given: Judgement
) -> Decision:
    assert given.failure
    problem = failing(setup, permitted, policy, given.failure, earlier)

    def changed_to(settings: VllmSettings) -> Decision:
        settings = with_sure_context(settings, permitted, policy, judge(setup, settings, policy, earlier))
        shown = judge(setup, settings, policy, earlier)
        return Decision(_AFTER_CHANGES[shown.by_range], given, settings, shown)

    if not (found := searched(problem)):
        return Decision("does_not_fit", given, permitted, given)
    # The search counts on another attempt if it is wrong, so it may take a long shot. Plain vLLM has only one.
    cheapest = changed_to(found.settings)
    if cheapest.verdict == "does_not_fit" and (surer := Search(problem, least_chance=_SURE_CHANCE).best()):
        found, cheapest = Remedy(surer.settings, ""), changed_to(surer.settings)
    # Only a little more cache may stand between `auto` and a sure answer.
    if cheapest.verdict == "uncertain" and cheapest.settings.max_model_len == AUTO:
        surer = Search(problem, least_chance=SURE_CHANCE_WITH_AUTO).best()
        if surer and (roomier := changed_to(surer.settings)).verdict == "fits_with_changes":
            return roomier
    # For the same reason a sure command is worth fewer sequences, where they are what is in doubt.
    if cheapest.shown.failure and cheapest.shown.failure.stage not in SHORTAGES and problem.may_change("max_num_seqs"):
        fewer = (count for count in seqs(problem) if count < setup.limits(found.settings).seqs)
        others = (changed_to(replace(found.settings, max_num_seqs=count)) for count in fewer)
        return next((one for one in others if one.verdict == "fits_with_changes"), cheapest)
    return cheapest


def with_figures(plan: Plan, setup: Setup, settings: VllmSettings, policy: Policy, earlier: Sequence[Attempt]) -> Plan:
    found, calibrated = judge(setup, settings, policy, earlier), learn(setup, earlier)
    if not (budget := found.budget):
        return plan
    weights_short = budget.weights_bytes - calibrated.card.free_bytes
    short = weights_short if weights_short > 0 else found.need_bytes - budget.kv_cache_bytes
    typical, blocks = policy.workload(setup).length_within(found.length), memory_use(calibrated, settings).blocks
    lengths = {*(usual for usual in _USUAL_LENGTHS if usual < found.longest), found.longest, typical, found.length}
    cache = budget.kv_cache_bytes / calibrated.request_scale
    held = {one: blocks.concurrency(cache, one) for one in sorted(lengths - {0})}
    return replace(
        plan,
        measured=bool(earlier),
        budget=budget,
        length=found.length,
        max_concurrency=round(held[found.length], 3),
        typical_concurrency=round(setup.fixed_flags.data_parallel * blocks.requests_held(cache, typical), 3),
        longest=found.longest,
        capacity=tuple(held.items()) if found.longest else (),
        shortfall_bytes=short if short > 0 else None,
        short_of=None if short <= 0 else "weights" if weights_short > 0 else "cache",
    )


def make_plan(setup: Setup, typed: VllmSettings, policy: Policy, earlier: Sequence[Attempt] = ()) -> Plan:
    """`earlier` holds launches of this model on this GPU and release, which overrule the estimate."""
    ceiling = within_ceilings(setup, typed, policy)
    permitted = ceiling.settings
    decision = decide(setup, permitted, policy, earlier)
    given, shown = decision.given, decision.shown
    plan = with_figures(Plan(decision.verdict, given.reason, decision.settings), setup, permitted, policy, earlier)
    if decision.verdict == "does_not_fit":
        assert given.failure
        if given.failure.stage in (*SHORTAGES, Stage.WEIGHTS) and not setup.fixed_flags.fixed_blocks:
            return plan.refused(shortfall(failing(setup, permitted, policy, given.failure, earlier)))
        return plan.refused(given.reason if given.is_rejected else f"{given.reason}, and nothing permitted helps")
    reasons = [ceiling.why, given.reason]
    if given.answer is Answer.NO and shown.answer is Answer.MAYBE:
        reasons.append(f"after the changes, {shown.reason}")
    is_as_permitted = decision.settings == permitted
    return replace(
        plan,
        reason="; ".join(filter(None, reasons)),
        changes=ceiling.changes if is_as_permitted else describe(learn(setup, earlier), typed, decision.settings),
        served_length=shown.length or None,
        can_rehearsal_tell=decision.verdict == "uncertain"
        and not (setup.card and (setup.card.rocm or setup.card.unified)),
    )
