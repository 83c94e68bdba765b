"""`scripts/calibrate`: scores the emulator on starts logged on real GPUs, and fits the driver's costs to them.

Each start runs on its own release of vLLM. The fit takes the cache to fall in step with each cost, which is only
roughly so where vLLM extrapolates its graphs: run this again after changing one. The starts are not part of the
project.
"""

import argparse
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from safeserve.emulator.driver_costs import (
    FIRST_GRAPH_BYTES,
    GRAPH_NODE_BYTES,
    HOPPER_LIBRARY_BYTES,
    LIBRARY_BYTES,
    LIKE_HOPPER,
)
from safeserve.units import GIB, KIB, MIB, size
from scripts.tools.fit_overhead import source_of
from tests.rigs import official
from tests.rigs.runnable_models import add_tokenizer

from . import recordings
from .launches import Launch

OLDEST_MINOR, MOST_RANKS = 29, 2
TARGET_GIB = 0.15
UNNAMED_CARD = "RTX PRO 6000 Blackwell"  # by its size
# A start is taken for a first one, with a cold compile cache, unless its note says this.
RESTARTED = re.compile(r"second start|a restart")
AVAILABLE_CACHE = re.compile(r"Available KV cache memory: ([\d.]+) GiB")
FINAL_CACHE = re.compile(r"Extended KV cache to \d+ blocks \(([\d.]+) GiB")
SIZES_TRIED, NODE_SIZES_TRIED = range(0, 260 * MIB, 10 * MIB), range(0, 16 * KIB, KIB)


def _ranks(row):
    flags = row["flags"]
    return int(flags[flags.index("--tensor-parallel-size") + 1]) if "--tensor-parallel-size" in flags else 1


def comparable_rows(folder):
    """Starts of text models on recent releases that fit two cards."""
    for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines()):
        is_text = "vision_config" not in json.loads((folder / "models" / row["model"] / "config.json").read_text())
        is_recent = int(row["vllm_version"].split(".")[1]) >= OLDEST_MINOR
        if row["budget_usable"] and is_text and is_recent and _ranks(row) <= MOST_RANKS:
            yield row


def copy_model(folder, name):
    (model := recordings.folder() / "models" / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / "models" / name / "config.json", model / "config.json")
    add_tokenizer(model)


def launch_of(row):
    model, card = str(recordings.folder() / "models" / row["model"]), row["gpu"] or UNNAMED_CARD
    return Launch(row["vllm_version"], card, model, tuple(row["flags"]), count=_ranks(row), gib=row["gpu_total_gib"])


class Costs(NamedTuple):
    """Those that a start's cache depends on. A context and NCCL's communicators exist before vLLM begins to count."""

    library_bytes: float
    hopper_library_bytes: float
    first_graph_bytes: float
    graph_node_bytes: float

    def __str__(self):
        libraries = f"libraries {size(self.library_bytes)}, on Hopper {size(self.hopper_library_bytes)}"
        return f"{libraries}; the first graph {size(self.first_graph_bytes)}; a node {size(self.graph_node_bytes)}"


SHIPPED = Costs(LIBRARY_BYTES, HOPPER_LIBRARY_BYTES, FIRST_GRAPH_BYTES, GRAPH_NODE_BYTES)


@dataclass(frozen=True)
class Start:
    source: str
    is_like_hopper: bool
    graph_nodes: int
    error_bytes: float  # the emulated cache less the real one, with the shipped costs

    def _taken(self, costs):
        graphs = costs.first_graph_bytes + self.graph_nodes * costs.graph_node_bytes if self.graph_nodes else 0
        return graphs + (costs.hopper_library_bytes if self.is_like_hopper else costs.library_bytes)

    def error(self, costs):
        return self.error_bytes + self._taken(SHIPPED) - self._taken(costs)


def emulate_start(row):
    launch, seen = launch_of(row), row["observed"]
    recording = recordings.play(launch)
    if RESTARTED.search(row["note"] or ""):
        recording = recordings.play(launch, recording.compile_keys)
    label = f"{row['id']} {row['model']}, {launch.card}, vLLM {launch.release}"
    # With an extensible cache, what is "available" is only a ceiling.
    key, pattern = ("final_kv_gib", FINAL_CACHE) if "final_kv_gib" in seen else ("available_kv_gib", AVAILABLE_CACHE)
    if not (recording.held and (found := pattern.findall(recording.start_log))):
        errors = re.findall(r"\w+Error: .*", recording.log)
        return print(f"{label}: DID NOT RUN: {errors[0][:200] if errors else 'no error was logged'}", flush=True)
    emulated_gib = min(map(float, found))
    print(f"{label}: real {seen[key]:.2f} GiB, emulated {emulated_gib - seen[key]:+.2f}", flush=True)
    is_like_hopper = official.cards(launch.card).kind.capability[0] in LIKE_HOPPER
    return Start(source_of(row), is_like_hopper, recording.graph_nodes, (emulated_gib - seen[key]) * GIB)


def fit(starts):
    """The costs with the least absolute error, which a few odd starts cannot pull far."""

    def with_hopper(library, first_graph, node):
        without = Costs(library, 0, first_graph, node)
        left_over = [start.error(without) for start in starts if start.is_like_hopper]
        return without._replace(hopper_library_bytes=median(left_over) if left_over else library)

    candidates = (with_hopper(*each) for each in product(SIZES_TRIED, SIZES_TRIED, NODE_SIZES_TRIED))
    return min(candidates, key=lambda costs: sum(abs(start.error(costs)) for start in starts))


def summary(errors):
    gib = [round(error / GIB, 2) for error in errors]
    return (
        f"median error {median(map(abs, gib)):.2f} GiB, from {min(gib):+.2f} to {max(gib):+.2f}; "
        f"{sum(abs(each) <= TARGET_GIB for each in gib)} of {len(gib)} within {TARGET_GIB}; "
        f"{sum(each > 0 for each in gib)} optimistic and {sum(each < 0 for each in gib)} pessimistic"
    )


def main():
    parser = argparse.ArgumentParser("scripts/calibrate", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds rows.jsonl, and a config for each model in models/")
    parser.add_argument("--list-releases", action="store_true", help="only print the releases of vLLM that it needs")
    arguments = parser.parse_args()
    if not (arguments.folder / "rows.jsonl").is_file():
        parser.error(f"{arguments.folder} has no rows.jsonl")
    rows = list(comparable_rows(arguments.folder))
    if arguments.list_releases:
        return print(*sorted({row["vllm_version"] for row in rows}))
    official.require_offline()
    for name in {row["model"] for row in rows}:
        copy_model(arguments.folder, name)
    with ThreadPoolExecutor(recordings.LAUNCHES_AT_ONCE) as pool:
        starts = [start for start in pool.map(emulate_start, rows) if start]
    sources = {start.source for start in starts}
    without = {source: fit([start for start in starts if start.source != source]) for source in sources}
    print(f"\n{len(starts)} of {len(rows)} starts ran, from {len(sources)} sources.")
    print(f"Shipped ({SHIPPED}):\n  {summary(start.error_bytes for start in starts)}")
    print(f"Fitted to all ({(best := fit(starts))}):\n  {summary(start.error(best) for start in starts)}")
    print(f"Fitted without the start's source:\n  {summary(start.error(without[start.source]) for start in starts)}")
    return median(abs(start.error_bytes) for start in starts) > TARGET_GIB * GIB


if __name__ == "__main__":
    sys.exit(main())
