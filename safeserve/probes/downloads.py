"""Another replica's download of the same model. vLLM waits for it on a lock file, silent and idle."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from safeserve.preflight.hub import repository_name
from safeserve.process.server import Server


def _open_locks(process: psutil.Process) -> set[str]:
    try:
        return {file.path for file in process.open_files() if file.path.endswith(".lock")}
    except (psutil.Error, OSError):
        return set()


def _moved_by_lock_holders(server: Server, model: str) -> Iterator[int]:
    """A waiter may open the lock only for an instant at a time, but vLLM and the hub name theirs after the model."""
    members = server.tree.members.alive()
    ours = set[str]().union(*map(_open_locks, members))
    names = (f"{model.replace('/', '-')}.lock", f"/{repository_name(model)}/")
    for process in set(psutil.process_iter()) - set(members):
        if any(lock in ours or any(name in lock for name in names) for lock in _open_locks(process)):
            with suppress(psutil.Error, AttributeError, ValueError):
                yield process.io_counters().write_chars


def _downloaded(server: Server, model: str) -> Iterator[int]:
    """A replica in another container shows only through the files on a shared volume."""
    for cache in server.launch.cache_folders:
        with suppress(OSError, ValueError):
            for blob in Path(cache, repository_name(model), "blobs").iterdir():
                with suppress(OSError):
                    status = blob.stat()
                    yield status.st_size + status.st_blocks  # A file may be given its full size first.


def peer_progress(server: Server) -> int:
    """A number that changes while another process downloads this server's model."""
    model = server.launch.model
    return sum(_moved_by_lock_holders(server, model)) + sum(_downloaded(server, model))
