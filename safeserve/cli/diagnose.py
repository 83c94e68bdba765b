"""`safeserve diagnose LOG`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.cli.log_file import read_log
from safeserve.cli.plain import print_json, print_lines, warn
from safeserve.diagnosis.copies import oldest_first, unwrapped, without_own_lines
from safeserve.diagnosis.logged_flags import logged_settings
from safeserve.diagnosis.stages import Diagnosis, LogFact, Phase, Stage
from safeserve.diagnosis.starts import LogOfStarts
from safeserve.engine import shell
from safeserve.engine.command import Command
from safeserve.engine.keywords import keywords
from safeserve.engine.release import Release
from safeserve.engine.secrets import Scrubber
from safeserve.engine.vllm_settings import AUTO, VllmSettings, changed_words, variable_changes
from safeserve.errors import Exit, Suggestion
from safeserve.remedies.advice import advise
from safeserve.remedies.evidence import suspect_flag
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Attempt
from safeserve.report.style import table
from safeserve.units import GIB, MIB, size

_BUDGET = {
    "total_bytes": "on the GPU",
    "startup_free_bytes": "free at startup",
    "weights_bytes": "weights",
    "non_torch_bytes": "outside PyTorch",
    "activation_bytes": "activation peak",
    "estimated_graph_bytes": "CUDA graphs, estimated",
    "graph_bytes": "CUDA graphs",
    "available_kv_bytes": "available for the KV cache",
    "kv_cache_bytes": "KV cache",
}
_MOST_PRINTED = 3  # remedies, without --all


@dataclass(frozen=True)
class _Advice:
    flags: list[str]
    why: str
    cost: str
    variables: Mapping[str, str]
    keywords: Mapping[str, Any]  # the flags as arguments of `LLM(...)`, where the log is from that


def _advice(
    command: Command, setup: Setup, typed: VllmSettings, found: Diagnosis, knows_settings: bool
) -> Iterator[_Advice]:
    length = found.figures.get("final_len") or typed.max_model_len if found.stage is Stage.SERVING else None
    served_length = int(length) if length and length != AUTO else None
    attempt = Attempt(typed, found, served_length=served_length)
    for item in advise(Problem.of(setup, typed, Policy(), [attempt]), knows_settings):
        if isinstance(item, Suggestion):
            yield _Advice([], item.text, "", {}, {})
            continue
        cost = "; ".join(change.cost for change in item.changes) or "one more start"
        variables = variable_changes(variable_changes({}, typed), item.settings)
        flags = changed_words(command, typed, item.settings)
        offline = keywords(Command.parse(flags, command.release)) if LogFact.OFFLINE in found.signs else {}
        yield _Advice(flags, item.why, cost, variables, offline)


def _notes(starts: LogOfStarts, found: Diagnosis) -> Iterator[str]:
    figures, reader = found.figures, starts.latest
    if starts.count > 1:
        earlier = ", ".join(stage.value for stage in starts.stages)
        yield f"The log holds {starts.count} starts; this is the last that failed or came up. Earlier: {earlier}."
    if found.stage is Stage.NONE and reader.phase < Phase.ENGINE_READY:
        yield "The log ends before the server was up. If vLLM vanished, look for the OOM killer in `dmesg`."
    if reader.arguments is None and found.stage.is_memory:
        yield "The log lacks the line with vLLM's arguments, so some advice has no exact value."
    if {"equivalent_utilization", "restoring_utilization"} <= figures.keys():
        yield (
            f"Since 0.20 vLLM takes CUDA graph memory out of the budget, so the cache is smaller after an upgrade: "
            f"utilization {figures['utilization']:g} now gives what {figures['equivalent_utilization']:g} used to. "
            f"--gpu-memory-utilization {figures['restoring_utilization']:g} restores the old size."
        )
    if Release.parse(reader.version).newer_than_known:
        yield f"vLLM {reader.version} is not known to this safeserve, and is treated as the newest that is."


def _json_figures(figures: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    """Sizes are in bytes, and again in the unit in which vLLM prints them."""
    for name, value in figures.items():
        if not name.endswith("_bytes"):
            yield name, int(value) if value == int(value) and "utilization" not in name else value
            continue
        yield name, round(value)
        unit, scale = ("mib", MIB) if name.startswith("shm") else ("gib", GIB)
        yield name.removesuffix("bytes") + unit, round(value / scale, 7)


def _report(found: Diagnosis, advice: list[_Advice], notes: list[str], most: int) -> Iterator[str]:
    yield f"{found.stage.value}: vLLM {found.summary()}"
    budget = [(label, size(found.figures[name])) for name, label in _BUDGET.items() if name in found.figures]
    for heading, lines in (("Evidence", found.evidence), ("Memory on each GPU", [*table(budget, numbers=[1])])):
        if lines:
            yield f"\n{heading}"
            yield from (f"  {line.strip()}" for line in lines)
    if advice:
        yield "\nTry, in this order"
    for number, item in enumerate(advice[:most], 1):
        setting = shell.join([*(f"{name}={value}" for name, value in item.variables.items()), *item.flags])
        yield f"  {number}. {setting or item.why}"
        if item.keywords:
            yield f"     LLM(..., {', '.join(f'{name}={value!r}' for name, value in item.keywords.items())})"
        if setting:
            yield f"     Why: {item.why}"
            yield f"     Cost: {item.cost}"
    if len(advice) > most:
        yield f"  --all shows {len(advice) - most} more."
    yield from (f"\n{note}" for note in notes)


def run(arguments: Namespace) -> int:
    starts = LogOfStarts()
    for text in oldest_first(map(unwrapped, read_log(arguments.log, warn))):
        starts.feed(without_own_lines(text))
    reader = starts.latest
    found = reader.diagnosis()
    command, typed, options = logged_settings(reader, found)
    scrub = Scrubber.of(command, {})
    found = replace(found, evidence=tuple(map(scrub, found.evidence)))
    notes = list(_notes(starts, found))
    setup, suspect = Setup(command.release, options), None
    try:
        suspect = suspect_flag(setup, Attempt(typed, found))
        advice = list(_advice(command, setup, typed, found, reader.arguments is not None))
    except (ArithmeticError, ValueError):
        advice, notes = [], [*notes, "The figures in the log contradict each other, so no remedy can be sized."]
    if arguments.json:
        print_json(
            {
                "stage": found.stage.value,
                "suspect": suspect,
                "evidence": found.evidence,
                "figures": dict(_json_figures(found.figures_and_signs)),
                "remedies": [vars(item) for item in advice],
                "vllm_version": reader.version,
                "starts": starts.count,
                "notes": notes,
            }
        )
    else:
        print_lines(_report(found, advice, notes, len(advice) if arguments.all else _MOST_PRINTED))
    return Exit.OK
