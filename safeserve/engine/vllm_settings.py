"""The settings that safeserve may change: reading them from a command, and spelling them for a release."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from safeserve.engine.capture_sizes import SIZE_FLAGS, cap_capture_sizes, largest_capture_size
from safeserve.engine.command import Command, Value, spell
from safeserve.engine.flags import human_int
from safeserve.engine.release import Feature, Release
from safeserve.engine.secrets import secrets_in
from safeserve.engine.values import AUTO as AUTO
from safeserve.engine.values import SPECULATION_SHORTHAND, draft_tokens, first_integer, integers, length_or_auto
from safeserve.engine.values import number as number

ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
# PyTorch reads only the first of these that is set.
_ALLOCATOR_VARIABLES = (ALLOCATOR_VARIABLE, "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"
# With smaller media, a video keeps half of vLLM's default of 32 frames.
VIDEO_FRAMES = 16
_MOST_GIB = 10**6  # More is a slip, such as a size in bytes.
_AUTOTUNE_KEY = "enable_flashinfer_autotune"
_MODALITIES = ("image", "video", "audio")
Changes = dict[str, Value]


@dataclass(frozen=True)
class Spelling:
    flags: tuple[str, ...] = ()  # Locking any of them locks the setting.
    variable: str = ""
    read: Callable[[Command], Any] | None = None  # for flags
    write: Callable[[Command, Changes, Any], None] | None = None  # where that is more than the first flag and a value
    detail: str = ""  # for messages: which part of the flag or variable it is
    needs: Feature | None = None  # where not every release has it
    recompiles: bool = True  # vLLM files its compilations under this setting


def _setting(default: Any, *flags: str, **spelling: Any) -> Any:
    return field(default=default, metadata={"spelling": Spelling(flags, **spelling)})


def _number(flag: str, kind: Callable[[str], Any], *limits: float, default: int | None = None, **spelling: Any) -> Any:
    return _setting(default, flag, read=lambda command: number(command, flag, kind, *limits) or default, **spelling)


def _switch(flag: str) -> Any:
    return _setting(False, flag, read=lambda command: bool(command.switch(flag)))


def _variable(name: str, needs: Feature | None = None, **spelling: Any) -> Any:
    """One that holds a whole number."""
    return _setting(None, variable=name, needs=needs, **spelling)


def _mapping(command: Command, changes: Changes, flag: str) -> dict[str, Any]:
    """A JSON flag's value among the changes, to be edited in place."""
    mapping = changes.setdefault(flag, command.mapping(flag))
    assert isinstance(mapping, dict)
    return mapping


def _read_graph_mode(command: Command) -> str | None:
    mode = command.mapping("compilation-config").get("cudagraph_mode")
    return mode.upper() if isinstance(mode, str) else None


def _write_graph_mode(command: Command, changes: Changes, mode: str) -> None:
    _mapping(command, changes, "compilation-config")["cudagraph_mode"] = mode


def _write_capture_size(command: Command, changes: Changes, cap: int) -> None:
    changes.update(cap_capture_sizes(command, _mapping(command, changes, "compilation-config"), cap))


def _read_cache_dtype(command: Command) -> str | None:
    return None if (dtype := command.text("kv-cache-dtype")) == "auto" else dtype


def _media_counts(limit: object) -> list[int]:
    return integers(limit.get("count") if isinstance(limit, dict) else limit)


def _read_media_limit(command: Command) -> int | None:
    limits = command.mapping("limit-mm-per-prompt").values()
    return max((count for limit in limits for count in _media_counts(limit)), default=None)


def _write_media_limit(command: Command, changes: Changes, most: int) -> None:
    limits = _mapping(command, changes, "limit-mm-per-prompt")
    for kind in _MODALITIES:
        count = min([most, *_media_counts(limits.get(kind))])
        limits[kind] = limits[kind] | {"count": count} if isinstance(limits.get(kind), dict) else count


