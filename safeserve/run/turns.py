"""Taking turns to start on a GPU. vLLM measures free memory, so starts that overlap corrupt each other's figures."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from safeserve.files import reason, write_atomically

# Longer than a start takes, download aside. After that the other start is more likely stuck than slow.
MOST_WAIT_SECONDS = 1800
_POLL_SECONDS = 0.2
_LONGEST_NAME = 200


class Turn:
    """The locks are the kernel's, so a holder that dies frees them."""

    def __init__(self, folder: Path, name: str, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._folder, self._name, self._say, self._warn = folder, name, say, warn
        self._held: dict[str, ExitStack] = {}
        self._can_lock = True

    def take(self, uuids: Iterable[str]) -> bool:
        """Returns whether it had to wait, in which case the GPUs should be read again."""
        wanted, waited = sorted(set(filter(None, uuids))), False
        if not self._can_lock or self._held.keys() >= set(wanted):
            return False
        self.give_up()  # Every process locks in the same order, so that no two can wait for each other.
        try:
            for uuid in wanted:
                waited |= self._lock(uuid)
        except Timeout:
            self._warn(f"the other start has taken {MOST_WAIT_SECONDS // 60} minutes; starting beside it")
            self._can_lock, waited = False, True
        except (OSError, NotImplementedError) as error:
            self._warn(f"cannot lock {self._folder}: {reason(error)}. Starts on one GPU will not take turns")
            self._can_lock = False
        return waited

    def _lock(self, uuid: str) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / re.sub(r"[^\w-]", "-", uuid)
        lock, holder = FileLock(f"{path}.lock", mode=0o666, thread_local=False), path.with_suffix(".holder")
        stack, waited = ExitStack(), False
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            name, waited = "another safeserve", True
            with suppress(OSError), holder.open(errors="replace") as file:
                name = file.readline(_LONGEST_NAME).strip()
            self._say(f"waiting for {name}, which is starting on {uuid}")
            stack.enter_context(lock.acquire(MOST_WAIT_SECONDS, _POLL_SECONDS))
        self._held[uuid] = stack
        with suppress(OSError):
            write_atomically(holder, f"{self._name} (pid {os.getpid()})")
        return waited

    def give_up(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
