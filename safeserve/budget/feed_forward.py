"""The kinds of feed-forward block: each function gives one layer's matrices."""

from dataclasses import replace

from safeserve.budget.attention import hidden_size, layer_count, searched_block
from safeserve.budget.config import Config
from safeserve.budget.parts import Block, Kind, Matrix
from safeserve.units import round_up


def _mlp(name: str, hidden: int, width: int, gated: bool = True, experts: int = 0) -> Block:
    up = Matrix(f"{name}.up_proj", hidden, width, experts=experts)
    down = Matrix(f"{name}.down_proj", width, hidden, splits_inputs=True, experts=experts)
    return Block((replace(up, name=f"{name}.gate_proj"), up, down) if gated else (up, down))


def _dense_width(text: Config) -> int:
    stated = text.number("intermediate_size_mlp", "block_ff_dim", "decoder_ffn_dim", "ffn_dim", "n_inner")
    text.ignore("intermediate_size")  # Where another key gives the width, this one is the experts' or repeats it.
    return stated or text.needed("intermediate_size", guess=4 * hidden_size(text))


def _expert_count(text: Config) -> int:
    return text.number("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def active_experts(text: Config) -> int:
    keys = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
    return text.number(*keys, default=2)


def _mixture(text: Config, gated: bool = True) -> Block:
    """Routed experts, which may work in a latent space that is narrower than the model, beside any shared ones."""
    hidden, experts = hidden_size(text), _expert_count(text)
    width = text.number("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    latent = text.number("moe_latent_size", "routed_expert_hidden_size")
    stated = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
    shared = text.number(*stated, default=width * text.number("n_shared_experts", "num_shared_experts"))
    copied = (
        Matrix("mlp.gate", hidden, experts, most_ranks=1, quantizable=False),
        Matrix("mlp.fc1_latent_proj", hidden, latent, most_ranks=1),
        Matrix("mlp.fc2_latent_proj", latent, hidden, most_ranks=1),
    )
    routed = _mlp("mlp.experts", latent or hidden, width, gated, experts) if experts else Block()
    return Block(copied) + routed + _mlp("mlp.shared_experts", hidden, shared, gated)


def _is_sparse(text: Config, index: int) -> bool:
    dense_first = text.number("first_k_dense_replace", "num_dense_layers")
    period = text.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    listed = text.entries("mlp_layer_types", "moe_layer_freq")
    if "moe_layers" in text.values:
        return index in text.entries("moe_layers")
    if index < len(listed):
        return listed[index] in ("sparse", 1)
    periodic = (index + 1) % period == 0 and index % text.number("moe_layer_freq", default=1) == 0
    return index >= dense_first and periodic and index not in text.entries("mlp_only_layers")


def dense(text: Config, kind: Kind, index: int) -> Block:
    return _mlp("mlp", hidden_size(text), _dense_width(text))


def ungated(text: Config, kind: Kind, index: int) -> Block:
    return _mlp("mlp", hidden_size(text), _dense_width(text), gated=False)


def nothing(text: Config, kind: Kind, index: int) -> Block:
    text.ignore("intermediate_size")  # Mamba's configs repeat the width of the state under this name.
    return Block()


def experts(text: Config, kind: Kind, index: int) -> Block:
    text.ignore("intermediate_size")  # Configs state it even when no layer is dense.
    return _mixture(text) if _is_sparse(text, index) and _expert_count(text) else dense(text, kind, index)


def granite(text: Config, kind: Kind, index: int) -> Block:
    """Granite 4's dense models are mixtures that have only the shared expert."""
    return _mixture(text)


def llama4(text: Config, kind: Kind, index: int) -> Block:
    shared = _mlp("mlp.shared_experts", hidden_size(text), text.number("intermediate_size"))
    return experts(text, kind, index) + (shared if _is_sparse(text, index) else Block())


def nemotron(text: Config, kind: Kind, index: int) -> Block:
    """A layer is only one of attention, Mamba, an MLP or experts."""
    blocks = {Kind.MLP: ungated(text, kind, index), Kind.EXPERTS: _mixture(text, gated=False)}
    return blocks.get(kind, Block())


def searched(text: Config, kind: Kind, index: int) -> Block:
    hidden, own = hidden_size(text), searched_block(text, index, "ffn")
    text.ignore("intermediate_size")  # Each layer has its own.
    width = own.number("intermediate_size", default=round_up(int(2 * own.factor("ffn_mult") * hidden / 3), 256))
    return Block() if own.get("no_op") else _mlp("mlp", hidden, width)


def lfm2(text: Config, kind: Kind, index: int) -> Block:
    width, multiple = _dense_width(text), text.number("block_multiple_of", default=256)
    if text.get("block_auto_adjust_ff_dim"):
        width = round_up(int(text.factor("block_ffn_dim_multiplier") * (2 * width // 3)), multiple)
    return _mlp("mlp", hidden_size(text), width)


def gemma4(text: Config, kind: Kind, index: int) -> Block:
    """Experts come beside the MLP, not instead of it. The small models have an embedding for each layer."""
    hidden, own = hidden_size(text), text.number("hidden_size_per_layer_input")
    shares_cache = index >= layer_count(text) - text.number("num_kv_shared_layers")
    block = _mlp("mlp", hidden, _dense_width(text) * (2 if text.get("use_double_wide_mlp") and shares_cache else 1))
    per_layer = (
        Matrix("embed_tokens_per_layer", own, text.number("vocab_size_per_layer_input"), quantizable=False),
        Matrix("per_layer_projection", 3 * own, hidden, most_ranks=1),
    )
    return block + Block(per_layer) + (_mixture(text) if text.get("enable_moe_block") else Block())
