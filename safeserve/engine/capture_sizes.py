"""The largest CUDA graph, in each of the spellings that vLLM has had for it."""

from collections.abc import Iterator
from typing import Any

from safeserve.engine.command import Command, Value
from safeserve.engine.release import Feature
from safeserve.engine.values import draft_tokens, integers

SIZE_FLAGS = ("max-cudagraph-capture-size", "cudagraph-capture-sizes", "cuda-graph-sizes")
_SHARED_LIST, _SHARED_MAXIMUM = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
# From 0.34: a list and a maximum for prefill graphs, which count tokens, and for decode graphs, counting requests.
_PREFILL_KEYS = ("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens")
_DECODE_KEYS = ("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests")


def default_capture_sizes(largest: int) -> list[int]:
    return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)) if size <= largest]


def largest_capture_size(command: Command) -> int | None:
    """In tokens. None where the command leaves it to vLLM."""
    graphs, request_tokens = command.mapping("compilation-config"), 1 + (draft_tokens(command) or 0)
    sizes = [size for key in (_SHARED_LIST, _SHARED_MAXIMUM, *_PREFILL_KEYS) for size in integers(graphs.get(key))]
    sizes += [request_tokens * size for key in _DECODE_KEYS for size in integers(graphs.get(key))]
    return max(sizes + [size for flag in SIZE_FLAGS for size in integers(command.values(flag))], default=None)


def cap_capture_sizes(command: Command, graphs: dict[str, Any], cap: int) -> Iterator[tuple[str, Value]]:
    """Edit the spelling that the user chose, since vLLM refuses a mixture. Yields the changes outside `graphs`."""

    def kept(sizes: object) -> list[int]:
        return sorted({size for size in integers(sizes) if size < cap} | {cap})

    split = any(graphs.get(key) is not None for key in (*_PREFILL_KEYS, *_DECODE_KEYS))
    shared = [key for key in (_SHARED_LIST, _SHARED_MAXIMUM) if graphs.get(key) is not None]
    flags = [flag for flag in SIZE_FLAGS if command.given(flag)]
    for flag in flags:
        values = command.values(flag)
        is_list = flag == "cudagraph-capture-sizes" or len(values) > 1
        yield flag, [str(size) for size in kept(values)] if is_list else str(cap)
    for key in shared:
        graphs[key] = kept(graphs[key]) if key == _SHARED_LIST else cap
    if flags or shared:
        return
    if split or command.release.has(Feature.SPLIT_CAPTURE_SIZES):
        requests = max(1, cap // (1 + (draft_tokens(command) or 0)))  # Each brings its draft tokens into the graph.
        for (list_key, maximum_key), most in ((_PREFILL_KEYS, cap), (_DECODE_KEYS, requests)):
            graphs[maximum_key] = limit = min([most, *integers(graphs.get(maximum_key))])
            if graphs.get(list_key):
                graphs[list_key] = [size for size in integers(graphs[list_key]) if size <= limit] or [limit]
    elif command.release.has(Feature.MAX_CAPTURE_SIZE):
        graphs[_SHARED_MAXIMUM] = cap
    else:
        graphs[_SHARED_LIST] = default_capture_sizes(cap)
