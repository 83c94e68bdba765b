"""Keeps an emulated start within the host's RAM.

Host code can size a list by a value that no kernel wrote, and then takes all the RAM there is within seconds.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

# A process can fill about 0.5 GiB of new pages in this time.
_POLL_SECONDS = 0.25


def _private_bytes(process: psutil.Process) -> int:
    """Leaves out mapped libraries and checkpoints, which the kernel can drop."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)


class RamGuard:
    """Watches this process's descendants that `is_guarded` picks, and all of theirs. At the limit it kills them."""

    def __init__(self, is_guarded: Callable[[psutil.Process], bool], limit_bytes: int) -> None:
        self.limit_bytes, self.peak_bytes = limit_bytes, 0
        self._is_guarded = is_guarded
        self._members: set[psutil.Process] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="RAM guard", daemon=True)
        self._thread.start()

    @property
    def tripped(self) -> bool:
        return self.peak_bytes > self.limit_bytes

    def _update_members(self) -> None:
        """A member stays one when it loses its parent, or overwrites its variables with a process title."""
        members = {member for member in self._members if member.is_running()}
        candidates = psutil.Process().children(recursive=True)  # Each comes after its parent.
        for orphan in members.difference(candidates):
            with suppress(psutil.Error):
                candidates += orphan.children(recursive=True)
        for process in candidates:
            with suppress(psutil.Error):
                if process not in members and (process.parent() in members or self._is_guarded(process)):
                    members.add(process)
        self._members = members

    def _kill_members(self) -> None:
        for member in self._members:
            with suppress(psutil.Error):
                member.kill()

    def _watch(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            self._update_members()
            self.peak_bytes = max(self.peak_bytes, sum(map(_private_bytes, self._members)))
            if self.tripped:
                self._kill_members()

    def close(self) -> None:
        """Kills what still runs, since nothing may go on unguarded."""
        self._stopping.set()
        self._thread.join()
        self._update_members()
        self._kill_members()
