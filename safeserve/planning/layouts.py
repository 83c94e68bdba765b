"""How many of a GPU, in which parallel layout, hold a model with its context and workload."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.cache import cache_layout, in_whole_blocks
from safeserve.budget.cards import CARDS_IN_A_NODE
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card, Setup
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.planning.ceilings import within_ceilings
from safeserve.planning.judge import Answer, Judgement, judge
from safeserve.planning.verdict import Decision, decide, failing, may_hold, weights_cannot_fit
from safeserve.remedies.dead_ends import USEFUL_LENGTH
from safeserve.remedies.setting_table import MORE_GPUS
from safeserve.units import GIB

_COUNTS = (1, 2, 4, 8, 16)
_PARALLEL_FLAGS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
# The most GPUs that people put together. Those for desktops and workstations are wide and lack fast links, and the
# small ones cost more in pairs than one large GPU does. Only the largest server GPUs are joined across nodes.
_DESKTOP_NAMES = ("RTX", "RX", "Titan", "Quadro", "PRO", "AI PRO")
_SMALL_CARD_BYTES, _LARGE_CARD_BYTES = 20 * GIB, 70 * GIB
_MOST_SMALL_CARDS, _MOST_DESKTOP_CARDS = 2, 4


@dataclass(frozen=True)
class Layout:
    setup: Setup  # with the GPU, and the pipeline and data-parallel sizes
    settings: VllmSettings
    length: int
    cache_bytes: int
    typical_concurrency: float
    verdict: Literal["fits", "uncertain"]  # for the command with these settings
    has_cuts: bool  # besides a shorter context, where none was typed
    is_guess: bool

    @property
    def card(self) -> Card:
        assert self.setup.card
        return self.setup.card

    @property
    def count(self) -> int:
        return self.setup.ranks(self.settings)

    @property
    def doubt(self) -> tuple[bool, bool]:
        return self.verdict != "fits", self.has_cuts

    @property
    def is_sure(self) -> bool:
        """Or as sure as it will get: for a guess, more GPUs are a guess too."""
        return self.is_guess or not any(self.doubt)

    @property
    def is_practical(self) -> bool:
        if self.card.total_bytes < _SMALL_CARD_BYTES:
            return self.count <= _MOST_SMALL_CARDS
        if self.card.total_bytes < _LARGE_CARD_BYTES and self.card.name.startswith(_DESKTOP_NAMES):
            return self.count <= _MOST_DESKTOP_CARDS
        return self.count <= CARDS_IN_A_NODE or self.card.total_bytes >= _LARGE_CARD_BYTES


def _splits(setup: Setup, typed: VllmSettings, policy: Policy, count: int) -> Iterator[tuple[Setup, VllmSettings]]:
    """By their tensor, pipeline and data-parallel sizes, simplest first. None is below what was typed."""
    fixed_flags = setup.fixed_flags
    typed_sizes = (typed.tensor_parallel, fixed_flags.pipeline_parallel, fixed_flags.data_parallel)
    # Tensor parallelism needs a node's fast links, so more GPUs take pipeline stages or replicas.
    for tensor in range(min(count, CARDS_IN_A_NODE), typed.tensor_parallel - 1, -1):
        rest = count // tensor if count % tensor == 0 and setup.shape.splits_over(tensor) else 0
        for data in (size for size in range(rest, fixed_flags.data_parallel - 1, -1) if rest % size == 0):
            sizes = zip(_PARALLEL_FLAGS, typed_sizes, (tensor, rest // data, data), strict=True)
            is_locked = any(policy.locks_flag(flag) and old != new for flag, old, new in sizes)
            if fixed_flags.pipeline_parallel <= rest // data <= setup.shape.layers and not is_locked:
                split = replace(fixed_flags, pipeline_parallel=rest // data, data_parallel=data)
                yield replace(setup, fixed_flags=split), replace(typed, tensor_parallel=tensor)


def _only_shortened(setup: Setup, permitted: VllmSettings, policy: Policy, given: Judgement) -> Decision | None:
    """Where a shorter context than the model's own is surely enough, the search has nothing to add to a table."""
    if permitted.max_model_len or not given.failure or policy.locks("max_model_len"):
        return None
    may_use_auto = failing(setup, permitted, policy, given.failure).may_use_auto
    settings = replace(permitted, max_model_len=AUTO if may_use_auto else in_whole_blocks(given.surely_longest))
    shown = judge(setup, settings, policy)
    return Decision("fits_with_changes", given, settings, shown) if shown.by_range is Answer.YES else None


