"""The ways in which a command can be changed beyond what the search may do. Each gives its mildest variant first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from safeserve.budget.cache import cache_layout
from safeserve.budget.cards import CARDS_IN_A_NODE
from safeserve.budget.policy import MemoryLimit, Policy
from safeserve.budget.setup import Model, Setup
from safeserve.budget.support import cache_dtypes, loads_checkpoint, online_format, online_methods
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.planning.ceilings import within_ceilings
from safeserve.planning.judge import judge
from safeserve.planning.verdict import failing
from safeserve.remedies.dead_ends import USEFUL_LENGTH, limit_that_holds
from safeserve.remedies.setting_table import halvings, offloads
from safeserve.remedies.types import Attempt
from safeserve.units import GIB

_TINY_LENGTH = 512


@dataclass(frozen=True)
class Copy:
    """A quantized checkpoint of the same model."""

    name: str
    commit: str
    model: Model


@dataclass(frozen=True)
class Variant:
    """A command, as the judge sees it."""

    setup: Setup  # with a model and a GPU
    typed: VllmSettings
    policy: Policy
    earlier: Sequence[Attempt] = ()  # launches of this checkpoint, in these pipeline stages
    copy: Copy | None = None
    options: Mapping[str, str] = field(default_factory=dict)  # the --safe-* options that differ; "" leaves one out

    @property
    def permitted(self) -> VllmSettings:
        return within_ceilings(self.setup, self.typed, self.policy).settings

    @property
    def whole_length(self) -> int:
        """The context that was typed, or else the model's own. Zero where neither is known."""
        return self.setup.limits(self.typed).length or 0

    @property
    def most_gpus(self) -> int:
        """A GPU that was named without a count stands for as many as were typed, and no more."""
        card = self.setup.card
        assert card
        return card.usable_count if card.count else self.setup.ranks(self.typed)

    def changed(self, **settings: Any) -> Iterator["Variant"]:
        """Nothing if one of them is locked, or has that value already."""
        changes = self.typed.differences(typed := replace(self.typed, **settings))
        if changes and not any(map(self.policy.locks, changes)):
            yield replace(self, typed=typed)

    def with_option(self, option: str, value: object, **limits: Any) -> "Variant":
        return replace(self, policy=replace(self.policy, **limits), options={**self.options, option: str(value)})


Way = Callable[[Variant], Iterator[Variant]]


