"""Keeping a launch that is not the user's server, as for tuning, measuring or rehearsing, away from real servers."""

from safeserve.budget.setup import Setup
from safeserve.engine.command import Command
from safeserve.engine.memory_inputs import is_unrelated_to_memory
from safeserve.engine.side_effects import reaching_flags, without_flags


def contained(command: Command, *, has_real_weights: bool) -> tuple[Command, list[str]]:
    """The command for such a launch, and the flags that it leaves out.

    With real weights, nothing wrong can reach another server, so a flag that takes GPU memory stays, to be tested.
    """
    names = [name for name in reaching_flags(command) if not has_real_weights or is_unrelated_to_memory(name)]
    return without_flags(command, names), names


def why_not_with_dummy_weights(command: Command, setup: Setup, *, is_isolated: bool) -> str | None:
    """Where leaving a flag out would change the answer, or cannot be done."""
    kept, left_out = contained(command, has_real_weights=False)
    needed = [name for name in left_out if f"--{name}" in setup.fixed_flags.unmodelled]
    for name in needed + reaching_flags(kept):
        return f"--{name} might pass what dummy weights compute on to real servers; leave it out"
    for entry in command.entries if command.release.newer_than_known and not is_isolated else ():
        if not entry.known:
            return f"--{entry.name} is not known to this safeserve, and might share dummy weights; leave it out"
    return None
