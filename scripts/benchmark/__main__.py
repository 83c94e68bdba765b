import argparse
import os
import tempfile
from functools import partial
from multiprocessing import Pool
from pathlib import Path

from tests.rigs import nvml

from . import agreement, overhead, product, scoring
from .situations import situation

# Remedies are tuned on the first range only. The second is for reporting.
SEEDS = {"tuning": 0, "held-out": 1_000_000}
PARTS = [*SEEDS, "overhead", "official"]

parser = argparse.ArgumentParser("scripts/bench")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but the last")
parser.add_argument("--situations", type=int, default=300, help="in each range of seeds")
parser.add_argument("--in-process", action="store_true", help="run only safeserve's deciding code: much quicker")
parser.add_argument("--explain", type=int, metavar="SEED", help="print the launches in one situation")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"unknown part {unknown.pop()}")
if arguments.explain is not None:
    print(situation(arguments.explain))
    product.in_process(situation(arguments.explain), True, print)
    parser.exit()

with tempfile.TemporaryDirectory() as folder, Pool(2 * os.cpu_count()) as pool:
    library = nvml.build(Path(folder))
    for part in arguments.parts or PARTS[:-1]:
        if part in SEEDS:
            seeds = range(SEEDS[part], SEEDS[part] + arguments.situations)
            play = partial(scoring.play, nvml_library=None if arguments.in_process else library)
            text = scoring.table(pool.map(play, seeds, 4))
        else:
            text = overhead.table(library) if part == "overhead" else agreement.table(pool)
        print(f"## {part}\n\n{text}\n", flush=True)
