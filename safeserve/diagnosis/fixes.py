"""What the user can do about a failure, in words. `remedies/cures.py` has the changes that safeserve makes itself."""

from safeserve.diagnosis.stages import FailureDetail

MORE_RAM = (
    "Use less host RAM: --mm-processor-cache-gb 0 for a multimodal model, MAX_JOBS=2 while kernels are built, "
    "--enforce-eager if it ran out while compiling, --safetensors-load-strategy lazy, and less --cpu-offload-gb or "
    "--kv-offloading-size. Where the GPU shares the host's memory, lower --gpu-memory-utilization; elsewhere, give the "
    "container or machine more RAM."
)
LESS_UNIFIED_MEMORY = (
    "The GPU and the host share this memory, so leave the host more of it: lower --gpu-memory-utilization or "
    "--kv-cache-memory-bytes. For a multimodal model, lower --limit-mm-per-prompt, max_pixels in "
    "--mm-processor-kwargs, and --mm-processor-cache-gb. Set MAX_JOBS=2 while kernels are built."
)
MORE_SHM = "Enlarge /dev/shm: `--shm-size 8g` or `--ipc=host` in Docker, a memory-backed emptyDir in Kubernetes."
ACCESS = "Check the model's name. If it is gated or private, accept its licence on the hub and set HF_TOKEN."
KERNEL = "A kernel failed. Memory settings will not help; try another attention backend or vLLM release."

BY_PART = {
    FailureDetail.BUILD: "Each compiler takes 3 to 8 GiB of RAM. Set MAX_JOBS=1, or install the flashinfer-jit-cache "
    "package, whose kernels are built already.",
    FailureDetail.RAY: "Ray's memory monitor ends workers when 95% of the node's RAM is in use. Before Ray starts, "
    "raise RAY_memory_usage_threshold or set RAY_memory_monitor_refresh_ms=0, and give `ray start` a small "
    "--object-store-memory. Where the GPU shares the host's memory, lower --gpu-memory-utilization.",
    FailureDetail.PINNED: "Offloaded weights are pinned in host RAM, and CUDA reports a lack of that as its own. "
    "Lower --cpu-offload-gb, or use a quantized checkpoint or more GPUs in its place.",
    FailureDetail.SWAP: "Lower --swap-space, which pins that many GiB of host RAM for each GPU.",
    FailureDetail.BUFFERS: "vLLM pins a table of sequences x context in host RAM, and CUDA reports a lack of that as "
    "its own. Lower --max-num-seqs or --max-model-len.",
    FailureDetail.SLEEP: "Sleep level 1 copies the weights to pinned host RAM. Use level 2, which discards them.",
    FailureDetail.KV_OFFLOAD: "Lower --kv-offloading-size (or cpu_bytes_to_use in --kv-transfer-config). It is the "
    "total over all ranks and is held in host RAM. From vLLM 0.27 it must also fit in /dev/shm: see Docker's "
    "--shm-size.",
    FailureDetail.WAKE: "Waking takes back all the memory that vLLM had, without measuring. Stop what took it "
    "meanwhile, wake with tags=weights before tags=kv_cache, or start with a lower --gpu-memory-utilization.",
    FailureDetail.TRAINER: "Lower the trainer's own batch size, or turn on its gradient checkpointing. To leave it "
    "more of the GPU, lower --gpu-memory-utilization, or let vLLM sleep during training steps (--enable-sleep-mode). "
    "vLLM's batch limits do not help, since what they free goes to its KV cache.",
    FailureDetail.REPACK: "The weights fitted, but repacking them for the quantized kernels needs a second copy of a "
    "layer. Free the GPU, raise --tensor-parallel-size, or choose kernels that do not repack (--moe-backend, "
    "--quantization). On one GPU that is not virtualized, expandable_segments in PYTORCH_CUDA_ALLOC_CONF may be "
    "enough.",
    FailureDetail.LORA: "The weights fitted, but the LoRA slots did not. They take --max-loras x --max-lora-rank, so "
    "set the rank to that of the largest adapter.",
    FailureDetail.DRAFT: "The weights fitted, but the draft model did not. Leave out --speculative-config, or use a "
    "smaller draft model or the ngram method, which loads none.",
    FailureDetail.WORKSPACE: "FlashInfer's workspace has a fixed size, and the batch outgrew it. Raise "
    "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE (vLLM 0.11.1 and later), lower --max-num-seqs or --max-num-batched-tokens, "
    "or use another attention backend.",
    FailureDetail.UVA: "The new model runner needs pinned memory, which is off under WSL2. Set "
    "VLLM_WSL2_ENABLE_PIN_MEMORY=1 (vLLM 0.24 and later) or VLLM_USE_V2_MODEL_RUNNER=0, or use vLLM 0.30 or later.",
    FailureDetail.ALL_REDUCE: "vLLM's own all-reduce failed. Leave expandable_segments off, or add "
    "--disable-custom-all-reduce, which is a little slower.",
    FailureDetail.WSL: "Under WSL2 this can come from expandable segments, or from a full GPU. Leave "
    "expandable_segments off, and lower --gpu-memory-utilization.",
    FailureDetail.BATCH: "Raise --max-num-batched-tokens to at least the size that the error names.",
}
