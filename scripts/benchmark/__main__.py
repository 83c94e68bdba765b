import argparse
import os
import tempfile
from functools import partial
from multiprocessing import Pool
from pathlib import Path

from tests.rigs import nvml

from . import overhead, product, rivals, scoring
from .situations import situation

# Remedies are tuned on the first range only. The second is for reporting.
SEEDS = {"tuning": 0, "held-out": 3_000_000}
PARTS = [*SEEDS, "overhead"]
RIVALS = {
    "fixed responses": rivals.fixed_responses,
    "looping ladder": rivals.looping_ladder,
    "plain `vllm serve`": rivals.plain,
}


def play(strategies, seed):
    case = situation(seed)
    return {name: scoring.judge(case, strategy(case)) for name, strategy in strategies.items()}


parser = argparse.ArgumentParser("scripts/bench", epilog="See also: scripts/bench emulated --help")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
parser.add_argument("--situations", type=int, default=400, help="in each range of seeds")
parser.add_argument("--in-process", action="store_true", help="run safeserve's loop without processes: much quicker")
parser.add_argument(
    "--against", action="append", default=[], metavar="COMMIT", help="also run safeserve as it was then"
)
parser.add_argument("--explain", type=int, metavar="SEED", help="print the launches in one situation")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"unknown part {unknown.pop()}")
if arguments.explain is not None:
    print(situation(arguments.explain))
    product.in_process(situation(arguments.explain), print)
    parser.exit()

with tempfile.TemporaryDirectory() as folder, Pool(2 * os.cpu_count()) as pool:
    library = nvml.build(Path(folder))
    as_processes = partial(product.as_processes, nvml_library=library)
    strategies = {"safeserve": product.in_process if arguments.in_process else as_processes}
    strategies["with `shorter-context`"] = product.with_shorter_restarts
    for number, commit in enumerate(arguments.against):
        strategies[commit] = partial(as_processes, source=product.check_out(commit, Path(folder, str(number))))
    for part in arguments.parts or PARTS:
        if part in SEEDS:
            seeds = range(SEEDS[part], SEEDS[part] + arguments.situations)
            text = scoring.table(pool.map(partial(play, strategies | RIVALS), seeds, 4))
        else:
            text = overhead.table(library)
        print(f"## {part}\n\n{text}\n", flush=True)
