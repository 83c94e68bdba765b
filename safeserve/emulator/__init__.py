"""Emulated NVIDIA GPUs, on which the unmodified vLLM starts, serves and runs out of memory. See docs/emulator.md."""

from safeserve.errors import SafeserveError


class EmulatorError(SafeserveError):
    """The emulator cannot do this. That says nothing about whether a command fits a GPU."""


class UnexplainedFailure(EmulatorError):
    """vLLM failed on an emulated GPU, though not for its memory. On the real GPU it may fail in the same way."""


class Rejected(EmulatorError):
    """vLLM has refused the command by a check of its own, as it will on the real GPU."""
