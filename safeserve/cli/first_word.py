"""Whether a command line begins with a command, a model or a mistake."""

import os
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches

from safeserve.cli.parser import COMMANDS
from safeserve.errors import UsageError

# Under these names a model's folder has always been served, so it still is.
_YIELD_TO_A_MODEL = ("help", "completion", "status", "report", "run")
_MODEL_FILES = ("config.json", "params.json", ".gguf", ".safetensors")
_ONLY_VLLM_HAS = (
    "bench", "chat", "collect-env", "complete", "download-kernels", "launch", "preload", "render", "run-batch",
    "snapshot",
)  # fmt: skip
_LIKELY_GUESSES = {
    **dict.fromkeys(("vllm", "start", "server"), "serve MODEL"),
    **dict.fromkeys(("log", "logs"), "diagnose LOG"),
    **dict.fromkeys(("list", "ls", "models"), "profile list"),
    **{action: f"profile {action} PROFILE" for action in ("show", "check", "export", "remove")},
    **dict.fromkeys(("ps", "history", "events"), "status"),
    **dict.fromkeys(("help", "stop"), "--help"),
    "version": "--version",
}
# High enough to leave alone the hub's models that have no owner in their name, such as gpt2 and t5-small.
_LEAST_LIKENESS = 0.75


def _is_model_on_disk(word: str) -> bool:
    """Not every folder is: many a working directory has one named `logs` or `profiles`."""
    with suppress(OSError, ValueError):
        return any(name.endswith(_MODEL_FILES) for name in os.listdir(word))
    return word.endswith(_MODEL_FILES)


def _suggestion(word: str, following: Sequence[str]) -> str | None:
    """The other words may be secret, so none is repeated."""
    if word in _ONLY_VLLM_HAS:
        return f"it is vLLM's, so run `vllm {word}`"
    if near := get_close_matches(word, [*COMMANDS, "help"], n=1, cutoff=_LEAST_LIKENESS):
        return f"did you mean `safeserve {near[0]}`?"
    if word in _LIKELY_GUESSES:
        return f"did you mean `safeserve {_LIKELY_GUESSES[word]}`?"
    # vLLM takes one model, so a second bare word shows that the first was meant as a command.
    if word.isalpha() and following and not following[0].startswith("-"):
        return f"the commands are {', '.join(COMMANDS)}"
    return None


def with_command(words: Sequence[str]) -> list[str]:
    """The command line as the parser takes it, with `serve` written out. Raises UsageError for a mistyped command."""
    if not words:
        return ["serve"]
    first, *following = words
    if first in ("-h", "--help") or (first in ("-v", "--version") and not following):
        return [first]
    if first in COMMANDS and first not in _YIELD_TO_A_MODEL:
        return list(words)
    if first.startswith("-") or "/" in first or _is_model_on_disk(first) or list(words[:2]) == ["vllm", "serve"]:
        return ["serve", *words]
    if first in COMMANDS:
        return list(words)
    if first == "help":
        return with_command([*following, "--help"])
    if suggestion := _suggestion(first.lower().replace("_", "-"), following):
        raise UsageError(f"{first} is not a command; {suggestion}\nIf it is a model's name, put `serve` before it.")
    return ["serve", *words]
