"""Failures that one known setting cures, whatever the bytes. These come before the search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from safeserve.diagnosis.stages import OVERRUNS, Stage
from safeserve.engine.knobs import Knobs
from safeserve.remedies.knob_table import Knob
from safeserve.remedies.problem import Problem
from safeserve.units import GIB

# Less than this, reserved by PyTorch but unallocated, is ordinary.
_FRAGMENTED_BYTES = GIB


@dataclass(frozen=True)
class Cure:
    when: str  # for the manual, and for `diagnose`
    knob: Knob
    value: Callable[[Problem], Any]  # None where it does not apply


def _if_fragmented(problem: Problem) -> bool | None:
    setup, knobs, found = problem.setup, problem.last.knobs, problem.last.diagnosis
    refused = found.figures.get("tried_bytes", 0) - found.figures.get("free_bytes", 0)
    fragmented = found.figures.get("reserved_unallocated_bytes", 0) >= max(_FRAGMENTED_BYTES, refused)
    # They crash custom all-reduce, and need the driver's virtual memory calls, which WSL2 and vGPU lack.
    usable = setup.ranks(knobs) == 1 and not (setup.options.allocator_is_fixed or problem.logged("virtualized"))
    return True if fragmented and usable and found.stage in (Stage.WEIGHTS, Stage.PROFILE, *OVERRUNS) else None


CURES = (
    Cure(
        "much memory is reserved by PyTorch but unallocated, on one GPU that is not virtualized",
        Knob("expandable_segments", "costs nothing noticeable", mention="expandable.segments"),
        _if_fragmented,
    ),
)


def cured(problem: Problem) -> Iterator[tuple[Knobs, str]]:
    """The last launch's knobs under each cure that applies and has not been tried, with the reason."""
    knobs = problem.last.knobs
    for cure in CURES:
        if problem.may_change(cure.knob.name) and (value := cure.value(problem)) is not None:
            changed = replace(knobs, **{cure.knob.name: value})
            if all(changed != attempt.knobs for attempt in problem.history):
                yield changed, cure.when
