"""The kinds of attention: each function gives one layer's matrices and cache."""

from dataclasses import replace

from safeserve.budget.config import Config
from safeserve.budget.parts import Block, Kind, Matrix, Pages, Tokens
from safeserve.units import round_up

_KV_HEAD_KEYS = ("num_key_value_heads", "num_attention_groups", "num_kv_heads")
# An fp8 indexer key has one float32 scale for each 128 elements.
_SCALE_BYTES, _SCALE_ELEMENTS = 4, 128


def hidden_size(text: Config) -> int:
    return text.number("hidden_size", "n_embd", "d_model")


def layer_count(text: Config) -> int:
    listed = len(text.entries("layers_block_type"))
    return text.number("decoder_layers", "num_hidden_layers", "n_layer", "num_layers", default=listed)


def head_counts(text: Config) -> tuple[int, int]:
    """Query heads and KV heads."""
    heads = text.number("num_attention_heads", "decoder_attention_heads", "n_head", "num_heads", default=1)
    return heads, text.number(*_KV_HEAD_KEYS, default=1 if text.get("multi_query") else heads)


def _head_size(text: Config) -> int:
    return text.number("head_dim", "attention_head_dim", default=max(1, hidden_size(text) // head_counts(text)[0]))


def _multi_head(text: Config, kind: Kind, heads: int, kv_heads: int, key: int, value: int) -> Block:
    hidden = hidden_size(text)
    matrices = (
        Matrix("self_attn.q_proj", hidden, heads * key),
        Matrix("self_attn.o_proj", heads * value, hidden, splits_inputs=True),
        Matrix("self_attn.k_proj", hidden, kv_heads * key, kv_heads),
        Matrix("self_attn.v_proj", hidden, kv_heads * value, kv_heads),
    )
    window_key = "attention_chunk_size" if kind is Kind.CHUNKED else "sliding_window"
    window = 0 if kind is Kind.FULL else text.number(window_key)
    rotating = text.section("rope_parameters").factor("partial_rotary_factor")
    rotary = int(key * min(rotating, text.factor("partial_rotary_factor")))
    return Block(matrices, (Tokens(kind, key + value, kv_heads, window),), rotary)


def grouped(text: Config, kind: Kind, index: int) -> Block:
    size, (heads, kv_heads) = _head_size(text), head_counts(text)
    return _multi_head(text, kind, heads, text.needed(*_KV_HEAD_KEYS, guess=kv_heads), size, size)


def _ungrouped(text: Config) -> Block:
    size, heads = _head_size(text), head_counts(text)[0]
    return _multi_head(text, Kind.FULL, heads, heads, size, size)


def gated(text: Config, kind: Kind, index: int) -> Block:
    """Qwen's hybrids compute an output gate beside the query."""
    block = grouped(text, kind, index)
    query, *others = block.matrices
    copies = 1 if text.get("attn_output_gate") is False else 2
    return replace(block, matrices=(replace(query, outputs=copies * query.outputs), *others))


def gemma4(text: Config, kind: Kind, index: int) -> Block:
    """Global layers have larger heads, and the last layers may reuse the cache of earlier ones."""
    (heads, kv_heads), size = head_counts(text), _head_size(text)
    global_kv_heads = text.number("num_global_key_value_heads", default=kv_heads)
    if kind is Kind.FULL:
        size = text.number("global_head_dim", default=size)
        kv_heads = global_kv_heads if text.get("attention_k_eq_v") else kv_heads
    block = _multi_head(text, kind, heads, kv_heads, size, size)
    if index >= layer_count(text) - text.number("num_kv_shared_layers"):
        return Block(block.matrices[:2], rotary=block.rotary)
    return block


def searched(text: Config, kind: Kind, index: int) -> Block:
    """Nemotron's searched models give each layer its own KV heads, or no attention."""
    own, heads, size = searched_block(text, index, "attention"), head_counts(text)[0], _head_size(text)
    if not (group := own.number("n_heads_in_group")) or own.get("no_op"):
        return Block()
    return _multi_head(text, kind, heads, max(1, heads // group), size, size)


def searched_block(text: Config, index: int, name: str) -> Config:
    blocks = [block for block in text.entries("block_configs")[index : index + 1] if isinstance(block, dict)]
    return Config(blocks[0] if blocks else {}).section(name)


def mimo(text: Config, kind: Kind, index: int) -> Block:
    """Sliding layers have heads of their own, and values are smaller than keys."""
    prefix = "swa_" if kind is Kind.SLIDING else ""
    heads, kv_heads = (text.number(f"{prefix}num_{key}_heads", default=1) for key in ("attention", "key_value"))
    key = text.number(f"{prefix}head_dim", default=1)
    text.ignore("sliding_window_size", "attention_chunk_size", "attention_projection_layout")
    return _multi_head(text, kind, heads, kv_heads, key, text.number(f"{prefix}v_head_dim", default=key))


def bidirectional(text: Config, kind: Kind, index: int) -> Block:
    """An encoder sees a request once, and keeps nothing."""
    return Block(_ungrouped(text).matrices)


def with_cross_attention(text: Config, kind: Kind, index: int) -> Block:
    own, encoded = _ungrouped(text), text.number("max_source_positions")
    cross = Tokens(Kind.CROSS, 2 * _head_size(text), head_counts(text)[1], encoded)
    return Block(2 * own.matrices, (*own.caches, cross))


def latent(text: Config, kind: Kind, index: int) -> Block:
    """MLA keeps one vector for each token, which every rank holds whole."""
    hidden, heads = hidden_size(text), head_counts(text)[0]
    rank, query_rank = text.number("kv_lora_rank"), text.number("q_lora_rank")
    rotary, plain, value = (text.number(key) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
    text.ignore("head_dim")  # MLA ignores it.
    matrices = (
        Matrix("self_attn.q_a_proj", hidden, query_rank, most_ranks=1),
        Matrix(
            "self_attn.q_b_proj" if query_rank else "self_attn.q_proj", query_rank or hidden, heads * (plain + rotary)
        ),
        Matrix("self_attn.kv_a_proj_with_mqa", hidden, rank + rotary, most_ranks=1),
        Matrix("self_attn.kv_b_proj", rank, heads * (plain + value)),
        Matrix("self_attn.g_proj", hidden, heads * value if text.get("mla_use_output_gate") else 0),
        Matrix("self_attn.o_proj", heads * value, hidden, splits_inputs=True),
    )
    return Block(matrices, (Tokens(Kind.FULL, rank + rotary, latent=True),), 0 if text.get("mla_use_nope") else rotary)


def _has_indexer(text: Config, index: int) -> bool:
    """GLM-5 lets a layer reuse the tokens that an earlier layer's indexer chose."""
    listed = text.entries("indexer_types", "index_topk_pattern")
    period, offset = text.number("index_topk_freq", default=1), text.number("index_skip_topk_offset", default=2)
    if index >= layer_count(text):
        return True
    if index < len(listed):
        return listed[index] not in ("shared", "S")
    return max(index - offset + 1, 0) % period == 0


def _indexer(text: Config) -> tuple[tuple[Matrix, ...], int]:
    """Its matrices, and the bytes of one key."""
    hidden, heads, size = hidden_size(text), text.number("index_n_heads"), text.number("index_head_dim")
    matrices = (
        Matrix("self_attn.indexer.wq_b", text.number("q_lora_rank"), heads * size, most_ranks=1),
        Matrix("self_attn.indexer.wk", hidden, size + heads, most_ranks=1),
    )
    return matrices, size + size // _SCALE_ELEMENTS * _SCALE_BYTES


def sparse_latent(text: Config, kind: Kind, index: int) -> Block:
    """MLA over the tokens that an indexer picks. The indexer has a cache of its own."""
    block, rank = latent(text, kind, index), text.number("kv_lora_rank")
    packed = rank + rank // _SCALE_ELEMENTS * _SCALE_BYTES + 2 * block.rotary  # The rotary part stays in 16 bits.
    block = replace(block, caches=(Tokens(Kind.FULL, rank + block.rotary, latent=True, packed_fp8_bytes=packed),))
    matrices, key_bytes = _indexer(text)
    if not _has_indexer(text, index):
        return block
    return block + Block(matrices, (Tokens(Kind.FULL, 0, latent=True, fixed_bytes=key_bytes),))


# DeepSeek V4's sizes, which are constants in vLLM.
_V4_TOKEN_BYTES, _V4_PAGE_ALIGNMENT = 584, 576
_V4_BLOCK_TOKENS, _V4_WINDOW_BLOCK_TOKENS = 256, 64
_V4_INDEXED_RATIO = 4  # Layers that compress by this much have an indexer, and windows that overlap.


def _v4_pages(entries: int, entry_bytes: int, block_tokens: int, window: int = 0) -> Pages:
    return Pages(round_up(max(1, entries * entry_bytes), _V4_PAGE_ALIGNMENT), block_tokens, window)


def _compressor(hidden: int, ratio: int, size: int, entry_bytes: int) -> Block:
    """Keeps one entry for each `ratio` tokens, and float32 values and scores for the tokens not yet compressed."""
    overlap, block_tokens = (2, 4) if ratio == _V4_INDEXED_RATIO else (1, 8)
    width = 2 * overlap * size
    compressed = _v4_pages(_V4_BLOCK_TOKENS // ratio, entry_bytes, _V4_BLOCK_TOKENS)
    pending = _v4_pages(block_tokens, 4 * width, block_tokens, overlap * ratio)
    return Block(
        (Matrix("self_attn.compressor", hidden, width, most_ranks=1, quantizable=False),), (compressed, pending)
    )


def compressed(text: Config, kind: Kind, index: int) -> Block:
    """DeepSeek V4: a short window in every layer, and in most a compressed copy of the whole context."""
    hidden, size, query_rank = hidden_size(text), _head_size(text), text.number("q_lora_rank")
    width, groups, rank = head_counts(text)[0] * size, text.number("o_groups"), text.number("o_lora_rank")
    matrices = (
        Matrix("self_attn.wq_a", hidden, query_rank + size, most_ranks=1),
        Matrix("self_attn.wq_b", query_rank, width),
        Matrix("self_attn.wo_a", width, rank),
        Matrix("self_attn.wo_b", groups * rank, hidden, splits_inputs=True),
    )
    window = _v4_pages(_V4_WINDOW_BLOCK_TOKENS, _V4_TOKEN_BYTES, _V4_WINDOW_BLOCK_TOKENS, text.number("sliding_window"))
    block = Block(matrices, (window,), text.number("qk_rope_head_dim"))
    ratios = text.entries("compress_ratios")[: layer_count(text)]
    ratio = ratios[index] if index < len(ratios) else 0
    if isinstance(ratio, int) and 1 < ratio <= _V4_BLOCK_TOKENS:
        block += _compressor(hidden, ratio, size, _V4_TOKEN_BYTES)
    indexer, key_bytes = _indexer(text)
    if ratio == _V4_INDEXED_RATIO:
        block += Block(indexer) + _compressor(hidden, _V4_INDEXED_RATIO, text.number("index_head_dim"), key_bytes)
    return block
