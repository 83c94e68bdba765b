"""Scores the `diagnose` and `plan` commands on collections of real reports, which are not part of the project."""

import argparse
import io
import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from safeserve.budget.cache import cache_layout
from safeserve.budget.cards import KnownCard, find_card
from safeserve.budget.estimate import FITTED, estimate, overhead
from safeserve.cli.main import main as safeserve
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import read_settings
from safeserve.preflight.machine import Machine
from scripts.tools.fit_overhead import Start, fit, left_out, source_of
from tests.rigs.harness import ROOT
from tests.rigs.oracle.cases import is_exact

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


def score_architectures(folder):
    cases, exact, overconfident = rows(folder / "rows.jsonl"), 0, 0
    for row in cases:
        card = ["--gpu", "B200" if row["capability"] == "10.0" else "H100", "--vram", "2000GiB"]
        plan = document("plan", folder / "models" / row["model"], *row["flags"], *card, "--vllm-version", "0.35.0")
        good = is_exact(plan, row)
        exact += good
        overconfident += not good and plan["verdict"] != "uncertain"
    print(f"architectures: {exact}/{len(cases)} exact; {overconfident} wrong but confident")
    return exact >= 0.9 * len(cases) and not overconfident


def real_start(folder, row):
    words = [str(folder / "models" / row["model"]), *row["flags"]]
    command = Command.parse(words, Release.parse(row["vllm_version"]))
    known = find_card(row["gpu"]) if row["gpu"] else KnownCard("GPU", 0)
    card = known._replace(total_bytes=int((row["gpu_total_gib"] or 48) * GIB)).idle()
    settings, seen = read_settings(command, {}), row["observed"]
    setup = Machine.take(command, settings, {}, use_hub=False, card=card).setup
    graphs = seen.get("cudagraph_gib" if "final_kv_gib" in seen else "cudagraph_estimate_gib")
    non_torch = seen.get("non_torch_gib")
    if "consumed_gib" in seen:
        non_torch = seen["consumed_gib"] - estimate(setup, settings).weights_bytes / GIB
    parts = {name: gib * GIB for name, gib in (("cuda_graph_bytes", graphs), ("non_torch_bytes", non_torch)) if gib}
    warm = seen.get("activation_gib", math.inf) * GIB < 0.75 * overhead(setup, settings).compile
    cache_gib = seen.get("final_kv_gib", seen.get("available_kv_gib", 0))
    return Start(source_of(row), setup, settings, cache_gib * GIB, parts, warm)


def score_caches(label, scored):
    errors = [abs(start.error(terms)) / GIB for start, terms in scored]
    width = median((high - low) / GIB for low, high in (start.bounds(terms) for start, terms in scored))
    inside = sum(start.is_inside(terms) for start, terms in scored)
    print(f"cache, {label}: median error {median(errors):.2f} GiB, worst {max(errors):.2f};", end=" ")
    print(f"{inside}/{len(scored)} inside a range whose median width is {width:.2f} GiB")
    return median(errors) <= 0.45 and inside >= 0.9 * len(scored) and width < 2.5


def score_budgets(folder):
    concurrency, weights, usable = [], [], []
    for row in rows(folder / "rows.jsonl"):
        start, seen = real_start(folder, row), row["observed"]
        if "weights_gib" in seen:
            weights.append(abs(estimate(start.setup, start.settings).weights_bytes / GIB / seen["weights_gib"] - 1))
        if "max_concurrency" in seen:
            held = cache_layout(start.setup, start.settings).concurrency(
                start.cache_bytes, start.setup.limits(start.settings).length
            )
            concurrency.append(abs(held / seen["max_concurrency"] - 1))
        if row["budget_usable"]:
            usable.append(start)
            if not start.is_inside(FITTED):
                print(f"  {row['id']}: the estimate is off by {start.error(FITTED) / GIB:+.2f} GiB, beyond its range")
    close = sum(error <= 0.02 for error in concurrency)
    print(f"max_concurrency: {close}/{len(concurrency)} within 2%, worst error {max(concurrency):.1%}")
    print(f"weights: median error {median(weights):.1%}, worst {max(weights):.1%}, over {len(weights)} rows")
    met = score_caches("with the shipped terms", [(start, FITTED) for start in usable])
    score_caches(f"leaving out each of {len({start.source for start in usable})} sources", left_out(usable))
    print(f"a fit to all of them gives {fit(usable)}")
    return met and close >= 0.9 * len(concurrency) and median(weights) <= 0.03


SCORES = {"failure-logs": score_logs, "architectures": score_architectures, "budgets": score_budgets}
parser = argparse.ArgumentParser("scripts/score", description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=ROOT.parent / "shared")
data = parser.parse_args().folder
results = [score(data / name) for name, score in SCORES.items() if (data / name).is_dir()]
if not results:
    print(f"Nothing to score: {data} holds none of {', '.join(SCORES)}.")
sys.exit(not all(results))
