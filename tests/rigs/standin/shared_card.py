"""Lets several processes share the memory of simulated GPUs.

The ledger is a text file with a line `CARD PID BYTES` for each holder. A line counts only while its process runs, so a
process that dies frees its share, as it does on a real GPU. The stub NVML reads the same file.
"""

import fcntl
import os
from pathlib import Path


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return False
    return state not in "ZX"  # A process that has ended stays in /proc until its parent collects it.


class SharedCard:
    def __init__(self, ledger, index=0):
        self.ledger, self.index = Path(ledger), index

    def _entries(self):
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        entries = (map(int, line.split()) for line in lines)
        return {(card, pid): size for card, pid, size in entries if is_running(pid)}

    def holders(self):
        """The bytes that each running process holds on this GPU, by process id."""
        return {pid: size for (card, pid), size in self._entries().items() if card == self.index}

    def held_by_others(self):
        return sum(size for pid, size in self.holders().items() if pid != os.getpid())

    def hold(self, size, capacity):
        """Make this process's share `size` bytes. Returns False, and changes nothing, if the GPU has no room."""
        with open(f"{self.ledger}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries, own = self._entries(), (self.index, os.getpid())
            if size > entries.get(own, 0) and size + self.held_by_others() > capacity:
                return False
            entries[own] = int(size)
            # Readers take no lock, so the ledger is replaced whole.
            draft = Path(f"{self.ledger}.new")
            draft.write_text("".join(f"{card} {pid} {held}\n" for (card, pid), held in entries.items() if held))
            draft.replace(self.ledger)
            return True
