"""The flags that vLLM has removed and that published commands still have, and what says the same today."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from safeserve.engine.command import Command, Value
from safeserve.engine.flags import is_missing, is_retired, likely_meant
from safeserve.engine.release import Feature
from safeserve.engine.values import first_integer, integers

_TASKS: dict[str, dict[str, Value]] = {
    "generate": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
    "reward": {"runner": "pooling"},
}
_SPECULATION_KEYS = {
    "speculative-model": "model",
    "num-speculative-tokens": "num_speculative_tokens",
    "ngram-prompt-lookup-max": "prompt_lookup_max",
    "ngram-prompt-lookup-min": "prompt_lookup_min",
    "speculative-draft-tensor-parallel-size": "draft_tensor_parallel_size",
}
_MEDIA_LIMIT, _ONLY_JSON_FROM = "limit-mm-per-prompt", (0, 11)


def has_old_media_limit(command: Command) -> bool:
    """As in `image=5,video=2`."""
    is_pairs = "{" not in (command.text(_MEDIA_LIMIT) or "{") and bool(command.mapping(_MEDIA_LIMIT))
    return is_pairs and command.release.number >= _ONLY_JSON_FROM


def _speculation(command: Command) -> dict[str, Any]:
    given = {key: text for flag, key in _SPECULATION_KEYS.items() if (text := command.text(flag))}
    config: dict[str, Any] = {key: text if key == "model" else first_integer(text) for key, text in given.items()}
    if config.get("model") == "[ngram]":
        config["method"] = config.pop("model").strip("[]")
    return config | command.mapping("speculative-config")


def _rope_overrides(command: Command, config: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces all the RoPE parameters, so it repeats those of the model's own that it keeps."""
    nested = config.get("text_config")
    text = nested if isinstance(nested, dict) else config
    own, scaling = text.get("rope_parameters") or text.get("rope_scaling"), command.mapping("rope-scaling")
    rope = {"rope_type": "default", **(own if isinstance(own, dict) else {}), **scaling}
    rope["rope_type"] = scaling.get("rope_type") or rope.pop("type", rope["rope_type"])
    rope |= {"rope_theta": text["rope_theta"]} if "rope_theta" in text else {}
    with suppress(ValueError):
        rope["rope_theta"] = float(command.text("rope-theta") or "")
    overrides: dict[str, Any] = {"rope_parameters": rope}
    if scaling and rope["rope_type"] == "yarn" and command.release.has(Feature.YARN_PRESCALED):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            original = rope.setdefault("original_max_position_embeddings", text["max_position_embeddings"])
            overrides["max_position_embeddings"] = int(float(original) * float(rope["factor"]))
    return {"text_config": overrides} if text is nested else overrides


def _in_place_of(name: str, command: Command, config: Mapping[str, Any]) -> Mapping[str, Value]:
    """Nothing, for a flag that has no successor."""
    values = command.values(name)
    match name:
        case "rope-scaling" | "rope-theta":
            return {"hf-overrides": _rope_overrides(command, config) | command.mapping("hf-overrides")}
        case _ if name in _SPECULATION_KEYS:
            return {"speculative-config": _speculation(command)}
        case "task":
            return _TASKS.get(command.text(name) or "", {})
        case "cuda-graph-sizes" if len(integers(list(values))) == 1:
            return {"max-cudagraph-capture-size": values[0]}
        case "cuda-graph-sizes":
            return {"cudagraph-capture-sizes": list(values)}
        case "disable-mm-preprocessor-cache":
            return {"mm-processor-cache-gb": "0"}
        case "override-pooler-config":
            return {"pooler-config": list(values)}
        case "guided-decoding-backend" if command.text(name) in ("xgrammar", "guidance", "outlines"):
            return {"structured-outputs-config": {"backend": values[0]} | command.mapping("structured-outputs-config")}
    near = None if is_retired(name) else likely_meant(name, command.release)
    return {near.removeprefix("--"): list(values)} if near else {}


def in_todays_spelling(command: Command, config: Mapping[str, Any]) -> tuple[Command, list[str]]:
    """With only flags that this release has, and each change in words. `config` is the model's."""
    names = dict.fromkeys(entry.name for entry in command.typed if entry.flag)
    successors = {name: _in_place_of(name, command, config) for name in names if is_missing(name, command.release)}
    flags = {flag: value for one in successors.values() for flag, value in one.items()}
    words = [
        f"{' and '.join(f'--{flag}' for flag in one) or 'no'}{' in place of' if one else ''} --{name}"
        for name, one in successors.items()
    ]
    if has_old_media_limit(command):
        flags[_MEDIA_LIMIT] = command.mapping(_MEDIA_LIMIT)
        words.append(f"--{_MEDIA_LIMIT} as JSON")
    return command.without(successors).changed(flags), words
