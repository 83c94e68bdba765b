"""The end of a loop that has found nothing: its message, its exit code, and what the next run may take up."""

from safeserve.diagnosis.stages import Stage
from safeserve.engine.vllm_settings import changed_words
from safeserve.errors import Exit, SafeserveError, Suggestion
from safeserve.profiles.progress import ProgressFile
from safeserve.remedies.evidence import is_about_gpu_bytes
from safeserve.remedies.neighbours import log_accounts_for_the_card
from safeserve.remedies.types import NoRemedy, Remedy
from safeserve.run import messages
from safeserve.run.advised import Advice
from safeserve.run.loop import GaveUp
from safeserve.run.session import Session


def _with_a_remedy_left(session: Session, end: GaveUp, remedy: Remedy, heading: str) -> SafeserveError:
    command = session.invocation.printed_again(remedy.settings)
    flags = changed_words(session.invocation.command, session.typed, remedy.settings)
    code = Exit.MEMORY if any(attempt.diagnosis.stage.is_memory for attempt in end.history) else Exit.FAILED
    message = f"{heading}\ngiving up: {end.because}. The next thing to try:\n  {command}"
    return SafeserveError(
        message, code, [Suggestion(f"the next thing to try: {command}", tuple(flags))], command.for_a_program
    )


def _not_for_gpu_memory(session: Session, end: GaveUp, heading: str) -> SafeserveError:
    """A command is suggested only if the first launch had a flag that vLLM is known to reject."""
    found, ways_out = end.failure.attempt.diagnosis, end.outcome.ways_out
    lines = [f"{heading}, so it is not retried:", f"  {found.cause}", *(way.text for way in ways_out)]
    is_first = found.stage is Stage.NOT_MEMORY and len(end.history) == 1 and not end.failure.attempt.came_up
    is_curable = is_first and session.console.despite_faults(
        lambda: bool(session.adviser().corrected().corrections), False, "no other command is suggested"
    )
    code = Exit.MEMORY if found.stage.is_memory else end.failure.exit_code
    return (session.advice() if is_curable else Advice()).error(lines, code, ways_out)


def giving_up(
    session: Session, end: GaveUp, launches: int, progress: ProgressFile | None, has_failed_before: bool
) -> SafeserveError:
    last, outcome, machine = end.failure.attempt, end.outcome, session.machine
    found, heading = last.diagnosis, f"attempt {launches} {last.diagnosis.summary()}"
    if session.log.path:
        session.console.say(f"the attempt's log is in {session.log.path}")
    if session.rehearsal and not is_about_gpu_bytes(last):
        return session.rehearsal.not_for_memory(found, is_as_given=last.settings == session.permitted)
    if last.stalled:
        message = f"attempt {launches} stalled: {found.cause}\nTo wait longer, see --safe-stall-timeout."
        return SafeserveError(message, Exit.STALL)
    if isinstance(outcome, Remedy) and outcome.ways_out:
        words = messages.dead_end(machine, NoRemedy(end.because, outcome.ways_out), last.settings)
        return Advice().error([heading, "giving up:", *words], Exit.MEMORY, outcome.ways_out)
    if isinstance(outcome, Remedy):
        if progress and not session.ranks_must_agree:
            progress.save(machine.setup.card, list(end.history), outcome.settings, None)
        return _with_a_remedy_left(session, end, outcome, heading)
    if found.stage in (Stage.NOT_MEMORY, Stage.HOST_MEMORY, Stage.SHM):
        if progress:
            progress.clear()
        return _not_for_gpu_memory(session, end, heading)

    lines = [heading, "giving up:", *messages.dead_end(machine, outcome, session.permitted)]
    if progress:
        # Only a failure to start is known to recur; one under load, or a race, may not.
        history = list(end.history) if found.stage not in (Stage.SERVING, Stage.PROFILING_RACE) else []
        confirmed = has_failed_before or log_accounts_for_the_card(last)
        progress.save(machine.setup.card, history, None, session.console.scrub("\n".join(lines)), confirmed)
    has_advice = found.stage is not Stage.PROFILING_RACE and not any(one.served_length for one in end.history)
    advice = session.advice(end.history) if has_advice else Advice()
    return advice.error(lines, Exit.MEMORY, messages.ways_out(machine, outcome, session.permitted))
