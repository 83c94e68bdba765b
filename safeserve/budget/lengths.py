"""The longest context that a config allows, as vLLM derives it."""

from dataclasses import dataclass

from safeserve.budget.config import Config

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # two names for one setting
_LENGTH_KEYS = """max_position_embeddings n_positions max_seq_len seq_length max_target_positions max_sequence_length
    max_seq_length seq_len"""
_ALREADY_SCALED = ("llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling", "longrope", "su", "proportional")
_MROPE_POSITIONS = 4  # In Qwen2-VL a video's positions run past the context, so the table is this much longer.


@dataclass(frozen=True)
class Lengths:
    limit: int | None = None
    yarn_limit: int | None = None  # before vLLM 0.30, for models that use YaRN
    proportional_limit: int | None = None  # before vLLM 0.36, for models that use proportional RoPE
    default: int | None = None  # where vLLM defaults to less than the limit
    scaled: bool = False  # whether the limit rests on a RoPE factor, which releases read differently
    positions: int = 0  # the rows of the rotary table of global layers


def read_lengths(text: Config) -> Lengths:
    stated = [limit for key in _LENGTH_KEYS.split() if (limit := text.number(key))]
    length = text.number("model_max_length") or min(stated, default=0)
    rope = text.section(*ROPE_KEYS)
    if rope.get("full_attention"):
        rope = rope.section("full_attention")
    kind, factor = rope.get("rope_type", "type"), rope.factor("factor")
    stretched = length if kind in _ALREADY_SCALED else int(length * factor)
    yarn = int(rope.number("original_max_position_embeddings", default=length) * factor) if kind == "yarn" else None
    original = text.number("original_max_position_embeddings") if kind in ("longrope", "su") else None
    family = str(text.get("model_type"))
    return Lengths(
        limit=(length if "gemma3" in family else stretched) or None,
        yarn_limit=yarn or None,
        proportional_limit=int(length * factor) if kind == "proportional" else None,
        default=original or None,
        scaled=kind != "llama3" and factor != 1,
        positions=(yarn or stretched) * (_MROPE_POSITIONS if rope.get("mrope_section") and "qwen2" in family else 1),
    )
