"""Failures that one known setting cures, whatever the bytes on the GPU. Most come before the search.

A row gives a value or None, from the part, the phase and the figures of the last failure. Where several apply, each
launch takes the first that has not been tried.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from safeserve.diagnosis import fixes
from safeserve.diagnosis.stages import OVERRUNS, Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.engine.vllm_settings import AUTO, VllmSettings, exists_in
from safeserve.remedies.problem import Problem
from safeserve.remedies.setting_table import ROWS, permission_of, values_of
from safeserve.units import GIB, MIB, round_up

# Less than this, reserved by PyTorch but unallocated, is ordinary.
_FRAGMENTED_BYTES = GIB
# A compiler takes up to 8 GiB, and vLLM needs the rest. Four have been reported to fit in 61 GB.
_RAM_FOR_A_JOB_BYTES, _MOST_JOBS, _JOBS_FOR_UNKNOWN_RAM = 14 * GIB, 4, 2
# vLLM's defaults, and the sizes that are tried in their place.
_PROCESSOR_CACHE_GIB, _SMALLER_PROCESSOR_CACHES_GIB = 4, (1, 0)
_WORKSPACE_BYTES, _MOST_WORKSPACE_BYTES = 394 * MIB, 8 * GIB
# Recipes for unified memory use a utilization of 0.82 to 0.87, so each cut starts from no more than that.
_USUAL_UNIFIED_UTILIZATION, _UTILIZATION_STEP, _LEAST_UTILIZATION = 0.87, 0.07, 0.3


@dataclass(frozen=True)
class Cure:
    when: str  # for the manual, and for `diagnose`
    setting: str
    value: Callable[[Problem, VllmSettings, Diagnosis], Any]  # given the last launch's settings and failure
    comes_first: Callable[[Problem], bool] = lambda _: True  # or else only where the search finds nothing


def _is_unexplained(found: Diagnosis, first: Phase = Phase.UNKNOWN, last: Phase = Phase.SERVING) -> bool:
    """Host memory ran out between these phases, and nothing shows what took it."""
    says_nothing = found.part in (FailureDetail.NONE, FailureDetail.KILLED, FailureDetail.RAY)
    return found.stage is Stage.HOST_MEMORY and says_nothing and first <= found.phase <= last


def _segments_on(problem: Problem, settings: VllmSettings, found: Diagnosis) -> bool | None:
    setup, figures = problem.setup, found.figures
    # Repacking frees each layer's weights as it makes larger ones, so a small gap there is no accident.
    least = max(1 if found.part is FailureDetail.REPACK else _FRAGMENTED_BYTES, found.refused_bytes)
    fragmented = figures.get("reserved_unallocated_bytes", 0) >= least
    # They crash custom all-reduce, and need the driver's virtual memory calls, which WSL2 and vGPU lack.
    unusable = setup.fixed_flags.allocator_is_fixed or problem.signs & {LogFact.VIRTUALIZED, LogFact.SEGMENTS_FAILED}
    usable = setup.ranks(settings) == 1 and not (
        unusable or LogFact.SEVERAL_RANKS in problem.signs or found.part is FailureDetail.WAKE
    )
    return True if fragmented and usable and found.stage in (Stage.WEIGHTS, Stage.PROFILE, *OVERRUNS) else None


def _reserve_would_have_held_it(problem: Problem) -> bool:
    figures, is_new = (
        problem.last.diagnosis.figures,
        not any(one.settings.expandable_segments for one in problem.history),
    )
    return is_new and figures["reserved_unallocated_bytes"] >= figures.get("tried_bytes", math.inf)


def _segments_off(_: Problem, __: VllmSettings, found: Diagnosis) -> bool | None:
    return False if LogFact.SEGMENTS_FAILED in found.signs else None


def _larger_batch(_: Problem, __: VllmSettings, found: Diagnosis) -> int | None:
    least = int(found.figures.get("least_batched_tokens", 0))
    return least if least > 0 and found.part is FailureDetail.BATCH else None


def _larger_workspace(_: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    # The buffer that did not fit is not the only one in the workspace.
    doubled = 2 * max(settings.workspace_bytes or _WORKSPACE_BYTES, int(found.figures.get("workspace_size", 0)))
    overflowed = found.part is FailureDetail.WORKSPACE and found.stage.is_memory
    return round_up(doubled, MIB) if overflowed and doubled <= _MOST_WORKSPACE_BYTES else None


def _half_the_seqs(problem: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    seqs = problem.setup.limits(settings).seqs
    half = max(seqs // 2, problem.fewest_seqs)
    overflowed = found.part in (FailureDetail.WORKSPACE, FailureDetail.BUFFERS) and found.stage.is_memory
    return half if overflowed and half < seqs else None


def _no_autotune(_: Problem, __: VllmSettings, found: Diagnosis) -> bool | None:
    cut_short = LogFact.AUTOTUNE_STARTED in found.signs and LogFact.AUTOTUNE_ENDED not in found.signs
    return False if found.part is FailureDetail.AUTOTUNE or (cut_short and _is_unexplained(found)) else None


def _is_not_just_a_full_gpu(problem: Problem) -> bool:
    """Beside a KV cache, the autotuning is the first step that needs room. So a smaller cache is tried first."""
    return (
        not problem.cache_comes_first
        or sum(one.diagnosis.part is FailureDetail.AUTOTUNE for one in problem.history) > 1
    )


def _fewer_jobs(problem: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    limit = int(found.figures.get("host_limit_bytes", 0))
    jobs = min(_MOST_JOBS, limit // _RAM_FOR_A_JOB_BYTES) if limit else _JOBS_FOR_UNKNOWN_RAM
    if found.part is FailureDetail.BUILD:
        return max(1, min(jobs, settings.build_jobs // 2) if settings.build_jobs else jobs)
    # Kernels are built on first use, without a word in the log. That is only a guess, so it gets one launch.
    may_be_building = _is_unexplained(found, Phase.PROFILING, Phase.EXTENDING) and not problem.setup.cpu
    return max(1, jobs) if may_be_building and (not settings.build_jobs or settings.build_jobs > _MOST_JOBS) else None


def _unpinned(_: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    offloading = settings.cpu_offload_gb and _is_unexplained(found, last=Phase.LOADING)
    return 1 if found.part is FailureDetail.PINNED or offloading else None


def _unmapped(problem: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    """To map unpinned weights for the GPU, vLLM pins a copy itself, though without PyTorch's rounding up."""
    return _unpinned(problem, settings, found) if settings.unpinned_offload else None


