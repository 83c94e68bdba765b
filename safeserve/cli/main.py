"""Picks the command, and turns errors into a message and an exit code. Slow imports wait until they are needed."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module

from safeserve import __version__
from safeserve.errors import Exit, SafeserveError, Stopped

_COMMANDS = ("serve", "plan", "tune", "diagnose", "profile")
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def _restart_in_utf8_mode() -> None:
    """In an ASCII locale Python could neither read a name such as "modèle" nor pass one on. vLLM is not affected."""
    if os.name == "posix" and sys.getfilesystemencoding() == "ascii" and sys.executable:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        _restart_in_utf8_mode()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words in (["--version"], ["-v"]):
        print(f"safeserve {__version__}")
        return Exit.OK
    if words and words[0] not in _COMMANDS and words[0].isalpha() and not os.path.exists(words[0]):
        for near in get_close_matches(words[0], _COMMANDS, n=1, cutoff=0.75):
            print(
                f"[safeserve] warning: taking {words[0]} for a model; did you mean `safeserve {near}`?", file=sys.stderr
            )
    name = words.pop(0) if words and words[0] in _COMMANDS else "serve"
    try:
        code: int = import_module(f"safeserve.cli.{name}").run(words)
        if sys.stdout:
            sys.stdout.flush()
    except SafeserveError as error:
        for line in str(error).splitlines():
            print(f"[safeserve] {line}", file=sys.stderr)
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
        print(f"[safeserve] {error}", file=sys.stderr)
        return Exit.FAILED
    return code
