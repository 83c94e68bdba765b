"""Taking what clients sent, and what the model answered, out of a log.

vLLM may log either in any shape: on purpose, in an error's message, or from a plugin. So nothing is searched for.
From the moment that a client could have connected, only lines of a few known shapes are kept.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from safeserve.diagnosis.lines import parse
from safeserve.diagnosis.patterns import QUOTATIONS, TRAFFIC
from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Phase
from safeserve.report.style import MARK
from safeserve.units import counted

_AMOUNT = r"[\d.]+ (?:[KMGT]iB|bytes)"
# What matches is kept, and the rest of the line is not.
_HARMLESS = re.compile(
    "|".join(
        [
            r"Traceback \(most recent call last\):",
            r"During handling of the above exception, another exception occurred:",
            r"The above exception was the direct cause of the following exception:",
            r'  File "[\w./+@~-]+\.py", line \d+, in [\w<>]+$',
            r"EngineCore (?:encountered a fatal error|failed to start)\.|WorkerProc hit an exception\.",
            r"Engine \d+: Avg prompt throughput: [\d.]+ tokens/s"
            r"(?:, [A-Z][A-Za-z ]{1,30}: [\d.]+(?:%| tokens/s| reqs)?)*",
            # An error's type, and PyTorch's account of an OOM.
            r"(?:[a-z_]\w*\.)*[A-Z][A-Za-z]*(?:Error|Exception)(?:: (?:CUDA|HIP)(?: error:)? [a-z ]*memory[a-z ]*"
            rf"(?:\. Tried to allocate {_AMOUNT}\. GPU \d+ has a total capacity of {_AMOUNT} of which {_AMOUNT} is free"
            rf"\.(?:[A-Za-z ,-]{{1,60}} {_AMOUNT} (?:memory in use\.|is allocated by PyTorch,"
            r"|is reserved by PyTorch but unallocated\.))*)?|(?=:|$))",
        ]
    )
)
# A library's account of a fault on the GPU. Only its plain words are kept, and only from the engine or a worker.
_GPU_FAULT = re.compile(r"[\w.]+Error: (?:CUDA|HIP|NCCL|cuDNN|GPU driver) error(?: \d+)?: [A-Za-z_ -]{1,80}")
# When the engine dies, it logs the batch that it was running. These figures say how large that was.
_BATCH_FIGURE = re.compile(
    r"\b(?:prompt_token_ids_len|total_num_scheduled_tokens|num_(?:running|waiting)_reqs|kv_cache_usage|max_tokens"
    r"|(?:prompt_)?logprobs)=[\d.]+"
)
_MOST_BATCH_FIGURES = 40
_PROGRESS_BAR = re.compile(r"(.{1,200}?) +\d{1,3}%(?:\|| Completed)")
_PREFIX = re.compile(r"(?:\(\w{1,40} pid=\d+\) )*(?:[A-Z]{4,8} [\d-]+ [\d:]+ \[[\w./-]+:\d+\] )?")


def _lines_before_clients(lines: Sequence[str]) -> int:
    reader, shows_progress = LogReader(live=True), False
    for number, line in enumerate(lines):
        if QUOTATIONS.search(line) or any(sign in line for sign in TRAFFIC):
            return number if shows_progress else 0
        reader.feed(f"{line}\n")
        if reader.phase is Phase.SERVING:
            return number + 1
        shows_progress = reader.phase is not Phase.UNKNOWN or reader.version is not None
    # At a higher log level nothing shows whether the server ever came up.
    return len(lines) if shows_progress else 0


def _harmless_part(raw: str) -> str | None:
    if not (line := next(parse(raw, live=True), None)):
        return None
    prefix, is_engines = (
        match[0] if (match := _PREFIX.match(raw)) else "",
        bool(line.process) and not line.from_api_server,
    )
    if is_engines and line.message.startswith("Dumping scheduler"):
        return f"{prefix}Dumping scheduler [...] {' '.join(_BATCH_FIGURE.findall(line.message)[:_MOST_BATCH_FIGURES])}"
    matches = (_HARMLESS.match(line.message), _GPU_FAULT.match(line.message) if is_engines else None)
    kept = max((one[0] for one in matches if one), key=len, default=None)
    return kept and f"{prefix}{kept}{'' if kept == line.message else ' [...]'}"


def _without_redraws(lines: Sequence[str]) -> Iterator[str]:
    """Of each progress bar, only its last drawing."""
    for label, group in groupby(lines, lambda line: (bar := _PROGRESS_BAR.match(line)) and bar[1]):
        yield from list(group)[-1 if label else 0 :]


def without_request_text(log: str) -> Iterator[str]:
    """safeserve's own lines are left out too, since they may quote vLLM's."""
    lines = [line for line in log.split("\n") if line.strip() and not line.startswith(MARK)]
    before = _lines_before_clients(lines)
    kept = list(filter(None, map(_harmless_part, lines[before:])))
    yield from _without_redraws(lines[:before])
    if removed := len(lines) - before - len(kept):
        yield f"[{counted(removed, 'line')} removed from what follows, since clients could connect from here on]"
    yield from kept
