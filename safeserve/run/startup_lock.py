"""Taking turns to start on a GPU. vLLM measures free memory, so starts that overlap corrupt each other's figures."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from safeserve.files import reason, write_atomically
from safeserve.locks import lock

# Longer than a start takes, download aside. After that the other start is more likely stuck than slow.
MOST_WAIT_SECONDS = 1800
_LONGEST_NAME = 200
_RESTARTING = ", after a failure"  # It ends a holder's name.


class GpuStartupLock:
    def __init__(self, folder: Path, name: str, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._folder, self._name, self._say, self._warn = folder, name[: _LONGEST_NAME // 2], say, warn
        self._held: dict[str, FileIO] = {}
        self._can_lock = True

    def take(self, uuids: Iterable[str], *, is_restart: bool) -> bool:
        """Returns whether it had to wait, in which case the GPUs should be read again."""
        wanted, waited = sorted(set(filter(None, uuids))), False
        if not self._can_lock or self._held.keys() >= set(wanted):
            return False
        self.give_up()  # Every process locks in the same order, so that no two can wait for each other.
        try:
            for uuid in wanted:
                waited |= self._lock(uuid, is_restart)
        except BlockingIOError:
            self._warn(f"the other start has taken {MOST_WAIT_SECONDS // 60} minutes; starting beside it")
            self._can_lock, waited = False, True
        except OSError as error:
            self._warn(f"cannot lock {self._folder}: {reason(error)}. Starts on one GPU will not take turns")
            self._can_lock = False
        return waited

    def _lock(self, uuid: str, is_restart: bool) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = self._folder / re.sub(r"[^\w-]", "-", uuid)
        path, holder, waited = stem.with_suffix(".lock"), stem.with_suffix(".holder"), False
        try:
            self._held[uuid] = lock(path)
        except BlockingIOError:
            name, waited = "another safeserve", True
            with suppress(OSError), holder.open(errors="replace") as file:
                name = file.readline(_LONGEST_NAME).strip()
            # Clients wait for a restart. Only another restart is sure to have nothing to download.
            if is_restart and not name.endswith(_RESTARTING):
                self._say(f"not waiting for {name}, which is starting on {uuid}, since this server is down")
                return False
            self._say(f"waiting for {name}, which is starting on {uuid}")
            self._held[uuid] = lock(path, MOST_WAIT_SECONDS)
        with suppress(OSError):
            write_atomically(holder, f"{self._name} (pid {os.getpid()}){_RESTARTING * is_restart}")
        return waited

    def give_up(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
