"""`safeserve plan MODEL`."""

from safeserve.cli.help import help_text, wants_help
from safeserve.cli.own_options import take_options
from safeserve.cli.planning import PlanOptions, plan
from safeserve.errors import Exit


def run(words: list[str]) -> int:
    if wants_help(words):
        print(help_text())
        return Exit.OK
    found, rest = take_options(words, ["--gpu", "--vram", "--vllm-version"], ["--json", "--measure", "--strict"])
    options = PlanOptions(
        gpus=[found["--gpu"]] if "--gpu" in found else [],
        vram=found.get("--vram"),
        vllm_version=found.get("--vllm-version"),
        json="--json" in found,
        measure="--measure" in found,
        strict="--strict" in found,
    )
    return plan(rest, options)
