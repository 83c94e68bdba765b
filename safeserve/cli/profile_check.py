"""`safeserve profile check`: whether a profile still holds, here or on the card and release that are named."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import Version

from safeserve.budget.cards import KnownCard, find_card
from safeserve.budget.setup import Card
from safeserve.cli.plain import warn
from safeserve.engine.command import Command
from safeserve.engine.knobs import read_knobs
from safeserve.engine.release import NEWEST_KNOWN, Release
from safeserve.engine.secrets import API_KEY_VARIABLE, has_api_key
from safeserve.errors import SafeserveError, UsageError
from safeserve.preflight.machine import Machine
from safeserve.preflight.program import find_release, find_vllm
from safeserve.profiles.document import USAGE_LINE
from safeserve.profiles.record import Fingerprint, GpuKind, record_path
from safeserve.profiles.store import Profile, Store
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt, Policy
from safeserve.run import messages
from safeserve.settings import Settings

# Drivers and ECC take different shares of one kind of card. Its variants differ by a third or more.
_SAME_SIZE_SHARE = 0.1


@dataclass(frozen=True)
class Target:
    """Naming either means that the server will run on another machine, as when a profile is checked in CI."""

    gpu: str | None
    vllm_version: str | None

    @property
    def is_elsewhere(self) -> bool:
        return self.gpu is not None or self.vllm_version is not None

    def __str__(self) -> str:
        parts = [self.gpu, self.vllm_version and f"vLLM {self.vllm_version}"]
        return f"for {' and '.join(filter(None, parts))}" if self.is_elsewhere else "here"


def _is_same_kind(known: KnownCard, recorded: GpuKind) -> bool:
    """A driver's name for a card may leave out its size, which the catalogue's may have."""
    with suppress(UsageError):
        names = {re.sub(r" \d+GB$", "", card.name) for card in (known, find_card(recorded.name))}
        return len(names) == 1 and abs(recorded.total_bytes / known.total_bytes - 1) < _SAME_SIZE_SHARE
    return False


def _named_card(name: str, recorded: GpuKind | None) -> Card:
    """The card of the record, with its true name and size, if that is the one meant."""
    is_recorded_name = recorded is not None and name.casefold() == recorded.name.casefold()
    try:
        known = find_card(name)
    except UsageError as error:
        if not is_recorded_name:
            made_for = f" The profile was made for {recorded.name!r}." if recorded else ""
            raise UsageError(f"unknown GPU {name!r}; `safeserve plan --gpu list` names them.{made_for}") from error
        known = KnownCard(name, 0)
    if recorded and (is_recorded_name or _is_same_kind(known, recorded)):
        known = known._replace(name=recorded.name, total_bytes=recorded.total_bytes)
    return known.idle()


def _named_release(version: str, recorded: Release) -> Release:
    """0.35.0 stands for any build of that release, such as 0.35.0+cu130."""
    if not (release := Release.parse(version.removeprefix("v"))).version:
        raise UsageError(f"--vllm-version {version!r}: give a release such as 0.35.0")
    is_meant = recorded.version and Version(Version(recorded.version).public) == Version(release.version)
    return recorded if is_meant else release


def _mistakes(profile: Profile, command: Command) -> Iterator[str]:
    """What would otherwise let a file pass in CI with little or nothing checked."""
    if not profile.record and USAGE_LINE in profile.text:
        yield f"its record, {record_path(profile.path).name}, is missing; commit that beside it"
    if not command.model:
        yield "it names no model"
    # Another release, or a plugin, has real flags that are not known here. A record shows that they worked.
    if command.release.number == NEWEST_KNOWN and not profile.record:
        yield from (f"`{one.name}` is not a flag of vLLM {command.release}" for one in command.entries if not one.known)


def problems_of(profile: Profile, target: Target, settings: Settings, store: Store) -> Iterator[str]:
    record, release = profile.record, Release()
    if target.vllm_version is not None:
        release = _named_release(
            target.vllm_version, Release.parse(record.fingerprint.vllm_version if record else None)
        )
    else:
        try:
            release = find_release(find_vllm(settings.vllm), store.cache)
        except SafeserveError as error:
            yield from [] if target.is_elsewhere else [str(error)]
    recorded_gpus = record.fingerprint.gpus if record else []
    card = None if target.gpu is None else _named_card(target.gpu, next(iter(recorded_gpus), None))
    command = Command.parse([], release, profile.config)
    environ = {**profile.needs.variables, **os.environ}
    knobs = read_knobs(command, environ)
    machine = Machine.take(command, knobs, environ, use_hub=True, card=card)

    if API_KEY_VARIABLE in profile.needs.secrets and not (target.is_elsewhere or has_api_key(command, environ)):
        yield f"it was made with an API key, and {API_KEY_VARIABLE} is not set"
    if not machine.setup.card:
        warn(f"{machine.no_gpus_because}, so its memory is not checked; name a card with --gpu")
    if target.is_elsewhere and not release.version:
        warn("no vLLM is installed, so its release is not checked; name one with --vllm-version")
    yield from _mistakes(profile, command) if target.is_elsewhere else ()
    if not record:
        warn("there is no record beside it, so only its flags and its memory are checked")
    else:
        now = Fingerprint.of(machine, knobs, Policy())
        if card:
            kind = GpuKind(name=card.name, total_bytes=card.total_bytes)
            now = now.model_copy(update={"gpus": [kind] * len(recorded_gpus)})
            if not recorded_gpus:
                warn("the record does not say which GPU it was made for, so only its memory is checked")
        yield from record.drift_of_machine(now.where_known(record.fingerprint) if target.is_elsewhere else now)
    if profile.edited:
        yield "it has been edited since it was tested"
    for check in machine.checks(knobs, this_machine=not target.is_elsewhere):
        # The machine that serves may have a folder or a token that this one lacks.
        if check.name == "model" and target.is_elsewhere:
            warn(f"{check.message}; going by the record alone")
        elif check.level == "error":
            yield str(check)
    if failure := certain_failure(machine.setup, knobs, Policy()):
        yield messages.predicted(Attempt(knobs, failure), "it")
