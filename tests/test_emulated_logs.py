"""Diagnosis and advice, on logs of the unmodified vLLM. `scripts/bench emulated --write-logs` renews them."""

import pytest

from scripts.emulated.fixtures import FOLDER
from scripts.emulated.situations import FOR_TUNING

each_situation = pytest.mark.parametrize("situation", FOR_TUNING, ids=lambda situation: situation.name)
HEADROOM = {"gpu-memory-utilization", "kv-cache-memory-bytes"}
# Where the first remedy moves neither a flag of the expert's nor the headroom.
OTHER_FIRST_REMEDIES = {"first-compile-takes-the-cache", "cautious-utilization"}


def diagnose(rig, situation):
    return rig.call("diagnose", FOLDER / f"{situation.name}.log", "--json").json()


@each_situation
def test_the_stage_and_the_release_are_read(rig, situation):
    report = diagnose(rig, situation)
    assert (report["stage"], report["vllm_version"]) == (situation.stage, situation.release)


@each_situation
def test_the_first_remedy_moves_what_the_expert_moved_or_the_headroom(rig, situation, request):
    if situation.name in OTHER_FIRST_REMEDIES:
        request.applymarker(pytest.mark.xfail(strict=True, reason="the search does not find the expert's answer"))
    moved = set(situation.settings(diagnose(rig, situation)["remedies"][0]["flags"]))
    assert moved & (set(situation.settings(situation.answer.split())) | HEADROOM)
