"""Asks the Hugging Face hub about one model, in a process of its own.

The parent can then bound the time whatever the client's own time-outs are, and does not carry the client's imports
for as long as it serves. Each answer is one JSON line, so that the earlier ones count even if time runs out.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safeserve.files import read_json

SECONDS = 6
# Headers take a request for each file; beyond this many, the index's total is as good and much quicker.
_MOST_SHARDS = 8
_REFUSALS = {
    "GatedRepoError": "is gated, and no token here has access to it",
    "RepositoryNotFoundError": "does not exist on the hub, or is private",
    "RevisionNotFoundError": "has no such revision on the hub",
}


def ask_hub(model: str, revision: str | None, token: str | None) -> dict[str, Any]:
    """Any of `commit`, `config`, `bytes`, `source`, and `refusal` or `problem`."""
    try:
        # A folder of its own: a download into the real cache would move `main` to a snapshot without weights.
        with tempfile.TemporaryDirectory(prefix="safeserve-") as folder:
            question = json.dumps({"model": model, "revision": revision, "token": token, "folder": folder})
            environ = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            argv = [sys.executable, "-m", __name__]
            options: dict[str, Any] = {"capture_output": True, "timeout": SECONDS, "env": environ, "cwd": folder}
            output = subprocess.run(argv, input=question.encode(), **options).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    except OSError as error:
        return {"problem": str(error)}
    answer: dict[str, Any] = {"problem": f"no answer within {SECONDS} s"}
    for line in output.splitlines():
        with suppress(ValueError):
            answer |= json.loads(line)
    return answer


def _answers(model: str, revision: str | None, token: str | None, folder: str) -> Iterator[dict[str, Any]]:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    def metadata(name: str) -> Any:
        return hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=revision), token=token)

    def document(name: str) -> dict[str, Any]:
        return read_json(Path(hub.hf_hub_download(model, name, revision=revision, token=token, cache_dir=folder)))

    yield {"commit": metadata("config.json").commit_hash}
    yield {"config": document("config.json")}
    shards = 1
    for weights in ("model.safetensors", "pytorch_model.bin"):
        with suppress(EntryNotFoundError):
            index = document(f"{weights}.index.json")
            shards = len(set(index["weight_map"].values()))
            yield {"bytes": index["metadata"]["total_size"], "source": "the index"}
            break
        with suppress(EntryNotFoundError):
            yield {"bytes": metadata(weights).size, "source": "file sizes"}
            break
    if shards <= _MOST_SHARDS:
        files = hub.get_safetensors_metadata(model, revision=revision, token=token).files_metadata.values()
        spans = [tensor.data_offsets for file in files for tensor in file.tensors.values()]
        yield {"bytes": sum(end - start for start, end in spans), "source": "safetensors headers"}


def _main() -> None:
    try:
        for answer in _answers(**json.load(sys.stdin)):
            print(json.dumps(answer), flush=True)
    except Exception as error:  # The client's exceptions differ between its versions, and none may stop a launch.
        kind = type(error).__name__
        print(json.dumps({"refusal": _REFUSALS[kind]} if kind in _REFUSALS else {"problem": kind}))


if __name__ == "__main__":
    _main()
