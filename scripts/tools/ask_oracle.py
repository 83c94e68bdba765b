"""Asks the official vLLM for the weights and cache layout of the test shapes, at about five seconds for each."""

import argparse
import io
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from safeserve.cli.main import main as safeserve
from tests.rigs import official
from tests.rigs.oracle.cases import ANSWERS, CASES, frozen, is_exact, siblings
from tests.rigs.oracle.client import oracle
from tests.rigs.oracle.shapes import write_config

ENVIRONMENT = Path(os.environ["RIG_VLLM_ENV"])
VERSION = ENVIRONMENT.name.removeprefix("vllm-")
FOLDERS = ENVIRONMENT.with_name("oracle")  # Kept, for vLLM's log of each case.


def answers(cases):
    for card in sorted({case.card for case in cases}):
        with oracle(card) as ask:
            for number, case in enumerate(cases):
                if case.card == card:
                    name = f"{number}-{case.shape.replace(', ', '-').replace(' ', '-')}"
                    folder = write_config(FOLDERS / name, case.config)
                    yield case, folder, ask(folder, case.flags)


def refresh(shapes):
    found = frozen()["answers"] if shapes else {}
    for case, folder, answer in answers([case for case in CASES if not shapes or case.shape in shapes]):
        print(f"{case.name}: {answer.get('error', 'answered')}; see {folder}/oracle.log", flush=True)
        found[case.name] = answer
    lines = ",\n".join(f"{json.dumps(case.name)}: {json.dumps(found.get(case.name))}" for case in CASES)
    ANSWERS.write_text(f'{{"vllm": "{VERSION}", "answers": {{\n{lines}\n}}}}\n')
    return not any("error" in answer for answer in found.values())


def score(count, seed):
    asked = exact = overconfident = 0
    for case, folder, answer in answers(list(siblings(count, seed))):
        if "error" in answer:
            print(f"  no answer for {case.name}: {answer['error']}", flush=True)
            continue
        with redirect_stdout(io.StringIO()) as output:
            safeserve([*case.plan_words(folder, VERSION), "--json"])
        plan = json.loads(output.getvalue())
        asked, exact = asked + 1, exact + is_exact(plan, answer)
        if not is_exact(plan, answer):
            overconfident += plan["verdict"] != "uncertain"
            got = plan["budget"]["weights_bytes"], plan["max_concurrency"]
            print(f"  {case.name} in {folder}: {plan['verdict']} with {got}, but vLLM says {answer}", flush=True)
    print(f"{exact}/{asked} exact; {overconfident} wrong but confident; no answer for {count - asked} more")
    return exact >= 0.9 * asked and not overconfident


parser = argparse.ArgumentParser("scripts/ask-oracle", description=__doc__)
parser.add_argument("shapes", nargs="*", help="refresh only these")
parser.add_argument("--siblings", type=int, help="score `plan` on this many random variations, and change nothing")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
official.require_offline()
sys.exit(not (score(options.siblings, options.seed) if options.siblings else refresh(options.shapes)))
