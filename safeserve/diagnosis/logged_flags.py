"""The user's flags, recovered from the line in which vLLM prints its arguments."""

import ast
from typing import Any

from safeserve.engine.command import spell
from safeserve.engine.flags import resolve
from safeserve.engine.release import Release

# Older releases print every argument, and these defaults would pass for typed values.
_OLD_DEFAULTS = {"gpu_memory_utilization": 0.9, "cpu_offload_gb": 0, "max_seq_len_to_capture": 8192}


def _value(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None  # the repr of a config object


def _without_angle_brackets(text: str) -> str:
    """Replace reprs such as `<CUDAGraphMode.NONE: 0>`, which are not Python, by None."""
    head, *rest = text.split("<")
    return head + "".join(f"None{piece.partition('>')[2]}" if ">" in piece else f"<{piece}" for piece in rest)


def logged_words(arguments: str, release: Release) -> list[str]:
    try:
        tree = ast.parse(_without_angle_brackets(arguments), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    if isinstance(tree, ast.Dict):
        values = {str(_value(key)): _value(node) for key, node in zip(tree.keys, tree.values, strict=True) if key}
    elif isinstance(tree, ast.Call):
        values = {word.arg: _value(word.value) for word in tree.keywords if word.arg}
        values = {key: value for key, value in values.items() if value and _OLD_DEFAULTS.get(key) != value}
    else:
        return []
    model = values.pop("model_tag", None) or values.get("model")
    words = [str(model)] if model else []
    for key, value in values.items():
        flag = resolve(f"--{key}", release)
        if not flag or flag.name != key.replace("_", "-") or value is None or key in ("model", "config"):
            continue
        if isinstance(value, list):
            words += spell(flag.name, [str(item) for item in value])
        else:
            plain = isinstance(value, bool) or (isinstance(value, dict) and key == "limit_mm_per_prompt")
            words += spell(flag.name, value if plain else str(value))
    return words
