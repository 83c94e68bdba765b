"""A model's weights, caches and dimensions, worked out once from its `config.json`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from safeserve.budget import layer_kinds
from safeserve.budget.attention import head_counts, hidden_size, layer_count
from safeserve.budget.config import Config
from safeserve.budget.encoders import Encoder, vision_tower, whisper_encoder
from safeserve.budget.families import FAMILIES, Family, nearest_family
from safeserve.budget.feed_forward import active_experts
from safeserve.budget.lengths import Lengths, read_lengths
from safeserve.budget.parts import (
    ANY_RANKS,
    PLAIN_BYTES,
    Block,
    Cache,
    Component,
    Kind,
    Matrix,
    Share,
    State,
    Weights,
    add_up,
)
from safeserve.budget.quantization import PLAIN_BITS, Quantization
from safeserve.budget.states import mamba
from safeserve.units import ceil_div, round_up

MOST_LAYERS = 4096
_VOCABULARY_PADDING = 64
_GENERATES = "ForCausalLM|ForConditionalGeneration"
_POOLS = "(?<!LMHead)(?<!GLM)Model|ForMaskedLM|For(Sequence|Token)Classification|ForRewardModel"


@dataclass(frozen=True, eq=False)  # A shape is its own key in the caches that keep a search quick.
class Shape:
    model_type: str  # of the text model
    layers: int
    mixing_layers: int  # those with attention or a state
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    lengths: Lengths
    window: int | None
    caches: tuple[tuple[Cache, int], ...]  # each kind, and how many layers have it
    draft_caches: tuple[tuple[Cache, int], ...]
    shares: Weights  # with the bits that the config gives to each matrix by name
    mlp: int  # the widest dense feed-forward block
    experts: int  # in a layer
    active_experts: int
    expert_hidden: int
    expert_mlp: int
    latent_expansion: int  # what MLA expands one token of the cache to during prefill, over all heads
    indexed: bool  # whether attention is sparse
    vision: Encoder | None
    audio: Encoder | None
    pooling: bool
    stored_in_float32: bool
    quantization: str
    weight_bits: float | None  # the fewest, including scales, when the checkpoint is quantized
    scale_block: int  # how many weights of a row share a scale. No rank may get part of such a block
    fp8_cache: bool
    unmodelled: tuple[str, ...]

    @cached_property
    def least_weights(self) -> Weights:
        """If every matrix that can be quantized had the fewest bits."""
        return add_up(share.with_bits(self.weight_bits or PLAIN_BITS) for share in self.shares)

    @cached_property
    def weights(self) -> Weights:
        """If no matrix was found by name to have the fewest bits, all are taken to have them."""
        found = any(share.bits == self.weight_bits for share in self.shares)
        return self.shares if found else self.least_weights

    def undivided_heads(self, ranks: int) -> str | None:
        """Those for which vLLM rejects this tensor-parallel size. Each KV head may be copied to several ranks."""
        if self.heads % ranks:
            return f"{self.heads} attention heads"
        return f"{self.kv_heads} KV heads" if self.kv_heads % ranks and ranks % self.kv_heads else None

    def splits_over(self, ranks: int) -> bool:
        """Whether this tensor-parallel size is sure to divide the model. vLLM pads some that it does not."""
        widths = [ceil_div(width, self.scale_block) for width in (self.mlp, self.expert_mlp)]
        states = [cache.channels for cache, _ in self.caches if isinstance(cache, State)]
        sizes = (round_up(self.vocab, _VOCABULARY_PADDING), *widths, *states)
        return not (self.undivided_heads(ranks) or any(size % ranks for size in sizes))


def _layer(family: Family, text: Config, kind: Kind, index: int) -> Block:
    block = Block()
    if kind in (Kind.FULL, Kind.SLIDING, Kind.CHUNKED):
        block += family.attention(text, kind, index)
    if kind is Kind.STATE or family.state_beside_attention:
        block += (family.state or mamba)(text)
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") is True:
        block = replace(block, caches=())
    return block + family.feed_forward(text, kind, index)


def _draft_layers(family: Family, text: Config, first: int) -> list[Block]:
    """Multi-token prediction: attention over the whole context, behind a matrix that joins two hidden states."""
    hidden = hidden_size(text)
    count = min(MOST_LAYERS, text.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"))
    kinds = layer_kinds.named(text, "mtp_layers_block_type", "mtp_hybrid_override_pattern") or [Kind.FULL] * count
    join = Block((Matrix("eh_proj", 2 * hidden, hidden, most_ranks=1, quantizable=False),))
    layers = [_layer(family, text, kind, first + at) for at, kind in enumerate(kinds[:MOST_LAYERS])]
    return [join + layers[0], *layers[1:]] if count else []


def _matrix_shares(matrix: Matrix, bits: float, draft: bool) -> Iterator[Share]:
    copies = matrix.experts or 1
    size = copies * matrix.inputs * matrix.outputs * (bits if matrix.quantizable else PLAIN_BITS) / 8
    part = Component.DRAFT if draft else Component.EXPERTS if matrix.experts else Component.LAYERS
    yield Share(part, matrix.most_ranks, size, bits if matrix.quantizable else 0)
    if matrix.name.endswith("kv_b_proj") and bits < PLAIN_BITS and not draft:  # MLA decodes with a 16-bit copy.
        yield Share(Component.COMPUTED, ANY_RANKS, matrix.inputs * matrix.outputs * PLAIN_BYTES)
    if size and matrix.quantizable and not draft:
        # A LoRA slot is a thin matrix for each side, and only the side that the ranks divide is divided.
        divided, whole = (matrix.inputs, matrix.outputs) if matrix.splits_inputs else (matrix.outputs, matrix.inputs)
        part = Component.EXPERT_LORA if matrix.experts else Component.LORA
        yield Share(part, matrix.most_ranks, copies * divided * PLAIN_BYTES)
        yield Share(part, 1, copies * whole * PLAIN_BYTES)


def _layer_shares(family: Family, layers: list[Block], count: int, quantization: Quantization) -> Iterator[Share]:
    for index, layer in enumerate(layers):
        draft = index >= count
        for matrix in layer.matrices:
            name = matrix.name
            for usual, own in family.renames.items():
                name = name.replace(usual, own)
            bits = PLAIN_BITS if draft and quantization.ignores_draft else quantization.bits(f"layers.{index}.{name}")
            yield from _matrix_shares(matrix, bits, draft)


def _rotary_bytes(text: Config, kinds: list[Kind], layers: list[Block], lengths: Lengths) -> int:
    """Layers of one kind share a table. Sliding layers do not stretch theirs."""
    if text.get("position_embedding_type") == "nope":
        return 0
    widths = {kind is Kind.SLIDING: layer.rotary for kind, layer in zip(kinds, layers, strict=True) if layer.rotary}
    return PLAIN_BYTES * (widths.get(True, 0) * (lengths.limit or 0) + widths.get(False, 0) * lengths.positions)


def _plain_name(name: object) -> str:
    return re.sub(r"[_-]|text$", "", str(name).lower())


def _model_type(text: Config) -> str:
    return str(text.get("model_type") or "unnamed").removesuffix("_text")


def _identify(config: Config, inner: Config) -> tuple[Family, list[str]]:
    """vLLM picks its class by `architectures`, so that and any wrapper must belong to the `model_type`'s family."""
    model_type = _model_type(inner)
    if not (family := FAMILIES.get(model_type)):
        return nearest_family(inner), [f"the {model_type} architecture"]
    known = {_plain_name(name) for name in (model_type, *family.aliases)}
    names = [str(name) for name in (config.get("model_type"), *config.entries("architectures"))]
    strangers = [name for name in names if _plain_name(re.sub(f"({_GENERATES}|{_POOLS})$", "", name)) not in known]
    return family, [f"the {name} architecture" for name in strangers[:1]]


