"""The user's flags, recovered from the line in which vLLM prints its arguments.

vLLM prints parsed values, not what was typed. A `--compilation-config` comes out with every field of its class: as JSON
with numbers for its enums up to 0.11, and later as a Python dict with their reprs.
"""

import ast
import json
import re
from dataclasses import replace
from typing import Any

from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Diagnosis, LogFact
from safeserve.engine.command import Command, spell
from safeserve.engine.fixed_flags import FixedFlags, read_fixed_flags
from safeserve.engine.flags import resolve
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings, read_settings
from safeserve.errors import UsageError

# Older releases print every argument, and these defaults would pass for typed values.
_OLD_DEFAULTS = {"gpu_memory_utilization": 0.9, "cpu_offload_gb": 0, "max_seq_len_to_capture": 8192}
# Fields that vLLM fills in itself, at any depth of the compilation config. Some of them it refuses as input.
_INTERNAL_FIELDS = """local_cache_dir max_capture_size bs_to_padded_graph_size static_all_moe_layers traced_files
    static_forward_context enabled_custom_ops disabled_custom_ops compilation_time encoder_compilation_time
    enable_auto_functionalized_v2 combo_kernels benchmark_combo_kernel size_asserts alignment_asserts scalar_asserts
    post_grad_custom_post_pass"""
# The compilation config's defaults. Those that are not here are empty, zero or false.
_FIELD_DEFAULTS = {
    "level": None,
    "mode": None,
    "backend": "inductor",
    "use_inductor": True,
    "use_cudagraph": True,
    "compile_cache_save_format": "binary",
    "cudagraph_specialize_lora": True,
    "cudagraph_decoder_replay": True,
    "decoder_replay_trim_threshold": 768,
    "encoder_cudagraph_max_token_budget": 5120,
    "use_breakable_cudagraph": None,
    "max_cudagraph_capture_size": None,
    "max_prefill_cudagraph_capture_tokens": None,
    "max_decode_cudagraph_capture_requests": None,
    "type": "backed",
}
_GRAPH_MODES = {
    "0": "NONE",
    "1": "PIECEWISE",
    "2": "FULL",
    "[2, 0]": "FULL_DECODE_ONLY",
    "[2, 1]": "FULL_AND_PIECEWISE",
}
# With no version in the log, remedies use only what releases old and new both accept.
_UNSTATED_RELEASE = Release(None, (0, 15, 1))
_JSON_WORDS = {"true": True, "false": False}
# A quoted string, which is left alone, or a repr such as `<CUDAGraphMode.NONE: 0>`, which is not Python.
_STRING_OR_REPR = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|<(?:[\w.]+: ([^<>]*)|[^<>]*)>""")


def _value(node: ast.expr | None) -> Any:
    """None for the repr of an object, which does not show how it was typed."""
    if isinstance(node, ast.Dict):
        return {str(_value(key)): _value(inner) for key, inner in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        items = [_value(inner) for inner in node.elts]
        return None if None in items else items
    if isinstance(node, ast.Name):
        return _JSON_WORDS.get(node.id)
    try:
        value = ast.literal_eval(node) if node else None
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, str | int | float) else None


def _typed_fields(config: dict[str, Any], false_is_default: bool = True) -> dict[str, Any]:
    typed = {}
    for key, value in config.items():
        if key == "cudagraph_mode":
            value = _GRAPH_MODES.get(str(value), value)
        elif isinstance(value, dict):  # vLLM leaves out the defaults of the passes and of Inductor itself.
            value = _typed_fields(value, key not in ("pass_config", "inductor_compile_config")) or None
        is_default = value == _FIELD_DEFAULTS[key] if key in _FIELD_DEFAULTS else false_is_default and not value
        if not (is_default or value in (None, "") or key in _INTERNAL_FIELDS.split()):
            typed[key] = value
    return typed


def _logged_values(arguments: str) -> dict[str, Any]:
    try:
        tree = ast.parse(_STRING_OR_REPR.sub(lambda match: match[1] or match[2] or "None", arguments), mode="eval").body
        if not isinstance(tree, ast.Call):
            return values if isinstance(values := _value(tree), dict) else {}
        values = {word.arg: _value(word.value) for word in tree.keywords if word.arg}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return {key: value for key, value in values.items() if value and _OLD_DEFAULTS.get(key) != value}


def logged_words(arguments: str, release: Release) -> list[str]:
    values = _logged_values(arguments)
    model = values.pop("model_tag", None) or values.get("model")
    if isinstance(graphs := values.get("compilation_config"), dict):
        values["compilation_config"] = _typed_fields(graphs)
    words = [str(model)] if model else []
    for key, value in values.items():
        flag = resolve(f"--{key}", release)
        if not flag or flag.name != key.replace("_", "-") or value in (None, {}, []) or key in ("model", "config"):
            continue
        if isinstance(value, list) and flag.most_values != 1:
            words += spell(flag.name, [str(item) for item in value])
        elif value is not False or resolve(f"--no-{flag.name}", release):
            words += spell(flag.name, value if isinstance(value, bool | dict | str) else json.dumps(value))
    return words


def logged_settings(reader: LogReader, found: Diagnosis) -> tuple[Command, VllmSettings, FixedFlags]:
    """What vLLM was started with, as far as the log shows."""
    release = Release.parse(reader.version)
    if not release.version and LogFact.EXTENSIBLE not in found.signs:
        release = _UNSTATED_RELEASE
    command = Command.parse(logged_words(reader.arguments or "", release), release)
    try:
        settings, options = read_settings(command, {}), read_fixed_flags(command, {})
    except UsageError:
        command, settings, options = Command.parse([], release), VllmSettings(), FixedFlags()
    if reader.arguments is None:  # The figures of a fragment show some of the settings.
        figures = found.figures
        seqs = figures.get("max_num_seqs") or figures.get("dummy_requests")
        utilization = figures.get("utilization", 0)
        settings = VllmSettings(utilization if 0 < utilization < 1 else None, max_num_seqs=int(seqs) if seqs else None)
    settings = replace(
        settings, expandable_segments=LogFact.SEGMENTS_FAILED in found.signs
    )  # No log shows the variables.
    return command, settings, options
