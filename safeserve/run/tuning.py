"""`tune`: search under load on a private port, pin the result, and prove the pinned file with plain vLLM."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safeserve.budget.setup import Setup
from safeserve.engine import shell
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.vllm_settings import VllmSettings, label_of
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import reason
from safeserve.planning.acceptance import better_settings
from safeserve.process.server import Launch
from safeserve.profiles.document import with_absolute_model
from safeserve.profiles.record import Record
from safeserve.profiles.store import Profile, keep_backup, write_profile
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Attempt, Remedy
from safeserve.report.events import TunedEvent
from safeserve.run import goal_search, messages, saved_profiles, saving, timing
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.load_test import stress
from safeserve.run.loop import Loop
from safeserve.run.memory_limit import warn_of_excess
from safeserve.run.pinned_file import PinnedFile
from safeserve.run.session import Session
from safeserve.run.start import Start, pick_start
from safeserve.speed import words
from safeserve.speed.timing import Curve
from safeserve.units import counted

_UNPROVEN = "it is not proven on hardware. To prove it, run `safeserve tune --safe-profile {}` on the real GPU"
_SPARE_LAUNCH_PRICE = 0.005  # in halvings of speed. Nobody waits for this server, so a launch costs next to nothing.


def _larger_limits(session: Session, setup: Setup, held: Running, history: list[Attempt]) -> Remedy | None:
    problem = Problem.of(setup, session.permitted, session.safe_options.policy, history)
    bolder = better_settings(problem, held.attempt, _SPARE_LAUNCH_PRICE)
    return Remedy(bolder, "", describe(problem.calibrated, held.settings, bolder)) if bolder else None


def _as_it_will_be_pinned(session: Session, settings: VllmSettings) -> Launch:
    """The model's path and revision are part of vLLM's compile key, so the search spells them as the profile will.

    A first download keeps the name of its branch, by which other programs look for it in the hub's cache.
    """
    files = session.machine.files
    pinned = {"revision": files.commit} if files.commit and not files.download else None
    return session.private_launch(with_absolute_model(session.invocation.command_for(settings, pinned)), settings)


@dataclass(frozen=True)
class _Searched:
    best: Running
    history: list[Attempt]
    launches: int
    first_timed: Running | None = None


def _search_under_load(session: Session) -> _Searched:
    policy, attempts = session.safe_options.policy, session.safe_options.attempts
    start = pick_start(session, policy, reuses=False)
    launch_for = partial(_as_it_will_be_pinned, session)
    launcher = ProcessLauncher(session, launch_for=launch_for, prove=partial(stress, session))
    with launcher.supervising():
        Loop(launcher, session.permitted, policy, start.settings, start.history).run(attempts)
        history = (held := launcher.stop()).attempts
        # One launch is kept back for the proof. A server that is not wanted at once can afford the others.
        while launcher.launches < attempts - 1 and held.history:
            find = partial(_larger_limits, session, launcher.setup, held, history)
            if not (remedy := session.console.despite_faults(find, None, "no larger limits are tried")):
                break
            messages.say_remedy(session.console, "passed the load test; trying larger limits", remedy)
            larger, history = launcher.try_out(remedy.settings, history)
            held = larger or held
    return _Searched(held, history, launcher.launches)


def _search_for_goals(session: Session) -> _Searched:
    """The stress test waits for the proof. Raises SafeserveError if no launch meets the goals."""
    policy = goal_search.with_any_cache(session.safe_options.policy)
    time_it = partial(timing.time_against_goals, session)
    launcher = ProcessLauncher(session, launch_for=partial(_as_it_will_be_pinned, session), prove=time_it)
    with launcher.supervising():
        start = pick_start(session, policy, reuses=False)
        Loop(launcher, session.permitted, policy, start.settings, start.history).run(session.safe_options.attempts)
        session.machine.read_downloaded_model()
        timed, history = goal_search.search(session, launcher, launcher.stop())
    best = max(timed, key=lambda one: goal_search.curve_of(one).users_within_goals)
    if not goal_search.meets_the_goals(best):
        raise goal_search.missed_goals(session, timed[0], best, history)
    return _Searched(best, history, launcher.launches, timed[0])


def _prove(session: Session, found: _Searched, folder: Path) -> tuple[Running, str]:
    """The launch that proved the pinned file, and that file's text."""
    proof, safe_options = PinnedFile(session, found.best, folder), session.safe_options

    def stress_and_time(running: Running) -> None:
        stress(session, running)
        timing.time_for_the_record(session, running)

    session.machine.read_downloaded_model()
    session.console.say("pinning, and proving the pinned file with plain `vllm serve --config`")
    launcher = ProcessLauncher(session, launches_so_far=found.launches, launch_for=proof.launch, prove=stress_and_time)
    with launcher.supervising():
        # From here on the pinned values are the intent that remedies defend.
        attempts = max(2, safe_options.attempts - found.launches)
        Loop(launcher, proof.pinned, safe_options.policy, proof.pinned).run(attempts)
        proved = launcher.stop()
    if found.first_timed and not goal_search.meets_the_goals(proved):
        raise goal_search.missed_goals(session, found.first_timed, proved, [*found.history, *proved.attempts])
    return replace(proved, history=[*found.history, *proved.history]), proof.text


