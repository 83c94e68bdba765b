"""Every lock that safeserve takes. They are the kernel's, which drops them however their holder ends.

So a lock also shows which servers are alive, even from another container, where a process id means nothing. A file
system without such locks gets no substitute: a marker file would outlive a holder that was killed.
"""

import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from safeserve.files import replacing

_POLL_SECONDS = 0.1
_FOR_EVERY_USER = 0o666  # Replicas that share a volume may run under different ids.


def _try(descriptor: int, *, shared: bool = False) -> None:
    import fcntl  # Windows lacks it, and `plan` runs there.

    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def lock(path: Path, wait_seconds: float = 0, mode: int = _FOR_EVERY_USER) -> FileIO:
    """Creates the file if need be, and holds it until it is closed.

    Raises BlockingIOError if another process still holds it after the wait, and OSError if it cannot be locked at all.
    """
    file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode), "r+")
    with suppress(OSError):  # The umask narrows the mode, and only the file's owner can widen it.
        os.fchmod(file.fileno(), mode)
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            _try(file.fileno())
            return file
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() >= deadline:
                file.close()
                raise
        time.sleep(_POLL_SECONDS)


def write_and_hold(path: Path, text: str, mode: int = 0o644) -> FileIO:
    """Replaces the file whole, and returns it open for appending. Nobody sees it before it is locked."""
    with replacing(path, text, mode) as descriptor:
        with suppress(OSError):  # Some network file systems have no locks.
            _try(descriptor)
        return FileIO(os.dup(descriptor), "a")


def is_held(path: Path) -> bool | None:
    """Whether a live process has locked the file. None where the file system has no locks."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        _try(descriptor, shared=True)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    finally:
        os.close(descriptor)
    return False
