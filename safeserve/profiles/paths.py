"""The local files that a command names. A profile must find them from any folder, and a container must mount them."""

import json
import os
import re
from typing import Any

from safeserve.engine.command import read_structure

# Flags and JSON keys whose value is a path, unless it is a name on the hub or the text itself.
_MAY_BE_A_PATH = re.compile(
    r"(.*-)?(model|tokenizer|path|file|plugin|adapter)|chat-template|generation-config|ssl-(keyfile|certfile|ca-certs)"
    r"|(lora-modules|prompt-adapters|default-mm-loras)"
)
# Places that vLLM writes to, which need not exist yet.
_ALWAYS_A_PATH = re.compile(r".*-(dir|directory|folder|(save|storage|dump|media)-path)|uds")
_NEVER_A_PATH = ("served-model-name", "root-path", "disable-access-log-for-endpoints", "name", "base-model-name")
_NAMED_PATHS = ("lora-modules", "prompt-adapters")  # name=path
_MODES = {"generation-config": ("auto", "vllm")}


def _is_path(name: str, text: str) -> bool:
    if name in _NEVER_A_PATH or text in ("", "None", *_MODES.get(name, ())) or "://" in text or "\n" in text:
        return False
    spelled_as_path = text.startswith(("/", "./", "../"))
    if _ALWAYS_A_PATH.fullmatch(name):
        return not text.startswith("~")
    if _MAY_BE_A_PATH.fullmatch(name):
        return os.path.exists(text) or (spelled_as_path and not (name == "chat-template" and "{" in text))
    return spelled_as_path and text != "/" and os.path.exists(text)


class LocalPaths:
    """Makes the paths in values absolute, and keeps them in `found`."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def resolve(self, name: str, text: str) -> str:
        if name != "chat-template" and (structure := read_structure(text)) is not None:
            resolved = self._inside(name, structure)
            return text if resolved == structure else json.dumps(resolved, default=str)
        label, equals, path = text.partition("=") if name in _NAMED_PATHS and "=" in text else ("", "", text)
        if not _is_path(name, path):
            return text
        if not os.path.isabs(path):
            # After a symbolic link, ".." cannot be dropped from the text.
            path = os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
        self.found += [path] if path not in self.found else []
        return label + equals + path

    def _inside(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            by_modality = name == "default-mm-loras"
            return {k: self._inside("path" if by_modality else str(k).replace("_", "-"), v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._inside(name, item) for item in value]
        return self.resolve(name, value) if isinstance(value, str) else value
