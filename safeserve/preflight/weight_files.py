"""The size of a checkpoint, and the names of its tensors, from the files in a folder."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.files import read_json, require_plain_file
from safeserve.units import MIB

CONSOLIDATED = "consolidated*.safetensors"  # Mistral's own format
_MOST_HEADER_BYTES = 100 * MIB  # safetensors' own limit
_MOST_WEIGHT_BYTES = 2**60
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Checkpoint:
    total_bytes: int | None = None
    source: str = "the config"  # of that size
    complete: bool = False  # whether all its files are there
    tensors: dict[str, int] | None = None  # the bytes of each once it is loaded


def byte_count(value: Any) -> int:
    if not 0 <= value <= _MOST_WEIGHT_BYTES:
        raise ValueError("not a size")
    return int(value)


def from_headers(entries: Iterable[tuple[str, str, Any]]) -> Checkpoint:
    """From the name, data type and offsets of each tensor."""
    total, tensors = 0, {}
    for name, dtype, (start, end) in entries:
        total += (size := byte_count(byte_count(end) - byte_count(start)))
        # vLLM loads float32 weights in 16 bits, but keeps the scales of quantized ones as they are.
        tensors[name] = size // 2 if dtype == "F32" and "scale" not in name else size
    return Checkpoint(byte_count(total), "safetensors headers", True, tensors)


def _header(path: Path) -> Iterator[tuple[str, str, Any]]:
    require_plain_file(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= _MOST_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(length))
    for name, tensor in header.items():
        if name != "__metadata__":
            yield name, tensor.get("dtype"), tensor["data_offsets"]


def _read_format(folder: Path, pattern: str, index_name: str) -> Checkpoint | None:
    files, total = sorted(folder.glob(pattern)), None
    if pattern != CONSOLIDATED:  # A folder may hold the same weights twice, or a LoRA adapter beside them.
        files = [file for file in files if not file.name.startswith(("consolidated", "adapter"))]
    with suppress(*_UNREADABLE):
        require_plain_file(folder / index_name)
        index = read_json(folder / index_name)
        files = [folder / name for name in sorted(set(index.get("weight_map", {}).values()))] or files
        total = byte_count(index["metadata"]["total_size"])
    counts = {int(count) for file in files for count in re.findall(r"\d-of-(\d{1,9})\.", file.name)}
    complete = bool(files) and all(file.is_file() for file in files) and len(files) >= max(counts, default=0)
    if complete and pattern.endswith(".safetensors"):
        with suppress(*_UNREADABLE):
            if (checkpoint := from_headers(entry for file in files for entry in _header(file))).total_bytes:
                return checkpoint
    if total:
        return Checkpoint(total, "the index", complete)
    # Files this small are Git LFS pointers.
    if complete and (total := sum(file.stat().st_size for file in files)) > MIB:
        return Checkpoint(total, "file sizes", True)
    return None


def read_checkpoint(folder: Path, *, consolidated_first: bool) -> Checkpoint:
    formats = [
        ("*.safetensors", "model.safetensors.index.json"),
        ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
    ]
    formats.insert(0 if consolidated_first else 1, (CONSOLIDATED, "consolidated.safetensors.index.json"))
    return next(filter(None, (_read_format(folder, *names) for names in formats)), Checkpoint())
