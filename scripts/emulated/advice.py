"""`scripts/bench advice`: draws commands that do not fit as typed, and rehearses what `plan` says to type instead."""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from safeserve.budget.cards import CATALOGUE
from safeserve.budget.support import TURING
from tests.rigs import official
from tests.rigs.runnable_models import CONFIGS, write_runnable_model

from . import recordings
from .coverage import plan

GPUS = [card.name for card in CATALOGUE if card.multiprocessors and card.capability >= TURING]
# Half of the commands have no flags, and the others one of a recipe's.
FLAGS = [
    ["--max-model-len", "32768"],
    ["--tensor-parallel-size", "4"],
    ["--kv-cache-dtype", "fp8"],
    ["--gpu-memory-utilization", "0.7"],
    ["--dtype", "bfloat16"],
    ["--swap-space", "4"],
    ["--safe-concurrency", "16", "--safe-typical-len", "4K"],
]
# Commands that the search mends by itself are the easier kind, and far the commoner.
SHARE_OF_EASY_ONES_KEPT = 0.15
STARTED, FAILED, NO_COMMAND, NOT_REHEARSED = "started", "FAILED", "no command", "not rehearsed"


class Pair(NamedTuple):
    title: str
    gpu: str
    plan: dict


def planned(model, gpu, *flags):
    return Pair(" ".join([model.name, *flags, "on", gpu]), gpu, plan(model, *flags, "--gpu", gpu))


def drawn(seed):
    chance, seen = random.Random(seed), set()
    while True:
        name, gpu = chance.choice(sorted(CONFIGS)), f"{chance.choice([1, 1, 1, 1, 2])}x{chance.choice(GPUS)}"
        flags, keeps_easy = chance.choice([[], chance.choice(FLAGS)]), chance.random() < SHARE_OF_EASY_ONES_KEPT
        if (name, gpu) not in seen:
            seen.add((name, gpu))
            pair = planned(write_runnable_model(recordings.folder() / "models", name), gpu, *flags)
            if pair.plan["verdict"] == "does_not_fit" or (pair.plan["verdict"] == "fits_with_changes" and keeps_easy):
                yield pair


def outcome(pair):
    """Of one launch, which no remedy may follow. Also the reason, or the context that vLLM gave."""
    if not pair.plan["next"]:
        return NO_COMMAND, pair.plan["reason"]
    found = plan(
        *pair.plan["next"][1:], "--gpu", pair.gpu, "--rehearse", "--safe-attempts=1", "--safe-stress-seconds=5"
    )
    if not found["rehearsed"]:
        why = next(check["message"] for check in found["checks"] if check["name"] == "rehearsal")
        if "got no answer" in why:
            return STARTED, "its longest prompts took more than the time that is given to the load"
        return FAILED if "failed" in why else NOT_REHEARSED, why
    if found["reason"].startswith("vLLM started"):
        promised = plan(*pair.plan["next"][1:], "--gpu", pair.gpu)["max_model_len"]
        return STARTED, f"{found['max_model_len']:,} tokens, of {promised:,} that were expected"
    return FAILED, found["reason"]


def _reported(pair):
    began, (result, why) = time.monotonic(), outcome(pair)
    command = " ".join((pair.plan["next"] or [])[2:])
    print(f"{result}: {pair.title} [{time.monotonic() - began:.0f} s]\n    {command}\n    {why}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser("scripts/bench advice", description=__doc__)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    official.require_offline()
    with ThreadPoolExecutor(recordings.LAUNCHES_AT_ONCE) as pool:
        results = Counter(pool.map(_reported, islice(drawn(arguments.seed), arguments.pairs)))
    print("\n" + "; ".join(f"{name}: {results[name]}" for name in (STARTED, FAILED, NOT_REHEARSED, NO_COMMAND)))
    return bool(results[FAILED])


if __name__ == "__main__":
    sys.exit(main())
