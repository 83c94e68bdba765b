"""Each change in words: flag, old value, new value, and what it costs."""

from dataclasses import replace

from safeserve.engine.knobs import ALLOCATOR_VARIABLE, AUTO, FLAGS, Knobs
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.types import Change
from safeserve.units import size

FP8_TRADE_OFF = "halves the cache's size; may lose accuracy, and is slower below about 7k tokens"
_COSTS = {
    "max_model_len": "requests longer than {new} tokens are rejected",
    "max_num_seqs": "at most {new} requests run at once; more wait",
    "max_num_batched_tokens": "long prompts are read in smaller steps, so their first token comes later",
    "max_capture_size": "batches of more than {new} tokens run without a CUDA graph, a little slower",
    "graph_mode": "decoding is a little slower",
    "eager": "no compilation or CUDA graphs: decoding is slower, most of all for small batches",
    "kv_cache_dtype": FP8_TRADE_OFF,
    "cpu_offload_gb": "{new} GiB of weights cross PCIe on every step, which is much slower",
    "tensor_parallel": "uses {new} GPUs for each replica",
    "text_only": "images, video and audio are rejected",
    "media_limit": "a prompt may hold at most {new} of each kind of media",
    "expandable_segments": "costs nothing noticeable",
}
_NAMES = {
    "max_capture_size": "--compilation-config largest capture size",
    "graph_mode": "--compilation-config cudagraph_mode",
    "expandable_segments": f"{ALLOCATOR_VARIABLE} expandable_segments",
}


def _value(beliefs: Beliefs, knobs: Knobs, knob: str) -> float | str | None:
    limits = beliefs.setup.limits(knobs)
    defaults = {
        "utilization": limits.utilization,
        "max_model_len": limits.length,
        "max_num_seqs": limits.seqs,
        "max_num_batched_tokens": limits.batched_tokens,
        "max_capture_size": limits.capture_size,
    }
    value: float | str | None = getattr(knobs, knob)
    return defaults.get(knob) if value is None else "auto" if value == AUTO else value


def _shown(value: float | str | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else str(value)


def _cache_cost(beliefs: Beliefs, before: Knobs, knob: str, after: Knobs) -> str:
    alone = replace(before, **{knob: getattr(after, knob)})
    old, new = beliefs.cache(before), beliefs.cache(alone)
    if knob == "utilization" and before.kv_cache_bytes:
        return "costs nothing, since the cache's size is pinned"
    if old is None or new is None or beliefs.setup.sizing(before) != beliefs.setup.sizing(alone):
        if knob == "kv_cache_bytes":
            return "fixes the size of the KV cache"
        old, new = beliefs.allowance(before), beliefs.allowance(alone)
    elif 0 < new < old:
        return f"costs about {1 - new / old:.0%} of the KV cache ({size(old - new)})"
    return f"{size(new - old)} more cache and less headroom" if new > old else f"costs {size(old - new)} of KV cache"


def describe(beliefs: Beliefs, before: Knobs, after: Knobs) -> tuple[Change, ...]:
    changes = []
    for knob in before.differences(after):
        old, new = _value(beliefs, before, knob), _value(beliefs, after, knob)
        if old == new:
            continue
        if knob in ("utilization", "kv_cache_bytes"):
            cost = _cache_cost(beliefs, before, knob, after)
        elif new == "auto":
            cost = "vLLM keeps the longest context that fits, and rejects longer requests"
        elif new in (None, False) or (knob.startswith("max_") and isinstance(old, int) and int(new or 0) > old):
            cost = "taken back"
        else:
            cost = _COSTS[knob].format(new=f"{new:,}" if isinstance(new, int) else new)
        changes.append(Change(knob, _NAMES.get(knob) or f"--{FLAGS[knob][0]}", _shown(old), _shown(new), cost))
    return tuple(changes)
