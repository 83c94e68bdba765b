"""What changed between two releases of vLLM, in the parts that safeserve copies or reads."""

import ast
import difflib
import re

from .flag_table import parser_of
from .wheels import parsed, sources

# For each of our files: vLLM's files, and a pattern for the functions in them that it follows.
# Every constant at the top of those files is compared too.
COPIED = {
    "budget/estimate.py": {
        "v1/worker/gpu_worker.py": "determine_available_memory|_resolve_requested_memory|extend_kv_cache",
        "v1/worker/extensible_kv_cache.py": "measure_kv_cache_bytes",
        "v1/worker/gpu/warmup.py": "run_kv_cache_sizing_warmup",
        "v1/worker/gpu/model_runner.py": "profile_run|_dummy_sampler_run",
        "v1/worker/gpu/sample/prompt_logprob.py": "compute_prompt_logprobs_with_chunking",
        "v1/sample/ops/topk_topp_sampler.py": "flashinfer_sampler_supported|apply_top_k_top_p",
        "utils/mem_utils.py": "memory_profiling",
        "compilation/monitor.py": "monitor_.*",
        "multimodal/encoder_budget.py": "_get_max_items|get_dummy_encoder_profile_inputs",
    },
    "budget/cache.py": {
        "v1/kv_cache_interface.py": "max_memory_usage_bytes|max_admission_blocks|(real_)?page_size_bytes",
        "v1/core/single_type_kv_cache_manager.py": "max_allocated_blocks_per_request",
        "v1/core/kv_cache_planning.py": "_get_kv_cache_groups_uniform_page_size|_max_memory_usage_bytes_from_groups",
        "v1/core/kv_cache_utils.py": "get_max_concurrency_for_kv_cache_config",
    },
    "budget/setup.py": {
        "config/vllm.py": "_set_cudagraph_sizes|_set_compile_ranges|_resolve_extensible_kv_cache|max_in_flight_tokens",
        "engine/arg_utils.py": "get_batch_defaults|_set_default_.*_args|__post_init__",
    },
    "budget/lengths.py": {"config/model.py": "_get_and_verify_max_len"},
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _functions(node, pattern, owner=""):
    """Their code by name, without comments, docstrings or layout."""
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from _functions(child, pattern, f"{child.name}.")
        elif isinstance(child, _FUNCTIONS) and re.fullmatch(pattern, child.name):
            child.body = child.body[bool(ast.get_docstring(child)) :] or child.body
            yield owner + child.name, ast.unparse(child)


def _constants(module):
    for node in module.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name.isupper():
                yield name, ast.unparse(node.value)


def _differing(old, new):
    return [(name, old.get(name), new.get(name)) for name in sorted(old | new) if old.get(name) != new.get(name)]


def _listed(kind, old, new):
    for name, before, after in _differing(old, new):
        yield f"{kind} {name}: " + ("gone" if after is None else "new" if before is None else f"{before} -> {after}")


def in_copied_code(old_version, new_version):
    for ours, files in COPIED.items():
        for path, pattern in files.items():
            old, new = (parsed(sources(version).get(path, "")) for version in (old_version, new_version))
            yield from _listed(f"{path} (see {ours}), constant", dict(_constants(old)), dict(_constants(new)))
            for name, *texts in _differing(dict(_functions(old, pattern)), dict(_functions(new, pattern))):
                lines = list(difflib.unified_diff(*((text or "").splitlines() for text in texts), n=1, lineterm=""))
                yield "\n    ".join([f"{path} (see {ours}), {name}:", *lines[2:]])


def in_flags_and_variables(old_version, new_version):
    """Both releases must be installed."""

    def described(version):
        with parser_of(version) as ask:
            return ask({"ask": "flags"}), dict.fromkeys(ask({"ask": "variables"}), "")

    for kind, old, new in zip(("flag", "variable"), described(old_version), described(new_version), strict=True):
        yield from _listed(kind, old, new)
