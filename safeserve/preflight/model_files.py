"""A model's config and the size of its weights, from a folder, the cache or the hub. None of its code is run."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safeserve.budget.setup import Model
from safeserve.budget.shape import read_shape
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import speculation
from safeserve.files import read_json, reason
from safeserve.units import MIB

_MOST_HEADER_BYTES = 100 * MIB  # safetensors' own limit
_MOST_WEIGHT_BYTES = 2**60
_ACCESS = "Check the name; for a gated or private model, accept its licence on the hub and set HF_TOKEN."
_ROPE_KEYS = {"rope_scaling", "rope_parameters"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    config: dict[str, Any] | None = None
    weight_bytes: int | None = None
    source: str = "the config"  # of the weights' size
    commit: str | None = None
    download: tuple[Path, int] | None = None  # where the weights will go, and how much is still to come
    problem: str | None = None  # why there is no config
    fix: str = ""  # given only when vLLM will fail for the same reason

    @property
    def digest(self) -> str | None:
        """Changes when the model does, in any way that bears on memory."""
        if self.config is None:
            return None
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]


def _byte_count(value: Any) -> int:
    if not 0 <= value <= _MOST_WEIGHT_BYTES:
        raise ValueError("not a size")
    return int(value)


def _tensor_bytes(path: Path) -> int:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= _MOST_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(length))
    spans = [tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__"]
    return sum(_byte_count(end) - _byte_count(start) for start, end in spans)


def _weights_in(folder: Path) -> tuple[int | None, str, bool]:
    """Their size, how it was found, and whether all the files are there."""
    unreadable = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        files, total = sorted(folder.glob(pattern)), None
        # A folder may hold the same weights twice, in shards and consolidated.
        files = [file for file in files if not file.name.startswith(("consolidated", "adapter"))] or files
        with suppress(*unreadable, StopIteration):
            index = read_json(next(iter(sorted(folder.glob(f"{pattern}.index.json"), reverse=True))))
            files = [folder / name for name in sorted(set(index.get("weight_map", {}).values()))] or files
            total = _byte_count(index["metadata"]["total_size"])
        counts = {int(count) for file in files for count in re.findall(r"\d-of-(\d+)\.", file.name)}
        complete = bool(files) and all(file.is_file() for file in files) and len(files) >= max(counts, default=0)
        if complete and pattern == "*.safetensors":
            with suppress(*unreadable):
                return sum(map(_tensor_bytes, files)), "safetensors headers", True
        if total and total > 0:
            return total, "the index", complete
        # Files this small are Git LFS pointers.
        if complete and (total := sum(file.stat().st_size for file in files)) > MIB:
            return total, "file sizes", True
    return None, "the config", False


def _config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json", 16 * MIB)


def _from_folder(folder: Path) -> ModelFiles:
    try:
        config = _config_in(folder)
    except (OSError, ValueError) as error:
        return ModelFiles(problem=f"cannot read {folder / 'config.json'}: {reason(error)}")
    weights, source, _ = _weights_in(folder)
    return ModelFiles(config, weights, source)


def _cache_folders(command: Command, environ: Mapping[str, str]) -> list[Path]:
    """vLLM keeps weights under `--download-dir`, but the config in the usual cache."""
    home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    usual = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return [Path(os.path.expanduser(folder)) for folder in (command.text("download-dir"), usual) if folder]


def _from_cache(repositories: list[Path], revision: str | None) -> tuple[ModelFiles, bool]:
    snapshots = []
    for repository in repositories:
        commit = revision or "main"
        with suppress(OSError, ValueError):
            commit = (repository / "refs" / commit).read_text().strip()
        if os.path.isdir(snapshot := repository / "snapshots" / commit):
            snapshots.append(snapshot)
    for snapshot in snapshots:
        try:
            config = _config_in(snapshot)
        except (OSError, ValueError):
            continue
        weights, source, complete = _weights_in(snapshots[0])
        return ModelFiles(config, weights, source, snapshot.name), complete
    return ModelFiles(), False


def _is_on(environ: Mapping[str, str], *names: str) -> bool:
    return any(environ.get(name, "").lower() in ("1", "true", "yes", "on") for name in names)


def find_model(
    name: str, command: Command, environ: Mapping[str, str], *, revision: str | None, use_hub: bool
) -> ModelFiles:
    if os.path.isdir(name):
        return _from_folder(Path(name))
    redirected = _is_on(environ, "VLLM_USE_MODELSCOPE") or "VLLM_MODEL_REDIRECT_PATH" in environ
    if name.startswith(("/", "./", "../")) and not (os.path.exists(name) or redirected or ":" in name):
        return ModelFiles(problem=f"the model folder {name} does not exist", fix="Check the path.")
    if redirected or os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        return ModelFiles(problem=f"{name} is not a folder or a name on the Hugging Face hub")
    repositories = [cache / f"models--{name.replace('/', '--')}" for cache in _cache_folders(command, environ)]
    cached, complete = _from_cache(repositories, revision)
    if complete or not use_hub or _is_on(environ, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        return cached if cached.config else ModelFiles(problem=f"{name} is not in the cache, and the hub is not asked")
    from safeserve.preflight.hub import ask_hub

    answer = ask_hub(name, revision, command.text("hf-token"))
    if "config" not in answer:
        problem = f"{name} " + answer.get("refusal", f"could not be read from the hub ({answer['problem']})")
        return cached if cached.config else ModelFiles(problem=problem, fix=_ACCESS if "refusal" in answer else "")
    files = ModelFiles(answer["config"], answer.get("bytes"), answer.get("source", "the config"), answer["commit"])
    if not files.weight_bytes or command.text("load-format") == "dummy":
        return files
    fetched = sum(blob.stat().st_size for blob in repositories[0].glob("blobs/*") if blob.is_file())
    return replace(files, download=(repositories[0].parent, files.weight_bytes - fetched))


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override reaches into a nested config but replaces any other mapping."""
    result = dict(config)
    if overrides.keys() & _ROPE_KEYS:  # The two are names for one setting.
        result = {key: value for key, value in config.items() if key not in _ROPE_KEYS}
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict) and key.endswith("_config")
        result[key] = _overridden(config[key], value) if nested else value
    return result


def describe_model(files: ModelFiles, command: Command, environ: Mapping[str, str], *, use_hub: bool) -> Model | None:
    if files.config is None:
        return None
    overrides = command.mapping("hf-overrides")
    if command.given("rope-scaling"):
        overrides["rope_scaling"] = command.mapping("rope-scaling")
    shape, stored = read_shape(_overridden(files.config, overrides)), read_shape(files.config)
    if not shape:
        return None
    # With fewer or narrower layers than the checkpoint has, its size says nothing.
    same_weights = stored and (len(stored.layers), stored.hidden) == (len(shape.layers), shape.hidden)
    model = Model(shape, files.weight_bytes if same_weights else None)
    drafting = speculation(command)
    name = drafting.get("model")
    if not isinstance(name, str) or name in ("ngram", "[ngram]", command.model):
        return model
    draft = find_model(name, command, environ, revision=drafting.get("revision"), use_hub=use_hub)
    if draft.config and (draft_shape := read_shape(draft.config)):
        return replace(model, draft=Model(draft_shape, draft.weight_bytes))
    return replace(model, shape=replace(shape, unmodelled=(*shape.unmodelled, "the draft model")))
