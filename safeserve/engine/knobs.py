"""The settings that safeserve may change: reading them from a command, and spelling them for a release."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from safeserve.engine.capture_sizes import SIZE_FLAGS, cap_capture_sizes, largest_capture_size
from safeserve.engine.capture_sizes import default_capture_sizes as default_capture_sizes
from safeserve.engine.command import Command, Value, spell
from safeserve.engine.flags import human_int
from safeserve.engine.release import Feature
from safeserve.engine.values import AUTO as AUTO
from safeserve.engine.values import integers, length_or_auto
from safeserve.engine.values import number as number

ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_EXPANDABLE = "expandable_segments:True"
_MODALITIES = ("image", "video", "audio")
Changes = dict[str, Value]


@dataclass(frozen=True)
class Spelling:
    flags: tuple[str, ...] = ()  # Locking any of them locks the knob.
    variable: str = ""
    read: Callable[[Command], Any] | None = None  # for flags
    write: Callable[[Command, Changes, Any], None] | None = None  # where that is more than the first flag and a value
    detail: str = ""  # for messages: which part of the flag or variable it is


def _knob(default: Any, *flags: str, **spelling: Any) -> Any:
    return field(default=default, metadata={"spelling": Spelling(flags, **spelling)})


def _number(flag: str, kind: Callable[[str], Any], *limits: float, default: int | None = None) -> Any:
    return _knob(default, flag, read=lambda command: number(command, flag, kind, *limits) or default)


def _switch(flag: str) -> Any:
    return _knob(False, flag, read=lambda command: bool(command.switch(flag)))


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


@dataclass(frozen=True)
class Knobs:
    """None leaves a setting to vLLM. Saved progress holds these fields, so they are only ever added to."""

    utilization: float | None = _number("gpu-memory-utilization", float, math.ulp(0), 1)
    kv_cache_bytes: int | None = _number("kv-cache-memory-bytes", human_int, 0)
    max_model_len: int | None = _number("max-model-len", length_or_auto)
    max_num_seqs: int | None = _number("max-num-seqs", int)
    max_num_batched_tokens: int | None = _number("max-num-batched-tokens", human_int)
    max_capture_size: int | None = _knob(
        None,
        "compilation-config",
        *SIZE_FLAGS,
        read=largest_capture_size,
        write=_write_capture_size,
        detail="largest capture size",
    )
    graph_mode: str | None = _knob(
        None, "compilation-config", read=_read_graph_mode, write=_write_graph_mode, detail="cudagraph_mode"
    )
    eager: bool = _switch("enforce-eager")
    kv_cache_dtype: str | None = _knob(None, "kv-cache-dtype", read=_read_cache_dtype)
    cpu_offload_gb: float | None = _number("cpu-offload-gb", float, 0, 10**6)
    tensor_parallel: int = _number("tensor-parallel-size", int, default=1)
    text_only: bool = _knob(
        False, "language-model-only", "limit-mm-per-prompt", read=_read_text_only, write=_write_text_only
    )
    media_limit: int | None = _knob(None, "limit-mm-per-prompt", read=_read_media_limit, write=_write_media_limit)
    expandable_segments: bool = _knob(False, variable=ALLOCATOR_VARIABLE, detail="expandable_segments")

    def differences(self, other: "Knobs") -> list[str]:
        theirs = vars(other)
        return [name for name, value in vars(self).items() if value != theirs[name]]


SPELLINGS: dict[str, Spelling] = {knob.name: knob.metadata["spelling"] for knob in fields(Knobs)}
FLAGS = {knob: spelling.flags for knob, spelling in SPELLINGS.items()}


def label_of(knob: str) -> str:
    spelling = SPELLINGS[knob]
    return f"{spelling.variable or '--' + spelling.flags[0]} {spelling.detail}".strip()


def _read_variable(name: str, text: str) -> int | None:
    if name == ALLOCATOR_VARIABLE:
        return _EXPANDABLE in text
    return next(iter(integers(text)), None)


def read_knobs(command: Command, environ: Mapping[str, str]) -> Knobs:
    values: dict[str, Any] = {
        knob: how.read(command) if how.read else _read_variable(how.variable, environ.get(how.variable, ""))
        for knob, how in SPELLINGS.items()
    }
    return Knobs(**values)


def flag_changes(command: Command, asked: Knobs, knobs: Knobs) -> Changes:
    """The flags that turn `command`, which means `asked`, into one that means `knobs`."""
    changes: Changes = {}
    for knob in asked.differences(knobs):
        spelling, value = SPELLINGS[knob], getattr(knobs, knob)
        if value is not None and spelling.write:
            spelling.write(command, changes, value)
        elif value is not None and spelling.flags:
            changes[spelling.flags[0]] = value if isinstance(value, bool) else "auto" if value == AUTO else str(value)
    if "kv-cache-memory-bytes" in changes and command.switch("enable-extensible-kv-cache"):
        changes["enable-extensible-kv-cache"] = False  # vLLM refuses the two together.
    return {flag: new for flag, new in changes.items() if not isinstance(new, dict) or new != command.mapping(flag)}


def changed_words(command: Command, asked: Knobs, knobs: Knobs) -> list[str]:
    return [word for name, value in flag_changes(command, asked, knobs).items() for word in spell(name, value)]


def variable_changes(environ: Mapping[str, str], knobs: Knobs) -> dict[str, str]:
    changes = {}
    for knob, spelling in SPELLINGS.items():
        name, value = spelling.variable, getattr(knobs, knob)
        if not name or value is None or value == _read_variable(name, environ.get(name, "")):
            continue
        changes[name] = str(value)
        if name == ALLOCATOR_VARIABLE:  # Its other settings stay.
            others = [part for part in environ.get(name, "").split(",") if part and "expandable_segments" not in part]
            changes[name] = ",".join([*others, f"expandable_segments:{value}"])
    return changes
