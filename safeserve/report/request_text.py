"""Keeping of a log only what cannot be a client's text, the model's answer or a secret.

vLLM may log those in any shape: on purpose, in an error's message, or from a plugin. Nor does every log show when
clients could first connect. So nothing is searched for. From the first line on, only words that are known are kept.
"""

import builtins
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from safeserve.diagnosis import patterns
from safeserve.diagnosis.lines import Line, parse
from safeserve.report.style import MARK
from safeserve.units import counted

_GAP = "[...]"
_AMOUNT = r"[\d.]+ (?:[KMGT]iB|bytes)"
# Frames and errors from anywhere else may be those of a traceback that someone has put in a prompt.
_LIBRARIES = (
    "vllm|torch|triton|flashinfer|deep_gemm|transformers|huggingface_hub|safetensors|xgrammar|numpy|ray|zmq|pydantic"
    "|pydantic_core|fastapi|starlette|uvicorn|uvloop|asyncio|subprocess"
)
_BUILT_IN_ERRORS = "|".join(name for name in vars(builtins) if name.endswith(("Error", "Exception")))
_ERROR = rf"(?:{_BUILT_IN_ERRORS}|(?:{_LIBRARIES})\.(?:\w{{1,40}}\.){{0,8}}[A-Z][A-Za-z]*(?:Error|Exception))"
# The second group leaves out where the library is installed.
_FRAME = re.compile(
    rf'(  File ")[^"]{{0,300}}?/((?:{_LIBRARIES}|python3[\d.]*(?!/\w+-packages))/[\w/]+\.py", line \d+, in [\w<>]+)$'
)
# What matches is kept, and the rest of the line is not.
_HARMLESS = re.compile(
    "|".join(
        [
            r"Traceback \(most recent call last\):",
            r"During handling of the above exception, another exception occurred:",
            r"The above exception was the direct cause of the following exception:",
            r"EngineCore (?:encountered a fatal error|failed to start)\.|WorkerProc hit an exception\.",
            r"Engine \d+: Avg prompt throughput: [\d.]+ tokens/s"
            r"(?:, [A-Z][A-Za-z ]{1,30}: [\d.]+(?:%| tokens/s| reqs)?)*",
            # An error's type, and PyTorch's account of an OOM.
            rf"{_ERROR}(?:: (?:CUDA|HIP)(?: error:)? out of memory"
            rf"(?:\. Tried to allocate {_AMOUNT}\. GPU \d+ has a total capacity of {_AMOUNT} of which {_AMOUNT} is free"
            rf"\.(?:[A-Za-z ,-]{{1,60}} {_AMOUNT} (?:memory in use\.|is allocated by PyTorch,"
            r"|is reserved by PyTorch but unallocated\.))*)?|(?=:|$))",
        ]
    )
)
# A library's account of a fault on the GPU. Only its plain words are kept, and only from the engine or a worker.
_GPU_FAULT = re.compile(rf"{_ERROR}: (?:CUDA|HIP|NCCL|cuDNN|GPU driver) error(?: \d+)?: [A-Za-z_ -]{{1,80}}")
# When the engine dies, it logs the batch that it was running. These figures say how large that was.
_BATCH_FIGURE = re.compile(
    r"\b(?:prompt_token_ids_len|total_num_scheduled_tokens|num_(?:running|waiting)_reqs|kv_cache_usage|max_tokens"
    r"|(?:prompt_)?logprobs)=[\d.]+"
)
_MOST_BATCH_FIGURES = 40
_PUNCTUATION = re.compile(r"[ .,:;()]{1,3}")
_PROGRESS_BAR = re.compile(r"(.{1,200}?) +\d{1,3}%(?:\|| Completed)")
_PREFIX = re.compile(r"(?:\(\w{1,40} pid=\d+\) )*(?:[A-Z]{4,8} [\d-]+ [\d:]+ \[[\w./-]+:\d+\] )?")


def _known_spans(line: Line) -> Iterator[tuple[int, int]]:
    message, is_engines = line.message, bool(line.process) and not line.from_api_server
    if is_engines and message.startswith("Dumping scheduler"):
        yield 0, len("Dumping scheduler")
        yield from (figure.span() for figure in islice(_BATCH_FIGURE.finditer(message), _MOST_BATCH_FIGURES))
    if line.is_quotation:
        return
    if frame := _FRAME.match(message):
        yield from (frame.span(1), frame.span(2))
    harmless = _HARMLESS.match(message)
    matches = (harmless, _GPU_FAULT.match(message) if is_engines else None, patterns.VERSION.match(message))
    yield from (match.span() for match in matches if match)
    rows = (*patterns.SIGNATURES, *patterns.FIGURES) if harmless else patterns.MARKERS
    yield from (span for row in rows for span in row.known_spans(message))


def _harmless_part(raw: str) -> str | None:
    if not (line := next(parse(raw, live=True), None)) or not (spans := sorted(_known_spans(line))):
        return None
    pieces, reached = [], 0
    for start, end in (*spans, (len(line.message),) * 2):
        if left_out := line.message[reached:start]:
            pieces.append(left_out if _PUNCTUATION.fullmatch(left_out) else f" {_GAP} ")
        pieces.append(line.message[max(start, reached) : end])
        reached = max(reached, end)
    kept = re.sub(rf" *{re.escape(_GAP)} *", f" {_GAP} ", "".join(pieces)).removeprefix(f" {_GAP} ").rstrip()
    return f"{prefix[0] if (prefix := _PREFIX.match(raw)) else ''}{kept}"


def _without_redraws(lines: Sequence[str]) -> Iterator[str]:
    """Of each progress bar, only its last drawing."""
    for label, group in groupby(lines, lambda line: (bar := _PROGRESS_BAR.match(line)) and bar[1]):
        yield from list(group)[-1 if label else 0 :]


def without_request_text(log: str) -> Iterator[str]:
    """safeserve's own lines are left out too, since they may quote vLLM's."""
    lines = [line for line in log.split("\n") if line.strip() and not line.startswith(MARK)]
    lines = list(_without_redraws(lines))
    kept = list(filter(None, map(_harmless_part, lines)))
    if removed := len(lines) - len(kept):
        yield f"[{counted(removed, 'line')} of unknown shape removed from what follows]"
    yield from kept
