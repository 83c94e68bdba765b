"""Splitting a card between servers. Each gets what it needs, and those that generate text share the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import margin_bytes
from safeserve.budget.setup import Card, Setup
from safeserve.engine.knobs import Knobs
from safeserve.remedies.ceilings import (
    UTILIZATION_STEPS,
    footprint_bytes,
    host_reserve_bytes,
    needed_cache_bytes,
    utilization_for,
    within_ceilings,
)
from safeserve.remedies.types import Policy


@dataclass(frozen=True)
class Tenant:
    setup: Setup  # with a model
    asked: Knobs
    policy: Policy

    @property
    def fixed_knobs(self) -> Knobs | None:
        """Its settings, where the user has said how much it takes."""
        own = within_ceilings(self.setup, self.asked, replace(self.policy, host_reserve_bytes=0)).knobs
        return own if own.utilization or own.kv_cache_bytes else None

    def takes_bytes(self, card: Card, shortest: bool = False) -> float:
        """With its whole context, or with the shortest that it would accept."""
        if knobs := self.fixed_knobs:
            if knobs.kv_cache_bytes:
                return footprint_bytes(self.setup, knobs, knobs.kv_cache_bytes)
            idle = replace(card, free_bytes=card.total_bytes)
            outside = 1 - utilization_for(self.setup, knobs, idle, card.total_bytes)
            return (self.setup.utilization(knobs) + outside) * card.total_bytes
        length = self.setup.limits(self.asked).length or self.policy.min_len
        if shortest and not (self.asked.fixed_length or self.policy.locks("max_model_len")):
            length = min(length, self.policy.least_length)
        cache = needed_cache_bytes(self.setup, self.asked, length, self.policy)
        return footprint_bytes(self.setup, self.asked, cache) + card.total_bytes / UTILIZATION_STEPS


def _filled(shares: list[float], wants: Sequence[float], spare_bytes: float) -> list[float]:
    """Shares out the spare bytes evenly, giving none more than it wants. Small wants are thus met first."""
    shares = list(shares)
    wanting = sorted(
        (want - share, at) for at, (share, want) in enumerate(zip(shares, wants, strict=True)) if want > share
    )
    for done, (missing, at) in enumerate(wanting):
        given = min(missing, spare_bytes / (len(wanting) - done))
        shares[at], spare_bytes = shares[at] + given, spare_bytes - given
    return shares


def split(card: Card, tenants: Sequence[Tenant]) -> tuple[list[Knobs], float]:
    """Each server's settings, and the bytes by which the least that they need together overruns the card."""
    # The last server to start finds the others there, and an extensible cache leaves a margin of what is then free.
    room = card.free_bytes - max(max(margin_bytes(one.setup), host_reserve_bytes(card, one.policy)) for one in tenants)
    shares = [tenant.takes_bytes(card, shortest=True) for tenant in tenants]
    shortfall = max(0, sum(shares) - room)
    whole_contexts = [tenant.takes_bytes(card) for tenant in tenants]
    # More cache lets a model that generates text run more requests at once. A pooling model keeps none between steps.
    unbounded = [0 if tenant.fixed_knobs or tenant.setup.shape.pooling else room for tenant in tenants]
    for wants in (whole_contexts, unbounded):
        shares = _filled(shares, wants, max(0, room - sum(shares)))
    return [_settings(card, tenant, share) for tenant, share in zip(tenants, shares, strict=True)], shortfall


def _settings(card: Card, tenant: Tenant, share_bytes: float) -> Knobs:
    knobs = tenant.fixed_knobs or tenant.asked
    if knobs.utilization:
        return knobs
    return replace(knobs, utilization=min(1, utilization_for(tenant.setup, knobs, card, share_bytes)))
