"""The remedy for each log of the unmodified vLLM, with the model and the GPU known."""

from dataclasses import replace

import pytest

from safeserve.budget.cards import find_card
from safeserve.budget.policy import Policy
from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Stage
from safeserve.remedies.choose import choose
from safeserve.remedies.types import Attempt, Outcome
from scripts.emulated.fixtures import FOLDER
from scripts.emulated.situations import FOR_TUNING

from .rigs.runnable_models import CONFIGS
from .rigs.scenes import GIB, scene

# Most ranges go from what keeps 90% of the expert's cache, or half of its limit, to the expert's answer.
UTILIZATION, CACHE, CONTEXT = "--gpu-memory-utilization", "--kv-cache-memory-bytes", "--max-model-len"
TOKENS, SEQS = "--max-num-batched-tokens", "--max-num-seqs"
EXPECTED = {
    "first-compile-takes-the-cache": {CONTEXT: "auto"},  # which a second start lengthens
    "context-of-256k-on-an-l4": {CONTEXT: "auto"},
    "typed-context-that-cannot-fit": {CONTEXT: "auto"},
    "cautious-utilization": {SEQS: (64, 128), TOKENS: (512, 1024)},  # The expert cuts the typed context.
    "desktop": {UTILIZATION: (0.87, 0.88)},  # The expert leaves the desktop no room to grow.
    "weights-that-need-the-second-card": {"--tensor-parallel-size": 2},
    "batch-as-long-as-a-context": {TOKENS: (16384, 32768)},
    "tight-card": {SEQS: (128, 256), "--enable-extensible-kv-cache": False},
    "all-logprobs-allowed": {TOKENS: (256, 1024)},  # The expert needs 512, so this may take another launch.
    "cache-pinned-for-a-larger-card": {CACHE: (6.75e9, 7.5e9)},
    "large-graphs-beside-a-pinned-cache": {CACHE: (5.5e9, 6.3e9)},
    "evaluation": {UTILIZATION: (0.94, 0.97)},
    "neighbour-that-arrives-later": {},
    "utilization-below-the-weights": {UTILIZATION: (0.72, 0.75)},
    "evaluation-of-experts": {UTILIZATION: (0.94, 0.96)},
    "experts-on-a-shared-h100": {UTILIZATION: (0.8, 0.82), CONTEXT: "auto"},
    "more-sequences-than-states": {SEQS: (105, 210)},
    "hybrid-reads-a-long-prompt-in-one-step": {"--max-num-scheduled-tokens": (4096, 16384)},
    "whole-context-of-a-hybrid": {CONTEXT: "auto"},
    "batch-as-long-as-mla-context": {TOKENS: (5120, 16384), CONTEXT: "auto"},
    "longest-video": {CONTEXT: (16000, 32000)},
    "draft-tokens": {CACHE: (5.3e9, 5.6e9)},  # The expert halves the sequences instead.
}


def chosen(situation):
    idle, held = find_card(situation.card).idle(), int(situation.neighbour_gib * GIB)
    card = replace(idle, free_bytes=idle.free_bytes - held, usable_count=situation.count)
    card = replace(card, dedicated=not held, desktop=situation.desktop)
    typed = situation.typed.replace("'", "")
    _, setup, asked = scene(typed, situation.release, card, CONFIGS[situation.model])
    (reader := LogReader()).feed((FOLDER / f"{situation.name}.log").read_text())
    found = reader.diagnosis()
    served = (Outcome.WENT_DOWN, asked.max_model_len) if found.stage is Stage.SERVING else ()
    if situation.arriving_gib:
        now = replace(card, free_bytes=card.free_bytes - int(situation.arriving_gib * GIB), dedicated=False)
        setup = replace(setup, card=now)
    policy = Policy(allowed=frozenset(situation.allow.split()))
    remedy = choose(setup, asked, policy, [Attempt(asked, found, card, *served)])
    return {change.flag: change.new if change.new_value is None else change.new_value for change in remedy.changes}


@pytest.mark.parametrize("situation", FOR_TUNING, ids=lambda situation: situation.name)
def test_the_flags_and_their_values_are_near_the_experts(situation):
    expected, changes = EXPECTED[situation.name], chosen(situation)
    assert changes.keys() == expected.keys()
    for flag, wanted in expected.items():
        assert wanted[0] <= changes[flag] <= wanted[1] if isinstance(wanted, tuple) else changes[flag] == wanted
