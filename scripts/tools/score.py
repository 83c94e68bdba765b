"""Scores the `diagnose` and `plan` commands on collections of real reports, which are not part of the project."""

import argparse
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from safeserve.cli.main import main as safeserve
from tests.rigs.harness import ROOT

GIB = 2**30
HARMLESS = {"none", "not_memory"}


def document(*words):
    with redirect_stdout(io.StringIO()) as output:
        safeserve([*map(str, words), "--json"])
    return json.loads(output.getvalue())


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def score_logs(folder):
    cases, right, alarms, figures = rows(folder / "cases.jsonl"), 0, 0, []
    for case in cases:
        found = document("diagnose", folder / f"{case['id']}.log")
        good = found["stage"] == case["stage"] or (found["stage"] == "unknown_oom" and not case["stage_evident"])
        right += good
        alarms += case["stage"] in HARMLESS and found["stage"] not in HARMLESS
        figures += [abs(found["figures"].get(k, 1e30) - v) <= 0.01 * abs(v) for k, v in case["figures"].items()]
        if not good:
            print(f"  {case['id']}: labelled {case['stage']}, diagnosed {found['stage']}")
    print(f"stages right: {right}/{len(cases)}; false alarms: {alarms}; figures right: {sum(figures)}/{len(figures)}")
    return right >= 0.98 * len(cases) and not alarms


def score_budgets(folder):
    concurrency, weights, errors, inside, widths = [], [], [], [], []
    for row in rows(folder / "rows.jsonl"):
        seen, flags = row["observed"], row["flags"]
        words = ["plan", folder / "models" / row["model"], *flags, "--vllm-version", row["vllm_version"]]
        words += ["--vram", f"{row['gpu_total_gib'] or 48}GiB", *(["--gpu", row["gpu"]] if row["gpu"] else [])]
        budget = document(*words)["budget"]
        if "weights_gib" in seen:
            weights.append(abs(budget["weights_bytes"] / GIB / seen["weights_gib"] - 1))
        if "max_concurrency" in seen:
            pinned = document(*words, "--kv-cache-memory-bytes", int(seen["available_kv_gib"] * GIB))
            concurrency.append(abs(pinned["max_concurrency"] / seen["max_concurrency"] - 1))
        if row["budget_usable"]:
            low, middle, high = (budget[f"kv_cache_bytes{end}"] / GIB for end in ("_low", "", "_high"))
            errors.append(abs(middle - seen["available_kv_gib"]))
            inside.append(low <= seen["available_kv_gib"] <= high)
            widths.append(high - low)
            if not inside[-1]:
                print(f"  {row['id']}: logged {seen['available_kv_gib']} GiB, outside {low:.2f} to {high:.2f}")
    print(f"max_concurrency: worst error {max(concurrency):.1%} over {len(concurrency)} rows")
    print(f"weights: median error {median(weights):.1%}, worst {max(weights):.1%}, over {len(weights)} rows")
    print(f"cache: median error {median(errors):.2f} GiB, worst {max(errors):.2f}, over {len(errors)} rows")
    print(f"bounds: {sum(inside)}/{len(inside)} inside, median width {median(widths):.2f} GiB")
    exact = max(concurrency) <= 0.02 and median(weights) <= 0.03
    return exact and median(errors) <= 0.4 and sum(inside) >= 0.9 * len(inside) and median(widths) < 2.5


parser = argparse.ArgumentParser("scripts/score", description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=ROOT.parent / "shared")
data = parser.parse_args().folder
present = [(score, data / name) for score, name in ((score_logs, "failure-logs"), (score_budgets, "budgets"))]
results = [score(folder) for score, folder in present if folder.is_dir()]
if not results:
    print(f"Nothing to score: {data} holds neither failure-logs/ nor budgets/.")
sys.exit(not all(results))
