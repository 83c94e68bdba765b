"""Finds the files that describe a model, in a folder, the cache or on the hub. None of its code is run."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safeserve.engine.command import Command
from safeserve.engine.release import Feature
from safeserve.files import read_json, reason, require_plain_file
from safeserve.preflight.hub import SIDE_FILES, ask_hub, cache_folders, repository_name, snapshot_of
from safeserve.preflight.weight_files import CONSOLIDATED, Checkpoint, read_checkpoint
from safeserve.units import MIB

_MOST_CONFIG_BYTES = 16 * MIB  # A list of quantized layers can take 6 MB.
_ACCESS = "Check the name; for a gated or private model, accept its licence on the hub and set HF_TOKEN."
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    # By file name. `params.json` is here only if vLLM will prefer it to `config.json`.
    documents: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    commit: str | None = None
    download: tuple[Path, int] | None = None  # where the weights will go, and how much is still to come
    problem: str | None = None  # why there is no config
    fix: str = ""  # given only when vLLM will fail for the same reason
    unchecked: tuple[str, ...] = ()  # files of which the hub did not say whether they exist

    @property
    def config(self) -> dict[str, Any] | None:
        return self.documents.get("config.json", self.documents.get("params.json"))

    @property
    def weight_bytes(self) -> int | None:
        return self.checkpoint.total_bytes

    @property
    def source(self) -> str:
        return self.checkpoint.source

    @property
    def digest(self) -> str | None:
        """Changes when the model does, in any way that bears on memory."""
        if self.config is None:
            return None
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]


def _prefers_mistral(command: Command, flag: str) -> bool:
    """Whether vLLM takes Mistral's own format where a model has both, for --config-format or --load-format."""
    wanted = command.text(flag) or "auto"
    return wanted == "mistral" or (wanted == "auto" and command.release.has(Feature.MISTRAL_FORMAT_FIRST))


def _document(path: Path) -> dict[str, Any]:
    require_plain_file(path)
    return read_json(path, _MOST_CONFIG_BYTES)


def _from_folder(folder: Path, weights: Path, command: Command) -> ModelFiles:
    consolidated = any(folder.glob(CONSOLIDATED)) or command.text("config-format") == "mistral"
    mistral = consolidated and _prefers_mistral(command, "config-format")
    mistral = (mistral or not (folder / "config.json").exists()) and (folder / "params.json").exists()
    needed = "params.json" if mistral else "config.json"
    documents: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys((needed, "config.json", *SIDE_FILES)):
        try:
            if name == needed or (folder / name).exists():
                documents[name] = {} if name == "modules.json" else _document(folder / name)
        except (OSError, ValueError) as error:
            return ModelFiles(problem=f"cannot read {folder / name}: {reason(error)}")
    return ModelFiles(documents, read_checkpoint(weights, consolidated_first=_prefers_mistral(command, "load-format")))


def _from_cache(repositories: list[Path], revision: str | None, command: Command) -> ModelFiles:
    snapshots = list(filter(os.path.isdir, (snapshot_of(repository, revision) for repository in repositories)))
    for snapshot in snapshots:
        if (files := _from_folder(snapshot, snapshots[0], command)).documents:
            return replace(files, commit=snapshot.name)
    return ModelFiles()


def _is_on(environ: Mapping[str, str], *names: str) -> bool:
    return any(environ.get(name, "").lower() in ("1", "true", "yes", "on") for name in names)


def is_offline(environ: Mapping[str, str]) -> bool:
    return _is_on(environ, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def from_answer(answer: Mapping[str, Any]) -> ModelFiles:
    checkpoint = Checkpoint(**answer.get("checkpoint", {}))
    return ModelFiles(answer["documents"], checkpoint, answer["commit"], unchecked=tuple(answer["unchecked"]))


def find_model(
    name: str, command: Command, environ: Mapping[str, str], *, revision: str | None, use_hub: bool
) -> ModelFiles:
    if os.path.isdir(name):
        return _from_folder(Path(name), Path(name), command)
    redirected = _is_on(environ, "VLLM_USE_MODELSCOPE") or "VLLM_MODEL_REDIRECT_PATH" in environ
    if name.startswith(("/", "./", "../")) and not (os.path.exists(name) or redirected or ":" in name):
        return ModelFiles(problem=f"the model folder {name} does not exist", fix="Check the path.")
    if redirected or os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        return ModelFiles(problem=f"{name} is not a folder or a name on the Hugging Face hub")
    repositories = [cache / repository_name(name) for cache in cache_folders(command, environ)]
    cached = _from_cache(repositories, revision, command)
    if cached.checkpoint.complete or not use_hub or is_offline(environ):
        return cached if cached.config else ModelFiles(problem=f"{name} is not in the cache, and the hub is not asked")

    answer = ask_hub(name, revision, command.text("hf-token"), _prefers_mistral(command, "config-format"))
    if "documents" not in answer:
        problem = f"{name} " + answer.get("refusal", f"could not be read from the hub ({answer['problem']})")
        return cached if cached.config else ModelFiles(problem=problem, fix=_ACCESS if "refusal" in answer else "")
    files = from_answer(answer)
    if not files.weight_bytes or command.text("load-format") == "dummy":
        return files
    # The hub's client never resumes what a killed download has left.
    whole = (blob for blob in repositories[0].glob("blobs/*") if blob.is_file() and blob.suffix != ".incomplete")
    fetched = sum(blob.stat().st_size for blob in whole)
    return replace(files, download=(repositories[0].parent, files.weight_bytes - fetched))
