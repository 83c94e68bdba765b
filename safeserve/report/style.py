"""How safeserve's own lines look: marked everywhere, and coloured on a terminal."""

import os
import re
import sys
import textwrap
from collections.abc import Container, Iterator, Sequence
from enum import Enum

MARK = "[safeserve]"
_MARK_COLOUR = "1;35"  # bold magenta, which vLLM does not use for its log levels
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_COMMAND = re.compile(r"\b(?:vllm serve|safeserve serve|curl) ")
_USUAL_COLUMNS = 80  # for a terminal that does not tell its width


class Tone(Enum):
    """The values are ANSI colour codes."""

    NEWS = "36"
    GOOD = "32"
    WARNING = "33"
    BAD = "31"
    QUOTED = "2"


def obeys_escapes(descriptor: int) -> bool:
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb"


def wants_colour(descriptor: int) -> bool:
    return obeys_escapes(descriptor) and not os.environ.get("NO_COLOR")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def columns(descriptor: int) -> int | None:
    """The width of a terminal, or None for anything else."""
    try:
        return os.get_terminal_size(descriptor).columns or _USUAL_COLUMNS
    except OSError:
        return None


def _wrapped(line: str, room: int) -> list[str]:
    """Broken between words. A command or a long path stays one line, so that it can be copied."""
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    if len(line) <= room or _COMMAND.search(line) or any(len(indent + word) > room for word in line.split()):
        return [line]
    return textwrap.wrap(line, room, subsequent_indent=indent, break_on_hyphens=False)


def marked(text: str, tone: Tone, in_colour: bool, width: int | None = None) -> Iterator[str]:
    """The text may quote a log or a model's name, so any escape in it is shown and not obeyed."""

    def painted(words: str, colour: str) -> str:
        return f"\x1b[{colour}m{words}\x1b[0m" if in_colour else words

    for line in without_colour(text).replace("\x1b", "\\x1b").splitlines():
        for at, part in enumerate(_wrapped(line, room_in(width)) if width else [line]):
            yield f"{' ' * len(MARK) if at else painted(MARK, _MARK_COLOUR)} {painted(part, tone.value)}"


def room_in(width: int) -> int:
    """For text after the mark and its space. Writing in the last column makes some terminals start a new line."""
    return max(1, width - len(MARK) - 2)


def table(rows: Sequence[Sequence[str]], numbers: Container[int] = (), gap: str = "  ") -> Iterator[str]:
    """The columns at the positions in `numbers` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield gap.join(f"{cell:{'>' if at in numbers else '<'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()


def say_now(text: str, tone: Tone) -> None:
    """For where no server is running, and so no console."""
    for line in marked(text, tone, wants_colour(2), columns(2)):
        print(line, file=sys.stderr)
