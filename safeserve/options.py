"""Taking safeserve's own options out of a command line, whose other words are vLLM's and stay as they are."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from safeserve.errors import UsageError

SAFE_PREFIX = "--safe-"


class Takes(Enum):
    NOTHING = auto()
    VALUE = auto()
    NAMES = auto()  # a list, which `--option=` leaves empty
    FLAGS = auto()  # the same, of vLLM's flags, with or without their dashes


def split_options(
    words: Sequence[str], takes: Callable[[str], Takes | None]
) -> tuple[list[tuple[str, str | None]], list[str]]:
    """Each option with its value, and the other words. `takes` gives None for a word that is not ours."""
    options: list[tuple[str, str | None]] = []
    rest: list[str] = []
    remaining = iter(words)
    for word in remaining:
        typed, equals, value = word.partition("=")
        if not (kind := takes(option := typed.replace("_", "-"))):
            rest.append(word)
            continue
        if equals:
            lacks_value = not value and kind in (Takes.NOTHING, Takes.VALUE)
        elif kind is Takes.NOTHING:
            lacks_value = False
        else:
            value = next(remaining, "")
            lacks_value = not value or value.startswith(SAFE_PREFIX if kind is Takes.FLAGS else "--")
        if lacks_value:
            raise UsageError(f"{typed} needs a value")
        options.append((option, value if equals or value else None))
    return options, rest
