"""Undoing what terminals and log viewers do to a log that is copied from them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from safeserve.diagnosis.lines import parse
from safeserve.units import MIB

# A log was wrapped if this share of its lines, and this many, are as long as the longest. No terminal is narrower.
_WRAPPED_SHARE, _FEWEST_WRAPPED, _NARROWEST = 0.1, 5, 60
_OPENING = re.compile(r'\s*(File "|Traceback |[\w.]{1,120}(Error|Exception):|\{")')
# A collector's prefix may come before the mark, but no header of vLLM's, after which the text could be a client's.
_OWN_LINES = re.compile(
    r'^(?:(?!\.py:\d).){0,200}?(?:\[safeserve\](?: |\x1b|\\u001b)|\{"schema": 1, "event": ).*\n?(?: {14}.*\n?)*',
    re.MULTILINE,
)
_TIME = re.compile(r"^.{0,200}?\b(?:\d{4}-)?(\d\d-\d\d[T ]\d\d:\d\d:\d\d)", re.MULTILINE)
# Ranks and streams interleave, so now and then the time falls in any log. Newest first, it falls this much more often.
_FALLS_FOR_A_RISE = 3
_MOST_REVERSED_CHARACTERS = 16 * MIB


def _begins_anew(line: str) -> bool:
    """The line before may have been cut short at the width, or may just happen to be as long."""
    return bool(_OPENING.match(line)) or any(one.message != one.text for one in parse(line))


def unwrapped(text: str) -> str:
    """A terminal breaks a line at its width, even inside a number, whose second half would pass for the figure."""
    lines = text.split("\n")
    widths = Counter(map(len, lines))
    width = max(widths)
    if width < _NARROWEST or widths[width] < max(_FEWEST_WRAPPED, _WRAPPED_SHARE * len(lines)):
        return text
    ends = ("" if len(line) == width and not _begins_anew(following) else "\n" for line, following in pairwise(lines))
    return "".join(line + end for line, end in zip(lines, ends, strict=False)) + lines[-1]


def without_own_lines(text: str) -> str:
    """safeserve quotes earlier errors, which must not pass for this start's. On a terminal its lines may go on."""
    return _OWN_LINES.sub("", text) if "[safeserve]" in text or '"schema"' in text else text


def oldest_first(texts: Iterable[str]) -> Iterator[str]:
    """Runs of whole lines. Of a log that is newest first, only the newest part is read."""
    remaining = iter(texts)
    text = next(remaining, "")
    steps = Counter(later < earlier for earlier, later in pairwise(_TIME.findall(text)) if later != earlier)
    if steps[True] <= _FALLS_FOR_A_RISE * (steps[False] + 1):
        yield text
        yield from remaining
        return
    while len(text) < _MOST_REVERSED_CHARACTERS and (more := next(remaining, None)) is not None:
        text += more
    yield "\n".join(reversed(text.splitlines())) + "\n"
