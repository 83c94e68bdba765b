"""A server on this machine: a shell script, or a unit for systemd."""

import getpass
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress

from safeserve.errors import Exit, SafeserveError
from safeserve.preflight.program import find_vllm
from safeserve.profiles.exports.service import Service
from safeserve.profiles.exports.text import lines_by_flag, literal, script, shell_lines

# A service starts with an empty environment. These say where this user keeps models and profiles.
_PLACES = ("HF_HOME", "HF_HUB_CACHE", "VLLM_CACHE_ROOT", "XDG_CACHE_HOME")
_SAFESERVES_PLACES = ("SAFESERVE_PROFILE_DIR", "XDG_STATE_HOME")
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_PAUSE_SECONDS = 10  # before systemd starts it again; the driver takes a few to free the memory


def _arguments(service: Service) -> list[str]:
    """Given the file, safeserve also reads its record, and so notices another GPU or release."""
    if service.is_supervised and service.profile.record and not service.profile.edited:
        return ["--safe-profile", os.path.abspath(service.profile.path), *service.safe_options]
    return service.arguments


def shell(service: Service) -> str:
    variables = [f"{name}={value}" for name, value in service.needs.variables.items()]
    start = shlex.join(["exec", *(["env", *variables] if variables else []), service.program, "serve"])
    return script([*service.notes, *service.guards], [start, *shell_lines(_arguments(service))])


def _quoted(word: str) -> str:
    """As systemd.syntax(7) has it. A percent sign begins a specifier even inside quotes."""
    if word and all(character.isascii() and (character.isalnum() or character in "_./:=,+@-") for character in word):
        return word
    escaped = (
        "".join(f"\\x{byte:02x}" for byte in os.fsencode(character)) if not character.isprintable() else character
        for character in word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    )
    return f'"{"".join(escaped)}"'


def _program_folders(service: Service) -> Iterator[str]:
    """Where vLLM and safeserve are. vLLM also runs tools that are installed beside it, such as ninja."""
    with suppress(SafeserveError):
        yield os.path.dirname(find_vllm(os.environ.get("SAFESERVE_VLLM")).argv[0])
    if service.is_supervised and (own := shutil.which("safeserve", path=os.path.dirname(sys.argv[0]) or None)):
        yield os.path.dirname(os.path.abspath(own))


def _user() -> Iterator[str]:
    """Whoever exports it: the model and the profiles are in that user's home."""
    with suppress(KeyError, OSError):
        yield f"User={_quoted(getpass.getuser())}"


def systemd(service: Service) -> str:
    places = (*_PLACES, *(_SAFESERVES_PLACES if service.is_supervised else ()))
    variables = {
        "PATH": ":".join(dict.fromkeys([*_program_folders(service), *_USUAL_PATH.split(":")])),
        **{name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in places if os.environ.get(name)},
        **service.needs.variables,
    }
    # The shell finds the program on that PATH, and stops if the API key is empty.
    start = ["/bin/sh", "-c", "; ".join([*service.guards, f'exec {service.program} serve "$@"']), service.program]
    command = (" ".join(map(_quoted, map(literal, line))) for line in [start, *lines_by_flag(_arguments(service))])
    secrets = f"/etc/{service.name}.env"
    if service.is_supervised:
        # safeserve says when the server is ready, asks for time while attempts go on, and ends the workers itself.
        kind = ["Type=notify", "KillMode=mixed", f"RestartPreventExitStatus={Exit.USAGE:d} {Exit.NO_VLLM:d}"]
        kind += ["OOMPolicy=continue"]  # Or a compiler or worker that is killed for memory would end safeserve too.
    else:
        kind = ["Type=exec", "KillMode=mixed"]
    lines = [
        f"# Save it as /etc/systemd/system/{service.name}.service, and run: systemctl enable --now {service.name}",
        *(f"# Put {name}=... in {secrets}, which only root should be able to read." for name in service.needs.secrets),
        *service.notes,
        "[Unit]",
        f"Description=vLLM server {service.name}",
        "Wants=network-online.target",
        "After=network-online.target",
        "",
        "[Service]",
        *kind,
        *_user(),
        f"SyslogIdentifier={service.name}",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        f"EnvironmentFile=-{secrets}",
        "ExecStart=" + " \\\n  ".join(command),
        "Restart=always",  # vLLM exits with 0 when its engine has died.
        f"RestartSec={_PAUSE_SECONDS}",
        f"TimeoutStopSec={service.stop_seconds}",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"
