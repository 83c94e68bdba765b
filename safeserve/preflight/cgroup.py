"""How near this process's control group is to its memory limit."""

from typing import NamedTuple

from safeserve.preflight.host import cgroup_files

# The rows of memory.stat that the kernel cannot drop as it drops page cache.
_HELD_IN_V1, _HELD_IN_V2 = ("total_rss", "total_shmem"), ("anon", "shmem", "kernel")
# Without a limit, cgroup v1 shows a number just under 2**63.
_UNLIMITED_BYTES = 2**62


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
