"""A log file as people have it: compressed or not, in UTF-8 or UTF-16, of any size."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedReader
from itertools import chain
from typing import cast

from safeserve.diagnosis.lines import LineBuffer
from safeserve.errors import UsageError
from safeserve.files import reason

_CHUNK_BYTES = 256 * 1024
# A file is not text if more than this share of its first bytes are control characters that no terminal uses.
_MOST_CONTROLS_SHARE, _SAMPLE_BYTES = 0.05, 8192
_CONTROLS = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_OTHER_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}
# What a web page or a word processor puts in pasted text.
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLES = re.compile("[\u00ad\u200b-\u200f\u2060]")


def _plain(text: str) -> str:
    text = text.replace("\0", "")
    return text if text.isascii() else _INVISIBLES.sub("", _ODD_SPACES.sub(" ", text))


def _chunks(path: str, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    has_begun, chunk = False, b""
    with ExitStack() as stack:
        try:
            raw = cast(BufferedReader, sys.stdin.buffer) if path == "-" else stack.enter_context(open(path, "rb"))
            compressed = raw.peek(2).startswith(b"\x1f\x8b")
            source = stack.enter_context(gzip.GzipFile(fileobj=raw)) if compressed else raw
            # `read` would go on waiting for a whole chunk after a signal that came between two system calls.
            while data := source.read1(_CHUNK_BYTES):
                has_begun, chunk = True, chunk + data
                if len(chunk) >= _CHUNK_BYTES:  # Wrapping and the order of lines show only in many lines at once.
                    yield chunk
                    chunk = b""
        except (OSError, EOFError, ValueError, zlib.error) as error:
            if not has_begun:
                raise UsageError(f"cannot read {name}: {reason(error)}") from None
            warn(f"{name} is cut short or damaged ({reason(error)}); going by what could be read")
    yield chunk


def _require_text(head: bytes, encoding: str, name: str) -> None:
    for magic, kind in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise UsageError(f"{name} is a {kind} archive; unpack it first, or pipe it to `safeserve diagnose -`")
    sample = head[:_SAMPLE_BYTES].decode(encoding, "replace")
    if len(_CONTROLS.findall(sample)) > _MOST_CONTROLS_SHARE * len(sample):
        raise UsageError(f"{name} is a binary file, not a log")


def read_log(path: str, warn: Callable[[str], None]) -> Iterator[str]:
    """Runs of whole lines."""
    name = "standard input" if path == "-" else path
    chunks = _chunks(path, name, warn)
    # Rotating a log in place leaves a run of zeros before the text.
    head = next(filter(None, (chunk.lstrip(b"\0") for chunk in chunks)), b"")
    _require_text(head, encoding := json.detect_encoding(head), name)
    lines, is_blank = LineBuffer(encoding), True
    for text in map(lines.feed, chain([head], chunks)):
        is_blank = is_blank and not text.strip()
        yield _plain(text)
    yield _plain(text := lines.close())
    if is_blank and not text.strip():
        raise UsageError(f"{name} is empty. vLLM writes to both stdout and stderr: capture them with `> log 2>&1`")
