"""A log of several starts, as a restarting container leaves."""

import re
from collections import deque

from safeserve.diagnosis.patterns import QUOTATIONS
from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Phase, Stage

_OPENINGS = ("server version ", "  version ", "non-default args: ", "LLM engine (v")
_OPENING = re.compile(
    r"vLLM (API )?server version \d|[█▀]  version \d|non-default args: |Initializing an? (V\d )?LLM engine \(v"
)


class LogOfStarts:
    def __init__(self) -> None:
        self.count = 1
        self.stages: deque[Stage] = deque(maxlen=20)  # of the starts before the current one
        self._current = LogReader()
        self._last_finished: LogReader | None = None

    def feed(self, text: str) -> None:
        done = 0
        for opening in _OPENING.finditer(text) if any(words in text for words in _OPENINGS) else ():
            start = text.rfind("\n", done, opening.start()) + 1
            if start < done or opening.start() - start > 400 or _is_quoted(text[start : opening.start()]):
                continue
            self._current.feed(text[done:start])
            done = start
            self._begin(engine_line="LLM engine" in opening[0])
        self._current.feed(text[done:])

    def _begin(self, engine_line: bool) -> None:
        current = self._current
        # One start prints several openings, and may log a harmless error between them.
        early = current.phase <= Phase.STARTING
        stage = current.diagnosis().stage
        unfinished = engine_line or (current.arguments is None and not stage.is_memory)
        if early and not current.declaration and (stage is Stage.NONE or unfinished):
            return
        if engine_line and stage is Stage.NONE and current.phase < Phase.SERVING:
            return  # another data-parallel rank
        self.count += 1
        self.stages.append(stage)
        if _finished(current):
            self._last_finished = current
        self._current = LogReader()

    @property
    def latest(self) -> LogReader:
        """The last start that failed or came up. A crash loop's log usually ends part-way through another."""
        return self._current if _finished(self._current) else self._last_finished or self._current


def _is_quoted(before: str) -> bool:
    return "prompt" in before or QUOTATIONS.search(before) is not None


def _finished(reader: LogReader) -> bool:
    return reader.has_failures or reader.phase >= Phase.ENGINE_READY
