"""The one place that picks the settings of a run's first launch. `pick_start` reads from top to bottom."""

from dataclasses import dataclass, field, replace
from functools import partial

from safeserve.budget.policy import Policy
from safeserve.diagnosis.stages import Diagnosis, Phase
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Exit
from safeserve.planning.ceilings import Bounded, bound_again, bound_typed
from safeserve.planning.first_launch import forecast
from safeserve.profiles.measurements import MeasurementFile
from safeserve.profiles.oom_kill_marker import OomKillMarker
from safeserve.profiles.progress import HOPELESS_SECONDS, ProgressFile
from safeserve.profiles.store import Profile
from safeserve.remedies.choose import choose
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt, NoRemedy, Remedy
from safeserve.report.events import KilledEvent
from safeserve.run import messages, saved_profiles
from safeserve.run.advised import Advice
from safeserve.run.session import Session
from safeserve.run.waiting import wait_while_memory_is_released

_AS_TYPED = "the launch is left to vLLM, without an estimate or a saved profile"


@dataclass(frozen=True)
class Start:
    """Where a search begins."""

    settings: VllmSettings
    history: list[Attempt] = field(default_factory=list)
    profile: Profile | None = None  # the saved one that the settings come from
    is_tuned: bool = False  # `tune` has just pinned these settings


def pick_start(session: Session, policy: Policy, *, reuses: bool = True) -> Start:
    """Without `reuses`, as for `tune`, no saved profile or search is taken up. Raises SafeserveError to refuse."""
    # What was typed, a named profile included, as far as the user's own limits permit it.
    permit(session, policy)
    find = partial(_start_from_what_is_known, session, policy, reuses)
    return session.console.despite_faults(find, Start(session.permitted), _AS_TYPED)


def _start_from_what_is_known(session: Session, policy: Policy, reuses: bool) -> Start:
    # A profile that was saved for this command, unless a search for it has been interrupted since.
    profile = _saved_profile(session) if reuses else None
    start = _resumed(session) if reuses else None
    if not start:
        session.check_machine(use_hub=not profile)
        # With neither, the typed settings stand unless they are certain to fail. Measurements only shape the remedy.
        start = (profile and _from_profile(session, profile)) or _as_typed(session, policy)
    # A note shows that the last container, which started from the same place, was killed for memory.
    if killed := OomKillMarker(session.store, session.fingerprint).take():
        start = _after_a_kill(session, policy, start, killed, saves_progress=reuses)
    # The ceilings come last, so that nothing saved gets around them.
    return replace(start, settings=_within_ceilings(session, start.settings))


def permit(session: Session, policy: Policy) -> None:
    """Sets `session.permitted`, which every remedy stays within."""
    session.wait_for_others_to_leave()
    session.take_turn()
    if policy.memory != Policy.memory and not (session.machine.setup.model or session.ranks_must_agree):
        session.machine.read_model(use_hub=True)

    def bound() -> VllmSettings:
        bounded = bound_typed(session.machine.setup, session.typed, policy, saved_profiles.origin_of_typed(session))
        is_announced = session.typed != bounded.remedy.settings == session.permitted
        return session.permitted if is_announced else _announced(session, bounded)

    session.permitted = session.console.despite_faults(bound, session.permitted, "no limit on memory is applied")


def _within_ceilings(session: Session, settings: VllmSettings) -> VllmSettings:
    if settings == session.permitted:
        return settings
    origin = saved_profiles.origin_of_typed(session)
    return _announced(session, bound_again(session.machine.setup, settings, session.safe_options.policy, origin))


def _announced(session: Session, bounded: Bounded) -> VllmSettings:
    for text in (text for text in bounded.unmet if text not in session.unmet_ceilings):
        session.unmet_ceilings.add(text)
        session.console.warn(text)
    if bounded.remedy.changes:
        messages.say_remedy(session.console, bounded.remedy.why, bounded.remedy)
    return bounded.remedy.settings


def cuts_a_pin(session: Session) -> bool:
    """Whether a limit on memory has changed what `tune` proved, in a profile that was named or exported."""
    named, typed = session.invocation.named_profile, session.typed
    is_pinned = session.safe_options.pinned_under or (named and named.record and named.record.verified == "stressed")
    harmless = {"utilization"} if typed.kv_cache_bytes else set()  # Beside a pinned cache it sizes nothing.
    return bool(is_pinned and set(typed.differences(session.permitted)) - harmless)


def wants_stressed_profile(session: Session) -> bool:
    """Whether --safe-verify stress asks for one, and the profile that the user named is not it."""
    if session.safe_options.verify != "stress":
        return False
    named = saved_profiles.named_record_made_here(session)
    is_named = session.safe_options.pinned_under or (named and named.verified == "stressed")
    return not is_named or cuts_a_pin(session)


