"""Bytes to lines, and lines to messages without the prefixes that vLLM and log collectors add."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from safeserve.diagnosis.patterns import QUOTATIONS

# Only the head of a longer line is read. vLLM's longest, the engine's config, has about 6,000 characters.
LONGEST_LINE = 32 * 1024
_PREFIX_LENGTH = 400  # of all that collectors and vLLM put before a message
_OPENING_LENGTH = 300  # of a message, in which it says what it is about

_COLOUR = re.compile(r"(?:\x1b|#033|\\x1b|\\u001b|\^\[)?\[[0-9;]{1,16}m|\x1b\[[0-9;?]{0,16}[A-Za-z]")
_PROCESS = re.compile(r"\bpid=(\d{1,10})(?:\]|[^()]{0,60}\))|\[rank(\d{1,5})\]:")
_API_SERVER = re.compile(r"\(A(?:PI|pi)Server(?:_\w{1,20})? pid=")
# On older releases a process that the API server forks writes its own prefix after the one that it inherited.
_FORKED = re.compile(_API_SERVER.pattern + r"\d{1,10}\) \((?:EngineCore|Worker|VllmWorker)")
_HEADER = re.compile(
    r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b(?::| {1,3}(?:[\d-]{5,10} [\d:.,]{8,15} ?)?)"
    r"(?:\[?([\w./-]{1,120}\.py)(?::\d{1,6})?\]?)? ?"
)
# Some collectors begin each line with a severity of their own, which says only which stream it came from.
_SEVERITY = re.compile(r"^[A-Z]{4,9}[ \t](?=\d{4}-\d\d-\d\dT)")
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
_ENGINE_FILE = re.compile(r"core(\.py)?$|executor|worker|runner|(?<!serving_)engine\.py")


class LineBuffer:
    """Cuts one stream into runs of whole lines, holding back at most the head of one unfinished line."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes, has_progress_bars: bool = True) -> str:
        """A progress bar redraws after a carriage return. In a request's text, one could forge the start of a line."""
        text = self._decoder.decode(data).replace("\r", "\n" if has_progress_bars else " ")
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
    from_api_server: bool = False
    may_be_forked: bool = False  # an engine's prefix follows the API server's, as a client's text could too
    is_record: bool = False  # one line of a JSON record's message

    @property
    def is_routine(self) -> bool:
        """Advice, and errors that were caught, are logged below ERROR. Ray's own warnings carry no such level."""
        return self.level in ("DEBUG", "INFO", "WARNING")

    @property
    def is_quotation(self) -> bool:
        """Whether it begins by quoting a request or an answer, whose text proves nothing."""
        return QUOTATIONS.search(self.message, 0, _OPENING_LENGTH) is not None


def is_engines_own(line: Line, engine_has_prefix: bool) -> bool:
    """The API server logs what clients send; the engine and its workers do not.

    `engine_has_prefix`: this log has shown that the engine's lines begin with its name and id.
    """
    if line.from_api_server:
        return False
    if line.process and not line.is_record:
        return True
    # Ranks that write at the same moment can part a line from its prefix, but not from the name of its file.
    if line.source:
        return _ENGINE_FILE.search(line.source) is not None
    return line.is_record or not engine_has_prefix


def parse(raw: str, live: bool = False) -> Iterator[Line]:
    """The messages in one line. A JSON record may hold a whole traceback, and so may a line of a collected log."""
    text = raw[:LONGEST_LINE]
    if "[" in text:
        text = _COLOUR.sub("", text)
    text = text.lstrip("\ufeff").rstrip()
    if text.endswith("}") and (records := _from_json(text, live)) is not None:
        yield from records
    elif text:
        line = _from_text(text) if live else _from_collected(text)
        # Syslog, and pasting into a form, can put a whole traceback on one line.
        flattened = "#012" in line.message or line.message.count('File "') > line.message.lstrip().startswith('File "')
        if live or not flattened or line.level in ("DEBUG", "INFO") or line.is_quotation:
            yield line
            return
        yield from (replace(line, message=piece, text=piece) for piece in _FLATTENED.split(line.message) if piece)


def _from_collected(text: str) -> Line:
    """A program that relays vLLM's output may put a header of its own before vLLM's."""
    line = _from_text(_SEVERITY.sub("", text))
    if line.level and not (line.source or line.is_quotation) and (inner := _from_text(line.message)).source:
        line = replace(inner, process=inner.process or line.process)
    return replace(line, text=text)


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
    process = "".join(processes[-1]) if processes else ""
    from_api_server, may_be_forked = (bool(pattern.search(text, 0, at)) for pattern in (_API_SERVER, _FORKED))
    return Line(process, level, source, text[at:], text, from_api_server, may_be_forked)


def _from_json(text: str, live: bool) -> list[Line] | None:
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
    pieces = [piece for part in parts for piece in re.split(r"[\r\n]", part)]
    if live:  # No collector is in between, so the record is vLLM's own, and any prefix inside it is only text.
        source = next((str(record[key]) for key in ("filename", "pathname", "name") if key in record), "")
        outer = _from_text(text[:start] or f"({record.get('processName')} pid={process}) ")
        outer = replace(outer, process=outer.process or process, level=level, source=source, is_record=True)
        return [replace(outer, message=piece, text=piece) for piece in pieces]
    inner = [line for piece in pieces for line in parse(piece)]
    return [replace(line, process=line.process or process, level=level or line.level) for line in inner]
