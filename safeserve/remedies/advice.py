"""What `diagnose` recommends for one failure: the loop's own remedy first, then others that are independent of it."""

from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import graphs_are_budgeted
from safeserve.diagnosis.stages import SHORTAGES, Stage
from safeserve.remedies.choose import is_about_gpu_bytes, remedy, searched, transient
from safeserve.remedies.cures import cured
from safeserve.remedies.dead_ends import LIKELY, dead_end, with_permission
from safeserve.remedies.knob_table import KNOBS, PERMISSIONS
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Remedy, WayOut

_DEAREST_FIRST = [knob.name for knob in KNOBS]


def _alternatives(problem: Problem) -> Iterator[Remedy]:
    """Each is the best that leaves alone the dearest knob of each one before it."""
    first = True
    while (found := searched(problem)) and (first or found.chance >= LIKELY):
        yield remedy(problem, found.knobs)
        changed = sorted(problem.last.knobs.differences(found.knobs), key=_DEAREST_FIRST.index)
        # The context is refitted along with most remedies, so it is ruled out only when it was the whole remedy.
        main = [knob for knob in changed if knob != "max_model_len"] or changed
        if problem.withdrawn.issuperset(main):
            return
        problem, first = replace(problem, withdrawn=problem.withdrawn.union(main)), False


def advise(problem: Problem) -> Iterator[Remedy | WayOut]:
    last, found = problem.last, problem.last.diagnosis
    if found.stage is Stage.NONE:
        return
    if found.stage in SHORTAGES and not graphs_are_budgeted(problem.setup, last.knobs):
        # The graphs took nothing from this cache. The loop may still hope that compiling did; advice must be surer.
        problem = replace(problem, withdrawn=frozenset({"eager"}))
    if why := transient(problem):
        yield Remedy(last.knobs, why)
    yield from (remedy(problem, knobs, why) for knobs, why in cured(problem))
    alternatives = list(_alternatives(problem))
    yield from alternatives
    if is_about_gpu_bytes(last):
        # What changes outputs or hardware is worth naming only where it keeps the context that was asked for.
        whole = replace(problem, withdrawn=problem.withdrawn | {"eager", "max_model_len"}) if alternatives else problem
        for permission, candidate in with_permission(whole):
            yield remedy(problem, candidate.knobs, PERMISSIONS[permission])
    if found.fix:
        yield WayOut(found.fix)
    elif found.stage.is_memory and not alternatives:
        yield from (way for way in dead_end(problem).ways_out if not way.flags)
    if (restoring := found.figures.get("restoring_utilization")) and found.stage in SHORTAGES and restoring < 1:
        why = "restores the cache of releases that did not budget for CUDA graphs"
        yield remedy(problem, replace(last.knobs, utilization=restoring), why)