def _decision(setup: Setup, permitted: VllmSettings, policy: Policy, least: int, *, may_cut: bool) -> Decision | None:
    """The search is slow, so it comes last. `least` is the shortest context that is of use."""
    if weights_cannot_fit(setup, permitted, policy):
        return None
    if (given := judge(setup, permitted, policy)).by_range is not Answer.NO:
        return decide(setup, permitted, policy)
    if given.surely_longest >= least and (shortened := _only_shortened(setup, permitted, policy, given)):
        return shortened
    return decide(setup, permitted, policy) if may_cut and may_hold(setup, permitted, policy, least) else None


def _layout(setup: Setup, typed: VllmSettings, policy: Policy, *, may_cut: bool) -> Layout | None:
    """The plan for these very GPUs, if it keeps a typed context, or else a useful one."""
    permitted = within_ceilings(setup, typed, policy).settings
    if not (wanted := setup.limits(permitted).length):
        return None
    least = wanted if permitted.fixed_length else min(wanted, max(USEFUL_LENGTH, policy.least_length))
    if not (decision := _decision(setup, permitted, policy, least, may_cut=may_cut)):
        return None
    settings, shown = decision.settings, decision.shown
    if shown.by_range is Answer.NO or decision.verdict == "does_not_fit" or not shown.budget or shown.length < least:
        return None
    typical = policy.workload(setup).length_within(shown.length)
    held = setup.fixed_flags.data_parallel * cache_layout(setup, settings).requests_held(
        shown.budget.kv_cache_bytes, typical
    )
    has_cuts = any(setting != "max_model_len" for setting in permitted.differences(settings))
    verdict: Literal["fits", "uncertain"] = "fits" if shown.answer is Answer.YES else "uncertain"
    return Layout(
        setup, settings, shown.length, shown.budget.kv_cache_bytes, round(held, 1), verdict, has_cuts, shown.is_guess
    )


def for_each_count(setup: Setup, typed: VllmSettings, policy: Policy) -> Iterator[Layout]:
    """The best layout of each usual number of this GPU that has one, fewest first."""
    assert setup.card
    # Each has its own number of GPUs, so no remedy adds any.
    policy = replace(policy, allowed=policy.allowed - {MORE_GPUS})
    most = 1 if setup.card.unified else setup.card.count or max(*_COUNTS, setup.ranks(typed))
    for count in sorted(count for count in {*_COUNTS, setup.ranks(typed), most} if count <= most):
        best, splits = None, list(_splits(setup, typed, policy, count))
        # The search takes most of a table's time, so only the widest tensor parallelism may have its cuts.
        widest = max((settings.tensor_parallel for _, settings in splits), default=0)
        each = (_layout(one, given, policy, may_cut=given.tensor_parallel == widest) for one, given in splits)
        for found in filter(None, each):
            if (best := min(best or found, found, key=lambda one: one.doubt)).is_sure:
                break
        yield from filter(None, [best])


def _on_one_kind(setup: Setup, typed: VllmSettings, policy: Policy) -> Iterator[Layout]:
    """The fewest GPUs that may do, and, if that is a close call or needs cuts, the fewest that surely do without."""
    for at, layout in enumerate(for_each_count(setup, typed, policy)):
        if layout.is_sure or not at:
            yield layout
        if layout.is_sure:
            return


def layouts(setup: Setup, typed: VllmSettings, policy: Policy, cards: Iterable[Card]) -> list[Layout]:
    """By memory alone. For each kind of GPU, the fewest come first."""
    return [one for card in cards if setup.model for one in _on_one_kind(replace(setup, card=card), typed, policy)]


def with_more_cards(setup: Setup, typed: VllmSettings, policy: Policy) -> Layout | None:
    """The fewest more of this GPU that keep both the context and the workload."""
    more = layouts(setup, typed, policy, [replace(setup.card, count=None)] if setup.card else [])
    return next((one for one in more if one.count > setup.ranks(typed)), None)
