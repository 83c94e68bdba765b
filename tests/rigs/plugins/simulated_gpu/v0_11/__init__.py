"""vLLM 0.11: the KV cache is sized from a profile run alone, and one call both runs the model and samples."""

import sys

import torch
from transformers import PreTrainedTokenizerBase

from ..card import CAPABILITY, CARD

LIBRARIES = ["_C", "_moe_C"]


def prepare():
    torch.cuda.get_device_capability = lambda device=None: CAPABILITY  # FlashAttention asks when it is imported.
    # When it counts fewer cards than ranks, this release starts Ray, which listens beyond loopback.
    torch.cuda._device_count_nvml = lambda: CARD.spec.count
    sys.modules["ray"] = None
    # It sets no upper bound on transformers, and reads a property that version 5 has dropped.
    PreTrainedTokenizerBase.all_special_tokens_extended = PreTrainedTokenizerBase.all_special_tokens
