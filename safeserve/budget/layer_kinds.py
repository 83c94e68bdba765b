"""The ways in which a config says which kind each of its layers is."""

from safeserve.budget.config import Config
from safeserve.budget.parts import Kind

_NAMES = {
    Kind.FULL: ("full_attention", "attention", "*"),
    Kind.SLIDING: ("sliding_attention",),
    Kind.CHUNKED: ("chunked_attention",),
    Kind.STATE: ("linear_attention", "mamba", "conv", "M"),
    Kind.MLP: ("mlp", "-"),
    Kind.EXPERTS: ("moe", "E"),
}
_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names}
_LIST_KEYS = ("layer_types", "layers_block_type", "hybrid_override_pattern")


def named(text: Config, *keys: str) -> list[Kind]:
    return [_BY_NAME.get(str(name), Kind.FULL) for name in text.entries(*keys)]


def unknown_names(text: Config) -> list[str]:
    return [name for name in dict.fromkeys(map(str, text.entries(*_LIST_KEYS))) if name not in _BY_NAME]


def _periodic(count: int, period: int, others: Kind) -> list[Kind]:
    return [others if (index + 1) % period else Kind.FULL for index in range(count)]


def window(text: Config) -> int:
    """Qwen's configs state a window that is used only on request."""
    stated = text.number("sliding_window")
    return 0 if text.values.get("use_sliding_window") is False else stated


def usual(text: Config, count: int) -> list[Kind]:
    """A list of names, else every layer but each nth has a state or a window, else all are alike."""
    local = Kind.SLIDING if window(text) else Kind.FULL
    state_period, window_period = text.number("full_attention_interval"), text.number("sliding_window_pattern")
    attending = text.entries("full_attn_idxs", "attn_layer_indices")
    if listed := named(text, *_LIST_KEYS):
        return [local if kind is Kind.SLIDING else kind for kind in listed[:count]]
    if attending:
        return [Kind.FULL if index in attending else Kind.STATE for index in range(count)]
    if state_period:
        return _periodic(count, state_period, Kind.STATE)
    return _periodic(count, window_period, local) if window_period else [local] * count


def all_states(text: Config, count: int) -> list[Kind]:
    return [Kind.STATE] * count


def llama4(text: Config, count: int) -> list[Kind]:
    """Layers with rotary positions attend in chunks. The others see the whole context."""
    local = Kind.CHUNKED if text.number("attention_chunk_size") else Kind.FULL
    listed = [local if rotates else Kind.FULL for rotates in text.entries("no_rope_layers")[:count]]
    return listed or _periodic(count, text.number("no_rope_layer_interval", default=4), local)


def mimo(text: Config, count: int) -> list[Kind]:
    listed = [Kind.SLIDING if slides else Kind.FULL for slides in text.entries("hybrid_layer_pattern")[:count]]
    return listed or usual(text, count)


def kimi(text: Config, count: int) -> list[Kind]:
    linear = text.section("linear_attn_config").entries("kda_layers")
    return [Kind.STATE if number in linear else Kind.FULL for number in range(1, count + 1)]
