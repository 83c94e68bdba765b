"""What a checkpoint adds to its config: the real size of each part of the weights."""

import re
from collections.abc import Iterator, Mapping

from safeserve.budget.parts import ANY_RANKS, Component, Share, Weights, add_up, size_of
from safeserve.budget.shape import Shape

_ALWAYS_STORED = (Component.EMBEDDING, Component.HEAD, Component.LAYERS, Component.EXPERTS, Component.VISION)
_NEVER_STORED = (Component.COMPUTED, Component.LORA, Component.EXPERT_LORA)
# The first that matches a tensor's name decides.
_PARTS = {
    Component.VISION: re.compile(r"vis(ion|ual)|(multi_modal|mm)_projector|patch_merger"),
    Component.DRAFT: re.compile(r"(^|\.)mtp[._]"),
    Component.EMBEDDING: re.compile(r"(embed_tokens|(^|[._])embeddings?|(^|\.)embed|wte)\.weight$"),
    Component.HEAD: re.compile(r"(^|\.)lm_head\.|^(output|head)\.weight$"),
    Component.EXPERTS: re.compile(r"\.experts\.|block_sparse_moe\.(in|out)put_linear"),
}
_LAYER_NUMBER = re.compile(r"layers\.(\d{1,9})\.")
_ON_EVERY_RANK = re.compile(
    r"norm|\.(gate|router)\.|_a_proj|\.(wq_a|wkv|indexer|compressor)\.|latent_proj|routed_expert_"
)
_SPLIT_BY_KV_HEAD = re.compile(r"\.(k_proj|v_proj|wk|wv)\.")
# vLLM computes these, or has no use for them.
_SKIPPED = re.compile(r"rotary_emb\.|\.attn\.(masked_)?bias$|position_ids$")


def _tensor_shares(shape: Shape, tensors: Mapping[str, int]) -> Iterator[Share]:
    has_head = size_of(shape.weights, Component.HEAD) > 0
    for name, size in tensors.items():
        part = next((part for part, pattern in _PARTS.items() if pattern.search(name)), Component.LAYERS)
        number = _LAYER_NUMBER.search(name)
        if number and int(number[1]) >= shape.layers and part is not Component.VISION and not shape.audio:
            if part is Component.EMBEDDING or "shared_head.head" in name:
                continue  # A draft layer uses the model's own.
            part = Component.DRAFT
        if not _SKIPPED.search(name) and (part is not Component.HEAD or has_head):
            split = shape.kv_heads if _SPLIT_BY_KV_HEAD.search(name) else ANY_RANKS
            yield Share(part, 1 if _ON_EVERY_RANK.search(name) else split, size)


def weights_from_tensors(shape: Shape, tensors: Mapping[str, int]) -> Weights:
    """From each tensor's name and its bytes once loaded."""
    return add_up([*_tensor_shares(shape, tensors), *(share for share in shape.weights if share.part in _NEVER_STORED)])


def correction(shape: Shape, total_bytes: int) -> float:
    """The factor that brings the weights that a config implies to the size of its checkpoint."""
    implied = size_of(shape.weights, *_ALWAYS_STORED)
    ratio = total_bytes / implied
    # vLLM loads float32 in 16 bits. Some configs do not say that their checkpoint is float32, and some say so wrongly.
    if not shape.weight_bits and (1.9 < ratio < 2.1 or (shape.stored_in_float32 and ratio > 1.5)):
        total_bytes //= 2
    # The checkpoint may or may not hold a copy of a tied embedding, and draft layers.
    copy = 0 if size_of(shape.weights, Component.HEAD) else size_of(shape.weights, Component.EMBEDDING)
    draft = size_of(shape.weights, Component.DRAFT)
    loaded = min(
        (total_bytes - extra for extra in (0, copy, draft, copy + draft)), key=lambda size: abs(size - implied)
    )
    return loaded / implied


def corrected(weights: Weights, factor: float) -> Weights:
    return tuple(
        share if share.part in _NEVER_STORED else share._replace(size_bytes=share.size_bytes * factor)
        for share in weights
    )
