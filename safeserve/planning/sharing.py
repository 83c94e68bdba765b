"""Splitting a GPU between servers. Each gets what it needs, and those that generate text share the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import margin_bytes
from safeserve.budget.footprint import (
    UTILIZATION_STEPS,
    footprint_bytes,
    host_reserve_bytes,
    needed_cache_bytes,
    utilization_for,
)
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.command import Command
from safeserve.engine.vllm_settings import VllmSettings, changed_words
from safeserve.errors import Suggestion
from safeserve.planning.ceilings import within_ceilings
from safeserve.planning.offer_words import offer_in_words
from safeserve.planning.offers import offers
from safeserve.planning.variants import Variant
from safeserve.planning.verdict import Plan, failing, leanest, make_plan
from safeserve.remedies.changes import describe
from safeserve.remedies.dead_ends import lighter_checkpoints
from safeserve.remedies.learn import learn
from safeserve.units import size


@dataclass(frozen=True)
class Tenant:
    setup: Setup  # with a model
    typed: VllmSettings
    policy: Policy

    @property
    def fixed_settings(self) -> VllmSettings | None:
        """Its settings, where the user has said how much it takes."""
        own = within_ceilings(self.setup, self.typed, replace(self.policy, host_reserve_bytes=0)).settings
        return own if own.utilization or own.kv_cache_bytes else None

    def _fixed_bytes(self, card: Card, settings: VllmSettings) -> float:
        if settings.kv_cache_bytes:
            return footprint_bytes(self.setup, settings, settings.kv_cache_bytes)
        idle = replace(card, free_bytes=card.total_bytes)
        outside = 1 - utilization_for(self.setup, settings, idle, card.total_bytes)
        return (self.setup.utilization(settings) + outside) * card.total_bytes

    def wants_bytes(self, card: Card, *, insists: bool = True) -> list[float]:
        """What it takes at each step from its leanest settings to all that it could use, dearest step first.

        If it `insists`, a typed context comes before any server's graphs and batches.
        """
        problem = failing(self.setup, self.typed, self.policy, Diagnosis(Stage.KV_TOO_SMALL))
        whole, least = problem.wanted_length, problem.least_length
        insisted = whole if problem.length_is_typed and insists else least
        # The share is what is being decided, and no server gets a second GPU to itself.
        kept = ("utilization", "extensible_cache", "tensor_parallel", "max_model_len")
        lean, with_graphs = (leanest(self.setup, self.typed, self.policy, *kept, *more) for more in ([], ["eager"]))
        steps = [
            (lean, least),
            (lean, insisted),
            (with_graphs, insisted),
            (self.typed, insisted),
            (self.typed, whole),
        ]
        if fixed := self.fixed_settings:
            return [self._fixed_bytes(card, fixed)] * (len(steps) + 1)
        rounding = card.total_bytes / UTILIZATION_STEPS
        wants = [
            footprint_bytes(self.setup, settings, needed_cache_bytes(self.setup, settings, length, self.policy))
            + rounding
            for settings, length in steps
        ]
        # More cache lets a model that generates text run more requests at once. A pooling model keeps none.
        return [*wants, 0 if self.setup.shape.pooling else card.total_bytes]

    def within(self, card: Card, share_bytes: float) -> tuple[VllmSettings, Policy]:
        """For a server that must stay within this much."""
        share = self.fixed_settings or self.typed
        if not share.utilization:
            share = replace(share, utilization=min(1, utilization_for(self.setup, share, card, share_bytes)))
        locked = self.policy.locked | {"gpu-memory-utilization", "enable-extensible-kv-cache"}
        return share, replace(self.policy, locked=locked, host_reserve_bytes=0)

    def plan(self, card: Card, share_bytes: float) -> Plan:
        plan = make_plan(self.setup, *self.within(card, share_bytes))
        plan = replace(plan, can_rehearsal_tell=False)  # It takes one server.
        if plan.verdict == "does_not_fit":
            return replace(plan, ways_out=tuple(_ways_out(self, card, share_bytes)))
        changes = describe(learn(self.setup, []), self.typed, plan.settings)
        worded = (replace(one, cost="its share of the GPU") if one.knob == "utilization" else one for one in changes)
        return replace(plan, changes=tuple(worded))


def _filled(shares: Sequence[float], wants: Sequence[float], spare_bytes: float) -> list[float]:
    """Shares out the spare bytes evenly, giving none more than it wants. Small wants are thus met first."""
    filled = list(shares)
    wanting = sorted(
        (want - share, at) for at, (share, want) in enumerate(zip(shares, wants, strict=True)) if want > share
    )
    for done, (missing, at) in enumerate(wanting):
        given = min(missing, spare_bytes / (len(wanting) - done))
        filled[at], spare_bytes = filled[at] + given, spare_bytes - given
    return filled


def _ways_out(tenant: Tenant, card: Card, left_bytes: float) -> Iterator[Suggestion]:
    """With what the others leave of the GPU, when they take the least that they can."""
    if tenant.fixed_settings:
        yield Suggestion(
            "lower its --gpu-memory-utilization, --kv-cache-memory-bytes or --safe-memory, or leave that out"
        )
    elif left_bytes > 0:
        # Its share is not a limit of the user's. Nor are more GPUs a way out: it could have one to itself.
        share, policy = tenant.within(card, left_bytes)
        asked = Variant(replace(tenant.setup, card=replace(card, count=None)), share, policy)
        yield from lighter_checkpoints(failing(asked.setup, share, policy, Diagnosis(Stage.KV_TOO_SMALL)))
        for offer in (one for one in offers(asked, list, 0) if not one.variant.options):
            flags = changed_words(Command.parse([], asked.setup.release), share, offer.settings)
            yield Suggestion(offer_in_words(asked, offer), tuple(flags))


def plan_together(card: Card, tenants: Sequence[Tenant]) -> list[Plan]:
    # The last server to start finds the others there, and an extensible cache leaves a margin of what is then free.
    room = card.free_bytes - max(max(margin_bytes(one.setup), host_reserve_bytes(card, one.policy)) for one in tenants)
    least, *further = zip(*(tenant.wants_bytes(card) for tenant in tenants), strict=True)
    shares = list(least)
    if (shortfall := sum(shares) - room) > 0:
        reason = (
            f"even with every permitted saving, the servers together take about {' + '.join(map(size, shares))}, "
            f"which is {size(shortfall)} more than the GPU can give"
        )
        elsewhere = Suggestion(f"another GPU for one of the servers, or one with {size(card.total_bytes + shortfall)}")
        return [
            Plan("does_not_fit", reason, one.typed, ways_out=(*_ways_out(one, card, share - shortfall), elsewhere))
            for one, share in zip(tenants, shares, strict=True)
        ]
    if sum(further[0]) > room:  # A typed context will be cut in any case, so nobody gives up their graphs for it.
        _, *further = zip(*(tenant.wants_bytes(card, insists=False) for tenant in tenants), strict=True)
    for wants in further:
        shares = _filled(shares, wants, max(0, room - sum(shares)))
    return [tenant.plan(card, share) for tenant, share in zip(tenants, shares, strict=True)]