def _speed_lines(session: Session, found: _Searched, curve: Curve) -> Iterator[str]:
    yield from goal_search.curve_lines(curve)
    if found.first_timed:
        users = counted(curve.users_within_goals, "user")
        yield f"  within {words.goals(curve.policy)} at p99, it holds {'' if curve.missed else 'at least '}{users}"
        yield from goal_search.comparison(session, found.first_timed, found.best)
    elif curve.missed:
        yield f"  some requests failed: {curve.missed[0].failure}"


def _summary(typed: VllmSettings, proof: Running, record: Record) -> Iterator[str]:
    yield "summary"
    for count, attempt in enumerate(record.attempts, 1):
        settings = ", ".join(f"{label_of(name)} {value}" for name, value in attempt.settings.items()) or "as asked"
        yield f"  attempt {count} ({settings}): {attempt.summary}"
    if changes := describe(learn(proof.machine_setup, proof.attempts), typed, proof.settings):
        yield "  asked -> got:"
        yield from (f"    {change.flag} {change.old} -> {change.new}" for change in changes)
    yield f"  capacity{messages.capacity(record.served)}"
    if report := record.stress:
        yield from (f"  held: {load}" for load in report.exercised)
        yield from (f"  not exercised: {load}" for load in report.not_exercised)


def _forget_outdated_choices(session: Session) -> None:
    """Or the cache for the GPU and the workload that a named profile was made for would be pinned for these too."""
    profile = session.invocation.named_profile
    if not (profile and profile.record):
        return
    now = session.fingerprint.where_known(made_for := profile.record.fingerprint)
    if not (drift := [*profile.record.drift_of_machine(now), *made_for.workload_drift(now)]):
        return
    invocation = session.invocation.without_choices_in(profile)
    if forgotten := session.typed.differences(invocation.typed):
        session.console.say(f"{'; '.join(drift)}, so these are chosen anew: {', '.join(map(label_of, forgotten))}")
        session.invocation, session.permitted = invocation, invocation.typed
        session.machine = session.machine.for_command(invocation.command, invocation.typed)
    if invocation.typed.kv_cache_bytes and "kv-cache-memory-bytes" in profile.config:
        session.console.warn(f"the KV cache keeps the size that {profile.path} asks for, though {'; '.join(drift)}")


def tune(session: Session, output: Path | None) -> Start:
    """Returns the pinned settings, for a caller that goes on to serve."""
    if session.ranks_must_agree or read_address(session.invocation.command).protocol != "http":
        raise UsageError("tuning needs one launcher with an HTTP server; tune from a Ray head or one node instead")
    saved_profiles.adopt_recorded_options(session)
    _forget_outdated_choices(session)
    has_goals = session.safe_options.policy.has_goals
    if has_goals and session.machine.setup.model and session.machine.setup.shape.pooling:
        raise UsageError(timing.NO_TOKENS)
    console, invocation = session.console, session.invocation
    try:
        with tempfile.TemporaryDirectory(prefix="safeserve-", dir=output.parent if output else None) as folder:
            found = _search_for_goals(session) if has_goals else _search_under_load(session)
            proof, text = _prove(session, found, Path(folder))
    except OSError as error:
        raise SafeserveError(f"cannot write the file to be proved: {reason(error)}") from None
    record = saving.record_of(session, proof, text, invocation.typed.differences(proof.settings))
    record = record.model_copy(update={"speed": timing.recorded_speed(proof.curve)})
    speed = _speed_lines(session, found, proof.curve) if proof.curve else ()
    console.say("\n".join([*_summary(invocation.typed, proof, record), *speed]))
    if not (proof.stress and proof.stress.exercised):
        console.warn("the server took none of the load, so the profile is only known to boot")
    warn_of_excess(session, proof.excess_bytes)
    # No real start may take a rehearsed profile for one that has run.
    path = None if session.rehearsal else session.store.save(text, record, invocation.named_files)
    if output:
        try:
            if backup := keep_backup(output):
                console.say(f"kept the earlier {output.name} as {backup}")
            with session.signals.held():  # Or a stop could leave the new file beside the old one's record.
                write_profile(output, text, record)
        except OSError as error:
            kept = f"It is kept in {path}" if path else f"It would have been:\n{text}"
            raise SafeserveError(f"cannot write {output}: {reason(error)}. {kept}", Exit.FAILED) from None
    if saved := output or path:
        kind, unproven = (
            ("rehearsed", [_UNPROVEN.format(shell.quote(str(saved)))]) if session.rehearsal else ("pinned", [])
        )
        console.say("\n".join([f"saved the {kind} profile to {saved}", *unproven, *saving.caveats(text)]))
    else:
        console.say(f"the pinned profile, which could not be saved:\n{text}")
    console.tell(TunedEvent(profile=str(saved) if saved else None, served=record.served.model_dump()))
    profile = Profile(path, text, {}, record) if path else None
    return Start(proof.settings, [], profile, is_tuned=True)
