"""How many replicas, of which GPUs, hold a workload within its goals, and what they cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card, Setup
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.planning.judge import judge
from safeserve.planning.layouts import Layout, for_each_count, layouts
from safeserve.remedies.types import Attempt
from safeserve.speed.estimate import Estimate, Server
from safeserve.speed.timing import Lengths
from safeserve.units import ceil_div


@dataclass(frozen=True)
class Sizing:
    """Of one command. Without goals there is one replica, which takes the whole load."""

    lengths: Lengths
    users: int  # on each replica
    speed: Estimate | None = None
    replicas: int | None = 1  # None with goals, if there is no estimate or not one user is within them
    users_within_goals: int | None = None  # of one replica; None without goals, or without an estimate
    surely_misses: bool = False  # even with one user


def sizing(setup: Setup, settings: VllmSettings, policy: Policy, context: int, cache_bytes: float) -> Sizing:
    """The speed is that of the whole load on this one server."""
    found = Sizing(Lengths.of(policy, context), policy.concurrency or 1)
    if not (server := Server.of(setup, settings, found.lengths, cache_bytes)):
        return replace(found, replicas=None) if policy.has_goals else found
    found = replace(found, users=min(found.users, server.most_users), speed=server.estimate(found.users))
    if not policy.has_goals:
        return found
    within = server.users_within(policy)
    replicas = ceil_div(policy.concurrency or 1, within) if within else None
    return replace(found, replicas=replicas, users_within_goals=within, surely_misses=server.surely_misses(policy))


def judged_sizing(setup: Setup, settings: VllmSettings, policy: Policy, earlier: Sequence[Attempt]) -> Sizing | None:
    """With the context and the cache that the judge expects. None where it has no budget."""
    found = judge(setup, settings, policy, earlier)
    return sizing(setup, settings, policy, found.length, found.budget.kv_cache_bytes) if found.budget else None


@dataclass(frozen=True)
class Option:
    """A row of the table of GPUs."""

    layout: Layout
    sizing: Sizing
    price: float | None = None  # of one GPU for an hour

    @property
    def gpus(self) -> int:
        return self.layout.count * (self.sizing.replicas or 1)

    @property
    def cost(self) -> float | None:
        return None if self.price is None or self.may_miss_the_goals else round(self.price * self.gpus, 4)

    @property
    def may_miss_the_goals(self) -> bool:
        return self.sizing.replicas is None

    @property
    def rank(self) -> tuple[object, ...]:
        """The cheapest first, then the fewest GPUs. Sure fits go before close calls, and small GPUs before large."""
        cost = (self.cost is None, self.cost or 0)
        return self.may_miss_the_goals, *cost, self.gpus, self.layout.doubt, self.layout.card.total_bytes


def _sized(layout: Layout, policy: Policy) -> Sizing:
    """With the speed of one replica's share of the load."""

    def of(policy: Policy) -> Sizing:
        return sizing(layout.setup, layout.settings, policy, layout.length, layout.cache_bytes)

    if not (whole := of(policy)).speed or whole.replicas == 1:
        return whole
    share = ceil_div(policy.concurrency or 1, whole.replicas) if whole.replicas else 1
    return replace(of(replace(policy, concurrency=share)), replicas=whole.replicas)


def one_server_for_the_goals(setup: Setup, typed: VllmSettings, policy: Policy) -> Layout | None:
    """On the fewest more of these GPUs with which a single command holds the whole load, and is no close call."""
    more = (one for one in for_each_count(setup, typed, policy) if one.count > setup.ranks(typed))
    fitting = (one for one in more if one.verdict == "fits" or one.is_guess)
    return next((one for one in fitting if _sized(one, policy).replicas == 1), None)


def _fewest_for_the_goals(setup: Setup, typed: VllmSettings, policy: Policy) -> Iterator[Option]:
    """Replicas share the load, so each needs room for only one user."""
    best, most = None, setup.card and setup.card.count
    for layout in for_each_count(setup, typed, replace(policy, concurrency=None)):
        if best and not (layout.is_practical and (layout.count < best.gpus or best.may_miss_the_goals)):
            break
        option = Option(layout, _sized(layout, policy))
        if not option.sizing.speed:  # Then only memory can be judged.
            yield from (Option(one, _sized(one, policy)) for one in layouts(setup, typed, policy, [layout.card]))
            return
        gpus = layout.count * (option.sizing.replicas or policy.concurrency or 1)  # at the worst, a replica each
        if not option.sizing.surely_misses and gpus <= (most or gpus):
            best = min(best or option, option, key=lambda one: one.rank)
    yield from filter(None, [best])


def options(
    setup: Setup, typed: VllmSettings, policy: Policy, cards: Iterable[Card], prices: Mapping[str, float]
) -> list[Option]:
    """`prices` is by the GPU's name."""
    if policy.has_goals and setup.model:
        found = [one for card in cards for one in _fewest_for_the_goals(replace(setup, card=card), typed, policy)]
    else:
        found = [Option(layout, _sized(layout, policy)) for layout in layouts(setup, typed, policy, cards)]
    priced = (replace(one, price=prices.get(one.layout.card.name)) for one in found)
    return sorted(priced, key=lambda one: one.rank)
