"""Files that reach vLLM through a descriptor instead of a name on disk."""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress

from safeserve.files import DESCRIPTOR_PATH


def make_pipes_rereadable(words: Iterable[str]) -> None:
    """A pipe, as in `--chat-template <(...)`, can be read only once, and a retry would find it empty."""
    for number in {int(match[1] or 0) for word in words for match in re.finditer(DESCRIPTOR_PATH, word)}:
        with suppress(OSError, AttributeError):
            is_input = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_input and os.get_inheritable(number) and stat.S_ISFIFO(os.fstat(number).st_mode):
                with open(number, "rb", closefd=False) as pipe, open(os.memfd_create("input"), "w+b") as copy:
                    shutil.copyfileobj(pipe, copy)
                    copy.seek(0)
                    os.dup2(copy.fileno(), number)


def file_in_memory(text: str) -> str:
    """The path of a file that is on no disk, that only this user can open, and that ends with this process."""
    descriptor = os.memfd_create("config")
    with open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        file.write(text)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
