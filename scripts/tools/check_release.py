"""Checks what safeserve believes of vLLM releases against the source in their wheels, which are never installed."""

import ast
import os
import re
import subprocess
import sys
import tempfile
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

from safeserve.diagnosis import patterns
from safeserve.diagnosis.frames import FRAMES
from safeserve.diagnosis.stages import Part
from safeserve.engine.command import Command
from safeserve.engine.knobs import AUTO, Knobs, flag_changes
from safeserve.engine.release import Feature, Release

USUAL = ("0.8.5", "0.11.0", "0.15.1", "0.21.0", "0.30.0", "0.35.0")
PLATFORMS = ["manylinux1_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 45))]
CHECKPOINTS = "num_prefill_checkpoint_blocks|checkpoint_alignment"
# Source text that is present exactly when the release has the feature: (files, pattern). `!` inverts it.
EVIDENCE = {
    Feature.FREE_MEMORY_CHECK: ("v1/worker/", "is less than desired|less than desired GPU memory"),
    Feature.GENERATION_CHECK: ("entrypoints/", "/health_generate"),
    Feature.HYBRID_CACHE: ("v1/core/", "uniform_page_size"),
    Feature.GRAPH_MODES: ("config", "FULL_DECODE_ONLY"),
    Feature.KV_CACHE_BYTES: ("engine/arg_utils", "--kv-cache-memory-bytes"),
    Feature.SIZES_FOLLOW_SEQS: ("config", r"max_num_seqs \* (decode_query_len \* )?2"),
    Feature.MAX_CAPTURE_SIZE: ("config", "max_cudagraph_capture_size"),
    Feature.OPTIMIZATION_LEVEL: ("engine/arg_utils", "--optimization-level"),
    Feature.PADDED_GROUPS: ("v1/core/", r"min_num_layers \* 1\.2?5"),
    Feature.LANGUAGE_MODEL_ONLY: ("engine/arg_utils", "--language-model-only"),
    Feature.TRITON_SAMPLER: ("v1/", "apply_top_k_top_p_triton"),
    Feature.WIDER_PADDING: ("v1/core/", r"min_num_layers \* 1\.5"),
    Feature.GRAPH_ESTIMATE: ("envs", "ESTIMATE_CUDAGRAPHS: bool = True"),
    Feature.AUTO_LENGTH: ("v1/engine/core_client", "max_model_len"),
    Feature.IN_FLIGHT_BATCHES: ("config", "max_in_flight_tokens"),
    Feature.EXCLUSIVE_PORT: ("entrypoints/", "reuse_port: bool"),
    Feature.LARGE_BATCH_DEFAULT: ("engine/arg_utils", r"160 \* GiB"),
    Feature.YARN_PRESCALED: ("config", '!== "yarn"'),
    Feature.EXTENSIBLE_CACHE: ("engine/arg_utils", "--enable-extensible-kv-cache"),
    Feature.SPLIT_CAPTURE_SIZES: ("config", "max_prefill_cudagraph_capture_tokens"),
    Feature.MISTRAL_FORMAT_FIRST: ("model_executor/model_loader/default", "list_filtered_repo_files"),
    Feature.EXPERT_WORKSPACE: ("v1/worker/", "class WorkspaceManager"),
    Feature.DECLARED_CACHE_DTYPE: ("utils/", "def resolve_kv_cache_dtype_string"),
    Feature.COMBO_KERNELS: ("config", "benchmark_combo_kernel"),
    Feature.CHUNKED_HYBRID_CACHE: ("envs", "CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE: bool = True"),
    Feature.STATE_BLOCK_CHECK: ("config", "exceeds available Mamba cache"),
    Feature.KIMI_CHECKPOINTS: ("models/kimi_k3/nvidia/kda", CHECKPOINTS),
    Feature.UNSPLIT_PROFILE: ("v1/worker/gpu_worker", r"(?s)allocator_max_split\([^\n]*\n.{0,150}profile_run"),
    Feature.MAMBA_CHECKPOINTS: ("model_executor/layers/mamba/mamba_mixer2", CHECKPOINTS),
    Feature.DELTA_NET_CHECKPOINTS: ("model_executor/layers/mamba/gdn/qwen", CHECKPOINTS),
    Feature.SAMPLING_PROFILE: ("v1/worker/gpu/model_runner", "for_sampler_warmup"),
    Feature.CONVOLUTION_CHECKPOINTS: ("model_executor/layers/mamba/short_conv", CHECKPOINTS),
    Feature.MEDIA_OPTIONS: ("engine/arg_utils", "--mm-processor-cache-gb"),
    Feature.LOAD_STRATEGY: ("engine/arg_utils", "--safetensors-load-strategy"),
    Feature.WORKSPACE_SIZE: ("envs", "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
    Feature.AUTOTUNE_SWITCH: ("engine/arg_utils", "--enable-flashinfer-autotune"),
    Feature.UNPINNED_OFFLOAD: ("envs", "VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY"),
    Feature.SCHEDULED_TOKENS: ("engine/arg_utils", '"--max-num-scheduled-tokens"'),
    Feature.ACTIVE_SEQS: ("engine/arg_utils", '"--max-num-active-seqs"'),
    Feature.GRPC_HEALTH: ("entrypoints/", "add_HealthServicer_to_server"),
    Feature.WSL_PINNED_MEMORY: ("envs", "VLLM_WSL2_ENABLE_PIN_MEMORY"),
}


def sources(version):
    """The wheel's Python files. Only they are kept, since a wheel is hundreds of megabytes."""
    kept = Path(os.environ["RIG_WHEELS"]) / f"{version}.zip"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            options = ["--no-deps", "--only-binary=:all:", *(f"--platform={name}" for name in PLATFORMS)]
            argv = [os.environ["RIG_PIP"], "download", "-qq", "-d", folder, *options, f"vllm=={version}"]
            if subprocess.run(argv).returncode:
                sys.exit(f"There is no wheel of vLLM {version} to download.")
            with zipfile.ZipFile(*Path(folder).glob("*.whl")) as wheel, zipfile.ZipFile(f"{folder}/py", "w") as out:
                for name in wheel.namelist():
                    if name.endswith(".py") and "/third_party/" not in name:
                        out.writestr(name, wheel.read(name))
            Path(folder, "py").replace(kept)
    with zipfile.ZipFile(kept) as archive:
        return {name.removeprefix("vllm/"): archive.read(name).decode() for name in archive.namelist()}


def strings_and_functions(files):
    texts, functions = [], set()
    warnings.simplefilter("ignore", SyntaxWarning)
    for source in files.values():
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:
            continue
        functions |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        texts += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return "\n".join(texts), functions


def applies(row, release):
    """A bound that names no patch release takes in all of them."""
    first, last = (tuple(map(int, re.findall(r"\d+", bound))) for bound in row.releases.partition("-")[::2])
    return bool(first) and first <= release.number and release.number[: len(last)] <= last


def emitted(release):
    """Every flag and compilation key that a remedy or a pinned profile can give this release."""
    knobs = Knobs(0.5, None, 4096, 8, 256, 8, None, True, "fp8", 1.0, 2, True, 1)
    knobs = replace(knobs, kv_cache_bytes=1 if release.has(Feature.KV_CACHE_BYTES) else None)
    knobs = replace(knobs, graph_mode="PIECEWISE" if release.has(Feature.GRAPH_MODES) else None)
    knobs = replace(knobs, max_model_len=AUTO) if release.has(Feature.AUTO_LENGTH) else knobs
    return flag_changes(Command.parse(["model"], release), Knobs(), knobs)


def problems(version):
    release, files = Release.parse(version), sources(version)
    text, functions = strings_and_functions(files)

    def source_of(prefix):
        return "\n".join(source for name, source in files.items() if name.startswith(prefix))

    tables = patterns.MARKERS + patterns.SIGNATURES + patterns.FIGURES + patterns.HINTS + patterns.DECLARATIONS
    rows = [row for row in tables if applies(row, release)]
    for row in rows:
        missing = [words for words in row.literals if len(words) > 3 and words not in text]
        yield f"no message holds {missing[0]!r}" if missing else None
    for frames in FRAMES:
        newer = frames.part in (Part.TRIAL, Part.DRIVER) or (
            "kernel_warmup" in frames.needs[0] and release.number < (0, 11)
        )
        if not newer and frames.part not in (Part.COMPILE, Part.PINNED):  # Those frames are PyTorch's.
            unknown = [names for names in frames.needs if not names & functions]
            yield f"no function is one of {sorted(unknown[0])}" if unknown else None
    arguments, config, flags = source_of("engine/arg_utils"), source_of("config"), emitted(release)
    for flag in flags:
        yield None if re.search(f"[\"']--{flag}[\"']", arguments) else f"there is no --{flag}"
    for key in flags["compilation-config"]:
        yield None if re.search(rf"^    {key}:", config, re.MULTILINE) else f"compilation-config has no {key}"
    if flags["max-model-len"] == "auto":
        yield None if "human_readable_int_or_auto" in arguments else "--max-model-len does not take auto"
    for feature, (prefix, pattern) in EVIDENCE.items():
        found = bool(re.search(pattern.lstrip("!"), source_of(prefix))) != pattern.startswith("!")
        yield None if found == release.has(feature) else f"{feature.name} is {found}: {feature.meaning}"


failed = False
for version in sys.argv[1:] or USUAL:
    results = list(problems(version))
    wrong = list(filter(None, results))
    print(f"vLLM {version}: {len(results) - len(wrong)} of {len(results)} checks hold", *wrong, sep="\n  ")
    failed = failed or bool(wrong)
sys.exit(failed)
