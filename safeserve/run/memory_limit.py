"""Checking --safe-memory against what the driver says that the server's processes hold."""

import math
import time
from dataclasses import replace

from safeserve.run.launcher import Running
from safeserve.run.session import Session
from safeserve.units import size

_CHECK_SECONDS = 30


def excess_bytes(session: Session, running: Running) -> float:
    """Over the limit, on the fullest GPU. Zero too where the driver does not name the processes, as in a container.

    PyTorch keeps the memory that it has once needed, so after a load this is about its peak.
    """
    if session.rehearsal or not (limit := session.safe_options.memory.bytes_of(running.card)):
        return 0
    (now := replace(session.machine)).read_gpus(running.settings)  # The session keeps the GPUs as they were before.
    ours = {process.pid for process in running.server.tree.members.alive()}
    held = (sum(one.used_bytes or 0 for one in gpu.holders or () if one.pid in ours) for gpu in now.gpus)
    return max(0, max(held, default=0) - limit)


def warn_of_excess(session: Session, excess: float) -> None:
    if excess and not session.unmet_ceilings:  # Of those it has warned already.
        limit = f"--safe-memory {session.safe_options.memory.text}"
        session.console.warn(f"the server has taken {size(excess)} more than {limit}; give a limit that much lower")


class LimitWatch:
    """For a server that is serving. Requests are in flight, so it only warns, and only once."""

    def __init__(self, session: Session, running: Running) -> None:
        self._session, self._running, self._next_check = session, running, 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._next_check:
            warn_of_excess(self._session, excess := excess_bytes(self._session, self._running))
            self._next_check = math.inf if excess else time.monotonic() + _CHECK_SECONDS
