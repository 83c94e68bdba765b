"""Every setting that a remedy may change: what it makes smaller, and what it costs in words."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from safeserve.budget.setup import Limits
from safeserve.diagnosis.sites import ScalesWith
from safeserve.engine.vllm_settings import VIDEO_FRAMES, VllmSettings, exists_in
from safeserve.remedies import setting_values as values
from safeserve.remedies.problem import SHORTER_CONTEXT, Problem

FP8_TRADE_OFF = "halves what a token takes of the cache, and may lose accuracy"


@dataclass(frozen=True)
class SettingRow:
    """A row of the table. `engine/vllm_settings.py` knows how each release spells it, and `prices.py` what it costs."""

    name: str  # the field of `VllmSettings`
    cost: str  # in words. `{new}` is its value, and `{slower}` says how much slower this kind of model gets
    shrinks: tuple[ScalesWith, ...] = ()
    values: Callable[[Problem], Iterable[Any]] = lambda _: ()  # worth trying, the one that saves most memory last
    allows: Callable[[Problem, VllmSettings, Limits], bool] = lambda *_: True  # the rules between this and other flags
    permission: tuple[str, str] | None = None  # its name for --safe-allow, and what that permits
    risky: bool = True  # it sends vLLM down another code path, which may crash
    mention: str = ""  # a pattern for how vLLM's errors refer to it, besides by its flag
    is_limit: bool = False  # so a higher value gives back what a lower one took
    cost_when_raised: str = ""  # for a limit that a cure may raise above what was typed


MORE_GPUS, MORE_MEMORY = "more-gpus", "more-memory"
_MORE_MEMORY = (MORE_MEMORY, "raise a typed utilization or cache size")
_LESS_SPECULATION = ("less-speculation", "draft fewer tokens, or turn speculative decoding off")
_SMALLER_CACHE, _FREE = "costs some of the KV cache", "costs nothing noticeable"
_GRAPHS = (ScalesWith.GRAPHS, ScalesWith.LARGEST_GRAPH, ScalesWith.TRIAL_BLOCKS)
# Those of the search. Dearest first, which is the order in which it tries to do without them.
SEARCHED = (
    SettingRow(
        "max_model_len",
        "requests longer than {new} tokens are rejected",
        (ScalesWith.CONTEXT,),
        values.lengths,
        risky=False,
        is_limit=True,
    ),
    SettingRow(
        "cpu_offload_gb",
        "{new} GiB of weights cross PCIe on every step, which is many times slower",
        (ScalesWith.WEIGHTS,),
        values.offloads,
        permission=("cpu-offload", "keep part of the weights in host RAM"),
        mention="offload",
    ),
    SettingRow(
        "text_only",
        "images, video and audio are rejected",
        (ScalesWith.MEDIA,),
        lambda problem: [True] if values.is_multimodal(problem) else [],
        permission=("text-only", "turn multimodal input off"),
    ),
    SettingRow(
        "tensor_parallel",
        "uses {new} GPUs for each replica",
        (ScalesWith.WEIGHTS,),
        values.tensor_parallel_sizes,
        permission=(MORE_GPUS, "raise the tensor-parallel size onto other free GPUs"),
        mention="tensor.parallel|world.size|available GPUs",
    ),
    SettingRow(
        "kv_cache_dtype",
        FP8_TRADE_OFF,
        (ScalesWith.CONTEXT,),
        lambda problem: [] if problem.first.kv_cache_dtype or problem.setup.shape.fp8_cache else ["fp8"],
        permission=("kv-fp8", "store the KV cache in fp8"),
        mention="fp8",
    ),
    SettingRow(
        "eager",
        "no compilation or CUDA graphs, so decoding is {slower}",
        (ScalesWith.COMPILING, *_GRAPHS),
        lambda problem: [] if problem.setup.cpu else [True],
    ),
    SettingRow(
        "speculation",
        "no speculative decoding: the same answers, more slowly",
        (ScalesWith.DRAFT_MODEL,),
        lambda problem: [False] if problem.first.speculation else [],
        permission=_LESS_SPECULATION,
        risky=False,
    ),
    SettingRow(
        "max_pixels",
        f"images are scaled to {{new}} pixels and videos cut to {VIDEO_FRAMES} frames, which changes answers",
        (ScalesWith.MEDIA,),
        values.pixels,
        permission=("smaller-media", "scale images down, and keep fewer frames of a video"),
        mention="_pixels|num_frames",
        is_limit=True,
    ),
    SettingRow(
        "max_loras",
        "the GPU holds {new} of the LoRA adapters at once; requests for others wait",
        (ScalesWith.ADAPTERS,),
        lambda problem: values.halvings(problem.setup.fixed_flags.lora_slots and problem.first.max_loras),
        permission=("fewer-loras", "keep fewer LoRA adapters on the GPU"),
        risky=False,
        is_limit=True,
    ),
    SettingRow(
        "draft_tokens",
        "speculation drafts {new} tokens a step, so decoding may be slower",
        (ScalesWith.SEQUENCES,),
        values.draft_tokens,
        allows=lambda _, settings, __: settings.speculation is not False,
        permission=_LESS_SPECULATION,
        mention="speculative.tokens",
        is_limit=True,
    ),
    SettingRow(
        "media_limit",
        "a prompt may hold at most {new} of each kind of media",
        (ScalesWith.MEDIA,),
        lambda problem: [1] if values.is_multimodal(problem) and problem.first.media_limit not in (0, 1) else [],
        permission=("less-media", "accept fewer images, videos and sounds in a prompt"),
    ),
    SettingRow(
        "extensible_cache",
        "the KV cache is sized by an estimate, and takes most of the margin that vLLM would have left free",
        values=values.without_extensible_cache,
        mention="extensible",
    ),
    SettingRow(
        "max_num_seqs",
        "at most {new} requests run at once; more wait",
        (ScalesWith.SEQUENCES, *_GRAPHS),
        values.seqs,
        risky=False,
        is_limit=True,
    ),
    SettingRow(
        "active_seqs",
        "at most {new} requests run at once; more wait",
        (ScalesWith.SEQUENCES,),
        values.active_seqs,
        allows=lambda _, settings, limits: (settings.active_seqs or 0) < limits.seqs,
        risky=False,
        is_limit=True,
    ),
    SettingRow(
        "graph_mode",
        "attention runs outside the CUDA graphs, so decoding is {slower}",
        (ScalesWith.GRAPHS,),
        values.graph_modes,
        allows=lambda _, settings, __: not settings.eager,
        mention="cudagraph.?mode",
    ),
    SettingRow(
        "max_capture_size",
        "steps of more than {new} tokens run without a CUDA graph; decoding is {slower}",
        _GRAPHS,
        values.capture_sizes,
        allows=values.graphs_may_stop_there,
        mention="cudagraph.capture|capture.size",
        is_limit=True,
    ),
    SettingRow(
        "max_num_batched_tokens",
        "long prompts are read {new} tokens at a time, which is {slower}",
        (ScalesWith.TOKENS,),
        values.batched_tokens,
        allows=values.batch_has_room,
        risky=False,
        is_limit=True,
        cost_when_raised="larger steps leave a little less for the KV cache",
    ),
    SettingRow(
        "scheduled_tokens",
        "long prompts are read {new} tokens at a time, which is {slower}",
        (ScalesWith.TOKENS,),
        values.scheduled_tokens,
        allows=values.cap_has_room,
        risky=False,
        is_limit=True,
    ),
    # The headroom. The search solves for it, so these have no values.
    SettingRow("utilization", _SMALLER_CACHE, permission=_MORE_MEMORY, risky=False),
    SettingRow("kv_cache_bytes", _SMALLER_CACHE, permission=_MORE_MEMORY, risky=False),
    SettingRow(
        "startup_plan", "vLLM measures its memory again; its saved plan would ignore the utilization", risky=False
    ),
)
# Those that only a row of `cures.py` sets.
_ONLY_IN_CURES = (
    SettingRow("expandable_segments", _FREE, mention="expandable.segments"),
    SettingRow("wsl_pinned_memory", _FREE, risky=False),
    SettingRow("workspace_bytes", "the larger workspace comes out of the KV cache", risky=False),
    SettingRow("autotune", "FlashInfer picks its kernels by rule, which may be slower"),
    SettingRow("build_jobs", "kernels are built {new} at a time, so the first start takes longer", risky=False),
    SettingRow("unpinned_offload", "offloaded weights may reach the GPU more slowly"),
    SettingRow("unmapped_offload", "offloaded weights are copied to the GPU for each step, which is slower"),
    SettingRow("load_strategy", "weights load more slowly from a network filesystem", risky=False),
    SettingRow("processor_cache_gb", "media that are sent again are more often processed again", risky=False),
)
ROWS = {setting.name: setting for setting in (*SEARCHED, *_ONLY_IN_CURES)}
PERMISSIONS = dict(setting.permission for setting in SEARCHED if setting.permission)
PERMISSIONS[SHORTER_CONTEXT] = "shorten the context in a restart, where the server would otherwise stay down"


def permission_of(name: str) -> str | None:
    return permission[0] if (permission := ROWS[name].permission) else None


def values_of(setting: SettingRow, problem: Problem) -> list[Any]:
    is_allowed = not setting.permission or setting.permission[0] in problem.policy.allowed
    usable = is_allowed and problem.may_change(setting.name) and exists_in(problem.setup.release, setting.name)
    return list(setting.values(problem)) if usable else []
