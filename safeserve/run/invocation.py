"""What the user asked for: their arguments, files and variables, read once."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safeserve.engine.command import Command, Value, config_path, config_words, split_entries
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import Knobs, flag_changes, read_knobs, variable_changes
from safeserve.engine.release import Release
from safeserve.engine.secrets import API_KEY_VARIABLE, Scrubber, has_api_key, secrets_in
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.preflight.config_file import parse_config, read_config_text
from safeserve.profiles.document import Needs, public_words
from safeserve.profiles.store import Profile
from safeserve.settings import Settings


@dataclass(frozen=True)
class Invocation:
    command: Command
    environ: Mapping[str, str]
    asked: Knobs
    named_files: frozenset[Path] = frozenset()
    profile: Profile | None = None  # the one given with --safe-profile

    def command_for(self, knobs: Knobs, extra: Mapping[str, Value] | None = None) -> Command:
        return self.command.changed({**flag_changes(self.command, self.asked, knobs), **(extra or {})})

    def environ_for(self, knobs: Knobs) -> dict[str, str]:
        return {**self.environ, **variable_changes(self.environ, knobs)}

    def shown(self, knobs: Knobs, extra_words: Sequence[str] = ()) -> str:
        """The equivalent plain command, without its secrets."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in variable_changes(self.environ, knobs).items()]
        command = self.command_for(knobs)
        extra = list(split_entries(extra_words, command.release))
        command = command.changed({entry.name: list(entry.values) for entry in extra})
        # In place of a key that was typed, the shell stops unless the variable is set.
        if any(entry.name == "api-key" for entry in command.typed):
            variables.append(f'{API_KEY_VARIABLE}="${{{API_KEY_VARIABLE}:?}}"')
        return " ".join([*variables, shlex.join(["vllm", "serve", *public_words(command)])])

    @property
    def scrubber(self) -> Scrubber:
        return Scrubber.of(self.command, self.environ)


def _read_profile(name: str, warn: Callable[[str], None]) -> Profile:
    """A profile stands without its record, so a bad record is only a warning."""
    text = read_config_text(name)
    bare = Profile(Path(name), text, parse_config(text, name), None)
    try:
        return bare.with_record()
    except UsageError as error:
        warn(f"{error}; going on with the profile alone")
        return bare


def _under_own_config(profile: Profile, command: Command) -> Command:
    """vLLM reads one file, so with two the profile's flags go on the command line, except those given anew."""
    entries = split_entries(config_words(profile.config), command.release)
    added = [e for e in entries if not command.given(e.name) and not (e.name == "model" and command.model)]
    if any(secrets_in(entry) for entry in added):
        raise UsageError(f"{profile.path} holds a secret, so it cannot be combined with --config; use one file")
    return Command.parse([*command.words, *(word for e in added for word in e.words)], command.release, command.config)


def read_invocation(
    words: Sequence[str], settings: Settings, release: Release, warn: Callable[[str], None]
) -> Invocation:
    named = config_path(words)
    own = _read_profile(named, warn) if named else None
    profile = _read_profile(settings.profile, warn) if settings.profile else None
    command = Command.parse(words, release, own.config if own else None)
    if profile and own:
        command = _under_own_config(profile, command)
    elif profile:
        command = Command.parse([*words, "--config", str(profile.path)], release, profile.config)
    made_for = profile.config.get("model") if profile else None
    if profile and made_for and command.model and made_for not in (command.model, os.path.abspath(command.model)):
        warn(f"{profile.path} was made for {made_for}, so its settings may not suit {command.model}")
    for entry in command.from_file:
        if entry.name.startswith("safe-"):
            raise UsageError(f"`{entry.name}` cannot go in a file that vLLM reads; give --{entry.name} or its variable")
    environ = {**(profile.needs.variables if profile else {}), **os.environ}
    files = [file for file in (own, profile) if file]
    for file in files:
        _check_needs(file.path, file.needs, command, environ, warn)
    protected = frozenset(file.path.resolve() for file in files)
    read_address(command)  # Refuse a bad port now, with the other bad values.
    return Invocation(command, environ, read_knobs(command, environ), protected, profile)


def _check_needs(
    path: Path, needs: Needs, command: Command, environ: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    if API_KEY_VARIABLE in needs.secrets and not has_api_key(command, environ):
        message = f"{path} was made with an API key, and would now start an open server. Set {API_KEY_VARIABLE}"
        raise SafeserveError(f"{message} or give --api-key.", Exit.REFUSED)
    for flag in needs.flags:
        if not command.given(flag):
            warn(f"{path} was made with --{flag}, which it leaves out because that holds a credential")
    for name, value in needs.variables.items():
        if environ.get(name) != value:
            warn(f"{path} was made with {name}={value}")