def _lazy_loading(_: Problem, settings: VllmSettings, found: Diagnosis) -> str | None:
    reads_ahead = settings.load_strategy in ("eager", "prefetch") or LogFact.PREFETCHING in found.signs
    return "lazy" if reads_ahead and _is_unexplained(found, last=Phase.LOADING) else None


def _smaller_processor_cache(problem: Problem, settings: VllmSettings, found: Diagnosis) -> int | None:
    now = _PROCESSOR_CACHE_GIB if settings.processor_cache_gb is None else settings.processor_cache_gb
    may_be_full = _is_unexplained(found, Phase.ENGINE_READY) or _is_unexplained(found, last=Phase.UNKNOWN)
    smaller = (gib for gib in _SMALLER_PROCESSOR_CACHES_GIB if gib < now)
    return next(smaller, None) if may_be_full and problem.is_multimodal else None


def _less_unified_memory(problem: Problem, settings: VllmSettings, found: Diagnosis) -> float | None:
    lower = round(min(problem.setup.utilization(settings), _USUAL_UNIFIED_UTILIZATION) - _UTILIZATION_STEP, 2)
    # Until the weights are in, the utilization has taken nothing. Beside a pinned cache it never does.
    has_effect = not settings.kv_cache_bytes and found.phase not in (Phase.STARTING, Phase.LOADING)
    host_is_short = problem.is_unified and _is_unexplained(found)
    return lower if host_is_short and has_effect and lower >= _LEAST_UTILIZATION else None


def _leanest_on_unified_memory(setting: str) -> Cure:
    def value(problem: Problem, _: VllmSettings, found: Diagnosis) -> Any:
        values = values_of(ROWS[setting], problem) if problem.is_unified and _is_unexplained(found) else []
        return values[-1] if values else None

    return Cure(
        f"unified memory ran out with a multimodal model, and `{permission_of(setting)}` is allowed", setting, value
    )


def _wsl_pinned_memory(_: Problem, __: VllmSettings, found: Diagnosis) -> int | None:
    return 1 if found.part is FailureDetail.UVA else None


CURES = (
    Cure(
        "expandable segments fail, as under WSL2, on a vGPU and with custom all-reduce",
        "expandable_segments",
        _segments_off,
    ),
    Cure(
        "much memory is reserved by PyTorch but unallocated, on one GPU that is not virtualized",
        "expandable_segments",
        _segments_on,
        _reserve_would_have_held_it,
    ),
    Cure("UVA is not available, as under WSL2", "wsl_pinned_memory", _wsl_pinned_memory),
    Cure("the batch limit is below one media item, block or prompt", "max_num_batched_tokens", _larger_batch),
    Cure("FlashInfer's workspace overflowed", "workspace_bytes", _larger_workspace),
    Cure("FlashInfer's workspace overflowed, or buffers could not be pinned", "max_num_seqs", _half_the_seqs),
    Cure("memory ran out in FlashInfer's autotuning", "autotune", _no_autotune, _is_not_just_a_full_gpu),
    Cure("host RAM ran out while kernels were being built, or may have been", "build_jobs", _fewer_jobs),
    Cure("host RAM ran out while weights were being offloaded", "unpinned_offload", _unpinned),
    Cure("host RAM ran out while weights were being offloaded without pinning", "unmapped_offload", _unmapped),
    Cure("host RAM ran out while weights were being read ahead", "load_strategy", _lazy_loading),
    Cure("host RAM ran out while a multimodal model was serving", "processor_cache_gb", _smaller_processor_cache),
    Cure("unified memory ran out, so the host needs more of it", "utilization", _less_unified_memory),
    _leanest_on_unified_memory("media_limit"),
    _leanest_on_unified_memory("max_pixels"),
)


def cured(problem: Problem, *, first: bool) -> Iterator[tuple[VllmSettings, str]]:
    """The last launch's settings under each cure that applies and has not been tried, with the reason."""
    settings, found = problem.latest, problem.last.diagnosis
    # A restart keeps the context that clients were given.
    length = problem.promised_length if settings.max_model_len == AUTO else None
    for cure in CURES:
        name = cure.setting
        value = cure.value(problem, settings, found) if problem.may_change(name) else None
        if value not in (None, getattr(settings, name)) and exists_in(problem.setup.release, name):
            changed = replace(settings, max_model_len=length or settings.max_model_len, **{name: value})
            changed = changed.with_utilization(value) if name == "utilization" else changed
            if cure.comes_first(problem) == first and all(changed != one.settings for one in problem.history):
                yield changed, cure.when


def fix_in_words(problem: Problem) -> str:
    """On unified memory, more RAM cannot be bought and less offload frees none."""
    fix = problem.last.diagnosis.fix
    return fixes.LESS_UNIFIED_MEMORY if fix == fixes.MORE_RAM and problem.is_unified else fix
