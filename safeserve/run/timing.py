"""Timing the user's workload on a server that is up on a private port."""

from dataclasses import replace

from safeserve.errors import UsageError
from safeserve.planning.acceptance import requests_held
from safeserve.profiles.record import Speed
from safeserve.run import saving
from safeserve.run.launcher import Running
from safeserve.run.load_test import say_it_is_up, vocab_for_prompts
from safeserve.run.memory_limit import excess_bytes
from safeserve.run.session import Session
from safeserve.speed import words
from safeserve.speed.timing import Curve, Lengths, percentile

NO_TOKENS = "--safe-ttft and --safe-tpot time generated tokens, and this model generates none; tune it without them"
# As shares of --safe-stress-seconds: how long new requests are sent for the figure of the record, and for any other.
_RECORD_SHARE, _CURVE_SHARE = 1 / 3, 1 / 30
_MOST_LOADS = 7  # on one launch
_HEADROOM = 2  # times the stated load, up to which the proof looks for the end of the goals


class Stopwatch:
    """Each `time` adds a load to `running.curve`."""

    def __init__(self, session: Session, running: Running) -> None:
        from safeserve.probes.timing import Timer  # Its HTTP client is slow to import, and most starts time nothing.

        self._console, self._running, self._seconds = session.console, running, session.safe_options.stress_seconds
        setup, got, policy = running.setup, saving.served(running), session.safe_options.policy
        context, engines = got.max_model_len or policy.least_length, setup.fixed_flags.data_parallel
        lengths, seqs = Lengths.of(policy, context), engines * setup.limits(running.settings).step_seqs
        self.wanted, held = policy.concurrency or 1, max(seqs, policy.concurrency or 1)
        if got.max_concurrency:
            held = engines * int(requests_held(setup, running.settings, lengths.total, context, got.max_concurrency))
        self.curve = running.curve = Curve(policy, lengths, max(1, held), seqs)
        self._timer = Timer(
            running.server, running.ready.model_id, vocab_for_prompts(setup), lengths, policy, self._seconds
        )
        self._console.say(f"  timing requests of {lengths}")
        running.server.run(lambda _: self._timer.warm_up(self.wanted), running.host_watch.while_starting)

    def time(self, users: int, share: float = _CURVE_SHARE) -> None:
        running = self._running
        timing = running.server.run(
            lambda _: self._timer.time(users, share * self._seconds), running.host_watch.while_starting
        )
        self.curve = running.curve = replace(self.curve, timings=(*self.curve.timings, timing))
        self._console.say(f"    {words.in_a_line(timing, self.curve.policy)}")

    def find_the_end_of_the_goals(self, most: int) -> None:
        while len(self.curve.timings) < _MOST_LOADS and (users := self.curve.next_users(min(most, self.curve.held))):
            self.time(users)


def generates(running: Running) -> bool:
    return running.ready.request_path in (None, "/v1/completions")


def time_against_goals(session: Session, running: Running) -> None:
    """The wanted load, as far as the KV cache holds it, and if that misses the goals, the most users that do not."""
    say_it_is_up(session, running)
    if not generates(running):
        raise UsageError(NO_TOKENS)
    watch = Stopwatch(session, running)
    watch.time(min(watch.wanted, watch.curve.held))
    watch.find_the_end_of_the_goals(watch.wanted)
    running.excess_bytes = excess_bytes(session, running)


def time_for_the_record(session: Session, running: Running) -> None:
    """The wanted load at length, and then enough others to draw the curve."""
    policy = session.safe_options.policy
    if session.rehearsal or not generates(running):
        return
    watch = Stopwatch(session, running)
    is_stated = policy.has_goals or policy.concurrency or policy.typical_len
    watch.time(watch.wanted, _RECORD_SHARE if is_stated else _CURVE_SHARE)
    if policy.has_goals:
        watch.find_the_end_of_the_goals(_HEADROOM * watch.wanted if policy.concurrency else watch.curve.seqs)
    if not watch.curve.missed or watch.curve.users_within_goals >= watch.wanted:
        for users in sorted({1, watch.wanted // 2} - {0, watch.wanted}):
            watch.time(users)


def recorded_speed(curve: Curve | None) -> Speed | None:
    """None unless every request of the wanted load was answered."""
    if not (curve and (timing := curve.at(curve.policy.concurrency or 1))) or timing.failed:
        return None
    latencies = {"ttft": timing.ttft_ms, "tpot": timing.tpot_ms}
    return Speed(
        concurrency=timing.users,
        input_len=curve.lengths.prompt,
        output_len=curve.lengths.output,
        requests=timing.requests,
        output_tokens_per_second=round(timing.output_tokens_per_second, 1),
        concurrency_within_goals=curve.users_within_goals if curve.policy.has_goals else None,
        **{f"{name}_p{rank}_ms": round(percentile(ms, rank), 2) for name, ms in latencies.items() for rank in (50, 99)},
    )
