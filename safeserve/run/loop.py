"""The retry loop: launch, diagnose, remedy, and launch again until a server is ready."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NoReturn

from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception_type, stop_after_attempt

from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Diagnosis, Phase, Stage
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Release
from safeserve.errors import Exit, SafeserveError
from safeserve.preflight.program import remember_version
from safeserve.probes.readiness import Ready, StartGuard, wait_until_ready
from safeserve.process.server import Abort, Ended, Launch, Server, launch_of
from safeserve.profiles.progress import ProgressFile
from safeserve.profiles.record import StressReport
from safeserve.remedies.acceptance import shortfall_in_log, surplus_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.evidence import NEIGHBOUR_BYTES, informed
from safeserve.remedies.types import Attempt, DeadEnd, Remedy
from safeserve.run import messages
from safeserve.run.neighbours import log_accounts_for_the_card
from safeserve.run.session import Session, Start

# Without NVML there is nothing to watch, so the driver simply gets this long to take memory back.
_BLIND_WAIT_SECONDS = 0.5
_RETURN_SECONDS = 15


@dataclass
class Running:
    """A server that came up, and what is known of it."""

    server: Server
    number: int
    knobs: Knobs
    card: Card | None
    log_name: str
    ready: Ready
    stress: StressReport | None = None

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.knobs, Diagnosis(Stage.NONE, self.ready.figures), self.card)


class _TryAgain(Exception):
    def __init__(self, remedy: Remedy) -> None:
        self.remedy = remedy


class Loop:
    """Holds the history of one run, across restarts too, so that nothing learnt is lost."""

    def __init__(self, session: Session, start: Start, resumable: bool = True) -> None:
        self.session, self.console = session, session.console
        self.knobs, self.history = start.knobs, start.history
        self.asked = session.invocation.asked
        self.launches = sum(not attempt.predicted for attempt in start.history)
        self.smoke = session.settings.verify != "none"
        self.launcher: Callable[[Knobs], Launch] = self._public_launch
        self.prove: Callable[[Running], None] = lambda _: None
        self._progress = ProgressFile(session.store, session.fingerprint) if resumable else None
        earlier = self._progress.load(session.machine.setup.card) if self._progress else None
        self._failed_before = bool(earlier and earlier.verdict)
        self._release = session.machine.setup.release
        self._current: Running | None = None
        self._last_log: Path | None = None
        self._last_permitted = 0  # the number of the last launch that this search may make

    def _public_launch(self, knobs: Knobs) -> Launch:
        invocation = self.session.invocation
        return launch_of(self.session.program, invocation.command_for(knobs), invocation.environ_for(knobs))

    @property
    def setup(self) -> Setup:
        return replace(self.session.machine.setup, release=self._release)

    def setup_of(self, running: Running) -> Setup:
        return informed(self.setup, [*self.history, running.attempt])

    @contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._current:
                self._current.server.close()
                self.save_log(self._current)

    def find(self, attempts: int) -> Running:
        """Raises SafeserveError when the remedies or the attempts run out."""
        retrying = Retrying(
            retry=retry_if_exception_type(_TryAgain), stop=stop_after_attempt(attempts), before_sleep=self._before_retry
        )
        self._last_permitted = self.launches + attempts
        try:
            running = retrying(self._try)
        except RetryError:
            self.give_up(f"no attempts are left (--safe-attempts {attempts})")
        if self._progress:
            self._progress.clear()
        return running

    def _before_retry(self, state: RetryCallState) -> None:
        again = state.outcome.exception() if state.outcome else None
        assert isinstance(again, _TryAgain)
        self.announce(again.remedy)

    def announce(self, remedy: Remedy) -> None:
        messages.say_remedy(self.console, self._last_failure(), remedy)
        if not self.setup.card:
            time.sleep(_BLIND_WAIT_SECONDS)

    def _last_failure(self) -> str:
        return f"attempt {self.launches} {self.history[-1].diagnosis.summary()}"

    def _try(self) -> Running:
        try:
            return self.launch(self.knobs)
        except Ended as ended:
            raise _TryAgain(self.remedy(ended)) from None

    def launch(self, knobs: Knobs) -> Running:
        """One attempt, up to a server that has been proved. Raises Ended."""
        session, settings = self.session, self.session.settings
        self.launches += 1
        self.console.event("attempt", attempt=self.launches, settings=messages.settings_of(knobs, self.asked))
        stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%f")
        server = Server(self.launcher(knobs), self.console, session.signals)
        name = f"{stamp}-{os.getpid()}-attempt-{self.launches}.log"
        running = self._current = Running(server, self.launches, knobs, self.setup.card, name, Ready({}))

        def objection(seen: Diagnosis) -> Diagnosis | None:
            return self._objection(running, seen, server.transcript.reader.phase >= Phase.ENGINE_READY)

        def start(server: Server) -> Ready:
            ready = wait_until_ready(server, self.smoke)
            if found := self._objection(running, Diagnosis(Stage.NONE, ready.figures), engine_is_ready=True):
                raise Abort(diagnosis=found)
            return ready

        running.ready = server.run(start, StartGuard(server, settings.stall_timeout, objection))
        self._learn_release(server)
        if running.ready.demands_key:
            session.invocation = replace(session.invocation, demands_key=True)
        self.prove(running)
        return running

    def _objection(self, running: Running, seen: Diagnosis, engine_is_ready: bool) -> Diagnosis | None:
        """Why a start that has not failed should be ended all the same."""
        if self.session.ranks_must_agree:
            return None
        policy = self.session.settings.policy
        short = shortfall_in_log(policy, self.asked, running.knobs, seen)
        if short or not engine_is_ready:
            return short
        history = [*self.history, Attempt(running.knobs, seen, running.card)]
        return surplus_in_log(self.setup, self.asked, policy, history, self._last_permitted - self.launches)

    def _learn_release(self, server: Server) -> None:
        """The log overrules a version that was cached, or could not be found."""
        logged = Release.parse(server.transcript.reader.version)
        if logged.version and (not self._release.version or logged.number != self._release.number):
            session = self.session
            if self._release.version:
                remember_version(session.program, session.store.cache, logged.version)
            self._release = logged
            session.invocation = replace(
                session.invocation, command=replace(session.invocation.command, release=logged)
            )

    def save_log(self, running: Running) -> None:
        self._last_log = self.session.store.save_log(running.log_name, running.server.transcript.text())

    def stop(self, running: Running) -> None:
        running.server.stop()
        self.session.signals.release()
        self._after(running)

    def _after(self, running: Running) -> None:
        """Wait for the GPU's memory to come back, or the next launch fails for the last one's sake."""
        self._current = None
        self.save_log(running)
        machine, deadline, most_free = self.session.machine, time.monotonic() + _RETURN_SECONDS, 0
        known = {holder.pid for gpu in machine.gpus for holder in gpu.holders or ()}
        ours = running.server.tree.members.ever
        while running.card:
            machine.read_gpus(running.knobs)
            if not machine.setup.card:
                return
            holders = [holder for gpu in machine.gpus for holder in gpu.holders or ()]
            arrived = sum(
                holder.used_bytes or 0 for holder in holders if holder.pid not in known | ours and holder.visible
            )
            free = machine.setup.card.free_bytes
            if free + arrived >= running.card.free_bytes - NEIGHBOUR_BYTES // 4 or time.monotonic() > deadline:
                return
            if free > most_free > 0:
                deadline = time.monotonic() + _RETURN_SECONDS
            most_free = max(most_free, free)
            time.sleep(0.25)

    def note_failure(self, ended: Ended, served_length: int | None = None) -> None:
        running = self._current
        assert running
        self._learn_release(running.server)
        self._after(running)
        scrub = self.console.scrub
        found = replace(ended.diagnosis, cause=scrub(ended.diagnosis.cause))
        if running.ready.figures and found.stage is Stage.UNKNOWN_OOM:
            found = replace(found, stage=Stage.SERVING)
        found = replace(found, figures=running.ready.figures | dict(found.figures))
        self.history.append(Attempt(running.knobs, found, running.card, served_length))
        figures = {name: int(value) if value == int(value) else value for name, value in found.figures.items()}
        stage = "stall" if ended.stalled else found.stage.value
        self.console.event("diagnosis", attempt=running.number, stage=stage, evidence=found.evidence, figures=figures)

    def remedy(self, ended: Ended, served_length: int | None = None) -> Remedy:
        """Note a failure and move on to its remedy. Raises SafeserveError if there is none."""
        self.note_failure(ended, served_length)
        found, session = self.history[-1].diagnosis, self.session
        if ended.stalled:
            self._fail(
                [f"attempt {self.launches} stalled: {found.cause}", "To wait longer, see --safe-stall-timeout."],
                Exit.STALL,
            )
        if found.stage in (Stage.FREE_MEMORY, Stage.PROFILING_RACE):
            session.machine.wait_while_memory_is_released(self.knobs)
        outcome = choose(self.setup, self.asked, session.settings.policy, self.history)
        if isinstance(outcome, DeadEnd):
            self._dead_end(outcome, ended)
        self.knobs = outcome.knobs
        if session.ranks_must_agree:
            self.give_up("every node must use the same settings, so none is changed on this one alone")
        if self._progress:
            self._progress.save(self.setup.card, self.history, self.knobs, None)
        return outcome

    def _dead_end(self, end: DeadEnd, ended: Ended) -> NoReturn:
        found = self.history[-1].diagnosis
        if found.stage in (Stage.NOT_MEMORY, Stage.HOST_MEMORY, Stage.SHM):
            if self._progress:
                self._progress.clear()
            lines = [f"{self._last_failure()}, so it is not retried:", f"  {found.cause}"]
            self._fail([*lines, *filter(None, [found.fix])], Exit.MEMORY if found.stage.is_memory else ended.exit_code)
        lines = [
            self._last_failure(),
            "giving up:",
            *messages.dead_end(self.session.machine, self.session.invocation, end, self.knobs),
        ]
        if self._progress:
            # Only a failure to start is known to recur; one under load, or a race, may not.
            final = found.stage not in (Stage.SERVING, Stage.PROFILING_RACE)
            confirmed = self._failed_before or log_accounts_for_the_card(self.history[-1])
            verdict = self.console.scrub("\n".join(lines))
            self._progress.save(self.setup.card, self.history if final else [], None, verdict, confirmed)
        self._fail(lines, Exit.MEMORY)

    def give_up(self, because: str) -> NoReturn:
        """For when a remedy exists, but may not be applied."""
        lines = [self._last_failure(), f"giving up: {because}. The next thing to try:"]
        code = Exit.MEMORY if any(attempt.diagnosis.stage.is_memory for attempt in self.history) else Exit.FAILED
        self._fail([*lines, f"  {self.session.invocation.shown(self.knobs)}"], code)

    def _fail(self, lines: list[str], code: int) -> NoReturn:
        if self._last_log:
            self.console.say(f"the attempt's log is in {self._last_log}")
        raise SafeserveError("\n".join(lines), code)
