"""Asks the hub for a model's quantized copies that can be trusted, in a process of its own as `hub.py` does.

Whoever uploads a copy says which model it was made from, and popularity can be bought. So only who published it counts.
"""

import json
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from safeserve.preflight.hub import Repository, answers_about, patiently

# Besides the model's owner. After the owners, these two have the most copies in vLLM's own recipes.
PUBLISHERS = ("RedHatAI", "nvidia")
_MOST_LISTED, _MOST_READ = 100, 4  # of each publisher's, by their downloads
# What a copy's name may add to the original's. Any other word may stand for a fine-tune.
_FORMAT_WORD = re.compile(r"awq|gptq|(nv|mx)?fp[48]|int[48]|w[48]a(4|8|16)|[48]bits?|quantized|dynamic|static|block|kv")
_NAME, _COMMIT = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII), re.compile(r"[0-9a-f]{40}")


def _words(name: str) -> set[str]:
    return set(re.split(r"[-_/]|\.(?!\d)", name.lower()))


def _has_plain_name(copy: str, model: str) -> bool:
    """Some publishers put the owner's name first, as in Meta-Llama."""
    own = _words(copy.partition("/")[2])
    return _words(model.partition("/")[2]) <= own and all(map(_FORMAT_WORD.fullmatch, own - _words(model)))


def _files(listed: Any, ending: str) -> list[str]:
    return [one.rfilename for one in listed.siblings or () if one.rfilename.endswith(ending)]


@patiently
def _listed(model: str, publisher: str, token: str | None) -> list[Any]:
    from huggingface_hub import list_models

    found = list_models(
        filter=f"base_model:quantized:{model}", author=publisher, sort="downloads", limit=_MOST_LISTED,
        expand=["sha", "siblings", "gated", "disabled"], token=token,
    )  # fmt: skip
    return [
        one
        for one in found
        if _NAME.fullmatch(one.id) and one.id.startswith(f"{publisher}/") and _has_plain_name(one.id, model)
        if _COMMIT.fullmatch(one.sha or "") and _files(one, ".safetensors") and not (one.gated or one.disabled)
    ][:_MOST_READ]


def _answers(listed: Any, original: Repository) -> Iterator[dict[str, Any]]:
    """Nothing for a copy with a Python file that is not the original's, byte for byte."""
    copy = Repository(listed.id, listed.sha, original.access["token"], original.folder)
    if all(copy.metadata(name).etag == original.metadata(name).etag for name in _files(listed, ".py")):
        yield from islice(answers_about(copy, mistral_first=False), 2)  # Its total size is enough.


def main() -> None:
    original = Repository(*json.load(sys.stdin))

    def describe(listed: Any) -> None:
        with suppress(Exception):  # The client's exceptions differ between its versions. Any rules this copy out.
            for answer in _answers(listed, original):
                sys.stdout.write(json.dumps(answer | {"name": listed.id, "commit": listed.sha}) + "\n")
                sys.stdout.flush()

    def describe_those_of(publisher: str) -> None:
        with ThreadPoolExecutor(_MOST_READ) as pool:
            pool.map(describe, _listed(original.model, publisher, original.access["token"]))

    publishers = dict.fromkeys((original.model.partition("/")[0], *PUBLISHERS))
    with ThreadPoolExecutor(len(publishers)) as pool:
        pool.map(describe_those_of, publishers)
