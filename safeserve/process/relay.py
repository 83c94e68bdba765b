"""Passing safeserve's signals on to a job, so that each of its processes gets each signal once.

The job stays in safeserve's process group, so that it keeps the terminal. A signal for that group, such as Ctrl-C or
that of `timeout`, therefore reaches it directly, and so does one for every process, such as Slurm's or systemd's. A
second copy would interrupt a job that is saving its results. No signal says whom else it was sent to, so two idle
processes stand by as witnesses: one in our group, and one outside it.
"""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import psutil

from safeserve.process.signals import PASSED_ON, SAME_SIGNAL_SECONDS, STOPS
from safeserve.process.tree import Tree


def signals_of(pid: int, field: str) -> set[int]:
    """Those that a process catches (SigCgt), ignores (SigIgn) or has yet to take (ShdPnd)."""
    mask = 0
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        mask = int(found[1], 16) if (found := re.search(rf"^{field}:\s*(\w+)", status, re.MULTILINE)) else 0
    return {number for number in (*STOPS, *PASSED_ON) if mask >> (number - 1) & 1}


class _Witness:
    """It blocks the signals, so they show as pending from the moment that they are sent. It ends with its input."""

    def __init__(self, *, in_our_group: bool) -> None:
        source, self._input = os.pipe()
        streams: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, source, 0)]
        streams += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
        try:
            self._pid = os.posix_spawnp(
                "cat", ["cat"], {}, file_actions=streams, setsid=not in_our_group, setsigmask=(*STOPS, *PASSED_ON)
            )
        except OSError:
            self._pid = 0  # It then sees nothing, and every signal is passed on.
        os.close(source)

    def dismiss(self) -> set[int]:
        """Returns the signals that it has seen."""
        seen = signals_of(self._pid, "ShdPnd")
        os.close(self._input)
        return seen


def _new_witnesses() -> tuple[_Witness, _Witness]:
    return _Witness(in_our_group=True), _Witness(in_our_group=False)


def _recipients(job: Tree, number: int) -> list[psutil.Process]:
    """SIGUSR1 is a warning, which would kill a shell or a helper that does not expect it. It goes to those that do."""
    members = job.members.alive()
    if number in STOPS:
        return members
    catching = [process for process in members if number in signals_of(process.pid, "SigCgt")]
    return catching or [process for process in members if process.pid == job.leader.pid]


class Relay:
    """It has a thread, so a signal is passed on whatever safeserve is doing, such as waiting between two launches."""

    def __init__(self) -> None:
        self._received: SimpleQueue[int] = SimpleQueue()
        self._witnesses = _new_witnesses()

    def hear(self, number: int) -> None:
        """A signal handler may call this."""
        self._received.put(number)

    def start(self, job: Tree) -> None:
        threading.Thread(target=self._follow, args=[job], daemon=True).start()

    def _follow(self, job: Tree) -> None:
        while True:
            numbers = [self._received.get()]
            time.sleep(SAME_SIGNAL_SECONDS)  # The sender may be going from process to process.
            witnesses, self._witnesses = self._witnesses, _new_witnesses()
            numbers += [self._received.get() for _ in range(self._received.qsize())]
            for_group, for_all = (witness.dismiss() for witness in witnesses)
            for number in dict.fromkeys(number for number in numbers if number not in for_all):
                for process in _recipients(job, number):
                    with suppress(psutil.Error, OSError):
                        if number not in for_group or os.getpgid(process.pid) != os.getpgrp():
                            process.send_signal(number)
