"""Reading users' files within limits, and writing ours whole or not at all."""

import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safeserve.units import MIB, size

# A path that names an open descriptor, with its number, and so means nothing to a later process.
DESCRIPTOR_PATH = r"/dev/stdin\b|(?:/dev|/proc/self)/fd/(\d{1,9})\b"


def read_bounded(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise ValueError(f"it is larger than {size(most)}")
    return data


def require_plain_file(path: Path) -> None:
    """For files that nobody named: opening a FIFO would wait for ever. Raises OSError or ValueError."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a plain file")


def require_own_file(path: Path, first_words: str) -> None:
    """Before a file is replaced: it must be absent, empty, or begin as ours do. Raises OSError or ValueError."""
    if os.path.exists(path):
        require_plain_file(path)
        with path.open("rb") as file:
            if file.read(len(first_words)) not in (b"", first_words.encode()):
                raise ValueError("it holds something else, which would be lost")


def read_json(path: Path, most: int = 64 * MIB) -> dict[str, Any]:
    """Raises OSError or ValueError."""
    try:
        document = json.loads(read_bounded(path, most))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


@contextmanager
def replacing(path: Path, text: str, mode: int) -> Iterator[int]:
    """Yields the new file's descriptor, just before it takes the old file's place."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, mode), "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
            yield file.fileno()
        partial.replace(path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    """A reader, a kill or a full disk sees the old file or the new one."""
    with replacing(path, text, mode):
        pass


def reason(error: Exception) -> str:
    return error.strerror or str(error) if isinstance(error, OSError) else str(error).partition("\n")[0]