def _read_text_only(command: Command) -> bool:
    limits = command.mapping("limit-mm-per-prompt")
    no_pictures = all(_media_counts(limits.get(kind)) == [0] for kind in ("image", "video"))
    return bool(command.switch("language-model-only")) or no_pictures


def _write_text_only(command: Command, changes: Changes, on: bool) -> None:
    if command.release.has(Feature.LANGUAGE_MODEL_ONLY):
        changes["language-model-only"] = on
    else:
        _write_media_limit(command, changes, 0)


def _read_pixels(command: Command) -> int | None:
    options = command.mapping("mm-processor-kwargs")
    edges = options["size"] if isinstance(options.get("size"), dict) else {}
    return first_integer([options.get("max_pixels"), edges.get("longest_edge")])


def _write_pixels(command: Command, changes: Changes, most: int) -> None:
    """These bound real inputs. The sizes in --limit-mm-per-prompt shrink only the profile run's."""
    options = _mapping(command, changes, "mm-processor-kwargs")
    options["max_pixels"] = most
    if any(least > most for least in integers(options.get("min_pixels"))):
        options["min_pixels"] = most
    if command.release.has(Feature.MEDIA_OPTIONS):
        loading = _mapping(command, changes, "media-io-kwargs")
        video = loading["video"] if isinstance(loading.get("video"), dict) else {}
        loading["video"] = video | {"num_frames": min([VIDEO_FRAMES, *integers(video.get("num_frames"))])}


def _write_draft_tokens(command: Command, changes: Changes, count: int) -> None:
    if command.given("spec-tokens"):  # vLLM refuses the count in both places.
        changes["spec-tokens"] = str(count)
    else:
        _mapping(command, changes, "speculative-config")["num_speculative_tokens"] = count


def _read_speculation(command: Command) -> bool | None:
    """None also where --spec-tokens or its like asks for it, since no later flag can turn those off."""
    count = draft_tokens(command)
    return None if count is None or any(map(command.given, SPECULATION_SHORTHAND.values())) else count > 0


def _write_speculation(command: Command, changes: Changes, on: bool) -> None:
    if not on:
        changes["speculative-config"] = "null"


def _write_loras(command: Command, changes: Changes, count: int) -> None:
    changes["max-loras"] = str(count)
    if (before := command.text("max-loras")) and not command.given("max-cpu-loras"):
        changes["max-cpu-loras"] = before  # Or the host's cache of adapters would shrink with it.


def _read_autotune(command: Command) -> bool | None:
    in_config = command.mapping("kernel-config").get(_AUTOTUNE_KEY)
    return in_config if isinstance(in_config, bool) else command.switch("enable-flashinfer-autotune")


def _write_autotune(command: Command, changes: Changes, on: bool) -> None:
    if command.mapping("kernel-config").get(_AUTOTUNE_KEY) is None:
        changes["enable-flashinfer-autotune"] = on
    else:  # vLLM refuses it in both places.
        _mapping(command, changes, "kernel-config")[_AUTOTUNE_KEY] = on


def _write_processor_cache(command: Command, changes: Changes, gib: float) -> None:
    changes["mm-processor-cache-gb"] = f"{gib:g}"  # At first vLLM took only whole numbers.


