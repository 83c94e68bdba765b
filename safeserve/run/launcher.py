"""The loop's launches as real processes: starting vLLM, proving it, and saying what became of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Diagnosis, Phase, Stage
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Exit, SafeserveError, fault_in_words
from safeserve.preflight.program import remember_version
from safeserve.probes.host_watch import HostWatch
from safeserve.probes.readiness import Ready, StartGuard, wait_until_ready
from safeserve.process.job import JobEnded
from safeserve.process.server import Abort, Ended, Launch, Server
from safeserve.profiles.oom_kill_marker import OomKillMarker
from safeserve.profiles.progress import ProgressFile
from safeserve.profiles.record import StressReport
from safeserve.remedies.evidence import suspect_flag
from safeserve.remedies.learn import with_logged_defaults
from safeserve.remedies.types import Attempt, Outcome, Remedy
from safeserve.report.events import AttemptEvent, DiagnosisEvent
from safeserve.report.progress import ProgressDisplay
from safeserve.report.style import Tone
from safeserve.run import messages
from safeserve.run.giving_up import giving_up
from safeserve.run.loop import Failed, GaveUp, RejectionCheck
from safeserve.run.session import Session
from safeserve.run.waiting import wait_for_our_memory, wait_while_memory_is_released
from safeserve.speed.timing import Curve
from safeserve.units import duration, local_time

# Without NVML there is nothing to watch, so the driver simply gets this long to take memory back.
_BLIND_WAIT_SECONDS = 0.5
# With --safe-quiet, how much of the log is shown for a failure that safeserve cannot explain.
_LAST_LINES = 12
_NOTHING_LEARNT = "the figures in vLLM's log are not used"


@dataclass
class Running:
    """A launch, and what is known of it."""

    server: Server
    number: int
    settings: VllmSettings
    history: Sequence[Attempt]  # the attempts before it
    machine_setup: Setup  # as it was just before the launch
    host_watch: HostWatch
    ready: Ready = field(default_factory=lambda: Ready(Diagnosis(Stage.NONE)))
    came_up: bool = False
    stress: StressReport | None = None
    curve: Curve | None = None
    excess_bytes: float = 0  # over --safe-memory, after that load

    @property
    def card(self) -> Card | None:
        return self.machine_setup.card

    @property
    def attempt(self) -> Attempt:
        outcome = Outcome.HELD_LOAD if self.stress and self.stress.exercised else Outcome.CAME_UP
        return Attempt(self.settings, self.ready.seen, self.card, outcome)

    @property
    def attempts(self) -> list[Attempt]:
        return [*self.history, self.attempt]

    @property
    def setup(self) -> Setup:
        setup = self.machine_setup
        return self.server.console.despite_faults(
            lambda: with_logged_defaults(setup, self.attempts), setup, _NOTHING_LEARNT
        )


class ProcessLauncher:
    """`launch_for` spells a launch, by default the user's own; `prove` tests a server beyond its first request."""

    def __init__(
        self,
        session: Session,
        *,
        launches_so_far: int = 0,
        launch_for: Callable[[VllmSettings], Launch] | None = None,
        prove: Callable[[Running], None] | None = None,
        progress: ProgressFile | None = None,
        smoke: bool = True,
    ) -> None:
        self._session, self._console, self.launches = session, session.console, launches_so_far
        self._launch_for, self._prove, self._progress = launch_for or session.launch_for, prove, progress
        self._smoke = smoke and (session.safe_options.verify != "none" or bool(prove))
        earlier = progress.load(session.machine.setup.card) if progress else None
        self._failed_before = bool(earlier and earlier.verdict)
        self._running: Running | None = None

    @property
    def setup(self) -> Setup:
        return replace(self._session.machine.setup, release=self._session.invocation.command.release)

    @property
    def pause_seconds(self) -> float:
        return 0 if self.setup.card else _BLIND_WAIT_SECONDS

    @property
    def running(self) -> Running:
        assert self._running
        return self._running

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Leaves no process behind, and turns the loop's giving up into a message and an exit code."""
        try:
            yield
        except GaveUp as end:
            raise giving_up(self._session, end, self.launches, self._progress, self._failed_before) from None
        except JobEnded:
            if self._running:  # In good order, and until its memory is back, since another job may follow at once.
                self.stop()
            raise
        finally:
            if self._running:
                self._running.server.close()
                self.save_log()
            self._session.turn.give_up()

    def launch(
        self, settings: VllmSettings, history: Sequence[Attempt], rejection_check: RejectionCheck = lambda *_: None
    ) -> Attempt:
        session, safe_options = self._session, self._session.safe_options
        if session.job:
            session.job.raise_if_ended()
        session.take_turn(settings)
        self.launches += 1
        changed = messages.settings_of(settings, session.typed)
        self._console.tell(AttemptEvent(attempt=self.launches, settings=changed))
        session.log.begin(self.launches)
        note, live_log = (
            OomKillMarker(session.store, session.fingerprint),
            self._divert_output() if safe_options.quiet else None,
        )
        server = Server(self._launch_for(settings), self._console, session.signals, note, live_log, session.job)
        card = self.setup.card
        watch = HostWatch(server, bool(card and card.unified and safe_options.host_reserve != 0))
        running = self._running = Running(server, self.launches, settings, list(history), self.setup, watch)

        has_cuts_to_weigh = settings != session.permitted

        def why_rejected(seen: Diagnosis, engine_is_ready: bool) -> Diagnosis | None:
            start = Attempt(settings, seen, running.card, Outcome.CAME_UP)
            return self._console.despite_faults(
                lambda: rejection_check(start, engine_is_ready), None, "this start is kept as it is"
            )

        def while_starting(seen: Diagnosis) -> Diagnosis | None:
            """vLLM opens its port a moment after its engine is ready, and a launch that is discarded must not."""
            nonlocal has_cuts_to_weigh
            engine_is_ready = server.transcript.reader.phase >= Phase.ENGINE_READY
            if takes_that_moment := engine_is_ready and has_cuts_to_weigh:
                has_cuts_to_weigh = False
                server.freeze()
            if found := why_rejected(seen, engine_is_ready):
                server.freeze()
            elif takes_that_moment:
                server.thaw()
            return found

        def start(server: Server) -> Ready:
            ready = wait_until_ready(server, smoke=self._smoke)
            if found := why_rejected(ready.seen, True):
                raise Abort(diagnosis=found)
            return ready

        try:
            release = running.machine_setup.release
            with ProgressDisplay(self._console, self.launches, lambda: server.transcript.position, release) as progress:
                guard = StartGuard(server, safe_options.stall_timeout, while_starting)
                running.ready = server.run(start, guard, watch.while_starting)
                running.came_up = True
                self._learn_from(running)
                if self._prove:
                    progress.begin("testing under load")
                    self._prove(running)
        except Ended as ended:
            raise self.failed(ended) from None
        session.turn.give_up()
        if self._progress:
            self._progress.clear()
        return running.attempt

    def try_out(self, settings: VllmSettings, history: Sequence[Attempt]) -> tuple[Running | None, list[Attempt]]:
        """One more launch after one that worked, stopped again, or None if it fails; and the history with it."""
        try:
            self.launch(settings, history)
        except Failed as failure:
            summary = failure.attempt.diagnosis.summary()
            self._console.say(f"attempt {self.launches} {summary}; keeping the settings from before")
            return None, [*history, failure.attempt]
        return (running := self.stop()), running.attempts

    def _divert_output(self) -> Path | None:
        console, path = self._console, self._session.log.save("")
        if not path:
            console.warn("the attempt's log cannot be written, so vLLM's output is shown despite --safe-quiet")
        elif not console.is_quiet:
            console.say(f"vLLM's output goes to a file in {path.parent}")
        console.is_quiet = bool(path)
        return path

    def _show_evidence(self, running: Running, ended: Ended) -> None:
        """With --safe-quiet nobody has seen vLLM's error."""
        is_unexplained = ended.stalled or ended.diagnosis.stage is Stage.NOT_MEMORY
        if lines := running.server.transcript.quote(ended.diagnosis.evidence, _LAST_LINES if is_unexplained else 0):
            self._console.say(f"from the log of attempt {running.number}:")
            self._console.say("\n".join(f"  {line}" for line in lines), Tone.QUOTED)

    def _learn_from(self, running: Running) -> None:
        """The log overrules a version that was cached or could not be found, and a 401 shows that a key is needed."""
        session, logged = self._session, Release.parse(running.server.transcript.reader.version)
        command = session.invocation.command
        if logged.version and (not command.release.version or logged.number != command.release.number):
            if command.release.version:
                remember_version(session.program, session.store.cache, logged.version)
            session.invocation = replace(session.invocation, command=replace(command, release=logged))
            running.machine_setup = replace(running.machine_setup, release=logged)
        if running.ready.demands_key:
            session.invocation = replace(session.invocation, demands_key=True)

    def save_log(self) -> None:
        if not (transcript := self.running.server.transcript).live_file:
            self._session.log.save(transcript.text())

    def stop(self) -> Running:
        running = self.running
        running.server.stop()
        self._session.signals.release()
        self.save_log()
        self._clear_away()
        return running

    def _clear_away(self) -> None:
        running, self._running = self.running, None
        wait_for_our_memory(self._session.machine, running.settings, running.card, running.server.tree.members.ever)

    def _report_failure(self, ended: Ended, found: Diagnosis, served_seconds: float | None) -> None:
        running, text = self.running, ""
        attempt = Attempt(running.settings, found)
        if served_seconds is None:
            self.save_log()
        else:
            log = self._session.log.save(running.server.transcript.text(), is_incident=True)
            text = f"the server went down at {local_time(ended.noticed)}, after {duration(served_seconds)} of serving"
            text += f"\nthe log of this incident is in {log}" if log else ""
        event = DiagnosisEvent(
            text=text,
            time=ended.noticed,
            attempt=running.number,
            stage="stall" if ended.stalled else found.stage.value,
            suspect=self._console.despite_faults(lambda: suspect_flag(running.setup, attempt), None, _NOTHING_LEARNT),
            evidence=list(found.evidence),
            figures={
                name: int(value) if value == int(value) else value for name, value in found.figures_and_signs.items()
            },
            summary="stalled" if ended.stalled else found.summary(),
            served_seconds=None if served_seconds is None else round(served_seconds, 1),
            log=str(self._session.log.path) if self._session.log.path else None,
        )
        self._console.tell(event, Tone.BAD)
        if running.server.transcript.live_file:
            self._show_evidence(running, ended)

    def failed(self, ended: Ended, served_length: int | None = None, served_seconds: float | None = None) -> Failed:
        running = self.running
        self._learn_from(running)
        found = ended.diagnosis.completed_by(running.ready.seen)
        found = replace(found, cause=self._console.scrub(found.cause))
        if running.came_up and found.stage is Stage.UNKNOWN_OOM:
            found = replace(found, stage=Stage.SERVING)
        self._report_failure(ended, found, served_seconds)
        self._clear_away()
        if self._session.rehearsal:
            self._session.rehearsal.require_the_cards_own_failure(found, running.server.transcript.text())
        if found.stage in (Stage.FREE_MEMORY, Stage.PROFILING_RACE):
            wait_while_memory_is_released(self._session.machine, running.settings)
        outcome = Outcome.STALLED if ended.stalled else Outcome.WENT_DOWN if running.came_up else Outcome.FAILED
        attempt = Attempt(running.settings, found, running.card, outcome, served_length)
        return Failed(attempt, ended.exit_code, served_seconds)

    def without_a_choice(self, failure: Failed, error: Exception) -> Remedy:
        found, fault = failure.attempt.diagnosis, fault_in_words(error)
        if failure.served_seconds is not None and found.stage.is_memory:
            return Remedy(failure.attempt.settings, f"the same settings again, because of {fault}")
        message = f"attempt {self.launches} {found.summary()}\nno remedy could be chosen, because of {fault}"
        raise SafeserveError(message, Exit.MEMORY if found.stage.is_memory else failure.exit_code)

    def retrying(self, history: Sequence[Attempt], remedy: Remedy) -> None:
        if self._progress:
            self._progress.save(self.setup.card, list(history), remedy.settings, None)
        messages.say_remedy(self._console, f"attempt {self.launches} {history[-1].diagnosis.summary()}", remedy)
