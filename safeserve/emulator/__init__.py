"""Emulated NVIDIA cards, on which the unmodified vLLM starts, serves and runs out of memory. See docs/emulator.md."""

from safeserve.errors import SafeserveError


class EmulatorError(SafeserveError):
    """The emulator cannot do this. That says nothing about whether a command fits a card."""


class UnexplainedFailure(EmulatorError):
    """vLLM failed on an emulated card, though not for its memory. On the real card it may fail in the same way."""
