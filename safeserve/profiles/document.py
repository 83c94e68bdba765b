"""The profile itself: YAML for plain `vllm serve --config`, under a header that says what else it needs."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from safeserve.engine.command import Command, Entry
from safeserve.engine.secrets import API_KEY_VARIABLE, VARIABLES, has_api_key, secrets_in, without_credentials

# Variables that change what vLLM allocates or accepts, as opposed to where it runs.
_BEHAVIOUR = re.compile(
    r"PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|VLLM_(USE_\w+|MEMORY_\w+|ROCM_\w+|\w+_BACKEND|ALLOW_LONG_MAX_MODEL_LEN"
    r"|CPU_KVCACHE_SPACE|PP_LAYER_PARTITION|BATCH_INVARIANT)"
)
_HEADER_LINE = re.compile(r"^# needs (variable|secret|flag): ([\w.-]+)(?:=(\".*\"))?", re.MULTILINE)


@dataclass(frozen=True)
class Needs:
    """What a profile cannot hold."""

    variables: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # names of variables
    flags: tuple[str, ...] = ()  # left out because they hold a credential

    @classmethod
    def of(cls, command: Command, environ: Mapping[str, str]) -> "Needs":
        secrets = [API_KEY_VARIABLE] if has_api_key(command, environ) else []
        secrets += [VARIABLES["hf-token"]] if command.values("hf-token") else []
        flags = [name for name in command.effective() if name not in VARIABLES and holds_secret(command, name)]
        variables = {name: value for name, value in sorted(environ.items()) if _BEHAVIOUR.fullmatch(name)}
        return cls(variables, tuple(secrets), tuple(flags))

    @classmethod
    def read(cls, text: str) -> "Needs":
        variables, named = {}, {"secret": list[str](), "flag": list[str]()}
        for kind, name, value in _HEADER_LINE.findall(text):
            if kind != "variable":
                named[kind].append(name.removeprefix("--"))
            elif _BEHAVIOUR.fullmatch(name):  # A comment must not be able to set PATH or LD_PRELOAD.
                with suppress(ValueError):
                    variables[name] = json.loads(value).replace("\0", "")
        secrets = tuple(name for name in named["secret"] if name in VARIABLES.values())
        return cls(variables, secrets, tuple(named["flag"]))

    def header(self) -> Iterator[str]:
        for name, value in self.variables.items():
            yield f"# needs variable: {name}={json.dumps(value)}"
        for name in self.secrets:
            danger = "or the server is open to anyone" if name == API_KEY_VARIABLE else "to download the model"
            yield f"# needs secret: {name} (set this variable, {danger})"
        for name in self.flags:
            yield f"# needs flag: --{name} (left out because it holds a credential; give it on the command line)"


def holds_secret(command: Command, name: str) -> bool:
    return any(secrets_in(entry) for entry in command.given(name))


def _plain(text: str) -> Any:
    """The number that vLLM would turn back into the same text, else the text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(text)) == text and "n" not in text:
                return number
    return text


def _items(entries: list[Entry]) -> Iterator[tuple[str, Any]]:
    for at, entry in enumerate(entries):
        assert entry.flag
        key, values = entry.flag.spelling, entry.values
        if entry.known:  # The very same flag and value again can only differ by being abbreviated.
            key = key[: len(key) - sum(earlier.values == values for earlier in entries[:at])]
        if not values:
            yield key, True
        elif len(values) == 1 and (len(entries) > 1 or values[0].startswith("-")):
            # A YAML key cannot repeat, and a value cannot look like a flag; `--key=value` allows both.
            yield f"{key}={values[0]}", True
        else:
            yield key, _plain(values[0]) if len(values) == 1 else list(map(_plain, values))


def settings_of(command: Command) -> dict[str, Any]:
    """The whole command as a config file's mapping, without its secrets."""
    model = command.model
    config: dict[str, Any] = {"model": without_credentials(model)} if model else {}
    if model and os.path.exists(model) and not os.path.isabs(model):
        # The file must work from any folder, and clients must still know the model by the name that was typed.
        config = {"model": os.path.abspath(model), "served-model-name": model}
    for name, entries in command.effective().items():
        if name not in VARIABLES and not holds_secret(command, name):
            config.update(_items(entries))
    return config


def _flow(value: Any) -> str:
    """One line of YAML, whatever the text holds."""
    single_line = all(str(item).isprintable() for item in (value if isinstance(value, list) else [value]))
    style = None if single_line else '"'
    return yaml.safe_dump([value], default_flow_style=True, default_style=style, width=2**31).strip()[1:-1]


def render(command: Command, needs: Needs, heading: str, reasons: Mapping[str, str]) -> str:
    lines = [f"# {heading}", "# Start it with: vllm serve --config THIS_FILE", *needs.header()]
    for key, value in settings_of(command).items():
        comment = f"  # {' '.join(reasons[key].split())}" if key in reasons else ""
        lines.append(f"{_flow(key)}: {_flow(value)}{comment}")
    return "\n".join(lines) + "\n"


def public_words(command: Command) -> list[str]:
    """The command as typed, without the flags that hold secrets."""
    kept = tuple(entry for entry in command.typed if not (entry.flag and secrets_in(entry)))
    return [without_credentials(word) if word == command.model else word for word in replace(command, typed=kept).words]
