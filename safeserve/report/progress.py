"""A start's phase, progress and elapsed time: one live line on a quiet terminal, and otherwise a line a phase."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from safeserve.diagnosis.stages import Phase
from safeserve.engine.release import Feature, Release
from safeserve.report.console import Console

_REDRAW_SECONDS = 0.2
_BAR_CELLS = 10
_BUILDING = "building FlashInfer's kernels"
# A build that is still going after this long is likely to take minutes.
_LONG_BUILD_SECONDS = 10
# A phase is named for the line that vLLM last logged; these words say what it does next.
_DOING = {
    Phase.UNKNOWN: "starting vLLM",
    Phase.STARTING: "starting the engine",
    Phase.LOADING: "loading the weights",
    Phase.PROFILING: "compiling and profiling",
    Phase.PROFILED: "allocating the KV cache",
    Phase.CAPTURING: "capturing CUDA graphs",
    Phase.CAPTURED: "warming up",
    Phase.EXTENDING: "extending the KV cache",
    Phase.ENGINE_READY: "starting the API server",
    Phase.SERVING: "checking the server",
}


@dataclass(frozen=True)
class Position:
    """How far a start has come, by its log."""

    phase: Phase = Phase.UNKNOWN
    percent: int | None = None  # of the progress bar that vLLM is drawing
    reached: tuple[Phase, ...] = (Phase.UNKNOWN,)  # each phase once, in order
    building_since: float | None = None  # while the last line of the log announces a build of a kernel

    def at(self, phase: Phase) -> "Position":
        if phase is self.phase:
            return self
        reached = self.reached if phase in self.reached else (*self.reached, phase)
        return replace(self, phase=phase, percent=None, reached=reached)


def status(attempt: int, seconds: float, doing: str, percent: int | None = None) -> str:
    minutes, rest = divmod(int(seconds), 60)
    line = f"attempt {attempt}  {minutes}:{rest:02}  {doing}"
    if percent is None:
        return line
    return f"{line}  [{'#' * (percent * _BAR_CELLS // 100):-<{_BAR_CELLS}}] {percent}%"


class ProgressDisplay:
    """Shows one attempt for the length of a `with` block. It has a thread, so the clock runs whatever else blocks."""

    def __init__(self, console: Console, attempt: int, position: Callable[[], Position], release: Release) -> None:
        self._console, self._attempt, self._position = console, attempt, position
        self._can_download_kernels, self._has_named_build = release.has(Feature.DOWNLOAD_KERNELS), False
        self._task = ""
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._phases_said = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> "ProgressDisplay":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def begin(self, task: str) -> None:
        """Name what safeserve does with a server that is up. Phases still unsaid come before that task's own lines."""
        self._task = task
        self._show()

    def _follow(self) -> None:
        self._show()
        while not self._done.wait(_REDRAW_SECONDS):
            self._show()
        self._show()
        if self._console.shows_progress:
            self._console.show_live("")

    def _name_the_build(self, seconds: float) -> None:
        """Also where vLLM's own output is shown, since its advice is one line among hundreds."""
        cure = "; `vllm download-kernels` installs them ready-made" if self._can_download_kernels else ""
        self._has_named_build = True
        self._console.say(status(self._attempt, seconds, f"{_BUILDING}, which can take minutes in a first start{cure}"))

    def _show(self) -> None:
        position, seconds = self._position(), time.monotonic() - self._began
        is_building = position.building_since and time.monotonic() - position.building_since > _LONG_BUILD_SECONDS
        with self._lock:
            if self._console.has_live_line:
                task = _BUILDING if is_building else self._task
                doing, percent = (task, None) if task else (_DOING[position.phase], position.percent)
                self._console.show_live(status(self._attempt, seconds, doing, percent))
            elif self._console.shows_progress:
                for phase in position.reached[self._phases_said :]:
                    self._console.say(status(self._attempt, seconds, _DOING[phase]))
                    self._phases_said += 1
            if is_building and not self._has_named_build:
                self._name_the_build(seconds)
