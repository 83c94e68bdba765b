"""The encoder in front of a multimodal model's decoder."""

from dataclasses import dataclass, replace

from safeserve.budget.attention import hidden_size
from safeserve.budget.config import Config

# What Llama 4's config class builds when a checkpoint describes no tower.
_DEFAULT_TOWERS = {
    "llama4": {"hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "image_size": 448},
}
_GATED_TOWERS = ("gemma4", "pixtral", "mistral3", "qwen2_5_vl")
# Model types whose processor in vLLM takes `max_pixels`. Others ignore it, and InternVL's raises an error.
_TAKE_MAX_PIXELS = ("qwen2_vl", "qwen2_5_", "qwen3_", "glm4v", "ernie4_5_moe_vl", "paddleocr_vl", "dots_ocr")
# These keep the full resolution in each of 14 frames, and two frames share their tokens.
_VIDEO_TOKENS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), 7 * 16384)


@dataclass(frozen=True)
class Encoder:
    hidden: int
    mlp_width: int  # summed over the block's two or three matrices
    parameters: int
    patches_per_token: int
    fixed_tokens: int | None  # for each item, when every item is scaled to one size
    takes_max_pixels: bool = False
    video_tokens: int = 0  # of the video that vLLM profiles it with, where that is longer than an image


def _encoder(hidden: int, width: int, layers: int, projector: int, patches: int, tokens: int | None) -> Encoder:
    return Encoder(hidden, width, layers * hidden * (4 * hidden + width) + projector, patches, tokens)


def vision_tower(config: Config, text: Config) -> Encoder | None:
    model_type = str(config.get("model_type"))
    tower = config.section("vision_config")
    tower = Config(tower.values or _DEFAULT_TOWERS.get(model_type, {}))
    if not tower.values:
        return None
    hidden = tower.number("embed_dim", "vt_hidden_size", "hidden_size", default=1024)
    width = tower.number("vt_intermediate_size", "intermediate_size", default=4 * hidden)
    width *= 3 if model_type in _GATED_TOWERS else 2
    layers = tower.number("depth", "vt_num_hidden_layers", "num_hidden_layers", default=24)
    merge = tower.number("spatial_merge_size") or config.number("spatial_merge_size")
    if merge := merge or len(tower.entries("merge_kernel_size")):
        merged, mergers = hidden * merge**2, 1 + len(tower.entries("deepstack_visual_indexes"))
        encoder = _encoder(hidden, width, layers, mergers * merged * (merged + hidden_size(text)), merge**2, None)
        video = _VIDEO_TOKENS.get(model_type, 0)
        return replace(encoder, takes_max_pixels=model_type.startswith(_TAKE_MAX_PIXELS), video_tokens=video)
    patches = max(1, tower.number("image_size", default=336) // tower.number("patch_size", default=14)) ** 2
    tokens = config.number("mm_tokens_per_image", "vision_soft_tokens_per_image", "image_seq_length", default=patches)
    patches_per_token = tower.number("pooling_kernel_size") ** 2 or max(1, patches // tokens)
    projector = hidden * (hidden_size(text) + 2 * tower.number("position_embedding_size"))
    return _encoder(hidden, width, layers, projector, patches_per_token, tokens)


def whisper_encoder(text: Config) -> Encoder:
    hidden, positions = hidden_size(text), text.number("max_source_positions", default=1)
    text.ignore("encoder_attention_heads", "is_encoder_decoder")
    convolutions = 3 * hidden * (hidden + text.number("num_mel_bins"))
    width, layers = 2 * text.number("encoder_ffn_dim"), text.number("encoder_layers")
    return _encoder(hidden, width, layers, convolutions + positions * hidden, 1, positions)
