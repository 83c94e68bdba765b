"""Builds the stub NVML library and describes GPUs to it."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

GIB = 2**30
NO_MEMORY_INFO, NO_V2, NO_PROCESSES = 1, 2, 4


@dataclass
class StubGpu:
    gib: float = 24  # as CUDA would report it
    used_gib: float = 0
    name: str = "Simulated GPU"
    holders: list = field(default_factory=list)  # (pid, GiB, is graphics)
    quirks: int = 0
    parent: int = -1
    reserved_gib: float = 0.5
    ledger: str | None = None  # of a `SharedCard`, whose holders are shown too


def build(folder):
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def describe(path, gpus):
    lines = []
    for at, gpu in enumerate(gpus):
        sizes = [int(gib * GIB) for gib in (gpu.gib + gpu.reserved_gib, gpu.reserved_gib, gpu.gib - gpu.used_gib)]
        uuid = f"{'GPU' if gpu.parent < 0 else 'MIG'}-{at}{at}aa-bbbb"
        lines.append(" ".join(map(str, ["gpu", *sizes, gpu.parent, gpu.quirks, uuid, gpu.name])))
        lines += [f"process {at} {pid} {int(gib * GIB)} {int(graphics)}" for pid, gib, graphics in gpu.holders]
        lines += [f"ledger {at} {gpu.ledger}"] if gpu.ledger else []
    path.with_suffix(".new").write_text("\n".join(lines) + "\n")
    path.with_suffix(".new").replace(path)
