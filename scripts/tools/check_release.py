"""Checks what safeserve believes of vLLM releases against their source.

A release that is newer than any known is also installed, compared with the newest known, and rehearsed.
"""

import argparse
import ast
import re
import subprocess
import sys
from dataclasses import replace

from safeserve.budget import support
from safeserve.diagnosis import patterns
from safeserve.diagnosis.frames import FRAMES
from safeserve.diagnosis.stages import FailureDetail
from safeserve.engine.command import Command
from safeserve.engine.flags import RETIRED_BY
from safeserve.engine.release import Feature, Release
from safeserve.engine.vllm_settings import AUTO, VllmSettings, flag_changes
from scripts.emulated.agreement import estimates_agree
from tests.rigs import official
from tests.rigs.harness import ROOT

from . import release_changes
from .wheels import parsed, sources

USUAL = ("0.8.5", "0.11.0", "0.15.1", "0.21.0", "0.30.0", "0.35.0", "0.36.0")
QUANTIZATION = "model_executor/layers/quantization/"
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
    Feature.DOWNLOAD_KERNELS: ("entrypoints/cli/", '"download-kernels"'),
    Feature.HOPPER_EXPERT_KERNELS: ("model_executor/layers/fused_moe/oracle/unq", r"insert\(0, \S+FLASHINFER_CUTEDSL"),
    Feature.UNCOUNTED_COMPILE: ("utils/mem_utils", "def exclude_since"),
    Feature.SORTS_ON_OLD_GPUS: ("v1/sample/ops/topk_topp_triton", "def _supported_device"),
    Feature.SMALLER_ROCM_MARGIN: ("v1/worker/extensible", r"FLOOR_BYTES = \(2 if"),
    Feature.HELD_DECODE_STATE: ("v1/core/single_type", "decode_hold"),
    Feature.CUDA_13: ("envs", 'VLLM_MAIN_CUDA_VERSION: str = "13'),
    Feature.ONLINE_FP8: (f"{QUANTIZATION}online/fp8", "uses_meta_device"),
    Feature.ONLINE_MXFP4: (f"{QUANTIZATION}online/mxfp4", "class "),
    Feature.ONLINE_NVFP4: (f"{QUANTIZATION}__init__", "nvfp4_weight_only"),
    Feature.FP8_CACHE_CHECK: ("v1/attention/backends/triton_attn", "requires SM89"),
    Feature.TOWER_LORA: ("engine/arg_utils", "enable_lora = self.enable_tower"),
    Feature.PROPORTIONAL_ROPE: ("config/model", '"proportional"'),
}


def strings_and_functions(files):
    texts, functions = [], set()
    for source in files.values():
        nodes = list(ast.walk(parsed(source)))
        functions |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        texts += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return "\n".join(texts), functions


def applies(row, release):
    """A bound that names no patch release takes in all of them."""
    first, last = (tuple(map(int, re.findall(r"\d+", bound))) for bound in row.releases.partition("-")[::2])
    return bool(first) and first <= release.number and release.number[: len(last)] <= last


def emitted(release):
    """Every flag and compilation key that a remedy or a pinned profile can give this release."""
    settings = VllmSettings(0.5, None, 4096, 8, 256, 8, None, True, "fp8", 1.0, 2, True, 1)
    settings = replace(settings, kv_cache_bytes=1 if release.has(Feature.KV_CACHE_BYTES) else None)
    settings = replace(settings, graph_mode="PIECEWISE" if release.has(Feature.GRAPH_MODES) else None)
    settings = replace(settings, max_model_len=AUTO) if release.has(Feature.AUTO_LENGTH) else settings
    return flag_changes(Command.parse(["model"], release), VllmSettings(), settings)


