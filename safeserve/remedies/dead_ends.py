"""Why nothing more can be done, and what the user could do instead."""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.setup import Model
from safeserve.budget.weights import weight_bytes
from safeserve.diagnosis.stages import SHORTAGES, Stage
from safeserve.engine.knobs import Knobs
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.costs import FP8_TRADE_OFF
from safeserve.remedies.evidence import NEIGHBOUR_BYTES
from safeserve.remedies.fitting import leanest
from safeserve.remedies.moves import Moves
from safeserve.remedies.types import DeadEnd, WayOut
from safeserve.units import GIB, size


def _shortfall(moves: Moves, knobs: Knobs, length: int) -> float | None:
    cache = moves.beliefs.cache(knobs)
    return None if cache is None else moves.beliefs.need(knobs, length, moves.requests) - cache


def _reason(moves: Moves) -> str:
    beliefs, knobs, diagnosis = moves.beliefs, moves.last.knobs, moves.last.diagnosis
    weights, free = beliefs.weights(knobs), beliefs.card.free_bytes
    if moves.setup.card and weights > free:
        return f"the weights need {size(weights)} on each GPU and {size(free)} is free: {size(weights - free)} short"
    if diagnosis.stage is Stage.WEIGHTS:
        refused = diagnosis.figures.get("tried_bytes", 0) - diagnosis.figures.get("free_bytes", 0)
        amount = f" (at least {max(0.01, refused / GIB):.2f} GiB short)" if refused > 0 else ""
        return f"the weights do not fit{amount}, and no context, batch or utilization setting makes them smaller"
    if diagnosis.stage is Stage.FREE_MEMORY and diagnosis.part == "context":
        return "the card has no room even for a CUDA context"
    length = moves.least_length
    short = _shortfall(moves, leanest(moves, knobs), length) if beliefs.knows_need else None
    if short is not None and diagnosis.stage in SHORTAGES:
        wanted = f"{moves.requests} requests of {length:,} tokens" if moves.requests > 1 else f"{length:,} tokens"
        return f"the KV cache is {max(0.01, short / GIB):.2f} GiB short of {wanted}, even with every permitted saving"
    return "every remedy for this stage has been tried, is locked or cannot be enough"


def more_room(moves: Moves, knobs: Knobs, length: int) -> Iterator[WayOut]:
    """Changes of hardware, checkpoint or precision with which `length` would fit."""
    beliefs, setup = moves.beliefs, moves.setup
    short = _shortfall(moves, knobs, length)
    if short is None or short <= 0 or knobs.kv_cache_bytes:
        if moves.last.diagnosis.stage is Stage.WEIGHTS:
            wider = str(2 * knobs.tensor_parallel)
            yield WayOut("use more GPUs (--safe-allow more-gpus)", ("--tensor-parallel-size", wider))
            yield WayOut("use a quantized checkpoint (FP8, AWQ or GPTQ)")
            yield WayOut("keep some weights in host RAM, which is slow (--safe-allow cpu-offload)")
        return

    def fits(other: Knobs) -> bool:
        return (_shortfall(moves, other, length) or 0) < 0

    shorter = ("--max-model-len", str(length)) if length != setup.limits(knobs).length else ()
    at = f", for a context of {length:,}" if shorter else ""
    if setup.cpu:
        return
    if not knobs.kv_cache_dtype and fits(replace(knobs, kv_cache_dtype="fp8")):
        yield WayOut(
            f"an fp8 KV cache {FP8_TRADE_OFF}{at} (--safe-allow kv-fp8)", ("--kv-cache-dtype", "fp8", *shorter)
        )
    sizes = [ranks for ranks in range(knobs.tensor_parallel + 1, 65) if setup.shape.splits_over(ranks)]
    if ranks := next((ranks for ranks in sizes if fits(replace(knobs, tensor_parallel=ranks))), None):
        count = setup.ranks(replace(knobs, tensor_parallel=ranks))
        yield WayOut(
            f"{count} such GPUs{at} (--safe-allow more-gpus)", ("--tensor-parallel-size", str(ranks), *shorter)
        )
    for bits, name in ((8.0, "an FP8"), (4.25, "a 4-bit (AWQ or GPTQ)")):
        if setup.model and bits < (setup.shape.weight_bits or 16) - 1:
            lighter = Model(replace(setup.shape, weight_bits=bits))
            weights = weight_bytes(setup, knobs, lighter)
            if beliefs.weights(knobs) - weights > short:
                yield WayOut(f"{name} checkpoint, with about {size(weights)} of weights on each GPU")
                break
    if (gib := math.ceil(short / GIB + 0.5 + (knobs.cpu_offload_gb or 0))) * GIB < beliefs.weights(knobs):
        text = f"{gib} GiB of weights in host RAM, which is much slower{at} (--safe-allow cpu-offload)"
        yield WayOut(text, ("--cpu-offload-gb", str(gib), *shorter))


def _relaxations(moves: Moves, beliefs: Beliefs) -> Iterator[WayOut]:
    knobs, policy = moves.last.knobs, moves.policy
    if beliefs.card.neighbour_bytes > NEIGHBOUR_BYTES:
        yield WayOut(f"free the {size(beliefs.card.neighbour_bytes)} that other processes hold on the GPU")
    if moves.last.diagnosis.stage is Stage.WEIGHTS:
        return
    cache = beliefs.cache(knobs)
    longest = beliefs.longest(knobs, cache, moves.least_length, moves.requests) if cache and beliefs.knows_need else 0
    if 0 < longest < moves.least_length:
        yield WayOut(f"accept a context of {longest:,} tokens", ("--max-model-len", str(longest)))
    if policy.concurrency and policy.concurrency > 1:
        yield WayOut("lower --safe-concurrency")
    if policy.locked:
        flags = ", ".join(f"--{flag}" for flag in sorted(policy.locked))
        yield WayOut(f"unlock {flags} (held by --safe-lock, or the context by --safe-profile)")
    typed = knobs.kv_cache_bytes or (moves.asked.utilization or 1) < 0.95
    if typed and "more-memory" not in policy.allowed and moves.last.diagnosis.stage in SHORTAGES:
        yield WayOut("let the typed utilization or cache size rise (--safe-allow more-memory)")
    if moves.multimodal and not knobs.text_only:
        yield WayOut("serve text only (--safe-allow text-only), or fewer media (--safe-allow less-media)")


def dead_end(moves: Moves) -> DeadEnd:
    useful = max(moves.least_length, min(8192, moves.wanted_length or 8192))
    ways = (*_relaxations(moves, moves.beliefs), *more_room(moves, moves.last.knobs, useful))
    return DeadEnd(_reason(moves), ways)
