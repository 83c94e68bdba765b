"""The errors that reach the user as a message and an exit code."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    REFUSED = 3
    MEMORY = 4
    STALL = 5
    NO_VLLM = 127


def shell_status(status: int) -> int:
    """Python gives minus the signal for a process that one has ended, and a shell 128 plus the signal."""
    return status if status >= 0 else 128 - status


@dataclass(frozen=True)
class WayOut:
    """Something that only the user can decide to do."""

    text: str
    flags: tuple[str, ...] = ()


class SafeserveError(Exception):
    """The run cannot go on. The message says why, and may have several lines."""

    def __init__(self, message: str, code: int = Exit.FAILED, ways_out: Iterable[WayOut] = ()) -> None:
        super().__init__(message)
        self.code, self.ways_out = code, tuple(ways_out)


class UsageError(SafeserveError):
    def __init__(self, message: str) -> None:
        super().__init__(message, Exit.USAGE)


class Reported(Exception):
    """An error that has been shown already."""

    def __init__(self, code: int) -> None:
        self.code = code


class Stopped(BaseException):
    """A signal asked for a stop. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, code: int | None = None) -> None:
        self.code = code  # of the job that `safeserve run` had started
