"""Turning a server that works into a profile and its record."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from itertools import pairwise

from safeserve import __version__
from safeserve.budget.cache import layout
from safeserve.budget.estimate import unmodelled
from safeserve.engine.command import Command
from safeserve.engine.knobs import AUTO, FLAGS, Knobs
from safeserve.engine.release import Sizing
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.files import DESCRIPTOR_PATH
from safeserve.profiles.document import Needs, render
from safeserve.profiles.record import AttemptRecord, Record, Served, digest
from safeserve.remedies.acceptance import with_slack
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.run import messages
from safeserve.run.invocation import Invocation
from safeserve.run.launcher import Running
from safeserve.run.neighbours import held_by_others
from safeserve.run.session import Session

_BUDGET = "total weights activation non_torch consumed graph estimated_graph available_kv kv_cache"


def served(running: Running) -> Served:
    figures, setup, knobs = running.ready.figures, running.setup, running.knobs
    sizes = [knobs.kv_cache_bytes, figures.get("kv_cache_bytes")]
    if setup.sizing(knobs) is not Sizing.EXTENSIBLE:  # There, "available" is only a ceiling.
        sizes.append(figures.get("available_kv_bytes"))
    if not any(sizes) and setup.model and not unmodelled(setup, knobs):
        sizes.append(figures.get("kv_blocks", 0) * layout(setup, knobs).block_bytes)
    length = figures.get("final_len") or (None if knobs.max_model_len == AUTO else setup.limits(knobs).length)
    return Served(
        max_model_len=int(length) if length else None,
        max_concurrency=figures.get("max_concurrency"),
        kv_cache_tokens=int(figures.get("kv_tokens", 0)) or None,
        kv_cache_bytes=int(next(filter(None, sizes), 0)) or None,
    )


def resolved(running: Running, min_len: int) -> Knobs:
    """The knobs with a number for the context."""
    length, knobs = served(running).max_model_len, running.knobs
    full = running.setup.default_length
    if length and knobs.max_model_len == AUTO and length != full:
        length = max(with_slack(length), min(length, min_len))
    return replace(knobs, max_model_len=length) if length and knobs.max_model_len in (None, AUTO) else knobs


def chosen(asked: Knobs, running: Running, knobs: Knobs) -> list[str]:
    """The knobs that safeserve decided, as opposed to defaults that were merely written out."""
    whole = asked.max_model_len == AUTO or (
        not asked.max_model_len and knobs.max_model_len == running.setup.default_length
    )
    return [knob for knob in asked.differences(knobs) if not (knob == "max_model_len" and whole)]


def reasons(asked: Knobs, running: Running, knobs: Knobs) -> dict[str, str]:
    """A comment for each flag that differs from what was asked."""
    attempts = running.attempts
    comments = {}
    for change in describe(learn(running.setup, attempts), asked, knobs):
        changed_after = [a for a, b in pairwise(attempts) if change.knob in a.knobs.differences(b.knobs)]
        cause = ""
        if last := next((a for a in reversed(changed_after) if a.diagnosis.stage.is_memory), None):
            cause = ", but " + (
                messages.predicted(last, "that") if last.predicted else f"vLLM {last.diagnosis.summary()}"
            )
        for flag in FLAGS[change.knob]:
            comments[flag] = f"was {change.old}{cause}; {change.cost}"
    return comments


def profile_text(
    invocation: Invocation, command: Command, knobs: Knobs, heading: str, comments: Mapping[str, str]
) -> str:
    return render(command, invocation.needs(command, knobs), heading, comments)


def record_of(session: Session, running: Running, text: str, changed: list[str]) -> Record:
    figures = running.ready.figures
    session.machine.read_model(use_hub=False)  # A model that has just been downloaded can now be identified.
    needs = Needs.read(text)
    attempts = [
        AttemptRecord(
            settings=messages.settings_of(attempt.knobs, session.invocation.asked),
            stage=attempt.diagnosis.stage.value,
            summary=attempt.diagnosis.summary(),
        )
        for attempt in running.attempts
        if not attempt.predicted
    ]
    return Record(
        schema=1,
        created=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        safeserve_version=__version__,
        profile_sha256=digest(text),
        fingerprint=session.fingerprint,
        verified="stressed" if running.stress and running.stress.exercised else "booted",
        changed=changed,
        variables=dict(needs.variables),
        secrets=list(needs.secrets),
        neighbour_bytes=held_by_others(running.setup, running.attempts) if changed else 0,
        budget={name: int(figures[name]) for part in _BUDGET.split() if (name := f"{part}_bytes") in figures},
        served=served(running),
        attempts=attempts,
        stress=running.stress,
    )


def caveats(text: str) -> Iterator[str]:
    """What a profile lacks, for whoever starts it later."""
    needs = Needs.read(text)
    if API_KEY_VARIABLE in needs.secrets:
        yield f"the profile holds no API key: set {API_KEY_VARIABLE} when you start it, or the server will be open"
    yield from (f"the profile leaves out --{flag}, which holds a credential" for flag in needs.flags)
    for match in re.finditer(DESCRIPTOR_PATH, text):
        yield f"the profile names {match[0]}, which a later start will not have; put that text in a file"
