"""What safeserve itself costs: time to start, memory, CPU and log throughput."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil

from tests.rigs import nvml
from tests.rigs.harness import Rig, wait_for
from tests.rigs.nvml import StubGpu

MIB = 2**20
REFERENCE_IMPORT = "from pydantic import BaseModel"  # our heaviest import, timed beside us to show the machine's pace


@contextmanager
def rig_with(nvml_library):
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), nvml_library)
        rig.patience = 300
        rig.gpus(StubGpu(48))
        rig.world(gib=48)
        try:
            yield rig
        finally:
            rig.close()


def time_to_spawn(rig):
    """A script that notes the time stands in for vLLM, with package metadata beside it as a real install has."""
    prefix, stamp = rig.folder / "env", rig.folder / "stamp"
    (prefix / "lib/python3.11/site-packages/vllm-0.35.0.dist-info").mkdir(parents=True)
    (prefix / "bin").mkdir()
    (prefix / "bin/vllm").write_text(f"#!/bin/sh\n# from vllm.entrypoints\ndate +%s.%N > {stamp}\nexit 1\n")
    (prefix / "bin/vllm").chmod(0o755)
    rig.serve(rig.model()).ready().stop()  # leaves a saved profile
    samples = {"local model": [], "saved profile": [], "import": []}
    for _ in range(15):
        for name, words in (("local model", ["--safe-fresh"]), ("saved profile", [])):
            began = time.time()
            run = rig.serve(rig.model(), "--safe-vllm", prefix / "bin/vllm", *words)
            run.process.wait()
            assert ("saved profile" in run.said) == (name == "saved profile"), run.said
            samples[name].append(float(stamp.read_text()) - began)
        began = time.time()
        subprocess.run([sys.executable, "-c", REFERENCE_IMPORT], check=True)
        samples["import"].append(time.time() - began)
    base = median(samples.pop("import"))
    for name, seconds in samples.items():
        yield (
            f"Time until vLLM is spawned, {name}",
            f"{median(seconds):.2f} s, {median(seconds) / base:.2f} x the import",
        )


def while_idle(rig):
    process = psutil.Process(rig.serve(rig.model()).ready().process.pid)
    time.sleep(1)
    before = sum(process.cpu_times()[:2])
    time.sleep(60)
    yield "CPU while serving", f"{(sum(process.cpu_times()[:2]) - before) / 60:.2%} of a core"
    yield "Memory while serving", f"{process.memory_info().rss / MIB:.0f} MiB"


def under_a_flood(rig, lines=10_000_000):
    rig.world(gib=48, behaviour={"chatter": lines})
    counter = subprocess.Popen(["wc", "-l"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    run = rig.serve(rig.model(), stdout=counter.stdin).ready()
    counter.stdin.close()
    process, began, sizes = psutil.Process(run.process.pid), time.monotonic(), []
    wait_for(lambda: sizes.append(process.memory_info().rss / MIB) or "chatter done" in run.err, 600)
    seconds = time.monotonic() - began
    run.stop()
    assert int(counter.stdout.read()) >= lines, "lines were dropped"
    yield "Log pass-through", f"{lines / seconds:,.0f} lines a second"
    yield (
        f"Memory over {lines:,} lines",
        f"{sizes[len(sizes) // 10]:.0f} MiB after a tenth, {max(sizes):.0f} MiB at most",
    )


def table(nvml_library):
    lines = ["| Measure | Result |", "| --- | --- |"]
    for measure in (time_to_spawn, while_idle, under_a_flood):
        with rig_with(nvml_library) as rig:
            lines += [f"| {name} | {result} |" for name, result in measure(rig)]
    return "\n".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(table(nvml.build(Path(folder))))