@dataclass(frozen=True)
class VllmSettings:
    """None leaves a setting to vLLM. Saved progress holds these fields, so they are only ever added to."""

    utilization: float | None = _number("gpu-memory-utilization", float, math.ulp(0), 1, recompiles=False)
    kv_cache_bytes: int | None = _number("kv-cache-memory-bytes", human_int, 0, recompiles=False)
    max_model_len: int | None = _number("max-model-len", length_or_auto)
    max_num_seqs: int | None = _number("max-num-seqs", int)
    max_num_batched_tokens: int | None = _number("max-num-batched-tokens", human_int)
    max_capture_size: int | None = _setting(
        None,
        "compilation-config",
        *SIZE_FLAGS,
        read=largest_capture_size,
        write=_write_capture_size,
        detail="largest capture size",
    )
    graph_mode: str | None = _setting(
        None, "compilation-config", read=_read_graph_mode, write=_write_graph_mode, detail="cudagraph_mode"
    )
    eager: bool = _switch("enforce-eager")
    kv_cache_dtype: str | None = _setting(None, "kv-cache-dtype", read=_read_cache_dtype)
    cpu_offload_gb: float | None = _number("cpu-offload-gb", float, 0, _MOST_GIB)
    tensor_parallel: int = _number("tensor-parallel-size", int, default=1)
    text_only: bool = _setting(
        False, "language-model-only", "limit-mm-per-prompt", read=_read_text_only, write=_write_text_only
    )
    media_limit: int | None = _setting(None, "limit-mm-per-prompt", read=_read_media_limit, write=_write_media_limit)
    expandable_segments: bool = _setting(
        False, variable=ALLOCATOR_VARIABLE, detail="expandable_segments", recompiles=False
    )
    max_pixels: int | None = _setting(
        None, "mm-processor-kwargs", "media-io-kwargs", read=_read_pixels, write=_write_pixels, detail="max_pixels"
    )
    max_loras: int | None = _number("max-loras", int, 0, write=_write_loras)
    draft_tokens: int | None = _setting(
        None,
        "speculative-config",
        "spec-tokens",
        read=lambda command: draft_tokens(command) or None,
        write=_write_draft_tokens,
        detail="num_speculative_tokens",
    )
    speculation: bool | None = _setting(None, "speculative-config", read=_read_speculation, write=_write_speculation)
    build_jobs: int | None = _variable("MAX_JOBS", recompiles=False)
    processor_cache_gb: float | None = _setting(
        None,
        "mm-processor-cache-gb",
        read=lambda command: number(command, "mm-processor-cache-gb", float, 0, _MOST_GIB),
        write=_write_processor_cache,
        needs=Feature.MEDIA_OPTIONS,
    )
    load_strategy: str | None = _setting(
        None,
        "safetensors-load-strategy",
        read=lambda command: command.text("safetensors-load-strategy"),
        needs=Feature.LOAD_STRATEGY,
        recompiles=False,
    )
    unpinned_offload: int | None = _variable("VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY", Feature.UNPINNED_OFFLOAD)
    unmapped_offload: int | None = _variable("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", Feature.UNPINNED_OFFLOAD)
    wsl_pinned_memory: int | None = _variable("VLLM_WSL2_ENABLE_PIN_MEMORY", Feature.WSL_PINNED_MEMORY)
    workspace_bytes: int | None = _variable("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", Feature.WORKSPACE_SIZE)
    autotune: bool | None = _setting(
        None,
        "enable-flashinfer-autotune",
        "kernel-config",
        read=_read_autotune,
        write=_write_autotune,
        needs=Feature.AUTOTUNE_SWITCH,
        recompiles=False,
    )
    scheduled_tokens: int | None = _number(
        "max-num-scheduled-tokens", human_int, needs=Feature.SCHEDULED_TOKENS, recompiles=False
    )
    active_seqs: int | None = _number("max-num-active-seqs", int, needs=Feature.ACTIVE_SEQS, recompiles=False)
    extensible_cache: bool | None = _setting(
        None,
        "enable-extensible-kv-cache",
        read=lambda command: command.switch("enable-extensible-kv-cache"),
        recompiles=False,
    )
    startup_plan: int | None = _variable("VLLM_ENABLE_STARTUP_PLAN", recompiles=False)
    quantization: str | None = _setting(None, "quantization", read=lambda command: command.text("quantization"))

    @property
    def fixed_length(self) -> int | None:
        """--max-model-len, where it is a number of tokens."""
        return None if self.max_model_len == AUTO else self.max_model_len

    def with_values(self, **values: object) -> "VllmSettings":
        """As `dataclasses.replace`, in a fifth of its time. The search makes thousands."""
        changed = object.__new__(VllmSettings)
        vars(changed).update(vars(self), **values)
        assert len(vars(changed)) == len(vars(self)), f"not all of {list(values)} are settings"
        return changed

    def with_utilization(self, utilization: float | None) -> "VllmSettings":
        """A startup plan is filed without its utilization, so vLLM would go on using the old one's cache size."""
        return self.with_values(utilization=utilization, startup_plan=self.startup_plan and 0)

    def differences(self, other: "VllmSettings") -> list[str]:
        theirs = vars(other)
        return [name for name, value in vars(self).items() if value != theirs[name]]


