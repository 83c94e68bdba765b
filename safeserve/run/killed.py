"""Starting after the last container was killed for host memory."""

from collections.abc import Callable

from safeserve.process.last_note import LastNote
from safeserve.profiles.progress import ProgressFile
from safeserve.remedies.choose import choose
from safeserve.remedies.types import Attempt, DeadEnd
from safeserve.run import messages
from safeserve.run.session import Session, Start


def start_after_a_kill(session: Session, usual_start: Callable[[Session], Start]) -> Start:
    """The usual start is the one that was killed: it resumes the same search, or reuses the same profile."""
    found = LastNote(session.store, session.fingerprint).take()
    start = usual_start(session)
    if not found:
        return start
    session.console.say(f"the last container was killed, and it probably {found.summary()}: {found.cause}")
    setup = session.machine.setup
    history = [*start.history, Attempt(start.knobs, found, setup.card)]
    outcome = choose(setup, session.asked, session.settings.policy, history)
    if isinstance(outcome, DeadEnd):  # The note is no proof, so the launch goes ahead as it is.
        for way in outcome.ways_out:
            session.console.say(f"  {way.text}")
        return start
    if session.settings.fresh or session.ranks_must_agree:
        for change in outcome.changes:
            session.console.say(f"  not applied: {change}")
        return start
    messages.say_remedy(session.console, None, outcome)
    ProgressFile(session.store, session.fingerprint).save(setup.card, history, outcome.knobs, None)
    return Start(outcome.knobs, history)
