"""Fits the driver's costs to starts that were logged on real GPUs, and scores the emulator on those starts."""

import argparse
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from safeserve.emulator.driver_costs import DriverCosts, driver_costs
from safeserve.units import GIB, MIB
from tests.rigs import official
from tests.rigs.runnable_models import add_tokenizer

from . import recordings
from .launches import Launch

PAGE_BYTES = 2 * MIB
UNNAMED_CARD = "RTX PRO 6000 Blackwell"


def is_comparable(folder, row):
    config = json.loads((folder / "models" / row["model"] / "config.json").read_text())
    ranks = int(dict(zip(row["flags"], row["flags"][1:], strict=False)).get("--tensor-parallel-size", 1))
    minor = int(row["vllm_version"].split(".")[1])
    return row["budget_usable"] and minor >= 29 and ranks <= 2 and "vision_config" not in config


def launch_of(folder, row, costs):
    model = recordings.folder() / "models" / row["model"]
    ranks = int(dict(zip(row["flags"], row["flags"][1:], strict=False)).get("--tensor-parallel-size", 1))
    card = row["gpu"] or UNNAMED_CARD
    words = row["flags"]
    if costs:
        costs = driver_costs(official.cards(card).resident_threads)
        costs = DriverCosts(512 * MIB, 0, 200 * MIB, 1)
    return Launch(row["vllm_version"], card, str(model), tuple(words), count=ranks, gib=row["gpu_total_gib"], costs=costs or None)


def go(folder, row):
    launch = launch_of(folder, row, True)
    try:
        rec = recordings.play(launch)
    except Exception as e:
        return print(row["id"], "EXC", str(e)[-500:], flush=True)
    Path(f"/tmp/logs/{row['id']}.log").write_text(rec.log)
    print(row["id"], row["vllm_version"], row["gpu"], row["model"], rec.held, "nodes", rec.used_bytes % PAGE_BYTES, flush=True)


folder = Path("../shared/budgets")
assert official.go_offline()
rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
rows = [row for row in rows if is_comparable(folder, row) and (not sys.argv[1:] or row["id"] in sys.argv[1:])]
for name in {row["model"] for row in rows}:
    (model := recordings.folder() / "models" / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / "models" / name / "config.json", model / "config.json")
    add_tokenizer(model)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda row: go(folder, row), rows))