def _splits(given: Variant, count: int) -> Iterator[Variant]:
    """Over this many GPUs, with as few pipeline stages as the model allows."""
    setup, flags = given.setup, given.setup.fixed_flags
    replicas = flags.data_parallel if count % flags.data_parallel == 0 else 1
    each = count // replicas
    sizes = (
        size for size in range(min(each, CARDS_IN_A_NODE), 0, -1) if not (each % size or size % flags.context_parallel)
    )
    if not (tensor := next(filter(setup.shape.splits_over, sizes), None)) or each // tensor > setup.shape.layers:
        return
    split = replace(flags, pipeline_parallel=each // tensor, data_parallel=replicas)
    earlier = given.earlier if split == flags else ()
    typed = replace(given.typed, tensor_parallel=tensor)
    yield replace(given, setup=replace(setup, fixed_flags=split), typed=typed, earlier=earlier)


def on_the_gpus_there_are(given: Variant) -> Variant | None:
    """As it is, or else with the parallel sizes that come nearest. Tensor parallelism alone is preferred."""
    setup, tensor, ranks = given.setup, given.typed.tensor_parallel, given.setup.ranks(given.typed)
    if not setup.shape.undivided_heads(tensor) and ranks <= given.most_gpus:
        return given
    splits = (one for count in range(min(ranks, given.most_gpus), 0, -1) for one in _splits(given, count))
    return min(splits, key=lambda one: one.setup.fixed_flags.pipeline_parallel > 1, default=None)


def with_all_of_the_gpu(given: Variant) -> Iterator[Variant]:
    """vLLM's own default is the most that is safe."""
    yield from given.changed(utilization=None, kv_cache_bytes=None)


def with_context_first(given: Variant) -> Iterator[Variant]:
    if not (given.policy.prefer or given.typed.fixed_length):
        yield given.with_option("--safe-prefer", "context", prefer="context")


def on_more_gpus(given: Variant) -> Iterator[Variant]:
    """Pipeline stages come last: each request then waits for one GPU after another."""
    if not given.policy.locks_flag("tensor-parallel-size", "pipeline-parallel-size"):
        counts = range(given.setup.ranks(given.typed) + 1, given.most_gpus + 1)
        splits = [one for count in counts for one in _splits(given, count)]
        replicas = given.setup.fixed_flags.data_parallel
        kept = (one for one in splits if one.setup.fixed_flags.data_parallel == replicas)
        yield from sorted(kept, key=lambda one: one.setup.fixed_flags.pipeline_parallel > 1)


def for_text_only(given: Variant) -> Iterator[Variant]:
    """Whoever has typed a limit on media means to send some."""
    if given.setup.shape.vision and not (given.typed.media_limit or given.typed.max_pixels):
        yield from given.changed(text_only=True)


def without_speculation(given: Variant) -> Iterator[Variant]:
    flags = replace(given.setup.fixed_flags, speculative_tokens=0, own_draft_layers=False)
    if given.typed.speculation and given.setup.model:
        setup = replace(given.setup, fixed_flags=flags, model=replace(given.setup.model, draft=None))
        yield from replace(given, setup=setup, earlier=()).changed(speculation=False)


def with_fewer_loras(given: Variant) -> Iterator[Variant]:
    for slots in halvings(given.setup.fixed_flags.lora_slots):
        setup = replace(given.setup, fixed_flags=replace(given.setup.fixed_flags, lora_slots=slots))
        yield from replace(given, setup=setup, earlier=()).changed(max_loras=slots)


def with_fp8_cache(given: Variant) -> Iterator[Variant]:
    for dtype in cache_dtypes(given.setup, given.typed):
        yield from given.changed(kv_cache_dtype=dtype)


def as_copy(given: Variant, copies: Callable[[], Sequence[Copy]]) -> Iterator[Variant]:
    assert given.setup.model
    for copy in copies():
        setup = replace(given.setup, model=replace(copy.model, draft=given.setup.model.draft))
        if loads_checkpoint(setup) and setup.shape.splits_over(given.typed.tensor_parallel):
            yield replace(given, setup=setup, typed=replace(given.typed, quantization=None), earlier=(), copy=copy)


def quantized(given: Variant, *, to_4_bits: bool) -> Iterator[Variant]:
    for method in online_methods(given.setup):
        online = online_format(given.setup, method)
        if online and (online.bits < 8) is to_4_bits and online != online_format(given.setup, given.typed.quantization):
            yield from given.changed(quantization=method, cpu_offload_gb=None)


def offloaded(given: Variant, spare_ram_bytes: float) -> Iterator[Variant]:
    problem = failing(given.setup, given.typed, given.policy, Diagnosis(Stage.WEIGHTS), given.earlier)
    for gib in offloads(problem):
        if gib * GIB * given.setup.ranks(given.typed) <= spare_ram_bytes:
            yield from given.changed(cpu_offload_gb=gib)


def with_fewer_limits(given: Variant) -> Iterator[Variant]:
    """Without one of the limits that the user has set for safeserve."""
    setup, policy = given.setup, given.policy
    if policy.locked:
        yield given.with_option("--safe-lock", "", locked=frozenset())
    if policy.memory != MemoryLimit():
        problem = failing(setup, given.permitted, policy, Diagnosis(Stage.KV_TOO_SMALL))
        lengths = (problem.wanted_length, min(problem.wanted_length, USEFUL_LENGTH))
        for limit in dict.fromkeys([*filter(None, (limit_that_holds(problem, one) for one in lengths)), "all"]):
            yield given.with_option("--safe-memory", limit, memory=MemoryLimit.parse(limit))
    if policy.host_reserve_bytes:
        yield given.with_option("--safe-host-reserve", "", host_reserve_bytes=None)
    if policy.min_seqs > Policy.min_seqs:
        yield given.with_option("--safe-min-seqs", "", min_seqs=Policy.min_seqs)
    if policy.min_len > Policy.min_len:
        yield given.with_option("--safe-min-len", "", min_len=Policy.min_len)


def with_a_tiny_context(given: Variant) -> Iterator[Variant]:
    if given.policy.min_len > _TINY_LENGTH:
        yield given.with_option("--safe-min-len", _TINY_LENGTH, min_len=_TINY_LENGTH)


def for_fewer_users(given: Variant) -> Iterator[Variant]:
    """The most that surely fit with the command's own settings, and then one for each replica."""
    setup, policy, replicas = given.setup, given.policy, given.setup.fixed_flags.data_parallel
    if (policy.concurrency or 0) <= replicas:
        return
    found = judge(setup, given.permitted, policy, given.earlier)
    assert found.budget and policy.concurrency
    blocks, length = cache_layout(setup, given.permitted), policy.workload(setup).length_within(found.length)
    held = int(blocks.requests_held(found.budget.kv_cache_bytes_low - blocks.block_bytes, length))
    for users in dict.fromkeys((replicas * max(1, held), replicas)):
        if users < policy.concurrency:
            yield given.with_option("--safe-concurrency", users, concurrency=users)
