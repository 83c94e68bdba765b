"""The search that bounds every strategy. It knows the true costs, and keeps to safeserve's floors and permissions."""

from dataclasses import replace
from itertools import product

LEAST_LENGTH = 2048
FEWEST_BATCHED_TOKENS = 256
SEQUENCE_LIMITS = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8)
OVERRUNS = ("free_memory", "kv_alloc", "capture", "warmup", "extend")
BISECTIONS = 10  # of the utilization, which finds it to a thousandth


def permitted(case, flags):
    """`flags` with all of the change that the user allowed."""
    return {
        "kv-fp8": replace(flags, fp8=True),
        "more-gpus": replace(flags, tensor_parallel=case.world.count),
        "cpu-offload": replace(flags, offload_gib=1000),
    }.get(case.allows, flags)


def _roomiest(case, flags, launch, limit):
    """The start with the largest cache that serves, over every permitted utilization or pinned size; or None."""
    asked, ceiling = case.flags, case.start().utilization
    if case.nvml and not (asked.utilization or case.world.neighbour_gib):
        ceiling = max(ceiling, 0.95)

    def at(share):
        memory = {"utilization": 0.01, "cache_bytes": int(asked.cache_bytes * share) + 1} if asked.cache_bytes else {}
        start = case.start(replace(flags, length=-1, **(memory or {"utilization": ceiling * share})), launch, limit)
        return start, start.failure.stage in OVERRUNS if start.failure else not start.serves

    best, overran = at(1)
    low, high = 0, 1
    for _ in range(BISECTIONS if overran else 0):
        start, overran = at((low + high) / 2)
        low, high, best = (low, (low + high) / 2, best) if overran else ((low + high) / 2, high, start)
    least = case.wanted_length if case.locks_length else min(LEAST_LENGTH, case.wanted_length)
    return best if best.serves and best.length >= least else None


def every_start(case, flags, launch):
    """The roomiest start for each sequence limit and context, with the graph mode and opt-ins of `flags`.

    Batched tokens and capture sizes are at their floors, since more of either can only take memory.
    """
    most_seqs, limits = case.start().seqs, [case.wanted_length]
    if any(scales_with == "context" for _, scales_with, _ in case.world.overruns) and not case.locks_length:
        limits += [length for halvings in range(1, 8) if (length := limits[0] >> halvings) > LEAST_LENGTH]
        limits.append(LEAST_LENGTH)
    for seqs, limit in product(reversed(SEQUENCE_LIMITS), limits):
        batched = max(FEWEST_BATCHED_TOKENS, seqs * (1 + flags.drafts))
        candidate = replace(flags, seqs=seqs, batched=batched, capture=8, piecewise=False)
        if seqs <= most_seqs and (start := _roomiest(case, candidate, launch, limit)):
            yield start


def can_be_served(case, length=0):
    """Whether some permitted settings serve on every start, the unluckiest included."""
    starts = every_start(case, replace(permitted(case, case.flags), eager=True), launch=None)
    return any(start.length >= length for start in starts)
