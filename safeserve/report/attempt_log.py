"""The log of each attempt: vLLM's output, and then safeserve's own lines with their times."""

from collections import deque
from contextlib import suppress
from io import FileIO
from pathlib import Path

from safeserve.locks import write_and_hold
from safeserve.report.archive import Archive, as_incident
from safeserve.report.events import Event, ReadyEvent
from safeserve.report.listening import Listener
from safeserve.report.style import MARK

_MOST_OWN_LINES = 200  # several restarts' worth


class AttemptLog(Listener):
    """It holds the lock of each log that it still writes to, so that no other server prunes it."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._own_lines: deque[str] = deque(maxlen=_MOST_OWN_LINES)
        self._name = ""
        self.path: Path | None = None  # of the current attempt's log, once it has been written
        self._incident: Path | None = None  # It goes on getting our lines until the server is back.
        self._open: dict[Path, FileIO] = {}

    def begin(self, attempt: int) -> None:
        self._name, self.path = self._archive.new_name(f"attempt-{attempt}.log"), None
        self._close_finished()

    def save(self, vllms_output: str, *, is_incident: bool = False) -> Path | None:
        earlier, self._name = self.path, as_incident(self._name) if is_incident else self._name
        with self._archive.writing():
            path = self._archive.folder / self._name
            file = write_and_hold(path, vllms_output + "".join(self._own_lines), 0o600)
            if path in self._open:
                self._open[path].close()
            self._open[path], self.path, self._incident = file, path, path if is_incident else self._incident
            self._close_finished()
            if earlier and earlier != path:
                earlier.unlink(missing_ok=True)
            self._archive.prune()
        return self.path

    def _close_finished(self) -> None:
        for path in self._open.keys() - {self.path, self._incident}:
            self._open.pop(path).close()

    def hear(self, event: Event) -> None:
        time = event.time.isoformat(timespec="seconds")
        lines = [f"{MARK} {time} {line}\n" for line in event.text.splitlines()]
        self._own_lines += lines
        for file in list(self._open.values()) if lines else ():
            with suppress(OSError, ValueError):  # A probe's thread may speak just as the file is closed.
                file.write("".join(lines).encode(errors="backslashreplace"))
        if isinstance(event, ReadyEvent):
            self._incident = None
            self._close_finished()

    def close(self) -> None:
        self.path = self._incident = None
        self._close_finished()
