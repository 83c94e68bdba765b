"""What people do instead of safeserve. Each plays on the ledger, and reads the figures that a log would show."""

from dataclasses import dataclass, replace
from itertools import cycle

from tests.rigs.standin.ledger import Start

from .exhaustive import LEAST_LENGTH, permitted

MOST_LAUNCHES = 12  # safeserve has 6 for a start, and more for each restart


@dataclass
class Result:
    launches: int
    start: Start | None = None  # that served
    promised: int = 0  # the context of a server that came up and then died


def _play(case, respond):
    """`respond` takes a start that failed and the stage, and returns the next flags."""
    flags, launches = case.flags, []
    for launch in range(1, MOST_LAUNCHES + 1):
        start = case.last_start(launches := [*launches, flags])
        if start.serves and start.length >= min(LEAST_LENGTH, case.wanted_length):
            return Result(launch, start)
        stage = start.failure.stage if start.failure else "kv_none" if start.serves else "serving"
        if (flags := respond(start, stage)) == start.flags:
            break
    return Result(launch)


def _less_cache(start):
    if pinned := start.flags.cache_bytes:
        return replace(start.flags, cache_bytes=int(0.8 * pinned))
    return replace(start.flags, utilization=round(min(start.utilization, start.startup_free / start.total) - 0.05, 3))


def _smaller_batches(start, divisor):
    batched, seqs = max(256, start.batched // divisor), max(8, start.seqs // divisor)
    return replace(start.flags, batched=batched, seqs=min(seqs, batched // (1 + start.flags.drafts)))


def plain(case):
    return _play(case, lambda start, stage: start.flags)


def fixed_responses(case):
    """One response to each stage. When that has nothing left to change: what the user allowed, and eager mode."""

    def respond(start, stage):
        flags, responses = start.flags, [_smaller_batches(start, 4)]
        if stage in ("weights", "context"):
            return permitted(case, flags)
        if stage == "free_memory":
            responses = [replace(flags, utilization=round(start.startup_free / start.total - 0.01, 3))]
        elif stage == "kv_too_small" and not case.locks_length and start.longest(start.cache) >= LEAST_LENGTH:
            responses = [replace(flags, length=-1 if start.world.since(20) else start.longest(start.cache))]
        elif stage == "state_blocks":
            responses = [replace(flags, seqs=max(1, start.block_count))]
        elif stage == "capture":
            responses = [replace(flags, capture=16), _less_cache(start)]
        elif stage in ("kv_alloc", "extend"):
            responses = [_less_cache(start)]
        elif stage in ("warmup", "serving"):
            responses.append(_less_cache(start))
        responses += [permitted(case, flags), replace(flags, eager=True)]
        return next((response for response in responses if response != flags), flags)

    return _play(case, respond)


def looping_ladder(case):
    """Whatever failed: half the context, less cache, half the batch limits and graphs, and round again."""
    rungs = cycle(("context", "cache", "batches"))

    def respond(start, stage):
        rung, shorter = next(rungs), max(LEAST_LENGTH, start.first_length // 2)
        if rung == "context" and not case.locks_length and shorter < start.first_length:
            return replace(start.flags, length=shorter)
        if rung == "cache":
            return _less_cache(start)
        smaller = replace(_smaller_batches(start, 2), capture=max(16, max(start.sizes, default=0) // 4))
        return smaller if smaller != start.flags else replace(start.flags, eager=True)

    return _play(case, respond)