def _saved_profile(session: Session) -> Profile | None:
    """Says why, if the store has only profiles that no longer apply."""
    if usable := saved_profiles.usable(session):
        return next((one for one in usable if one.stressed or not wants_stressed_profile(session)), None)
    if session.uses_store and not (session.invocation.named_profile or session.safe_options.pinned_under):
        records = filter(None, (profile.record for profile in session.store.recent(session.fingerprint.model)))
        if nearest := min(filter(None, (saved_profiles.drift(session, one) for one in records)), key=len, default=None):
            session.console.say(f"ignoring the saved profile, because {'; '.join(nearest)}")
    return None


def _resumed(session: Session) -> Start | None:
    if not session.uses_store or wants_stressed_profile(session):
        return None
    setup, now = session.machine.setup, session.surroundings
    saved = ProgressFile(session.store, session.fingerprint).load(setup.card)
    if not saved or not saved.confirmed:
        return None
    if any(saved_profiles.conditions_of(setup, saved.attempts, now, is_cut=False).lapsed(now)):
        return None
    if not saved.next_settings:
        note = f"the same search failed less than {HOPELESS_SECONDS // 60} minutes ago, with as much memory free:"
        force = "To try again now, add --safe-fresh or set SAFESERVE_FRESH=1."
        end = choose(setup, session.permitted, session.safe_options.policy, saved.attempts) if saved.attempts else None
        ways_out = messages.ways_out(session.machine, end, session.permitted) if isinstance(end, NoRemedy) else ()
        advice = session.advice(saved.attempts) if saved.attempts else Advice()
        raise advice.error([note, saved.verdict or "", force], Exit.MEMORY, ways_out)
    failed = sum(not attempt.predicted for attempt in saved.attempts)
    session.console.say(f"resuming at attempt {failed + 1}: the one before {saved.attempts[-1].diagnosis.summary()}")
    messages.say_differences(session.console, setup, session.typed, saved.next_settings, saved.attempts)
    session.console.say(f"  {messages.UNDO}")
    return Start(saved.next_settings, saved.attempts)


def _from_profile(session: Session, profile: Profile) -> Start | None:
    """None if it cannot be read, or cannot be made to fit."""
    if not (profile.record and (saved := saved_profiles.settings_in(session, profile))):
        return None
    console, setup, policy = session.console, session.machine.setup, session.safe_options.policy
    console.say(f"starting from the saved profile {profile.path}")
    messages.say_differences(console, setup, session.permitted, saved, [])
    messages.say_when_changes_end(console, profile.record)
    settings = _within_ceilings(session, saved)  # Its cache may no longer hold the context after this.
    failure = None if session.safe_options.no_preflight else certain_failure(setup, settings, policy)
    if not failure:
        return Start(settings, [], profile)
    history = [Attempt.foreseen(setup, settings, failure)]
    if isinstance(remedy := choose(setup, session.permitted, policy, history), NoRemedy):
        return None
    messages.say_remedy(console, messages.predicted(history[0], "the saved profile"), remedy)
    return Start(remedy.settings, history)


def _as_typed(session: Session, policy: Policy) -> Start:
    settings, machine = session.permitted, session.machine
    if session.safe_options.no_preflight or session.ranks_must_agree or session.program.runs_elsewhere:
        return Start(settings)
    if certain_failure(machine.setup, settings, policy):
        wait_while_memory_is_released(machine, settings)
    measured = MeasurementFile(session.store, machine).load() if session.uses_store else []
    expected = forecast(machine.setup, settings, policy, measured)
    heading = messages.predicted(expected.failure, "this command") if expected.failure else None
    if isinstance(expected.outcome, NoRemedy):
        lines = [f"refused: {heading}", *messages.dead_end(machine, expected.outcome, settings), messages.FORCE]
        raise session.advice().error(lines, Exit.REFUSED, messages.ways_out(machine, expected.outcome, settings))
    if isinstance(remedy := expected.outcome, Remedy):
        messages.say_remedy(session.console, heading or remedy.why, remedy)
        return Start(remedy.settings, [expected.failure] if expected.failure else [])
    return Start(settings)


def _after_a_kill(session: Session, policy: Policy, start: Start, found: Diagnosis, *, saves_progress: bool) -> Start:
    console, setup = session.console, session.machine.setup
    text = f"the last container was killed, and it probably {found.summary()}: {found.cause}"
    console.tell(KilledEvent(text=text, stage=found.stage.value, was_serving=found.phase is Phase.SERVING))
    history = [*start.history, Attempt(start.settings, found, setup.card)]
    outcome = choose(setup, session.permitted, policy, history)
    if isinstance(outcome, NoRemedy):  # The note is no proof, so the launch goes ahead as it is.
        for way in outcome.ways_out:
            console.say(f"  {way.text}")
        return start
    if not session.uses_store:
        for change in outcome.changes:
            console.say(f"  not applied: {change}")
        return start
    messages.say_remedy(console, None, outcome)
    if saves_progress:
        ProgressFile(session.store, session.fingerprint).save(setup.card, history, outcome.settings, None)
    return Start(outcome.settings, history)