def support_problems(release, source_of):
    """`budget/support.py` may ask for less than an older release does, but never for more."""

    def least(*files):
        text = "\n".join(source_of(QUANTIZATION + file) for file in files)
        found = re.findall(r"def get_min_capability\(\w+\).*\n(?:\s*#.*\n)*\s*return (\d+)", text)
        return min((divmod(int(number), 10) for number in found), default=None)

    is_newest = release.number >= Release().number
    for method, ours in support.CHECKPOINT_FORMATS.items():
        file = "compressed_tensors/compressed_tensors.py" if "-" in method else f"{method}.py"
        theirs = least(file, f"auto_{file}")
        yield None if theirs == ours or (not is_newest and (theirs or ours) >= ours) else f"{method} needs {theirs}"
    for method, online in support.ONLINE_FORMATS.items():
        if release.has(online.needs):
            theirs = least("mxfp4.py" if method == "mxfp4" else "online/base.py")
            yield None if theirs == online.least_capability else f"--quantization {method} needs {theirs}"
    for number, names in RETIRED_BY.items():
        for name in names.split() if release.number >= number else ():
            yield f"there is still a --{name}" if f'"--{name}"' in source_of("engine/arg_utils") else None
    if not is_newest:
        return
    flashinfer = source_of("v1/attention/backends/flashinfer.py")
    expected = {
        "FlashInfer's head sizes": (flashinfer, f"return {list(support.FLASHINFER_HEAD_SIZES)}"),
        "FlashInfer's oldest GPU": (flashinfer, f"return capability >= DeviceCapability{support.AMPERE}"),
        "Triton's fp8 cache for MLA": (source_of("v1/attention/backends/mla/triton_mla"), "requires SM89"),
        "the vocabulary's padding": (source_of("model_executor/layers/vocab_par"), "VOCAB_PADDING_SIZE = 64"),
    }
    for name in support.WITHOUT_FLOAT16:
        expected[f"{name} in float16"] = source_of("config/model"), f'"{name}": "Numerical instability'
    for name in support.WITH_ATTENTION_SINKS:
        expected[f"{name}'s sinks"] = source_of(f"model_executor/models/{name.removesuffix('_flash')}."), "sinks="
    yield from (None if words in text else f"{what}: no {words!r}" for what, (text, words) in expected.items())


def problems(version):
    release, files = Release.parse(version), sources(version)
    text, functions = strings_and_functions(files)

    def source_of(prefix):
        return "\n".join(source for name, source in files.items() if name.startswith(prefix))

    tables = patterns.MARKERS + patterns.SIGNATURES + patterns.FIGURES + patterns.HINTS + patterns.FATAL_ERROR_LINES
    rows = [row for row in tables if applies(row, release)]
    for row in rows:
        missing = [words for words in row.literals if len(words) > 3 and words not in text]
        yield f"no message holds {missing[0]!r}" if missing else None
    for frames in FRAMES:
        newer = frames.part in (FailureDetail.CUDAGRAPH_PROFILING, FailureDetail.DRIVER) or (
            "kernel_warmup" in frames.needs[0] and release.number < (0, 11)
        )
        if not newer and frames.part not in (
            FailureDetail.COMPILE,
            FailureDetail.PINNED,
        ):  # Those frames are PyTorch's.
            unknown = [names for names in frames.needs if not names & functions]
            yield f"no function is one of {sorted(unknown[0])}" if unknown else None
    arguments, config, flags = source_of("engine/arg_utils"), source_of("config"), emitted(release)
    for flag in flags:
        yield None if re.search(f"[\"']--{flag}[\"']", arguments) else f"there is no --{flag}"
    for key in flags["compilation-config"]:
        yield None if re.search(rf"^    {key}:", config, re.MULTILINE) else f"compilation-config has no {key}"
    if flags["max-model-len"] == "auto":
        yield None if "human_readable_int_or_auto" in arguments else "--max-model-len does not take auto"
    yield from support_problems(release, source_of)
    for feature, (prefix, pattern) in EVIDENCE.items():
        found = bool(re.search(pattern.lstrip("!"), source_of(prefix))) != pattern.startswith("!")
        yield None if found == release.has(feature) else f"{feature.name} is {found}: {feature.meaning}"


def beliefs_hold(version):
    results = list(problems(version))
    wrong = list(filter(None, results))
    print(f"vLLM {version}: {len(results) - len(wrong)} of {len(results)} checks hold", *wrong, sep="\n  ", flush=True)
    return not wrong


def nothing_changed(old, new, rehearse):
    for version in (old, new):
        subprocess.run(
            ["bash", "-ec", 'source "$0"; need_vllm "$1"', ROOT / "scripts/environments.sh", version], check=True
        )
    changes = list(release_changes.in_copied_code(old, new))
    official.require_offline()
    changes += release_changes.in_flags_and_variables(old, new)
    print(f"\nChanges since {old}: {len(changes)}", *changes, sep="\n  ", end="\n\n", flush=True)
    return (not rehearse or estimates_agree(new)) and not changes


def main():
    parser = argparse.ArgumentParser("scripts/check-release", description=__doc__)
    parser.add_argument("versions", nargs="*", default=USUAL)
    parser.add_argument("--since", metavar="VERSION", help="compare the last of the versions with this one")
    parser.add_argument("--no-rehearsals", action="store_true", help="they take about ten minutes")
    arguments = parser.parse_args()
    passed, last = [beliefs_hold(version) for version in arguments.versions], arguments.versions[-1]
    if arguments.since or Release.parse(last).number > Release().number:
        passed.append(nothing_changed(arguments.since or str(Release()), last, not arguments.no_rehearsals))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
