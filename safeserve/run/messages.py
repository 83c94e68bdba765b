"""The wording of what a search announces."""

from collections.abc import Iterator, Sequence
from typing import Any

from safeserve.budget.setup import Setup
from safeserve.engine import shell
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.errors import Suggestion
from safeserve.preflight.machine import Machine
from safeserve.preflight.other_servers import advice_to_cap
from safeserve.profiles.record import Record, Served
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.proof import CERTAIN_FAILURES
from safeserve.remedies.types import Attempt, NoRemedy, Remedy
from safeserve.report.console import Console
from safeserve.report.events import ChangeInEvent, RemedyEvent

FORCE = "To launch anyway, add --safe-no-preflight."
UNDO = "To undo these changes now, start once with --safe-fresh or SAFESERVE_FRESH=1."


def predicted(attempt: Attempt, subject: str) -> str:
    return f"{subject} {CERTAIN_FAILURES[attempt.diagnosis.stage]}"


def settings_of(settings: VllmSettings, unlike: VllmSettings) -> dict[str, Any]:
    return {
        setting: "auto" if (value := getattr(settings, setting)) == AUTO else value
        for setting in unlike.differences(settings)
    }


def say_remedy(console: Console, heading: str | None, remedy: Remedy) -> None:
    lines = [heading] if heading else []
    lines += [f"  {remedy.why}"] if remedy.why not in ("", heading) else []
    lines += [f"  {change}" for change in remedy.changes]
    lines += [f"  what would help: {way.text}" for way in remedy.ways_out]
    changes = [ChangeInEvent(**vars(change)) for change in remedy.changes]
    console.tell(RemedyEvent(text="\n".join(lines), why=heading or remedy.why, changes=changes))
    console.log("\n".join(f"  {line}" for line in remedy.reasoning))


def say_differences(
    console: Console, setup: Setup, before: VllmSettings, settings: VllmSettings, history: Sequence[Attempt]
) -> None:
    for change in describe(learn(setup, history), before, settings):
        console.say(f"  {change}")


def say_when_changes_end(console: Console, record: Record) -> None:
    if record.changed and record.verified == "booted":
        console.say("\n".join(f"  {line}" for line in (*record.cut_conditions.in_words(), UNDO)))


def ways_out(machine: Machine, end: NoRemedy, permitted: VllmSettings) -> tuple[Suggestion, ...]:
    return (*map(Suggestion, advice_to_cap(machine.gpus_for(permitted))), *end.ways_out)


def dead_end(machine: Machine, end: NoRemedy, permitted: VllmSettings) -> Iterator[str]:
    yield f"  {end.reason}"
    for gpu in machine.gpus_for(permitted):
        yield from (f"  on the {gpu.name}, {holder}" for holder in gpu.holders or ())
    if ways := ways_out(machine, end, permitted):
        yield "what would help:"
    for way in ways:
        yield f"  {way.text}" + (f"\n    {shell.join(way.flags)}" if way.flags else "")


def capacity(served: Served) -> str:
    parts = [f"context {served.max_model_len:,}"] if served.max_model_len else []
    if served.max_concurrency:
        parts.append(f"maximum concurrency {served.max_concurrency:.1f}x at that length")
    return f": {', '.join(parts)}" if parts else ""