SPELLINGS: dict[str, Spelling] = {setting.name: setting.metadata["spelling"] for setting in fields(VllmSettings)}
FLAGS = {setting: spelling.flags for setting, spelling in SPELLINGS.items()}
VARIABLES = frozenset(spelling.variable for spelling in SPELLINGS.values() if spelling.variable)


def exists_in(release: Release, setting: str) -> bool:
    """A release that is not known is taken to have it."""
    needs = SPELLINGS[setting].needs
    return not (needs and release.version) or release.has(needs)


def label_of(setting: str) -> str:
    spelling = SPELLINGS[setting]
    return f"{spelling.variable or '--' + spelling.flags[0]} {spelling.detail}".strip()


def _read_variable(name: str, environ: Mapping[str, str]) -> int | None:
    if name == ALLOCATOR_VARIABLE:
        return any(_EXPANDABLE in environ.get(alias, "") for alias in _ALLOCATOR_VARIABLES)
    return first_integer(environ.get(name))


def _allocator_changes(environ: Mapping[str, str], expandable: bool) -> Iterator[tuple[str, str]]:
    """In each variable that is set, since a new one would hide those. Their other settings stay."""
    for name in [name for name in _ALLOCATOR_VARIABLES if name in environ] or [ALLOCATOR_VARIABLE]:
        others = [part for part in environ.get(name, "").split(",") if part and "expandable_segments" not in part]
        yield name, ",".join([*others, f"expandable_segments:{expandable}"])


def read_settings(command: Command, environ: Mapping[str, str]) -> VllmSettings:
    values: dict[str, Any] = {
        setting: how.read(command) if how.read else _read_variable(how.variable, environ)
        for setting, how in SPELLINGS.items()
    }
    return VllmSettings(**values)


def _is_edit(command: Command, flag: str, new: dict[str, Any]) -> bool:
    """An edited JSON value goes into the arguments whole, so one that holds a secret in a file is left alone."""
    in_file = (entry for entry in command.from_file if entry.name == flag)
    return new != command.mapping(flag) and not any(map(secrets_in, in_file))


def flag_changes(command: Command, before: VllmSettings, settings: VllmSettings) -> Changes:
    """The flags that turn `command`, which means `before`, into one that means `settings`."""
    changes: Changes = {}
    for setting in before.differences(settings):
        spelling, value = SPELLINGS[setting], getattr(settings, setting)
        if value is not None and spelling.write:
            spelling.write(command, changes, value)
        elif value is not None and spelling.flags:
            changes[spelling.flags[0]] = value if isinstance(value, bool) else "auto" if value == AUTO else str(value)
    if "kv-cache-memory-bytes" in changes and command.switch("enable-extensible-kv-cache"):
        changes["enable-extensible-kv-cache"] = False  # vLLM refuses the two together.
    return {flag: new for flag, new in changes.items() if not isinstance(new, dict) or _is_edit(command, flag, new)}


def changed_words(command: Command, before: VllmSettings, settings: VllmSettings) -> list[str]:
    return [word for name, value in flag_changes(command, before, settings).items() for word in spell(name, value)]


def variable_changes(environ: Mapping[str, str], settings: VllmSettings) -> dict[str, str]:
    changes: dict[str, str] = {}
    for setting, spelling in SPELLINGS.items():
        name, value = spelling.variable, getattr(settings, setting)
        if name and value is not None and value != _read_variable(name, environ):
            changes.update(_allocator_changes(environ, value) if name == ALLOCATOR_VARIABLE else {name: str(value)})
    return changes
