"""The stand-in's command line: the flags that the ledger and the server read. It lets the others by."""

import argparse
import json
import re

from .ledger import Flags


def number(text):
    if text in ("auto", "-1"):
        return -1
    scale = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}.get(text[-1])
    return int(float(text[:-1]) * scale) if scale else int(text)


def with_config(words):
    if "--config" not in words:
        return words
    import yaml

    at, loaded = words.index("--config"), []
    with open(words[at + 1]) as file:
        for key, value in yaml.safe_load(file).items():
            values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            loaded += [] if value is False else [f"--{key}"] + ([] if value is True else [str(v) for v in values])
    rest = words[:at] + words[at + 2 :]
    model = rest[:1] if rest and not rest[0].startswith("-") else []
    return model + loaded + rest[len(model) :]


def parse(words, world):
    parser = argparse.ArgumentParser("vllm serve", allow_abbrev=False)
    for flag in (
        "model",
        "host",
        "uds",
        "ssl-keyfile",
        "ssl-certfile",
        "kv-cache-dtype",
        "runner",
        "revision",
        "quantization",
    ):
        parser.add_argument(f"--{flag}")
    for flag in (
        "max-model-len",
        "max-num-seqs",
        "max-num-batched-tokens",
        "max-num-scheduled-tokens",
        "max-num-active-seqs",
        "kv-cache-memory-bytes",
        "port",
        "max-loras",
        "max-lora-rank",
    ):
        parser.add_argument(f"--{flag}", type=number)
    for flag in ("gpu-memory-utilization", "cpu-offload-gb", "shutdown-timeout"):
        parser.add_argument(f"--{flag}", type=float)
    for flag in (
        "enforce-eager",
        "headless",
        "grpc",
        "no-enable-extensible-kv-cache",
        "enable-lora",
        "language-model-only",
        "disable-log-stats",
    ):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in ("api-key", "served-model-name"):
        parser.add_argument(f"--{flag}", nargs="+")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.add_argument("--compilation-config", "-cc", type=json.loads, default={})
    parser.add_argument("--speculative-config", type=json.loads, default={})
    words = [re.sub(r"^--[^=.]*", lambda match: match[0].replace("_", "-"), word) for word in with_config(words)]
    model = words.pop(0) if words and not words[0].startswith("-") else None
    args = parser.parse_known_args(words)[0]
    args.model = model or args.model
    for flag in world.behaviour.get("rejects", ()):
        if flag in words:
            parser.error(f"unrecognized arguments: {flag}")
    if args.max_model_len == -1 and not world.since(15):
        parser.error("argument --max-model-len: invalid value: 'auto'")
    return args


def flags_of(args):
    graphs = args.compilation_config
    largest = graphs.get("max_prefill_cudagraph_capture_tokens") or graphs.get("max_cudagraph_capture_size")
    return Flags(
        utilization=args.gpu_memory_utilization,
        length=args.max_model_len,
        seqs=args.max_num_seqs,
        batched=args.max_num_batched_tokens,
        cache_bytes=args.kv_cache_memory_bytes,
        capture=largest or max(graphs.get("cudagraph_capture_sizes", [0])) or None,
        piecewise=graphs.get("cudagraph_mode") == "PIECEWISE",
        eager=args.enforce_eager,
        fp8=args.kv_cache_dtype == "fp8",
        quantization=args.quantization,
        tensor_parallel=args.tensor_parallel_size,
        offload_gib=args.cpu_offload_gb or 0,
        no_extensible=args.no_enable_extensible_kv_cache,
        text_only=args.language_model_only,
        lora_slots=(args.max_loras or 1) if args.enable_lora else 0,
        lora_rank=args.max_lora_rank or 16,
        drafts=(args.speculative_config or {}).get("num_speculative_tokens", 0),
        step_tokens=args.max_num_scheduled_tokens,
        step_seqs=args.max_num_active_seqs,
    )
