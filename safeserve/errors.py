"""The errors that reach the user as a message and an exit code."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    REFUSED = 3
    MEMORY = 4
    STALL = 5
    NO_VLLM = 127


class SafeserveError(Exception):
    """The run cannot go on. The message says why, and may have several lines."""

    def __init__(self, message: str, code: int = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code


class UsageError(SafeserveError):
    def __init__(self, message: str) -> None:
        super().__init__(message, Exit.USAGE)


class Reported(Exception):
    """An error that has been shown already."""

    def __init__(self, code: int) -> None:
        self.code = code


class Stopped(BaseException):
    """A signal asked for a stop. Like KeyboardInterrupt, it passes through `except Exception`."""