def _counted_caches(layers: list[Block]) -> tuple[tuple[Cache, int], ...]:
    return tuple(Counter(cache for layer in layers for cache in layer.caches).items())


def read_shape(values: Mapping[str, Any], *, pooling: bool = False) -> Shape | None:
    """None when the config does not describe a transformer in terms that are understood here."""
    config = Config(values)
    inner = config.section("text_config", "llm_config", "language_config")
    family, unmodelled = _identify(config, inner if inner.values else config)
    text = Config({**family.defaults, **(inner.values or values)})
    config = config if inner.values else text
    count, hidden, (heads, kv_heads) = layer_count(text), hidden_size(text), head_counts(text)
    if not (0 < count <= MOST_LAYERS and hidden >= heads):
        return None

    kinds = family.kinds(text, count)
    layers = [_layer(family, text, kind, index) for index, kind in enumerate(kinds)]
    drafts = _draft_layers(family, text, len(layers))
    matrices = dict.fromkeys(matrix for layer in layers for matrix in layer.matrices)
    expert = next((matrix for matrix in matrices if matrix.experts and not matrix.splits_inputs), Matrix("", 0, 0))
    stated = config.section("quantization_config", "compression_config")
    nested = text.section("quantization_config")
    quantization = Quantization(stated if stated.values else nested, text)
    lengths, vision = read_lengths(text), vision_tower(config, text)
    audio = whisper_encoder(text) if family is FAMILIES["whisper"] else None
    vocab = text.number("vocab_size") or config.needed("vocab_size", guess=32000)
    tied = (config if "tie_word_embeddings" in config.values else text).get("tie_word_embeddings", "tie_embedding")
    pooling = pooling or any(re.search(f"({_POOLS})$", str(name)) for name in config.entries("architectures"))

    outside = [
        Share(Component.EMBEDDING, 1 if audio else ANY_RANKS, vocab * hidden * PLAIN_BYTES),
        Share(Component.HEAD, ANY_RANKS, 0 if tied or pooling else vocab * hidden * quantization.bits("lm_head") / 8),
        Share(Component.LAYERS, ANY_RANKS, audio.parameters * PLAIN_BYTES if audio else 0),
        Share(Component.VISION, ANY_RANKS, vision.parameters * PLAIN_BYTES if vision else 0),
        Share(Component.COMPUTED, 1, _rotary_bytes(text, kinds, layers, lengths)),
    ]

    return Shape(
        model_type=_model_type(text),
        layers=len(layers),
        mixing_layers=sum(kind not in (Kind.MLP, Kind.EXPERTS) for kind in kinds),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        vocab=vocab,
        lengths=lengths,
        window=layer_kinds.window(text) or None,
        caches=_counted_caches(layers),
        draft_caches=_counted_caches(drafts),
        shares=add_up([*outside, *_layer_shares(family, layers + drafts, len(layers), quantization)]),
        mlp=max((m.outputs for m in matrices if m.name.endswith("up_proj") and not m.experts), default=0),
        experts=expert.experts,
        active_experts=min(expert.experts, active_experts(text)),
        expert_hidden=expert.inputs,
        expert_mlp=expert.outputs,
        latent_expansion=max((m.outputs for m in matrices if m.name.endswith("kv_b_proj")), default=0),
        indexed=any("indexer" in matrix.name for matrix in matrices),
        vision=vision,
        audio=audio,
        pooling=pooling,
        stored_in_float32="float32" in (config.get("torch_dtype", "dtype"), text.get("torch_dtype", "dtype")),
        quantization=quantization.method,
        weight_bits=quantization.least_bits,
        scale_block=quantization.scale_block,
        fp8_cache=quantization.fp8_cache,
        # Last, when every key that is understood has been read.
        unmodelled=tuple((unmodelled or _not_understood(family, config, text, kinds)) + quantization.unmodelled),
    )


def _not_understood(family: Family, config: Config, text: Config, kinds: list[Kind]) -> list[str]:
    reasons = [f"{name} layers" for name in layer_kinds.unknown_names(text)]
    if len(kinds) != layer_count(text) or (Kind.STATE in kinds and not family.state):
        reasons.append("this list of layers")
    reasons += [f"a config without {key}" for key in sorted(text.guessed | config.guessed)]
    # A wrapper may repeat the keys of its text config.
    keys = text.not_understood() + [key for key in config.not_understood() if key not in text.values]
    return reasons + [f"the config key {key}" for key in keys]
