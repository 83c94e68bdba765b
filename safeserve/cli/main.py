"""Takes over the signals, runs the command, and turns its end into a message and an exit code."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from safeserve.errors import NEEDS_LINUX, Exit, Reported, SafeserveError, Stopped, fault_in_words, shell_status
from safeserve.process.signals import Signals
from safeserve.report.style import Tone, say_now

_CLOSED_PIPE = 141


def _restart_in_utf8_mode() -> None:
    """In an ASCII locale Python could neither read a name such as "modèle" nor pass one on. vLLM is not affected."""
    if os.name == "posix" and sys.getfilesystemencoding() == "ascii" and sys.executable:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _run(words: Sequence[str], signals: Signals) -> int:
    """The imports are here, where a signal waits for them to end."""
    from safeserve.cli.first_word import with_command
    from safeserve.cli.parser import parse

    try:
        arguments = parse(with_command(words))
    except SystemExit:  # The help or the version has been printed.
        return Exit.OK
    if os.name != "posix" and arguments.command in ("serve", "run", "tune", "status", "report"):
        raise SafeserveError(NEEDS_LINUX, Exit.USAGE)
    command, arguments.signals = import_module(f"safeserve.cli.{arguments.command}"), signals
    try:
        signals.release()
        code: int = command.run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except Stopped as stop:
        if stop.code is not None:
            return stop.code
        # Only a server that is asked to stop has done its work. A script must not take another's end for success.
        return Exit.OK if arguments.command == "serve" else shell_status(-(signals.stopped_by or 0))
    finally:
        signals.hold()
    return code


def _exit_code(words: Sequence[str], signals: Signals) -> int:
    try:
        return _run(words, signals)
    except SafeserveError as error:
        say_now(str(error), Tone.BAD)
        return error.code
    except Reported as error:
        return error.code
    except BrokenPipeError:
        with suppress(OSError):  # Or Python complains again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _CLOSED_PIPE
    except Exception as error:
        say_now(fault_in_words(error), Tone.BAD)
        return Exit.FAILED


def main(arguments: Sequence[str] | None = None) -> int:
    """With `arguments`, the caller's process goes on, and gets its own signal handlers back."""
    if arguments is None:
        _restart_in_utf8_mode()
        return _exit_code(sys.argv[1:], Signals())
    signals = Signals()
    try:
        return _exit_code(arguments, signals)
    finally:
        signals.restore()
