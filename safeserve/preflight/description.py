"""From a model's files and the command's flags to the model that vLLM will build."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safeserve.budget.checkpoint import corrected, correction, weights_from_tensors
from safeserve.budget.config import Config
from safeserve.budget.lengths import ROPE_KEYS
from safeserve.budget.setup import Model, Setup
from safeserve.budget.shape import MOST_LAYERS, Shape, read_shape
from safeserve.budget.support import online_format
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import draft_model, wants_pooling
from safeserve.engine.values import speculation
from safeserve.preflight.model_files import ModelFiles, find_model

# The names in Mistral's params.json, at its top level or under `moe`.
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "expert_hidden_dim": "moe_intermediate_size",
    "route_every_n": "moe_layer_freq",
    "vision_encoder": "vision_config",
    "quantization": "quantization_config",
}
_MISTRAL_DEFAULT_LENGTH = 128_000
_NESTED_CONFIGS = ("text_config", "vision_config")
_WRAPPER_KEYS = {*_NESTED_CONFIGS, "architectures", "quantization_config"}


def _from_mistral_params(params: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """The length falls back to that in `config.json`, as in vLLM."""
    stated = Config(params)
    experts = stated.section("moe").values
    config = {_MISTRAL_KEYS.get(key, key): value for key, value in {**params, **experts}.items() if key != "moe"}
    config["model_type"] = "deepseek_v3" if "kv_lora_rank" in params else "mixtral" if experts else "mistral"
    fallback = Config(Config(usual).section("text_config").values or usual).number("max_position_embeddings")
    config.setdefault("max_position_embeddings", fallback or _MISTRAL_DEFAULT_LENGTH)
    if stated.section("quantization").get("qformat_weight") == "fp8_e4m3":
        config["quantization_config"] = {"quant_method": "fp8"}
    windows = config.setdefault("sliding_window", None)
    if isinstance(windows, list):  # A pattern that repeats; null is a global layer.
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        config["layer_types"] = kinds * (min(stated.number("n_layers"), MOST_LAYERS) // max(1, len(kinds)))
        config["sliding_window"] = next(filter(None, windows), None)
    return config


def _stored_config(files: ModelFiles) -> dict[str, Any]:
    config = dict(files.documents.get("config.json", {}))
    if "params.json" in files.documents:
        config = _from_mistral_params(files.documents["params.json"], config)
    if not config.get("quantization_config") and "hf_quant_config.json" in files.documents:
        config["quantization_config"] = files.documents["hf_quant_config.json"]
    if length := files.documents.get("sentence_bert_config.json", {}).get("max_seq_length"):
        config["max_seq_length"] = length
    return config


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override reaches into a nested config but replaces any other mapping."""
    replaces_rope = any(key in overrides for key in ROPE_KEYS)
    result = {key: value for key, value in config.items() if not (replaces_rope and key in ROPE_KEYS)}
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict) and key in _NESTED_CONFIGS
        result[key] = _overridden(config[key], value) if nested else value
    return result


def _measured(shape: Shape, stored: Shape | None, files: ModelFiles) -> Model:
    """`shape` with the sizes of the checkpoint, which `stored` describes. They differ if flags change the model."""
    checkpoint = files.checkpoint
    if not (stored and checkpoint.total_bytes):
        return Model(shape)
    if checkpoint.tensors and stored.weights == shape.weights:
        return Model(shape, weights_from_tensors(shape, checkpoint.tensors))
    return Model(shape, corrected(shape.weights, correction(stored, checkpoint.total_bytes)))


def _guessing(shape: Shape, reason: str) -> Shape:
    return replace(shape, unmodelled=(*shape.unmodelled, reason))


def describe_model(files: ModelFiles, command: Command, environ: Mapping[str, str], *, use_hub: bool) -> Model | None:
    config, overrides = _stored_config(files), command.mapping("hf-overrides")
    if command.given("rope-scaling"):
        overrides["rope_scaling"] = command.mapping("rope-scaling")
    method = None if config.get("quantization_config") else command.text("quantization")
    if online_format(Setup(command.release), method):  # It is a setting then, which the budget follows.
        method = None
    if method:
        overrides["quantization_config"] = {"quant_method": method}
    pooling = wants_pooling(command) or ("modules.json" in files.documents and command.text("runner") != "generate")
    stored = read_shape(config, pooling=pooling)
    shape = read_shape(_overridden(config, overrides), pooling=pooling) if overrides else stored
    if not shape:
        return None
    if method:
        shape = _guessing(shape, f"{method} quantization at load time")
    if "text_config" in config and (outer := sorted(map(str, overrides.keys() - _WRAPPER_KEYS))):
        shape = _guessing(shape, f"whether an override of {outer[0]} reaches the text model")
    if files.unchecked:
        shape = _guessing(shape, f"what {files.unchecked[0]} may hold, since the hub gave no answer for it")
    if not (name := draft_model(command)):
        return _measured(shape, stored, files)
    draft_files = find_model(name, command, environ, revision=speculation(command).get("revision"), use_hub=use_hub)
    draft = read_shape(_stored_config(draft_files))
    model = _measured(_guessing(shape, "what a draft model shares with its target"), stored, files)
    return replace(model, draft=_measured(draft, draft, draft_files)) if draft else model
