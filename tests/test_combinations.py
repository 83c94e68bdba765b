"""A seeded draw of a command, options, a machine and what earlier runs left in the store, held against three promises.

Set COMBINATIONS to a larger number for a wider search.
"""

import os
import random
import re

import pytest

from .rigs.harness import wait_for
from .rigs.machines import GIB, SPARK_GIB, Host

SEEDS = range(int(os.environ.get("COMBINATIONS", "10")))
LIMITS_GIB = {"22GiB": 22, "30GiB": 30}


def flags_in(words):
    return {word: value for word, value in zip(words, [*words[1:], ""], strict=True) if word.startswith("--")}


def beside_a_neighbour(host, words):
    if host.is_unified:
        host.change(host_used_gib=84)
    else:
        host.card.hold((host.gib - 20) * GIB, host.gib * GIB)
    settle(host.safeserve(*words)).stop()
    host.change(host_used_gib=0)
    host.card.hold(0, 0)


def another_disturbed_command(host, words):
    host.world(non_torch_gib=1.9)
    settle(host.safeserve(words[0], "--max-model-len", "4096")).stop()


def another_commands_incident(host, words):
    incident(host, [words[0], "--max-model-len", "2048"])


def in_a_small_container(host, words):
    host.change(limit_gib=16)
    host.world(behaviour={"compilers_that_fit": 1})
    settle(host.safeserve(*words)).stop()
    host.change(limit_gib=SPARK_GIB)


def incident(host, words):
    if (run := settle(host.safeserve(*words))).process.poll() is None:
        host.rig.complete(crash="torch.OutOfMemoryError: CUDA out of memory.")
        settle(run, 2).stop()


def tuning(host, words):
    host.safeserve("tune", *words).wait()


PASSING = [beside_a_neighbour, another_disturbed_command, another_commands_incident, in_a_small_container]
LASTING = [incident, tuning]


def settle(run, servers=1):
    wait_for(lambda: run.process.poll() is not None or run.err.count("the same without") >= servers, run.patience)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_start_keeps_its_promises(rig, seed):
    draw = random.Random(seed)

    def sometimes(chance, flag, *values):
        return [flag, draw.choice(values)] if draw.random() < chance else []

    host = Host(rig, draw.choice([32, 80]), draw.choice(["0.11.0", "0.30.0", "0.35.0"]), draw.random() < 0.3)
    typed = [
        str(rig.model()),
        *sometimes(0.6, "--max-model-len", "8192", "32768"),
        *sometimes(0.25, "--gpu-memory-utilization", "0.85"),
        *sometimes(0.25, "--kv-cache-memory-bytes", "7G", "10G"),
    ]
    limit = sometimes(0.5, "--safe-memory", *LIMITS_GIB)
    options = [*limit, *sometimes(0.3, "--safe-lock", "gpu-memory-utilization", "max-model-len", "max-num-seqs")]
    options += sometimes(0.3, "--safe-allow", "more-memory")
    history = draw.sample([*PASSING, *LASTING], draw.randint(1, 2))
    for earlier_run in history:
        earlier_run(host, [*typed, *options])
        host.world()

    before = len(rig.launches)
    run = settle(host.safeserve(*typed, *options))
    story = f"after {[one.__name__ for one in history]}, {typed + options}:\n{run.said}"
    if run.process.poll() is not None:
        assert limit and run.wait() in (3, 4) and "raise --safe-memory" in run.said, story
        return
    asked, first, last = (
        flags_in(words) for words in ([*typed, *rig.address], rig.launches[before]["argv"], rig.launches[-1]["argv"])
    )

    # Every one of these commands works as typed, whatever trouble that has passed left in the store.
    reserve = "is left (--safe-host-reserve)" in run.said
    if not (limit or set(history) & set(LASTING)):
        changed = {flag for flag, value in first.items() if asked.get(flag) != value and value != "auto"}
        assert changed <= ({"--gpu-memory-utilization"} if reserve else set()), story
        assert "MAX_JOBS" not in rig.launches[before]["environ"], story
        assert rig.context() == int(asked.get("--max-model-len", 40960)), story

    # Nothing is given up silently, and what was saved without a test says how to undo it.
    for flag in (flag for flag, value in last.items() if asked.get(flag) != value and tuning not in history):
        assert re.search(rf"{flag.replace('--no-', '--')}.* -> ", run.said), story
    if "starting from the saved profile" in run.said and tuning not in history and "given up  nothing" not in run.said:
        assert limit or reserve or "--safe-fresh" in run.said, story

    # A limit holds, unless it is said not to.
    if limit and f"{' '.join(limit)} cannot be applied" not in run.said:
        assert host.taken_gib <= LIMITS_GIB[limit[1]], story
    if reserve:
        assert SPARK_GIB - host.taken_gib >= 0.12 * SPARK_GIB, story
