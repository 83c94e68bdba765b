"""Reading the values of vLLM's flags as vLLM does."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from safeserve.engine.command import Command
from safeserve.engine.flags import human_int
from safeserve.errors import UsageError

AUTO = -1  # as --max-model-len
SPECULATION_SHORTHAND = {"method": "spec-method", "model": "spec-model", "num_speculative_tokens": "spec-tokens"}
_LARGEST = 2**60  # Beyond any real setting, and small enough for the budget's floats.
_Number = TypeVar("_Number", int, float)


def number(
    command: Command, name: str, read: Callable[[str], _Number], least: float = 1, most: float = _LARGEST
) -> _Number | None:
    text = command.text(name)
    if text is None:
        return None
    try:
        value = read(text)
        if least <= value <= most or (read is length_or_auto and value == AUTO):
            return value
    except (ValueError, OverflowError):
        pass
    if command.release.newer_than_known:
        return None  # A newer vLLM may take values that no known one does.
    wanted = "a whole number above 0"
    if read in (human_int, length_or_auto):
        wanted += ", such as 32768, 32K (x 1024) or 32k (x 1000)"
    elif most < _LARGEST:
        wanted = f"a number from {least:.0f} to {most:.0f}"
    raise UsageError(f"--{name} {text!r}: vLLM takes {wanted}")


def length_or_auto(text: str) -> int:
    return AUTO if text.strip().lower() == "auto" else human_int(text)


def integers(value: object) -> list[int]:
    items = value if isinstance(value, list | tuple) else [value]
    return [int(item) for item in items if isinstance(item, int | str) and re.fullmatch(r"\d{1,18}", str(item))]


def first_integer(value: object) -> int | None:
    return next(iter(integers(value)), None)


def speculation(command: Command) -> dict[str, Any]:
    typed = {key: command.text(flag) for key, flag in SPECULATION_SHORTHAND.items() if command.text(flag)}
    return command.mapping("speculative-config") | typed


def draft_tokens(command: Command) -> int | None:
    """Zero where speculation is turned off outright, and None where the command does not mention it."""
    if not (settings := speculation(command)):
        return 0 if command.given("speculative-config") else None
    return next(iter(integers(settings.get("num_speculative_tokens"))), 1)
