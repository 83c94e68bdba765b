"""The kinds of layer that keep a state instead of tokens: each function gives one layer's matrices and state."""

from safeserve.budget.attention import hidden_size
from safeserve.budget.config import Config
from safeserve.budget.parts import Block, Matrix, State
from safeserve.engine.release import Feature


def mamba(text: Config) -> Block:
    hidden, size = hidden_size(text), text.number("ssm_state_size", "mamba_d_state", "state_size")
    heads = text.number("mamba_num_heads", "mamba_n_heads", "num_heads")
    expanded = text.number("mamba_d_ssm", default=hidden * text.number("mamba_expand", "expand", default=2))
    inner = heads * text.number("mamba_head_dim", "mamba_d_head", "head_dim") or expanded
    groups = text.number("n_groups", "mamba_n_groups", default=1)
    matrices = (
        Matrix("mamba.in_proj", hidden, 2 * inner + heads),
        Matrix("mamba.in_proj", hidden, 2 * groups * size, groups),
        Matrix("mamba.out_proj", inner, hidden, splits_inputs=True),
    )
    state = State(
        channels=inner,
        kernel=text.number("conv_kernel", "mamba_d_conv", default=4),
        recurrent=inner * size,
        checkpoint_from=Feature.MAMBA_CHECKPOINTS,
        groups=groups,
        group_channels=2 * size,
        float32=text.get("mamba_ssm_cache_dtype") == "float32",
    )
    return Block(matrices, (state,))


def delta_net(text: Config) -> Block:
    hidden, key_size = hidden_size(text), text.number("linear_key_head_dim")
    inner = text.number("linear_num_value_heads") * text.number("linear_value_head_dim")
    channels = inner + 2 * text.number("linear_num_key_heads") * key_size
    matrices = (
        Matrix("linear_attn.in_proj_qkv", hidden, channels),
        Matrix("linear_attn.in_proj_z", hidden, inner),
        Matrix("linear_attn.out_proj", inner, hidden, splits_inputs=True),
    )
    kernel, float32 = text.number("linear_conv_kernel_dim", default=4), text.get("mamba_ssm_dtype") == "float32"
    return Block(matrices, (State(channels, kernel, inner * key_size, Feature.DELTA_NET_CHECKPOINTS, float32=float32),))


def kimi_delta(text: Config) -> Block:
    hidden, linear = hidden_size(text), text.section("linear_attn_config")
    size = linear.number("head_dim")
    inner = linear.number("num_heads") * size
    matrices = (
        *(Matrix(f"self_attn.{name}_proj", hidden, inner) for name in "qkv"),
        Matrix("self_attn.g_proj", hidden if linear.get("use_full_rank_gate") else size, inner),
        Matrix("self_attn.f_a_proj", hidden, size, most_ranks=1),
        Matrix("self_attn.f_b_proj", size, inner),
        Matrix("self_attn.o_proj", inner, hidden, splits_inputs=True),
    )
    kernel = linear.number("short_conv_kernel_size", default=4)
    return Block(matrices, (State(3 * inner, kernel, inner * size, Feature.KIMI_CHECKPOINTS, float32=True),))


def short_convolution(text: Config) -> Block:
    hidden = hidden_size(text)
    matrices = (Matrix("conv.in_proj", hidden, 3 * hidden), Matrix("conv.out_proj", hidden, hidden, splits_inputs=True))
    return Block(matrices, (State(hidden, text.number("conv_L_cache", default=3), 0, Feature.CONVOLUTION_CHECKPOINTS),))
