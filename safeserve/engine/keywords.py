"""Flags as the keyword arguments of vLLM's `LLM(...)`."""

import re
from contextlib import suppress
from typing import Any

from safeserve.engine import flag_names
from safeserve.engine.command import Command, read_structure
from safeserve.engine.flags import CURRENT, human_int
from safeserve.engine.vllm_settings import AUTO

# The parser makes an object of --logging-config, which `LLM(...)` does not make of a dictionary.
_SERVERS_OWN = [*flag_names.SERVERS_OWN.split(), "logging-config"]
_TEXTS = {*flag_names.TEXTS.split()} - {"optimization-level"}  # vLLM makes a number of that one later.
_FOLDED = flag_names.FOLDED.split()
_DECIMAL = r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?"


def parsed_value(name: str, text: str) -> Any:
    """What vLLM's parser makes of one of a flag's values."""
    if text == "None":
        return None
    if name in _TEXTS:
        return text
    if name in _FOLDED:
        return text.lower().replace("-", "_")
    if name == "device-ids":
        return [parsed_value("", one.strip()) for one in text.split(",")]
    if (name, text.lower()) == ("max-model-len", "auto"):
        return AUTO
    with suppress(ValueError):
        return human_int(text)
    if re.fullmatch(_DECIMAL, text):
        return float(text)
    if (structure := read_structure(text)) is not None:
        return structure
    return None if text.strip() in ("", "null") else text


def _value(command: Command, name: str) -> Any:
    last = command.given(name)[-1]
    if any(entry.dotted for entry in command.given(name)):
        return command.mapping(name)
    if not last.values:
        return command.switch(name) is not False
    flag = CURRENT.get(f"--{name}")
    is_list = flag.most_values is None if flag else len(last.values) > 1
    return [parsed_value(name, text) for text in last.values] if is_list else parsed_value(name, last.values[0])


def servers_own_flags(command: Command) -> list[str]:
    """Those that `LLM(...)` has no argument for."""
    return [name for name in command.effective() if name in _SERVERS_OWN]


def keywords(command: Command) -> dict[str, Any]:
    values = {name: _value(command, name) for name in command.effective() if name not in _SERVERS_OWN}
    named = {name.replace("-", "_"): value for name, value in values.items()}
    return ({"model": command.model} if command.model else {}) | named
