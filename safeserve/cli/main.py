"""Picks the command, and turns errors into a message and an exit code. Slow imports wait until they are needed."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from safeserve.cli.first_word import with_command
from safeserve.cli.parser import parse
from safeserve.cli.supervised import require_linux
from safeserve.errors import Exit, Reported, SafeserveError, Stopped
from safeserve.report.style import Tone, say_now

_INTERRUPTED = 130
_CLOSED_PIPE = 141
_OBJECTS_BETWEEN_COLLECTIONS = 150_000  # More than the imports before a launch make. It holds a few MiB of garbage.


def _restart_in_utf8_mode() -> None:
    """In an ASCII locale Python could neither read a name such as "modèle" nor pass one on. vLLM is not affected."""
    if os.name == "posix" and sys.getfilesystemencoding() == "ascii" and sys.executable:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _collect_garbage_less_often() -> None:
    """Imports make many objects that stay. Looking through them, then and again at exit, takes a fifth of the time."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _run(words: Sequence[str]) -> int:
    try:
        arguments = parse(with_command(words))
    except SystemExit:  # The help or the version has been printed.
        return Exit.OK
    if arguments.command in ("status", "report"):  # They read the locks that servers hold.
        require_linux()
    code: int = import_module(f"safeserve.cli.{arguments.command}").run(arguments)
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        _restart_in_utf8_mode()
        _collect_garbage_less_often()
    try:
        code = _run(sys.argv[1:] if arguments is None else arguments)
        if sys.stdout:
            sys.stdout.flush()
    except SafeserveError as error:
        say_now(str(error), Tone.BAD)
        return error.code
    except Reported as error:
        return error.code
    except Stopped:
        return Exit.OK
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        with suppress(OSError):  # Or Python complains again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _CLOSED_PIPE
    except OSError as error:  # such as a full disk under standard output, or a folder that has been deleted
        say_now(str(error), Tone.BAD)
        return Exit.FAILED
    return code
