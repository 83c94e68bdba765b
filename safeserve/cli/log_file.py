"""A log file as people have it: compressed or not, in UTF-8 or UTF-16, of any size."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import cast

from safeserve.diagnosis.lines import LineBuffer
from safeserve.errors import UsageError
from safeserve.files import reason

_CHUNK_BYTES = 256 * 1024
_SAMPLE_BYTES = 8192  # from which the encoding is told
_MOST_CONTROLS_SHARE = 0.05  # With more control characters than this, a file is not text.
_OTHER_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}
# What a web page or a word processor puts in pasted text.
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLES = re.compile("[\u00ad\u200b-\u200f\u2060]")


def _plain(text: str) -> str:
    text = text.replace("\0", "")
    return text if text.isascii() else _INVISIBLES.sub("", _ODD_SPACES.sub(" ", text))


def _encoding(head: bytes, name: str) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for magic, kind in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise UsageError(f"{name} is a {kind} archive; unpack it first, or pipe it to `safeserve diagnose -`")
    # UTF-16 without its mark: in mostly ASCII text, most high bytes are zero and hardly any low ones.
    sample = head[:_SAMPLE_BYTES]
    for encoding, high, low in (("utf-16-le", sample[1::2], sample[::2]), ("utf-16-be", sample[::2], sample[1::2])):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.1 * len(low):
            return encoding
    # Rotating a log in place leaves a run of zeros before the text.
    sample = head.lstrip(b"\0")[:_SAMPLE_BYTES]
    controls = sum(byte < 32 and byte not in b"\t\n\r\b\x1b\f\a" for byte in sample)
    if controls > _MOST_CONTROLS_SHARE * len(sample) or (not sample and len(head) < _CHUNK_BYTES):
        raise UsageError(f"{name} is a binary file, not a log")
    return "utf-8"


def read_log(path: str, warn: Callable[[str], None]) -> Iterator[str]:
    """Runs of whole lines."""
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        try:
            raw = cast(BufferedReader, sys.stdin.buffer) if path == "-" else stack.enter_context(open(path, "rb"))
            compressed = raw.peek(2).startswith(b"\x1f\x8b")
            read = stack.enter_context(gzip.GzipFile(fileobj=raw)).read1 if compressed else raw.read
            data = read(_CHUNK_BYTES)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UsageError(f"cannot read {name}: {reason(error)}") from None
        lines, blank = LineBuffer(_encoding(data, name) if data else "utf-8"), True
        while data:
            text = _plain(lines.feed(data))
            blank = blank and not text.strip("\ufeff \t\n")
            yield text
            try:
                data = read(_CHUNK_BYTES)
            except (OSError, EOFError, zlib.error) as error:
                warn(f"{name} is cut short or damaged ({reason(error)}); going by what could be read")
                break
        yield (text := _plain(lines.close()))
    if blank and not text.strip("\ufeff \t\n"):
        raise UsageError(f"{name} is empty. vLLM writes to both stdout and stderr: capture them with `> log 2>&1`")
