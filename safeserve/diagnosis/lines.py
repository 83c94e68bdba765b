"""Bytes to lines, and lines to messages without the prefixes that vLLM and log collectors add."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

# Only the head of a longer line is read. vLLM's longest, the engine's config, has about 6,000 characters.
LONGEST_LINE = 32 * 1024
_PREFIX_LENGTH = 400

_COLOUR = re.compile(r"(?:\x1b|#033|\\x1b|\\u001b|\^\[)?\[[0-9;]{1,16}m|\x1b\[[0-9;?]{0,16}[A-Za-z]")
_PROCESS = re.compile(r"\bpid=(\d{1,10})[^()]{0,60}\)|\[rank(\d{1,5})\]:")
_HEADER = re.compile(
    r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b(?::| {1,3}(?:[\d-]{5,10} [\d:.,]{8,15} ?)?)"
    r"(?:\[?([\w./-]{1,120}\.py)(?::\d{1,6})?\]?)? ?"
)
_GLOG = re.compile(r"\b([IWE])\d{3,4} [\d:.]{8,18} ")
_FLATTENED = re.compile(r'#012| (?= File ")| (?=[\w.]{1,120}(?:Error|Exception): )')
_COLLECTOR = re.compile(
    r"""(?:
        [\w.-]{1,80}\ {1,40}\|                                  # Compose
      | \[[^\]]{1,200}\]:?                                      # kubectl --prefix, [rank0]:, bracketed times
      | \(?[^()\ ]{1,60}(?:\ [^()\ ]{1,30})?\ pid=[^()]{1,70}\) # a vLLM or Ray process
      | \([\w -]{1,40}\)
      | \d{4}-\d\d-\d\d[T\ ][\d:.,]{8,20}(?:Z|[+-][\d:]{4,5})?(?:\ std(?:out|err)\ [FP])?
      | [A-Z][a-z]{2}\ [\ \d]\d\ [\d:.]{8,15}                   # journald and syslog
      | [\w.-]{1,64}\ [\w./@-]{1,64}\[\d{1,10}\]:
    )(?:\ |$)""",
    re.VERBOSE,
)


def shorten(text: str, most: int = 600) -> str:
    """Cut between words: half of a secret would no longer be recognised and masked."""
    if len(text) <= most:
        return text
    return text[: max(0, *(text.rfind(separator, 0, most + 1) for separator in " \t\"'"))]


class LineBuffer:
    """Cuts one stream into runs of whole lines, holding back at most the head of one unfinished line."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> str:
        # Progress bars redraw after a bare carriage return.
        text = self._decoder.decode(data).replace("\r", "\n")
        whole, newline, rest = text.rpartition("\n")
        if newline:
            whole, self._unfinished = self._unfinished + whole + newline, ""
        if len(self._unfinished) < LONGEST_LINE:
            self._unfinished += rest[:LONGEST_LINE]
        return whole

    def close(self) -> str:
        rest, self._unfinished = self._unfinished + self._decoder.decode(b"", final=True), ""
        return rest + "\n"


@dataclass(frozen=True)
class Line:
    process: str  # empty where the line does not say
    level: str
    source: str  # the file that logged it
    message: str
    text: str  # the whole line, without colour


def parse(raw: str) -> Iterator[Line]:
    """The messages in one line. A JSON record may hold a whole traceback."""
    text = raw[:LONGEST_LINE]
    if "[" in text:
        text = _COLOUR.sub("", text)
    text = text.lstrip("\ufeff").rstrip()
    if text.endswith("}") and (records := _from_json(text)) is not None:
        yield from records
    elif text:
        line = _from_text(text)
        # Syslog, and pasting into a form, can put a whole traceback on one line.
        flattened = "#012" in line.message or line.message.count('File "') > line.message.lstrip().startswith('File "')
        if not flattened or line.level in ("DEBUG", "INFO"):
            yield line
            return
        yield from (replace(line, message=piece, text=piece) for piece in _FLATTENED.split(line.message) if piece)


def _from_text(text: str) -> Line:
    at = 0
    while at < _PREFIX_LENGTH and (prefix := _COLLECTOR.match(text, at)):
        at = prefix.end()
    level = source = ""
    header = _HEADER.search(text, 0, _PREFIX_LENGTH)
    # Unknown text may come before a header that names its file, as with VLLM_LOGGING_PREFIX.
    if header and (header[2] or header.start() <= at):
        level, source, at = header[1], header[2] or "", max(at, header.end())
    elif glog := _GLOG.search(text, 0, at + 40):
        level, at = {"I": "INFO", "W": "WARNING", "E": "ERROR"}[glog[1]], glog.end()
    processes = _PROCESS.findall(text, 0, at)
    return Line("".join(processes[-1]) if processes else "", level, source, text[at:], text)


def _from_json(text: str) -> list[Line] | None:
    start = text.find('{"', 0, _PREFIX_LENGTH)
    try:
        record = json.loads(text[start:]) if start >= 0 else {}
    except (ValueError, RecursionError):
        return None
    keys = ("message", "msg", "log", "MESSAGE", "textPayload", "exc_info", "exception")
    parts = [record[key] for key in keys if isinstance(record.get(key), str)]
    if not parts or _HEADER.search(text, 0, start):
        return None
    process = str(record.get("process", ""))
    level = str(record.get("levelname") or record.get("level") or "").upper()
    # A collector's record wraps a line that vLLM has already formatted; vLLM's own record is the format.
    inner = [line for part in parts for piece in re.split(r"[\r\n]", part) for line in parse(piece)]
    return [Line(line.process or process, level or line.level, line.source, line.message, line.text) for line in inner]
