"""The host's ports, disks and memory, and the limits of this process's control group."""

import errno
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from safeserve.engine.fixed_flags import Address

# The rows of memory.stat that the kernel cannot drop as it drops page cache.
_HELD_IN_V1, _HELD_IN_V2 = ("total_rss", "total_shmem"), ("anon", "shmem", "kernel")
# Without a limit, cgroup v1 shows a number just under 2**63.
_UNLIMITED_BYTES = 2**62


def connect(address: Address, timeout: float) -> socket.socket:
    """A connection to where the server listens, through loopback when it listens everywhere."""
    if not address.unix_socket:
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        return socket.create_connection((host, address.port), timeout)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(address.unix_socket)
    except OSError:
        connection.close()
        raise
    return connection


def _is_bound(path: str) -> bool:
    """Whether a live process owns this socket file. vLLM binds it minutes before it listens.

    Until then a stream is refused just as by a dead server's file, but a datagram is told that its type is wrong.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(path)
        except (OSError, ValueError) as error:
            return getattr(error, "errno", None) in (errno.EPROTOTYPE, errno.EACCES) and os.path.exists(path)
    return True


def port_is_taken(address: Address, shared: bool = False) -> bool:
    """Whether vLLM's own bind would fail. `shared` is for releases that set SO_REUSEPORT."""
    if address.unix_socket:
        return _is_bound(address.unix_socket)
    try:
        with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if shared:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            probe.bind((address.host, address.port))
    except (OSError, ValueError, TypeError) as error:
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


def private_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def reserved_port() -> int:
    """One that stays free for as long as this process lives, though a server that asks for it by number gets it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port = int(holder.getsockname()[1])
    holder.detach()
    return port


def free_disk_bytes(folder: Path) -> int | None:
    for existing in (folder, *folder.parents):
        with suppress(OSError):
            usage = shutil.disk_usage(existing)
            return usage.free if usage.total else None  # Some file systems, such as ramfs, report no size.
    return None


def cgroup_files(name: str, old_name: str) -> Iterator[str]:
    """The contents of a memory controller's file for this process's group and each above it."""
    root = Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                relative = Path(group.lstrip("/"))
                for folder in (relative, *relative.parents):
                    with suppress(OSError):
                        yield (root / controllers / folder / (old_name if controllers else name)).read_text()


def memory_limit_bytes() -> int:
    limits = [int(text) for text in cgroup_files("memory.max", "memory.limit_in_bytes") if text.strip().isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def used_memory_bytes() -> int:
    """Of the whole machine. Page cache counts as free."""
    memory = psutil.virtual_memory()
    return int(memory.total - memory.available)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup if it can tell, else on the machine."""
    texts = list(cgroup_files("memory.events", "memory.oom_control"))[:1]
    with suppress(OSError):
        texts.append(Path("/proc/vmstat").read_text())
    rows = (line.partition(" ") for text in texts for line in text.splitlines())
    return next((int(count) for name, _, count in rows if name == "oom_kill"), 0)


def shared_memory_bytes() -> int | None:
    return free_disk_bytes(Path("/dev/shm")) if os.path.isdir("/dev/shm") else None


class MemoryUse(NamedTuple):
    held_bytes: int
    limit_bytes: int

    @property
    def share(self) -> float:
        return self.held_bytes / self.limit_bytes


def _held_bytes(stat: str) -> int:
    rows = dict(line.partition(" ")[::2] for line in stat.splitlines())
    names = _HELD_IN_V1 if "total_rss" in rows else _HELD_IN_V2
    return sum(int(rows[name]) for name in names if rows.get(name, "").isdecimal())


def memory_use() -> MemoryUse | None:
    """Of the fullest group, from this process's own upwards. None where none has a limit."""
    limits, stats = cgroup_files("memory.max", "memory.limit_in_bytes"), cgroup_files("memory.stat", "memory.stat")
    uses = [
        MemoryUse(_held_bytes(stat), int(limit))
        for limit, stat in zip(limits, stats, strict=False)  # The root group has no limit file.
        if limit.strip().isdecimal() and 0 < int(limit) < _UNLIMITED_BYTES
    ]
    return max(uses, key=lambda use: use.share, default=None)


def available_memory_bytes() -> int:
    use, available = memory_use(), int(psutil.virtual_memory().available)
    return min(available, use.limit_bytes - use.held_bytes) if use else available
