"""Failures as the search receives them, for tests of single decisions."""

from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.diagnosis.stages import FailureDetail, LogFact
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_fixed_flags
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import read_settings
from safeserve.profiles.stored_attempt import StoredDiagnosis
from safeserve.remedies.choose import choose
from safeserve.remedies.types import Attempt, NoRemedy

from .models import SHAPES

MIB, GIB = 2**20, 2**30
IDLE = Card("GPU", 24 * GIB, 24 * GIB, dedicated=True, usable_count=4)
OOM = {"tried_bytes": 200 * MIB, "free_bytes": 50 * MIB, "total_bytes": 24 * GIB, "weights_bytes": 15.27 * GIB}
CAPTURE = OOM | {"available_kv_bytes": 6.4 * GIB, "graphs_captured": 50, "graphs_planned": 51}


COMPILED = frozenset([LogFact.COMPILED])


def short_cache(length, gib):
    needed = {"needed_kv_bytes": length * 147456, "available_kv_bytes": gib * GIB, "weights_bytes": 15.27 * GIB}
    return {"max_model_len": length, **needed}


def diagnosis(stage, figures, **fields):
    """With its signs among the figures, as in JSON."""
    return StoredDiagnosis(stage=stage, figures=figures, **fields).read()


def scene(line, version, card=IDLE, shape=SHAPES["qwen3-8b"]):
    command = Command.parse(["m", *line.split()], Release.parse(version))
    model = Model(read_shape(shape)) if shape else None
    return command, Setup(command.release, read_fixed_flags(command, {}), card, model), read_settings(command, {})


def remedy(
    line, version, stage, figures, part=FailureDetail.NONE, card=IDLE, served=None, shape=SHAPES["qwen3-8b"], **policy
):
    _, setup, asked = scene(line, version, card, shape)
    policy = {name: frozenset(value.split()) if isinstance(value, str) else value for name, value in policy.items()}
    outcome = choose(
        setup,
        asked,
        Policy(**policy),
        [Attempt(asked, diagnosis(stage, figures, part=part), card, served_length=served)],
    )
    return outcome if isinstance(outcome, NoRemedy) else {change.knob: change.new for change in outcome.changes}
