"""A hybrid with the dimensions of Qwen3.5-27B: three gated delta net layers to each layer of full attention."""

import json
from pathlib import Path

from .models import decoder

LAYERS = 64
CONFIG = decoder(
    "Qwen3_5", LAYERS, 5120, 17408, 24, 4, 256, 248320, 262144,
    model_type="qwen3_5_text",
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (LAYERS // 4),
    attn_output_gate=True,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16, linear_key_head_dim=128,
    linear_num_value_heads=48, linear_value_head_dim=128,
    mamba_ssm_dtype="float32",
    rope_parameters={"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25},
)  # fmt: skip


def write_hybrid(parent):
    folder = Path(parent) / "qwen3.5-27b"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder
