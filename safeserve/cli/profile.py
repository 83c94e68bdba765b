"""`safeserve profile list|show|check|export|remove`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from safeserve.cli.plain import print_json, print_lines, warn
from safeserve.engine.command import Command
from safeserve.engine.knobs import read_knobs
from safeserve.engine.release import Release
from safeserve.engine.secrets import API_KEY_VARIABLE, Scrubber, has_api_key
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import reason
from safeserve.preflight.machine import Machine
from safeserve.preflight.program import find_release, find_vllm
from safeserve.profiles.exports import export
from safeserve.profiles.record import Fingerprint
from safeserve.profiles.store import Profile, Store
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt, Policy
from safeserve.run import messages
from safeserve.settings import Settings, read_settings


def _locate(name: str, store: Store) -> Path:
    for path in (Path(name), store.folder / name, store.folder / f"{name}.yaml"):
        if os.path.isfile(path):
            return path
    found = [profile.path for profile in store.for_model(name)]
    if len(found) > 1:
        raise UsageError(f"{name} has several profiles; name one of: {', '.join(path.stem for path in found)}")
    if not found:
        raise UsageError(f"there is no profile {name}; `safeserve profile list` shows those in {store.folder}")
    return found[0]


def _row(path: Path) -> dict[str, str]:
    row = {"name": path.stem, "model": "", "context": "", "vllm": "", "state": "no record", "path": str(path)}
    try:
        profile = Profile.read(path)
    except UsageError as error:
        warn(str(error))
        return row | {"state": "unreadable"}
    if record := profile.record:
        row |= {"vllm": record.fingerprint.vllm_version or "", "state": "edited" if profile.edited else record.verified}
    return row | {
        "model": str(profile.config.get("model", "")),
        "context": str(profile.config.get("max-model-len", "")),
    }


def _list(store: Store, as_json: bool) -> None:
    rows = [_row(path) for path in store.paths()]
    if as_json:
        print_json({"profiles": rows})
    elif not rows:
        print_lines([f"There are no profiles in {store.folder}."])
    else:
        widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0] if key != "path"}
        table = [{key: key.upper() for key in widths}, *rows]
        print_lines("  ".join(row[key].ljust(width) for key, width in widths.items()).rstrip() for row in table)


def _show(profile: Profile, as_json: bool) -> None:
    record, text = profile.record, Scrubber.of(Command.parse([], Release(), profile.config), {})(profile.text)
    if as_json:
        document = record.model_dump(by_alias=True) if record else None
        print_json({"path": str(profile.path), "text": text, "edited": profile.edited, "record": document})
        return
    notes = [f"file: {profile.path}"]
    if record:
        gpus = ", ".join(map(str, record.fingerprint.gpus)) or "GPUs that could not be read"
        notes.append(f"{record.verified} on {gpus} at {record.created}{messages.capacity(record.served)}")
        notes += [f"attempt {at} {attempt.summary}" for at, attempt in enumerate(record.attempts, 1)]
        notes += [f"not exercised: {load}" for load in (record.stress.not_exercised if record.stress else ())]
        notes += ["edited since, so the record no longer vouches for it"] if profile.edited else []
    print_lines([*text.splitlines(), "", *(f"# {' '.join(note.split())}" for note in notes)])


def _problems(profile: Profile, settings: Settings, store: Store) -> Iterator[str]:
    try:
        release = find_release(find_vllm(settings.vllm), store.cache)
    except SafeserveError as error:
        release = Release()
        yield str(error)
    command, environ = Command.parse([], release, profile.config), {**profile.needs.variables, **os.environ}
    knobs = read_knobs(command, environ)
    machine = Machine.take(command, knobs, environ, use_hub=True)
    if API_KEY_VARIABLE in profile.needs.secrets and not has_api_key(command, environ):
        yield f"it was made with an API key, and {API_KEY_VARIABLE} is not set"
    if not machine.setup.card:
        warn(f"{machine.no_gpus_because}, so its memory is not checked")
    if not profile.record:
        warn("there is no record beside it, so there is nothing to compare this machine with")
    else:
        made_for = profile.record.fingerprint
        now = Fingerprint.of(machine, knobs, Policy())
        if "tensor_parallel" in profile.record.changed:  # The record lists the GPUs that were asked for.
            now = now.model_copy(update={"gpus": now.gpus[: len(made_for.gpus)]})
        yield from made_for.machine_drift(now)
    if profile.edited:
        yield "it has been edited since it was tested"
    yield from (str(check) for check in machine.checks(knobs) if check.level == "error")
    if failure := certain_failure(machine.setup, knobs, Policy()):
        yield messages.predicted(Attempt(knobs, failure), "it")


def _remove(path: Path, store: Store) -> None:
    if path.resolve().parent != store.folder.resolve() or path.suffix != ".yaml":
        raise UsageError(f"{path} is not a profile in {store.folder}, so it is left alone")
    try:
        store.remove(path)
    except OSError as error:
        raise SafeserveError(f"cannot remove {path}: {reason(error)}") from None
    print_lines([f"removed {path}"])


def run(arguments: Namespace) -> int:
    settings, _ = read_settings(arguments.rest)
    store = Store(settings.profile_dir, warn)
    if arguments.action == "list":
        _list(store, arguments.json)
        return Exit.OK
    path = _locate(arguments.profile, store)
    if arguments.action == "remove":
        _remove(path, store)
    elif arguments.action == "show":
        _show(Profile.read(path), arguments.json)
    elif arguments.action == "export":
        text, needs = export(Profile.read(path), arguments.format)
        for flag in needs.flags:
            warn(f"--{flag} holds a credential and is left out; add it where the server starts")
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))  # It is for a program, whatever the terminal.
    else:
        problems = list(_problems(Profile.read(path), settings, store))
        if arguments.json:
            print_json({"valid": not problems, "problems": problems})
        else:
            print_lines([f"{path} is {'not ' if problems else ''}valid here", *(f"  {text}" for text in problems)])
        return Exit.REFUSED if problems else Exit.OK
    return Exit.OK
