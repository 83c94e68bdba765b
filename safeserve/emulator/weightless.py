"""All that vLLM reads of a model except its weights, gathered where no real start looks.

A download into the usual cache would move its `main` to a snapshot without weights. So a rehearsal has a cache of its
own, which is filled beforehand, and vLLM then runs offline.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from safeserve.emulator import EmulatorError
from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import draft_model
from safeserve.engine.values import speculation
from safeserve.files import read_json, reason
from safeserve.preflight.hub import cache_folders, read_headers, repository_name, snapshot_of
from safeserve.preflight.machine import model_name
from safeserve.units import MIB

# Configs, tokenizers, chat templates, and the code that --trust-remote-code runs.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.jinja", "*.py"]
_MOST_INDEX_BYTES = 256 * MIB
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Every word is the one unknown word. vLLM accepts any token id below the vocabulary size in the model's config.
_STAND_IN_TOKENIZER = {
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"word": 0, "end": 1}, "unk_token": "word"},
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "word", "eos_token": "end"},
}


def dummy_weights(command: Command) -> dict[str, Value]:
    flags: dict[str, Value] = {"load-format": "dummy"}
    if command.given("model-loader-extra-config"):
        flags["model-loader-extra-config"] = {}  # The dummy loader refuses any.
    return flags


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def has_media_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in _PROCESSOR_FILES)


def write_stand_in_tokenizer(folder: Path) -> Path:
    folder.mkdir()
    for name, document in _STAND_IN_TOKENIZER.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def _sources(command: Command) -> Iterator[tuple[str | None, str | None]]:
    """Each model that vLLM reads files of, with its revision."""
    yield model_name(command), command.text("revision")
    yield command.text("hf-config-path"), command.text("revision")
    yield command.text("tokenizer"), command.text("tokenizer-revision")
    yield draft_model(command), speculation(command).get("revision")


def _download(name: str, revision: str | None, token: str | None, cache: Path) -> None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    snapshot = hub.snapshot_download(name, revision=revision, token=token, cache_dir=cache, allow_patterns=_SMALL_FILES)
    # From the tensors' names and types vLLM learns which layers are quantized, and whether the head is tied.
    index = Path(snapshot, "model.safetensors.index.json")
    shards = (
        set(read_json(index, _MOST_INDEX_BYTES)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    with suppress(EntryNotFoundError):  # Its weights have another format.
        for file, content in read_headers(name, shards, revision, token).items():
            header = {tensor: asdict(facts) for tensor, facts in content.tensors.items()}
            text = json.dumps(header).encode()
            Path(snapshot, Path(file).name).write_bytes(len(text).to_bytes(8, "little") + text)


def gather(command: Command, environ: Mapping[str, str], cache: Path) -> dict[str, Path]:
    """Fills `cache`, and returns the folder of each model that the command names. Raises EmulatorError."""
    folders: dict[str, Path] = {}
    cache.mkdir()
    for name, revision in _sources(command):
        if not name or name in folders:
            continue
        if os.path.exists(name) or name.startswith(("/", ".")):
            folders[name] = Path(name)
            continue
        repository = cache / repository_name(name)
        try:
            _download(name, revision, command.text("hf-token"), cache)
        except Exception as error:  # The client's exceptions differ between its versions.
            places = (folder / repository.name for folder in cache_folders(command, environ))
            if not (cached := next((one for one in places if snapshot_of(one, revision).is_dir()), None)):
                raise EmulatorError(f"{name} is not in the cache, and the hub gave: {reason(error)}") from None
            with suppress(FileNotFoundError):  # What a download that broke off has left.
                repository.rename(cache / f"{repository.name}.partial")
            repository.symlink_to(cached.absolute())  # Offline, the hub's client only reads.
        folders[name] = snapshot_of(repository, revision)
    return folders
