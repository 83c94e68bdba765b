"""A section of a `config.json`. It tolerates any value, and remembers which keys were read."""

import re
from collections.abc import Mapping
from typing import Any

# No dimension of a model is larger, and products of a few such numbers still fit a float.
_LARGEST_DIMENSION = 2**32

# A key with one of these words in its name may bear on memory...
_BEARS_ON_MEMORY = re.compile(
    r"layer|head|kv|key_value|window|expert|moe|rank|size|dim|width|attn|attention|cache|compress|spars|index|gram"
    r"|embed|conv|state|mamba|ssm|shar|block|latent|mlp|ffn|quant|encoder|recurr|loop|memory|modal"
    r"|(audio|speech|sound|talker|dsa)_config"
)
# ...unless it is one of these, which hold scalars, biases, norms, routing rules or settings for training.
_HARMLESS = re.compile(
    r"bias|drop|_eps|epsilon|norm|theta|_act$|activation|init|loss|soft_?cap|scal(e|ing|ar)|multiplier|temperature"
    r"|token_i(d|ndex)|time_step|reranker|interleave$|implementation|checkpointing|overlap$|_dtype$|output_(attentions|hidden_states)$"
    r"|^(tie_word_embeddings|ignore_index|use_cache|use_mamba_kernels|max_window_layers|ep_size|(mamba_)?chunk_size|position_embedding_type|conv_dim"
    r"|block_dim|block_use_swiglu|qk_head_dim|type_vocab_size|no_rope_layers?(_interval)?|num_expert_group"
    r"|index_topk|index_share_for_mtp_iteration|num_hash_layers|attn_res_block_size|attn_type_list|rotary_dim"
    r"|mlp_intermediate_size|mtp_transformer_layers|local_attention|global_attn_every_n_layers|tf_legacy_loss"
    r"|use_weighted_layer_sum|median_filter_width|classifier_proj_size|layer_switch|order_of_interleaved_layers"
    r"|use_embedding_sharing|_sliding_window_pattern|dspark_.*|sparse_pred.*|spatial_merge_size)$"
)


class Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._read: set[str] = set()
        self.guessed: set[str] = set()

    def get(self, *keys: str) -> Any:
        """The first value that is set, among keys that mean the same."""
        self._read.update(keys)
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def ignore(self, *keys: str) -> None:
        """Count these keys as understood: they change no size."""
        self._read.update(keys)

    def number(self, *keys: str, default: int = 0) -> int:
        """The first value that can be a dimension. Any other stays unread, so that it is reported."""
        usable = [key for key in keys if _is_dimension(self.values.get(key))]
        return int(self.get(*usable)) if usable else default

    def needed(self, *keys: str, guess: int) -> int:
        """A dimension that the family's config class would fill in with a value that is not known here."""
        if not (value := self.number(*keys)):
            self.guessed.add(keys[0])
        return value or guess

    def factor(self, key: str) -> float:
        value = self.get(key)
        return value if isinstance(value, int | float) and 0 < value < _LARGEST_DIMENSION else 1

    def entries(self, *keys: str) -> list[Any]:
        """A list, or the letters of a pattern."""
        value = self.get(*keys)
        return list(value) if isinstance(value, list | str) else []

    def section(self, *keys: str) -> "Config":
        value = self.get(*keys)
        return Config(value if isinstance(value, dict) else {})

    def not_understood(self) -> list[str]:
        """The keys that are set and may bear on memory, but were never read."""
        unread = [str(key) for key, value in self.values.items() if value and key not in self._read]
        return [key for key in unread if _BEARS_ON_MEMORY.search(key) and not _HARMLESS.search(key)]


def _is_dimension(value: object) -> bool:
    return isinstance(value, int | float) and 1 <= value < _LARGEST_DIMENSION
