"""What people do instead of safeserve, and the exhaustive search that bounds them all. They run on the ledger."""

from dataclasses import dataclass, replace
from itertools import chain, product

from tests.rigs.standin.ledger import Flags

FLOOR = 2048
OVERRUNS = ("free_memory", "kv_alloc", "capture", "warmup", "extend")


@dataclass
class Result:
    launches: int
    flags: Flags | None = None  # of the launch that served
    promised: int = 0  # the context of a server that came up and then died


def _first_to_serve(situation, attempts):
    for launches, flags in enumerate(attempts, 1):
        start = situation.start(flags)
        if start.serves and start.length >= min(FLOOR, start.first_length):
            return Result(launches, flags)
    return Result(len(attempts))


def _shorter(situation, flags, length):
    return flags if situation.locks_length else replace(flags, length=length)


def plain(situation):
    return _first_to_serve(situation, [situation.flags])


def auto(situation):
    """Where the release has it and the user typed no length."""
    usable = situation.world.since(21) and not situation.flags.length
    return _first_to_serve(situation, [replace(situation.flags, length=-1) if usable else situation.flags])


def ladder(situation):
    start = situation.start()
    lowered = replace(situation.flags, utilization=round(start.utilization - 0.05, 3))
    shorter = _shorter(situation, lowered, max(FLOOR, start.first_length // 2))
    fewer = replace(shorter, capture=32)
    return _first_to_serve(situation, [situation.flags, lowered, shorter, fewer, replace(fewer, eager=True)])


def eager_relaunch(situation):
    return _first_to_serve(situation, [situation.flags, replace(situation.flags, eager=True, batched=8192)])


def _halvings(start, floor):
    return [start >> shift for shift in range(12) if start >> shift >= floor] or [start]


def roomiest(situation, flags, nvml):
    """The start with the largest cache that serves, over every permitted utilization or pinned size; or None."""
    asked, world = situation.flags, situation.world
    ceiling = situation.start().utilization
    if nvml and not (asked.utilization or world.neighbour_gib):
        ceiling = max(ceiling, 0.95)

    def at(share):
        memory = {"utilization": 0.01, "cache_bytes": int(asked.cache_bytes * share) + 1} if asked.cache_bytes else {}
        start = situation.start(replace(flags, length=-1, **(memory or {"utilization": ceiling * share})))
        overran = start.failure.stage in OVERRUNS if start.failure else not start.serves
        return start, overran

    best, overran = at(1)
    low, high = 0, 1
    for _ in range(11 if overran else 0):
        start, overran = at((low + high) / 2)
        low, high, best = (low, (low + high) / 2, best) if overran else ((low + high) / 2, high, start)
    wanted = asked.length or best.full_length
    return best if best.serves and best.length >= (wanted if situation.locks_length else min(FLOOR, wanted)) else None


def every_start(situation, flags, nvml):
    """The roomiest start for each batch limit and capture size, with the graph mode and opt-ins of `flags`."""
    default = situation.start(replace(situation.flags, eager=False))
    captures = [None] if flags.eager else _halvings(512, 8)
    for batched, seqs, capture in product(_halvings(default.batched, 256), _halvings(default.seqs, 8), captures):
        candidate = replace(flags, batched=batched, seqs=seqs, capture=capture)
        if seqs <= batched and (capture or 0) <= 2 * seqs and (start := roomiest(situation, candidate, nvml)):
            yield start


def permitted(situation):
    flags = situation.flags
    return {
        "kv-fp8": replace(flags, fp8=True),
        "more-gpus": replace(flags, tensor_parallel=situation.world.count),
        "cpu-offload": replace(flags, offload_gib=1000),
    }.get(situation.allows, flags)


def search_serves(situation, nvml, length=0):
    starts = (every_start(situation, replace(permitted(situation), eager=eager), nvml) for eager in (True, False))
    return any(start.length >= length for start in chain.from_iterable(starts))
