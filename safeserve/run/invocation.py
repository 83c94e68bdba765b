"""What the user asked for: their arguments, files and variables, read once."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from safeserve.engine import shell
from safeserve.engine.command import Command, Value, config_path, config_words, split_entries
from safeserve.engine.fixed_flags import TLS_FLAGS, Address, read_address
from safeserve.engine.release import Release
from safeserve.engine.secrets import (
    API_KEY_VARIABLE,
    MASK,
    VARIABLES,
    Scrubber,
    has_api_key,
    secrets_in,
    without_credentials,
)
from safeserve.engine.vllm_settings import FLAGS, VllmSettings, flag_changes, read_settings, variable_changes
from safeserve.errors import Exit, NextCommand, SafeserveError, UsageError
from safeserve.preflight.config_file import parse_config, read_config_text
from safeserve.preflight.host import reserved_port
from safeserve.preflight.hub import has_hub_token
from safeserve.preflight.program import Program
from safeserve.profiles.document import Needs
from safeserve.profiles.store import Profile
from safeserve.safe_options import SafeOptions, field_of, variable_of


@dataclass(frozen=True)
class Printed:
    """A command for the user to run. It holds no secret, and says what it lacks for that reason."""

    argv: list[str]
    variables: dict[str, str]
    secrets: list[str]  # the names of variables that must be set
    lacks: list[str]

    @property
    def for_a_program(self) -> NextCommand:
        return NextCommand(self.argv, self.secrets)

    def __str__(self) -> str:
        """On one line. In place of a key or a token, the shell stops unless its variable is set."""
        variables = [f"{name}={shell.quote(value)}" for name, value in self.variables.items()]
        variables += [f'{name}="${{{name}:?}}"' for name in self.secrets]
        note = [f" # add what is secret and left out: {', '.join(self.lacks)}"] if self.lacks else []
        return " ".join([*variables, shell.join(self.argv), *note])


@dataclass(frozen=True)
class Invocation:
    command: Command
    environ: Mapping[str, str]
    typed: VllmSettings
    named_files: frozenset[Path] = frozenset()
    profile: Profile | None = None  # the one given with --safe-profile
    named_profile: Profile | None = None  # that one, or else a --config file that has a record
    demands_key: bool = False  # the server has an API key that neither a flag nor a variable shows
    wrapper: tuple[str, ...] = ()  # the words of --safe-vllm
    own_address: Mapping[str, Value] = field(default_factory=dict)  # flags for this run alone, which no profile gets
    # With these the user would type it again: safeserve's command and its own arguments, and the --safe-* options.
    own_words: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def address(self) -> Address:
        return read_address(self.command.changed(self.own_address))

    def for_a_job(self) -> "Invocation":
        """On a free loopback port, unless the command line says otherwise. A file's address is its server's."""
        typed = {entry.name for entry in self.command.typed}
        if "uds" in typed or self.address.protocol != "http":
            raise UsageError(
                "a job is given a URL, so its server needs HTTP on a port: leave out --uds, --grpc and --headless"
            )
        flags: dict[str, Value] = {"uds": ""} if self.command.given("uds") else {}
        flags |= {} if "host" in typed else {"host": "127.0.0.1"}
        if typed.isdisjoint(("host", *TLS_FLAGS)):  # A file's certificate is for its server's name, not for loopback.
            flags |= dict.fromkeys(filter(self.command.given, TLS_FLAGS), "")
        flags |= {} if "port" in typed and self.address.port else {"port": str(reserved_port())}
        return replace(self, own_address=flags)

    def command_for(self, settings: VllmSettings, extra: Mapping[str, Value] | None = None) -> Command:
        return self.command.changed({**flag_changes(self.command, self.typed, settings), **(extra or {})})

    def environ_for(self, settings: VllmSettings) -> dict[str, str]:
        return {**self.environ, **variable_changes(self.environ, settings)}

    def needs(self, command: Command, settings: VllmSettings) -> Needs:
        return Needs.of(command, self.environ_for(settings), self.demands_key, has_hub_token(self.environ))

    def printed(
        self, settings: VllmSettings, extra_words: Sequence[str] = (), safe_words: Sequence[str] | None = None
    ) -> Printed:
        """The equivalent plain command. With `safe_words`, it is a safeserve command that has those options."""
        command = self.command_for(settings)
        command = command.changed({e.name: list(e.values) for e in split_entries(extra_words, command.release)})
        variables = {name: self.environ[name] for name in (self.profile.needs.variables if self.profile else ())}
        withheld = dict.fromkeys(entry.name for entry in command.typed if entry.flag and secrets_in(entry))
        secrets = [
            name
            for flag, name in VARIABLES.items()
            if flag in withheld or (name == API_KEY_VARIABLE and self.demands_key)
        ]
        kept = replace(command, typed=tuple(entry for entry in command.typed if entry.name not in withheld))
        words = [without_credentials(word) if word == command.model else word for word in kept.words]
        lacks = [f"--{flag}" for flag in withheld if flag not in VARIABLES]
        lacks += ["the model's credentials"] if words != kept.words else []
        argv = ["vllm" if safe_words is None else "safeserve", "serve", *words, *(safe_words or ())]
        return Printed(argv, variables | variable_changes(self.environ, settings), secrets, lacks)

    def printed_again(self, settings: VllmSettings, options: Mapping[str, str] | None = None) -> Printed:
        """As a safeserve command. An option whose value is "" is left out, or overridden if a variable sets it."""
        plain, words = self.printed(settings), list[str]()
        variables, lacks = dict(plain.variables), list(plain.lacks)
        for option, value in {**self.options, **(options or {})}.items():
            if option == "--safe-vllm" and " " in value:  # A wrapper's words may hold any secret.
                lacks.append(option)
            elif not value and os.environ.get(variable := variable_of(field_of(option))):
                variables[variable] = ""
            elif value and option != "--safe-profile":  # That has become --config.
                words.append(option if value == "true" else f"{option}={value}")
        # Any other model's name could be taken for a command.
        job = self.own_words[:1] or ([] if "/" in (self.command.model or "/") else ["serve"])
        return Printed(
            ["safeserve", *job, *plain.argv[2:], *words, *self.own_words[1:]], variables, plain.secrets, lacks
        )

    def without_choices_in(self, profile: Profile) -> "Invocation":
        """With the values that a profile was asked for in place of those that safeserve chose. The context stays."""
        command, record = self.command, profile.record
        if not record or profile.edited or any(map(secrets_in, command.from_file)):
            return self  # The file's flags would have to move to the command line, where a secret may not go.
        flags = {flag for setting in record.changed if setting != "max_model_len" for flag in FLAGS.get(setting, ())}
        chosen = {
            one.words for one in split_entries(config_words(profile.config), command.release) if one.name in flags
        }
        kept = [one for one in command.entries if one.words not in chosen and one.name not in ("", "config", "model")]
        words = [*filter(None, [command.model]), *(word for one in kept for word in one.words)]
        command = Command.parse(words, command.release)
        recorded = {
            flag: record.fingerprint.flags.get(f"--{flag}") for flag in sorted(flags) if not command.given(flag)
        }
        switches: dict[str, Value] = {"true": True, "false": False}
        command = command.changed(
            {f: switches.get(text, text) for f, text in recorded.items() if text and MASK not in text}
        )
        return replace(self, command=command, typed=read_settings(command, self.environ))

    @property
    def scrubber(self) -> Scrubber:
        return Scrubber.of(self.command, self.environ, self.wrapper)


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
    words: Sequence[str],
    safe_options: SafeOptions,
    release: Release,
    warn: Callable[[str], None],
    program: Program | None = None,
    options: Mapping[str, str] | None = None,
) -> Invocation:
    """Without a `program` no real server will be launched, so no API key is needed."""
    if [os.path.basename(word) for word in words[:2]] == ["vllm", "serve"]:  # A recipe was pasted whole.
        words = words[2:]
    named = config_path(words)
    own = _read_profile(named, warn) if named else None
    profile = _read_profile(safe_options.profile, warn) if safe_options.profile else None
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
    wrapper_key = program.api_key if program else None
    environ |= {API_KEY_VARIABLE: wrapper_key} if wrapper_key else {}
    files = [file for file in (own, profile) if file]
    for file in files:
        if file.edited:
            warn(f"{file.path} has changed since safeserve wrote it; it is used as it is now")
        _check_needs(file.path, file.needs if program else replace(file.needs, secrets=()), command, environ, warn)
    protected = frozenset(file.path.resolve() for file in files)
    lacks_key = any(API_KEY_VARIABLE in file.needs.secrets for file in files) and not has_api_key(command, environ)
    read_address(command)  # Refuse a bad port now, with the other bad values.
    return Invocation(
        command,
        environ,
        read_settings(command, environ),
        protected,
        profile,
        named_profile=profile or (own if own and own.record else None),
        demands_key=bool(wrapper_key) or lacks_key,
        wrapper=program.argv if program else (),
        options=options or {},
    )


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
