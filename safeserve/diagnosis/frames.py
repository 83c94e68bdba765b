"""The stage of an OOM that does not name its own: by the frames of its traceback, or by how far the start had come."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from safeserve.diagnosis.stages import FailureDetail, Phase, Stage


@dataclass(frozen=True)
class Frames:
    """A stage that a traceback shows when it has one name from each set."""

    stage: Stage
    part: FailureDetail
    needs: tuple[frozenset[str], ...]


def _frames(stage: Stage, part: FailureDetail, *needs: str) -> Frames:
    return Frames(stage, part, tuple(frozenset(names.split()) for names in needs))


_PROFILE = "profile_run determine_num_available_blocks profile_num_available_blocks"
_SAMPLER = "_dummy_sampler_run _dummy_pooler_run sampler.py topk_topp_sampler.py"
_ENCODER = "profile_encoder_cache embed_multimodal get_multimodal_embeddings _process_image_input _process_video_input"
_CAPTURE = "capture_model capture_end capture_begin _capture_cudagraphs"
_KERNEL_WARMUP = "kernel_warmup deep_gemm_warmup warmup_kernels run_kv_cache_sizing_warmup flashinfer_autotune"
_SERVING = """run_busy_loop _process_engine_step step_with_batch_queue run_engine_loop engine_step step_async
    output_handler sample_tokens _bookkeeping_sync _execute_mm_encoder create_chat_completion create_completion
    serving_chat.py serving_completion.py traffic"""
_LOAD = "load_model load_weights create_weights process_weights_after_loading initialize_model"
_AUTOTUNE = "flashinfer_autotune autotuner.py"
_REPACK = """process_weights_after_loading gptq_marlin_repack awq_marlin_repack gptq_marlin_moe_repack
    awq_marlin_moe_repack prepare_fp4_layer_for_marlin prepare_moe_fp4_layer_for_marlin prepare_fp8_layer_for_marlin"""
_DRAFTER = """speculator.py eagle.py llm_base_proposer.py draft_model.py medusa.py dflash.py load_eagle_model
    spec_decode_worker.py"""
_KV_OFFLOAD = "shared_offload_region.py offloading_connector.py simple_cpu_offload_connector.py"
# Stands for the innermost frame of a traceback when its source line pins memory.
PINNING_LINE = "pin_memory"
# Stands for any frame in a file of vLLM's own.
VLLM_FILE = "/vllm/"
_TRAINER = "training_step compute_loss backward _engine_run_backward optimizer.py optimizer_step update_policy"
# Tested from the top: an outer frame such as `execute_model` also appears under warm-up and capture.
FRAMES = [
    _frames(Stage.SERVING, FailureDetail.WAKE, "wake_up wake_up_async"),
    _frames(Stage.FREE_MEMORY, FailureDetail.CONTEXT, "init_device init_worker_distributed_environment"),
    # These two are inside `load_model`, but come after the model's own weights.
    _frames(
        Stage.WEIGHTS,
        FailureDetail.LORA,
        "load_lora_model create_lora_manager create_lora_weights _create_lora_modules",
    ),
    _frames(Stage.WEIGHTS, FailureDetail.REPACK, _REPACK),
    _frames(Stage.WEIGHTS, FailureDetail.NONE, _LOAD),
    _frames(
        Stage.GRAPH_CAPTURE,
        FailureDetail.CUDAGRAPH_PROFILING,
        "profile_cudagraph_memory _init_minimal_kv_cache_for_profiling",
    ),
    _frames(Stage.PROFILE, FailureDetail.ENCODER, _PROFILE, _ENCODER),
    _frames(Stage.PROFILE, FailureDetail.SAMPLER, _PROFILE, _SAMPLER),
    _frames(
        Stage.PROFILE,
        FailureDetail.COMPILE,
        _PROFILE,
        "compile_fx.py select_algorithm.py triton_heuristics.py InductorError",
    ),
    _frames(Stage.PROFILE, FailureDetail.FORWARD, _PROFILE),
    _frames(Stage.PROFILE, FailureDetail.SAMPLER, "determine_available_memory", _SAMPLER),
    _frames(Stage.PROFILE, FailureDetail.FORWARD, "determine_available_memory", "_dummy_run forward"),
    _frames(Stage.GRAPH_CAPTURE, FailureDetail.NONE, _CAPTURE),
    _frames(Stage.KV_ALLOC, FailureDetail.DRIVER, "extend_kv_cache"),
    # The new model runner warms up with real steps, whose sampling runs under `sample_tokens`.
    _frames(Stage.WARMUP, FailureDetail.SAMPLER, _KERNEL_WARMUP, f"{_SAMPLER} sample_tokens"),
    _frames(Stage.WARMUP, FailureDetail.FORWARD, _KERNEL_WARMUP),
    _frames(
        Stage.WARMUP, FailureDetail.SAMPLER, "compile_or_warm_up_model _warm_up_model", f"{_SAMPLER} sample_tokens"
    ),
    _frames(Stage.WARMUP, FailureDetail.FORWARD, "compile_or_warm_up_model _compile_or_warm_up_model _warm_up_model"),
    _frames(
        Stage.KV_ALLOC,
        FailureDetail.NONE,
        "initialize_kv_cache initialize_kv_cache_tensors _allocate_kv_cache _allocate_kv_cache_tensors "
        "allocate_kv_cache _init_cache_engine cache_engine.py",
    ),
    _frames(Stage.WARMUP, FailureDetail.SAMPLER, "_dummy_sampler_run _dummy_pooler_run"),
    _frames(Stage.SERVING, FailureDetail.FORWARD, "_get_prompt_logprobs_dict compute_prompt_logprobs"),
    _frames(Stage.SERVING, FailureDetail.ENCODER, _SERVING, _ENCODER),
    _frames(Stage.SERVING, FailureDetail.SAMPLER, _SERVING, _SAMPLER),
    _frames(Stage.SERVING, FailureDetail.FORWARD, _SERVING),
]
# Steps inside those above, which only some releases have. They are tested first.
INNER_FRAMES = [
    _frames(Stage.WEIGHTS, FailureDetail.DRAFT, _LOAD, _DRAFTER),
    _frames(Stage.PROFILE, FailureDetail.SAMPLER, "load_model", "sampler.py penalties.py rejection_sampler.py"),
    _frames(Stage.PROFILE, FailureDetail.AUTOTUNE, _PROFILE, _AUTOTUNE),
    _frames(Stage.WARMUP, FailureDetail.AUTOTUNE, "flashinfer_autotune"),
]
# For an OOM that PyTorch's GPU allocator did not raise: CUDA has the same error for host RAM that it cannot pin.
PINNING_FRAMES = [
    _frames(Stage.HOST_MEMORY, FailureDetail.SWAP, "allocate_cpu_cache"),
    _frames(Stage.HOST_MEMORY, FailureDetail.SWAP, "cache_engine.py", PINNING_LINE),
    _frames(
        Stage.HOST_MEMORY, FailureDetail.PINNED, "_maybe_offload_to_cpu maybe_offload_to_cpu _offload_to_cpu_internal"
    ),
    _frames(Stage.HOST_MEMORY, FailureDetail.SLEEP, "cumem.py", "sleep _create_cpu_backup"),
    _frames(Stage.HOST_MEMORY, FailureDetail.KV_OFFLOAD, _KV_OFFLOAD, "register_kv_caches __init__"),
    _frames(Stage.HOST_MEMORY, FailureDetail.BUFFERS, "buffer_utils.py", "init_device states.py"),
    _frames(Stage.HOST_MEMORY, FailureDetail.BUFFERS, "init_device", PINNING_LINE),
    _frames(Stage.HOST_MEMORY, FailureDetail.PINNED, _LOAD, PINNING_LINE),
]
# For a traceback that has no frame of vLLM's.
TRAINER_FRAMES = [_frames(Stage.UNKNOWN_OOM, FailureDetail.TRAINER, _TRAINER)]
# What an error of each stage turns out to be, where it has these frames.
NARROWER_FRAMES = {
    Stage.HOST_MEMORY: [
        _frames(Stage.HOST_MEMORY, FailureDetail.BUILD, "run_ninja _run_ninja_build"),
        _frames(Stage.HOST_MEMORY, FailureDetail.KV_OFFLOAD, _KV_OFFLOAD),
    ],
    Stage.SHM: [_frames(Stage.SHM, FailureDetail.KV_OFFLOAD, _KV_OFFLOAD)],
    # A full /dev/shm shows there only as "Bad address" or "No space left on device".
    Stage.NOT_MEMORY: [_frames(Stage.SHM, FailureDetail.KV_OFFLOAD, "shared_offload_region.py", "OSError")],
}
# Weaker signs, for a fragment of a log that has no timeline.
FAINT_FRAMES = [
    _frames(Stage.KV_ALLOC, FailureDetail.NONE, "initialize_from_config initialize_cache"),
    _frames(Stage.PROFILE, FailureDetail.SAMPLER, "penalties.py", "__init__"),
    _frames(
        Stage.SERVING,
        FailureDetail.NONE,
        "execute_model _run_engine EngineDeadError AsyncEngineDeadError MQEngineDeadError",
    ),
    _frames(
        Stage.WEIGHTS,
        FailureDetail.NONE,
        "make_layers get_model loader.py base_loader.py bitsandbytes_loader.py weight_utils.py _device.py",
    ),
    _frames(Stage.WARMUP, FailureDetail.AUTOTUNE, _AUTOTUNE),
]
# After capture the stage could be a second capture, the last warm-up or a first request, so it is left unknown.
STAGE_IN_PHASE = {
    Phase.STARTING: Stage.FREE_MEMORY,
    Phase.LOADING: Stage.WEIGHTS,
    Phase.PROFILING: Stage.PROFILE,
    Phase.PROFILED: Stage.KV_ALLOC,
    Phase.CAPTURING: Stage.GRAPH_CAPTURE,
    Phase.EXTENDING: Stage.KV_ALLOC,
    Phase.ENGINE_READY: Stage.SERVING,
    Phase.SERVING: Stage.SERVING,
}
# A fragment that lacks the innermost frames still shows, in its last line of source, which function was called.
_NAMES = {name for row in FRAMES + INNER_FRAMES for names in row.needs for name in names}
CALL = re.compile(rf"\b({'|'.join(sorted(name for name in _NAMES if '_' in name and '.' not in name))})\(")


def by_frames(table: Iterable[Frames], frames: dict[str, str]) -> tuple[Stage, FailureDetail, list[str]] | None:
    for row in table:
        found = [names & frames.keys() for names in row.needs]
        if all(found):
            return row.stage, row.part, [frames[min(names)] for names in found]
    return None
