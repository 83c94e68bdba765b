"""Tuning to --safe-ttft and --safe-tpot: each launch is timed, and what limits it picks the next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from safeserve.budget.policy import Policy
from safeserve.errors import Exit, SafeserveError
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.types import Attempt, Remedy
from safeserve.report.style import table
from safeserve.run import messages
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.session import Session
from safeserve.speed import words
from safeserve.speed.limits import Limit, limit_of
from safeserve.speed.timing import Curve
from safeserve.units import ceil_div, counted

_LAUNCHES = 4  # with the proof, unless --safe-attempts gives a number


def with_any_cache(policy: Policy) -> Policy:
    """For the first start. A KV cache that is too small for the load still shows what one replica does hold."""
    return policy if policy.memory.is_needed else replace(policy, concurrency=None)


def curve_of(running: Running) -> Curve:
    assert running.curve
    return running.curve


def meets_the_goals(running: Running) -> bool:
    curve = curve_of(running)
    return curve.users_within_goals >= (curve.policy.concurrency or 1)


def _limit(session: Session, running: Running) -> Limit:
    find = partial(limit_of, running.setup, running.attempt, curve_of(running))
    return session.console.despite_faults(find, Limit("its limit is not known"), "no other settings are tried")


def search(session: Session, launcher: ProcessLauncher, first: Running) -> tuple[list[Running], list[Attempt]]:
    """The launches that were timed, and every attempt. It ends with the first launch that meets the goals."""
    options, timed, history = session.safe_options, [first], first.attempts
    # Launches that memory has taken still leave one for speed.
    usual = min(options.attempts, max(_LAUNCHES, launcher.launches + 2))
    most = options.attempts if options.was_given("--safe-attempts") else usual
    while not meets_the_goals(last := timed[-1]) and launcher.launches < most - 1:
        limit = _limit(session, last)
        if not limit.settings or any(one.settings == limit.settings for one in history):
            break
        changes = describe(learn(last.setup, history), last.settings, limit.settings)
        heading = f"attempt {last.number} holds {counted(curve_of(last).users_within_goals, 'user')} within the goal"
        messages.say_remedy(session.console, heading, Remedy(limit.settings, limit.why, changes))
        running, history = launcher.try_out(limit.settings, history)
        if not running:
            break
        timed.append(running)
    return timed, history


def curve_lines(curve: Curve) -> Iterator[str]:
    yield f"  speed with {curve.lengths}, all users beginning at once:"
    yield from (f"    {row}" for row in table(list(words.rows(curve)), numbers=range(7)))


def comparison(session: Session, first: Running, best: Running) -> Iterator[str]:
    """With the command as typed, or with the nearest to it that started."""
    if first.settings != best.settings and first.curve:
        how = "as typed" if first.settings == session.permitted else f"with the settings of attempt {first.number}"
        yield f"  {how}, it holds {counted(first.curve.users_within_goals, 'user')} within the goal"


def missed_goals(session: Session, first: Running, best: Running, history: Sequence[Attempt]) -> SafeserveError:
    curve, policy = curve_of(best), session.safe_options.policy
    users, wanted, limit = curve.users_within_goals, policy.concurrency or 1, _limit(session, best)
    untried = None if any(one.settings == limit.settings for one in history) else limit.settings
    changes = describe(learn(best.setup, history), best.settings, untried) if untried else ()
    locks = session.safe_options.lock
    lines = [
        f"no settings that were tried hold {words.users(wanted)} within {words.goals(policy)}, so none are pinned",
        f"  the best were those of attempt {best.number}: {limit.why}",
        *(f"  no launch was left for {change.flag} {change.old} -> {change.new}" for change in changes),
        *([f"  --safe-lock {','.join(sorted(locks))} was kept"] if locks else []),
        *curve_lines(curve),
        *(f"  {note}" for one in curve.missed[-1:] if (note := words.without_the_first_burst(one, policy))),
        *comparison(session, first, best),
        *words.about_the_length(policy),
    ]
    options, settings = {"--safe-attempts": ""}, best.settings
    if users:
        one, replicas = words.replica(best.setup), ceil_div(wanted, users)
        lines.append(
            f"One {one} holds {words.users(users)} within the goal, so {wanted:,} take {counted(replicas, one)}."
        )
    if untried and first is best:
        lines.append("But that is before any tuning. To go on:")
        settings = untried
    elif users:
        lines.append("To tune one of them:")
        options["--safe-concurrency"] = str(ceil_div(wanted, replicas))
    else:
        last = "Not even one user is within the goal, so more replicas cannot help. It takes a looser goal or a smaller"
        return SafeserveError("\n".join([*lines, f"{last} model, or else faster GPUs."]), Exit.TOO_SLOW)
    command = session.invocation.printed_again(settings, options)
    return SafeserveError("\n".join([*lines, f"  {command}"]), Exit.TOO_SLOW, next_command=command.for_a_program)
