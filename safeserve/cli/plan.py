"""`safeserve plan MODEL`."""

from argparse import Namespace

from safeserve.cli.planning import PlanOptions, plan


def run(arguments: Namespace) -> int:
    options = PlanOptions(
        gpus=arguments.gpus,
        vram=arguments.vram,
        vllm_version=arguments.vllm_version,
        json=arguments.json,
        measure=arguments.measure,
        strict=arguments.strict,
    )
    return plan(arguments.rest, options)
