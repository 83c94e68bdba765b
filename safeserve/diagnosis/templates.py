"""Reading figures out of a line by its wording.

Rows are templates, not regular expressions, so that none can take more than linear time and `scripts/check-release`
can look for their words in a wheel:

    {name}        a number, kept as a figure          {name_bytes}  a number with its unit, kept in bytes
    {name_gib}    a bare number of GiB, kept as name_bytes          ...   up to 120 characters of anything
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from safeserve.diagnosis.stages import FailureDetail, LogFact, Phase, Stage
from safeserve.units import GIB, KIB, MIB

_NUMBER = r"(?<![\d.,])-?\d[\d,]{0,24}(?:\.\d{1,20})?"
_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": 1024 * GIB}
_SLOT = r"(\{\w*\}|\.\.\.)"


@dataclass(frozen=True)
class Row:
    template: str
    # The releases whose own source holds the words, as "0.11.1-0.21" or "0.30-". Empty for another program's words.
    releases: str = field(default="", kw_only=True)

    @cached_property
    def literals(self) -> list[str]:
        return [text.strip() for text in re.split(_SLOT, self.template)[::2] if text.strip()]

    @cached_property
    def _needle(self) -> str:
        return max(self.literals, key=len)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        pattern = ""
        for piece in re.split(_SLOT, self.template):
            if piece == "...":
                pattern += "(.{0,120}?)"
            elif re.fullmatch(_SLOT, piece):
                unit = r" ?(?:[KMGT]i?B|bytes)" if piece.endswith("_bytes}") else ""
                pattern += f"(?P<{piece[1:-1]}>{_NUMBER}{unit})" if piece != "{}" else _NUMBER
            else:
                pattern += re.escape(piece)
        return re.compile(pattern)

    def _match(self, text: str) -> re.Match[str] | None:
        at = text.find(self._needle)
        # Looking only around the first occurrence bounds the work, whatever the line holds.
        return self._regex.search(text, max(0, at - 300), at + 600) if at >= 0 else None

    def known_spans(self, text: str) -> list[tuple[int, int]]:
        """Where the text has this row's words and numbers, without whatever stands for `...`."""
        if not (match := self._match(text)):
            return []
        gaps = sorted(set(range(1, self._regex.groups + 1)) - set(self._regex.groupindex.values()))
        edges = [match.start(), *(edge for gap in gaps for edge in match.span(gap)), match.end()]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def read(self, text: str) -> dict[str, float] | None:
        """The figures, if the text has this wording."""
        if not (match := self._match(text)):
            return None
        figures = {}
        for name, found in match.groupdict().items():
            digits = found.rstrip(" KMGTiBbytes")
            value = float(digits.replace(",", ""))
            if name.endswith("_gib"):
                figures[name.removesuffix("_gib") + "_bytes"] = value * GIB
            else:
                figures[name] = value * _UNITS.get(found[len(digits) :].strip()[:1], 1)
        return figures


@dataclass(frozen=True)
class Marker(Row):
    phase: Phase = Phase.UNKNOWN
    sign: LogFact | None = None


def signs_in(text: str, markers: Iterable[Marker]) -> set[LogFact]:
    return {marker.sign for marker in markers if marker.sign and marker.read(text) is not None}


@dataclass(frozen=True)
class FatalErrorLine(Row):
    """Words with which a process gives up. They must be a whole message, not the beginning of some other."""

    rest: str = r"[.:]?$"  # a regular expression for what follows them
    ends_start: bool = True  # False where the process may be a helper that vLLM can do without

    def is_made_by(self, message: str) -> bool:
        return message.startswith(self.template) and re.match(self.rest, message[len(self.template) :]) is not None


@dataclass(frozen=True)
class Signature(Row):
    stage: Stage = Stage.UNKNOWN_OOM
    part: FailureDetail = FailureDetail.NONE
    fix: str = ""
    is_fatal: bool = False  # although it is not about memory, no process survives it
