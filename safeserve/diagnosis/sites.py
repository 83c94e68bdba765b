"""Where vLLM runs out of memory, and what each such allocation grows with.

The stage says when memory ran out. The site says which setting would make that allocation smaller, which is what a
remedy needs. A row matches by the innermost frames of the traceback, or by the step of the start that failed. The
first row that matches counts, so steps that contain everything else, such as graph capture, come before the kernels.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from safeserve.diagnosis.stages import Diagnosis, FailureDetail, LogFact, Stage
from safeserve.units import GIB, MIB

# FlashInfer's workspace, unless a large batch needs more. Nothing else has this size, so it needs no frames.
WORKSPACE_BYTES = 394 * MIB
# Prompt logprobs are computed for 1,024 tokens at a time, which takes at most this much with the largest vocabularies.
_MOST_LOGPROB_CHUNK_BYTES = GIB
# Each prompt token keeps this many logprobs before they outweigh the rest of its step.
_MANY_LOGPROBS = 1000
# While serving, a smaller request in an ordinary layer is only the last straw: it does not show what filled the GPU.
_LAST_STRAW_BYTES = 256 * MIB


class ScalesWith(str, Enum):
    """What an allocation grows with. The values are for messages."""

    NOTHING = "nothing"
    WEIGHTS = "the weights"
    TOKENS = "--max-num-batched-tokens"
    SEQUENCES = "--max-num-seqs"
    CONTEXT = "--max-model-len"
    GRAPHS = "--max-cudagraph-capture-size, through the number of graphs"
    LARGEST_GRAPH = "--max-cudagraph-capture-size"
    TRIAL_BLOCKS = "--max-num-seqs, through the requests in the largest graph"
    COMPILING = "compiling, which --enforce-eager turns off"
    MEDIA = "--limit-mm-per-prompt and the size of images and videos"
    ADAPTERS = "--max-loras"
    DRAFT_MODEL = "the draft model of --speculative-config"

    @property
    def flag(self) -> str | None:
        return named[0] if (named := re.search(r"--[\w-]+", self.value)) else None


@dataclass(frozen=True)
class Site:
    what: str  # comes before "did not fit"
    scales_with: tuple[ScalesWith, ...] = ()  # the likeliest first
    frames: str = ""  # names of functions and files, separated by spaces
    steps: tuple[FailureDetail | Stage, ...] = ()
    refused_by: str = ""  # the flag that would turn away a request which needs too much here
    is_unbounded: bool = False  # while serving it grows with the request, whatever the limits on a step


_TOKENS, _SEQUENCES = (ScalesWith.TOKENS,), (ScalesWith.SEQUENCES,)
SITES = {
    "trainer": Site("the trainer that shares the GPU with vLLM", steps=(FailureDetail.TRAINER,)),
    "wake": Site("the weights and the KV cache that waking takes back", steps=(FailureDetail.WAKE,)),
    "lora": Site("the LoRA adapters", (ScalesWith.ADAPTERS,), steps=(FailureDetail.LORA,)),
    "draft": Site("speculative decoding", (ScalesWith.DRAFT_MODEL,), steps=(FailureDetail.DRAFT,)),
    "weights": Site("the weights", (ScalesWith.WEIGHTS,), steps=(Stage.WEIGHTS,)),
    "cache": Site("the KV cache", steps=(Stage.KV_ALLOC,)),
    "trial": Site(
        "the trial KV cache with which vLLM measures its graphs",
        (ScalesWith.TRIAL_BLOCKS, ScalesWith.LARGEST_GRAPH),
        steps=(FailureDetail.CUDAGRAPH_PROFILING,),
    ),
    "workspace": Site("FlashInfer's workspace", frames="_get_workspace_buffer"),
    "merging": Site("the prompt with an image's embeddings merged in", frames="_merge_multimodal_embeddings"),
    "encoder": Site(
        "the media encoder",
        (ScalesWith.MEDIA,),
        "vit_attn_wrappers.py embed_multimodal get_multimodal_embeddings _process_image_input _process_video_input",
        (FailureDetail.ENCODER,),
        refused_by="--limit-mm-per-prompt",
    ),
    "capture": Site("CUDA graphs", (ScalesWith.LARGEST_GRAPH, ScalesWith.GRAPHS), steps=(Stage.GRAPH_CAPTURE,)),
    "prompt logprobs": Site(
        "the prompt logprobs of 1,024 tokens", frames="prompt_logprob.py compute_prompt_logprobs_with_chunking"
    ),
    "whole prompt logprobs": Site("the prompt logprobs of a whole step", _TOKENS, "_get_prompt_logprobs_dict"),
    "decode indexer": Site(
        "sparse attention's scores for decoding",
        (ScalesWith.SEQUENCES, ScalesWith.CONTEXT),
        "fp8_paged_mqa_logits fp8_fp4_paged_mqa_logits",
    ),
    "prefill indexer": Site("sparse attention's scores for prompts", _TOKENS, "fp8_mqa_logits fp8_fp4_mqa_logits"),
    "latent context": Site("a chunk of MLA's expanded context", frames="_compute_prefill_context"),
    "dequantized context": Site(
        "the unpacked copy of a request's quantized cache", (ScalesWith.CONTEXT,), "_continuation_prefill"
    ),
    "linear attention": Site(
        "linear attention",
        _TOKENS,
        "chunk_gated_delta_rule chunk_gated_delta_rule_fwd chunk_gated_delta_rule_fwd_h chunk_delta_h.py chunk_fwd_o "
        "chunk_o.py wy_fast.py chunk_kda mamba_chunk_scan_combined_varlen",
    ),
    "experts": Site(
        "the experts' scratch space",
        _TOKENS,
        "matmul_ogs fused_experts cutlass_fused_moe fused_marlin_moe fused_moe.py modular_kernel.py",
    ),
    "layer buffers": Site(
        "a layer's buffers",
        _TOKENS,
        # The last is how PyTorch words the failure of an allocation inside one of vLLM's own kernels.
        "mhc_post mhc_pre _fused_qnorm_rope_kv_insert flash_mla_with_kvcache flash_mla_sparse_fwd "
        "torch_call_dispatcher",
    ),
    "sampler": Site(
        "the sampler's logits",
        _SEQUENCES,
        "apply_top_k_top_p top_k_mask_logits topk_topp_sampler.py rejection_sampler.py rejection_sample sampler.py "
        "penalties.py _dummy_sampler_run logits_sort",
        (FailureDetail.SAMPLER,),
    ),
    "lm head": Site("the LM head's logits", _SEQUENCES, "_get_logits _apply_head compute_logits logits_processor.py"),
    "compile": Site(
        "the compiler's trial runs", (ScalesWith.COMPILING, ScalesWith.TOKENS), steps=(FailureDetail.COMPILE,)
    ),
    "forward": Site(
        "a layer's activations", _TOKENS, "forward _model_forward", (FailureDetail.FORWARD, FailureDetail.AUTOTUNE)
    ),
}
_ALL_LOGPROBS = Site("all the logprobs of every prompt token", _TOKENS, refused_by="--max-logprobs", is_unbounded=True)
_LARGE_WORKSPACE = Site("FlashInfer's workspace", _TOKENS)
_VIDEO_ENCODER = Site("encoding the longest video that the context holds", (ScalesWith.CONTEXT, ScalesWith.MEDIA))
# Only attention over all the patches of an image, without a flash kernel, asks for several GPUs' worth at once.
_BEYOND_THE_CARD = Site(
    "a buffer larger than the GPU (as attention over a large image is)", (ScalesWith.MEDIA, *_TOKENS)
)
UNKNOWN_SITE, LAST_STRAW = Site("an allocation that the log does not place"), Site("a small buffer")

# A pasted fragment often keeps a call but not the line that names its file. `forward` alone is too common a word.
CALLS = [name for site in SITES.values() for name in site.frames.split() if "_" in name and "." not in name]
CALL = re.compile(rf"\b(?:{'|'.join(CALLS)})\b")


def site_in(frames: Collection[str]) -> str:
    """The name of the first site that has one of these frames, or nothing."""
    return next((name for name, site in SITES.items() if any(frame in frames for frame in site.frames.split())), "")


def site_of(found: Diagnosis) -> Site:
    """The row for this failure, corrected by the size that was asked for."""
    figures, steps = found.figures, {found.part, found.stage}
    tried, logprobs = figures.get("tried_bytes", 0), figures.get("max_logprobs", 0)
    rows = (name for name, site in SITES.items() if name == found.site or steps.intersection(site.steps))
    name = next(rows, "")
    if name in ("prompt logprobs", "whole prompt logprobs") and (logprobs == -1 or logprobs > _MANY_LOGPROBS):
        return _ALL_LOGPROBS
    if name == "prompt logprobs" and tried > _MOST_LOGPROB_CHUNK_BYTES:
        return _ALL_LOGPROBS
    if name == "workspace" and tried > WORKSPACE_BYTES:
        return _LARGE_WORKSPACE
    if name in ("", "forward") and tried == WORKSPACE_BYTES:
        return SITES["workspace"]
    if name == "encoder" and found.stage is Stage.PROFILE and LogFact.PROFILED_VIDEO in found.signs:
        return _VIDEO_ENCODER
    if not name and tried > figures.get("total_bytes", tried):
        return _BEYOND_THE_CARD
    if name == "forward" and found.stage is Stage.SERVING and 0 < tried < _LAST_STRAW_BYTES:
        return LAST_STRAW
    return SITES.get(name, UNKNOWN_SITE)
