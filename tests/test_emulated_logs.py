"""Diagnosis and advice, on logs of the unmodified vLLM. `scripts/bench emulated --write-logs` renews them."""

import re

import pytest

from scripts.emulated.fixtures import FOLDER
from scripts.emulated.situations import FOR_TUNING

each_situation = pytest.mark.parametrize("situation", FOR_TUNING, ids=lambda situation: situation.name)
HEADROOM = {"gpu-memory-utilization", "kv-cache-memory-bytes"}


def diagnose(rig, situation):
    return rig.call("diagnose", FOLDER / f"{situation.name}.log", "--json").json()


@each_situation
def test_the_stage_and_the_release_are_read(rig, situation):
    report = diagnose(rig, situation)
    assert (report["stage"], report["vllm_version"]) == (situation.stage, situation.release)


@each_situation
def test_the_first_remedy_is_small_and_moves_what_the_expert_moved_or_the_headroom(rig, situation):
    moved = set(situation.settings(diagnose(rig, situation)["remedies"][0]["flags"]))
    expected = set(situation.settings(situation.answer.split())) | HEADROOM
    if "max-num-batched-tokens" in expected:
        expected.add("max-num-scheduled-tokens")
    # Where a second start is the answer, `auto` gets the whole context from it too, and cannot fail.
    assert len(moved) <= 2 and (moved & expected or (not situation.answer and moved <= {"max-model-len"}))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("batch-as-long-as-a-context", "--max-num-batched-tokens"),
        ("hybrid-reads-a-long-prompt-in-one-step", "--max-num-batched-tokens"),
        ("all-logprobs-allowed", "--max-num-batched-tokens"),
        ("tight-card", "--max-num-seqs"),
        ("draft-tokens", "--max-num-seqs"),
        ("more-sequences-than-states", "--max-num-seqs"),
        ("large-graphs-beside-a-pinned-cache", "--max-cudagraph-capture-size"),
        ("longest-video", "--max-model-len"),
        ("evaluation", None),
        ("neighbour-that-arrives-later", None),
        ("desktop", None),
    ],
)
def test_the_suspect_is_named(rig, name, flag):
    assert rig.call("diagnose", FOLDER / f"{name}.log", "--json").json()["suspect"] == flag


def test_three_remedies_are_printed_unless_all_are_asked_for(rig):
    log = FOLDER / "first-compile-takes-the-cache.log"
    count = len(rig.call("diagnose", log, "--json").json()["remedies"])
    printed = [
        len(re.findall(r"^  \d+\. ", rig.call("diagnose", log, *more).out, re.MULTILINE)) for more in ([], ["--all"])
    ]
    assert count > 3 and printed == [3, count]


def wrapped_at(width):
    return lambda lines: [line[at : at + width] for line in lines for at in range(0, len(line), width)]


@pytest.mark.parametrize("copied", [wrapped_at(80), wrapped_at(137), reversed], ids=["80", "137", "newest first"])
@pytest.mark.parametrize("name", ["evaluation", "tight-card", "typed-context-that-cannot-fit"])
def test_a_log_that_was_copied_from_a_terminal_or_a_viewer_gets_the_same_advice(diagnose, name, copied):
    lines = (FOLDER / f"{name}.log").read_text().splitlines()
    whole, copy = diagnose(lines), diagnose(list(copied(lines)))
    assert all(copy[key] == whole[key] for key in ("stage", "figures", "remedies"))


def test_lines_that_were_cut_off_at_one_width_are_not_joined(diagnose):
    lines = (FOLDER / "evaluation.log").read_text().splitlines()
    for cut in ([line[:130] for line in lines], [line.partition("] ")[2][:80] for line in lines]):
        assert diagnose(cut)["stage"] == "serving"
