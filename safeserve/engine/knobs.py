"""The settings that safeserve may change: reading them from a command, and spelling them for a release."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from safeserve.engine.command import Command, Value, spell
from safeserve.engine.flags import human_int
from safeserve.engine.release import Feature
from safeserve.errors import UsageError

AUTO = -1
ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_EXPANDABLE = "expandable_segments:True"
_MODALITIES = ("image", "video", "audio")
_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class Knobs:
    """None leaves a setting to vLLM."""

    utilization: float | None = None
    kv_cache_bytes: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_capture_size: int | None = None
    graph_mode: str | None = None
    eager: bool = False
    kv_cache_dtype: str | None = None
    cpu_offload_gb: float | None = None
    tensor_parallel: int = 1
    text_only: bool = False
    media_limit: int | None = None
    expandable_segments: bool = False

    def differences(self, other: "Knobs") -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(other, name)]


# The flags through which each knob is set. Locking any of them locks the knob; messages use the first.
FLAGS = {
    "utilization": ("gpu-memory-utilization",),
    "kv_cache_bytes": ("kv-cache-memory-bytes",),
    "max_model_len": ("max-model-len",),
    "max_num_seqs": ("max-num-seqs",),
    "max_num_batched_tokens": ("max-num-batched-tokens",),
    "max_capture_size": (
        "compilation-config",
        "max-cudagraph-capture-size",
        "cudagraph-capture-sizes",
        "cuda-graph-sizes",
    ),
    "graph_mode": ("compilation-config",),
    "eager": ("enforce-eager",),
    "kv_cache_dtype": ("kv-cache-dtype",),
    "cpu_offload_gb": ("cpu-offload-gb",),
    "tensor_parallel": ("tensor-parallel-size",),
    "text_only": ("language-model-only", "limit-mm-per-prompt"),
    "media_limit": ("limit-mm-per-prompt",),
    "expandable_segments": (),
}
_SIZE_LISTS = (
    "cudagraph_capture_sizes",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
)
_SPLIT_MAXIMA = ("max_prefill_cudagraph_capture_tokens", "max_decode_cudagraph_capture_requests")
_SIZE_FLAGS = FLAGS["max_capture_size"][1:]


def number(
    command: Command, name: str, read: Callable[[str], _Number], least: float = 1, most: float = 2**60
) -> _Number | None:
    text = command.text(name)
    if text is None:
        return None
    try:
        value = read(text)
        if least <= value <= most or (read is _length and value == AUTO):
            return value
    except (ValueError, OverflowError):
        pass
    if command.release.newer_than_known:
        return None  # A newer vLLM may take values that no known one does.
    wanted = "a whole number above 0"
    if read in (human_int, _length):
        wanted += ", such as 32768, 32K (x 1024) or 32k (x 1000)"
    elif most < 2**60:
        wanted = f"a number from {least:.0f} to {most:.0f}"
    raise UsageError(f"--{name} {text!r}: vLLM takes {wanted}")


def _length(text: str) -> int:
    return AUTO if text.strip().lower() == "auto" else human_int(text)


def _integers(value: object) -> list[int]:
    items = value if isinstance(value, list | tuple) else [value]
    return [int(item) for item in items if isinstance(item, int | str) and str(item).isdecimal()]


def _count(limit: object) -> list[int]:
    return _integers(limit.get("count") if isinstance(limit, dict) else limit)


def read_knobs(command: Command, environ: Mapping[str, str]) -> Knobs:
    graphs, media = command.mapping("compilation-config"), command.mapping("limit-mm-per-prompt")
    sizes = [graphs.get(key) for key in (*_SIZE_LISTS, *_SPLIT_MAXIMA, "max_cudagraph_capture_size")]
    sizes += [command.values(flag) for flag in _SIZE_FLAGS]
    mode = graphs.get("cudagraph_mode")
    no_media = all(_count(media.get(kind)) == [0] for kind in _MODALITIES[:2])
    dtype = command.text("kv-cache-dtype")
    return Knobs(
        utilization=number(command, "gpu-memory-utilization", float, math.ulp(0), 1),
        kv_cache_bytes=number(command, "kv-cache-memory-bytes", human_int, 0) or None,
        max_model_len=number(command, "max-model-len", _length),
        max_num_seqs=number(command, "max-num-seqs", int),
        max_num_batched_tokens=number(command, "max-num-batched-tokens", human_int),
        max_capture_size=max((size for value in sizes for size in _integers(value)), default=None),
        graph_mode=mode.upper() if isinstance(mode, str) else None,
        eager=bool(command.switch("enforce-eager")),
        kv_cache_dtype=None if dtype == "auto" else dtype,
        cpu_offload_gb=number(command, "cpu-offload-gb", float, 0, 10**6) or None,
        tensor_parallel=number(command, "tensor-parallel-size", int) or 1,
        text_only=bool(command.switch("language-model-only")) or no_media,
        media_limit=max((count for limit in media.values() for count in _count(limit)), default=None),
        expandable_segments=_EXPANDABLE in environ.get(ALLOCATOR_VARIABLE, ""),
    )


def default_capture_sizes(largest: int) -> list[int]:
    return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)) if size <= largest]


def _cap_capture_sizes(command: Command, graphs: dict[str, Any], cap: int) -> Iterator[tuple[str, Value]]:
    """Edit the spelling that the user chose, since vLLM refuses a mixture. Yields the changes outside `graphs`."""

    def kept(sizes: object) -> list[int]:
        return sorted({size for size in _integers(sizes) if size < cap} | {cap})

    split = any(graphs.get(key) is not None for key in (*_SIZE_LISTS[1:], *_SPLIT_MAXIMA))
    shared = [key for key in (_SIZE_LISTS[0], "max_cudagraph_capture_size") if graphs.get(key) is not None]
    flags = [flag for flag in _SIZE_FLAGS if command.given(flag)]
    for flag in flags:
        values = command.values(flag)
        is_list = flag == "cudagraph-capture-sizes" or len(values) > 1
        yield flag, [str(size) for size in kept(values)] if is_list else str(cap)
    for key in shared:
        graphs[key] = kept(graphs[key]) if key in _SIZE_LISTS else cap
    if flags or shared:
        return
    if split or command.release.has(Feature.SPLIT_CAPTURE_SIZES):
        for sizes_key, maximum_key in zip(_SIZE_LISTS[1:], _SPLIT_MAXIMA, strict=True):
            graphs[maximum_key] = limit = min([cap, *_integers(graphs.get(maximum_key))])
            if graphs.get(sizes_key):
                graphs[sizes_key] = [size for size in _integers(graphs[sizes_key]) if size <= limit] or [limit]
    elif command.release.has(Feature.MAX_CAPTURE_SIZE):
        graphs["max_cudagraph_capture_size"] = cap
    else:
        graphs["cudagraph_capture_sizes"] = default_capture_sizes(cap)


def _cap_media(command: Command, most: int) -> dict[str, Any]:
    limits = command.mapping("limit-mm-per-prompt")
    for kind in _MODALITIES:
        count = min([most, *_count(limits.get(kind))])
        limits[kind] = limits[kind] | {"count": count} if isinstance(limits.get(kind), dict) else count
    return limits


def flag_changes(command: Command, asked: Knobs, knobs: Knobs) -> dict[str, Value]:
    """The flags that turn `command`, which means `asked`, into one that means `knobs`."""
    changes: dict[str, Value] = {}
    graphs = command.mapping("compilation-config")
    for knob in asked.differences(knobs):
        value = getattr(knobs, knob)
        if value is None or knob == "expandable_segments":
            continue
        if knob == "max_capture_size":
            changes.update(_cap_capture_sizes(command, graphs, value))
        elif knob == "graph_mode":
            graphs["cudagraph_mode"] = value
        elif knob == "media_limit":
            changes.setdefault("limit-mm-per-prompt", _cap_media(command, value))
        elif knob == "text_only" and not command.release.has(Feature.LANGUAGE_MODEL_ONLY):
            changes["limit-mm-per-prompt"] = _cap_media(command, 0)
        else:
            changes[FLAGS[knob][0]] = value if isinstance(value, bool) else "auto" if value == AUTO else str(value)
    if "kv-cache-memory-bytes" in changes and command.switch("enable-extensible-kv-cache"):
        changes["enable-extensible-kv-cache"] = False  # vLLM refuses the two together.
    if graphs != command.mapping("compilation-config"):
        changes["compilation-config"] = graphs
    return changes


def changed_words(command: Command, asked: Knobs, knobs: Knobs) -> list[str]:
    return [word for name, value in flag_changes(command, asked, knobs).items() for word in spell(name, value)]


def label_of(knob: str) -> str:
    return f"--{FLAGS[knob][0]}" if FLAGS[knob] else knob


def variable_changes(environ: Mapping[str, str], knobs: Knobs) -> dict[str, str]:
    current = environ.get(ALLOCATOR_VARIABLE, "")
    if not knobs.expandable_segments or _EXPANDABLE in current:
        return {}
    return {ALLOCATOR_VARIABLE: f"{current},{_EXPANDABLE}".lstrip(",")}
