"""What one run of safeserve works with, and where its first launch starts from."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import AUTO, Knobs, read_knobs
from safeserve.engine.secrets import without_credentials
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.preflight.checks import Check, command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.preflight.program import Program, find_release, find_vllm
from safeserve.process.descriptors import make_pipes_rereadable
from safeserve.process.server import Launch, launch_of
from safeserve.process.signals import Signals
from safeserve.profiles.measurements import MeasurementFile
from safeserve.profiles.progress import HOPELESS_SECONDS, ProgressFile
from safeserve.profiles.record import Fingerprint, Record
from safeserve.profiles.store import Profile, Store
from safeserve.remedies.ceilings import cannot_be_applied, within_ceilings
from safeserve.remedies.choose import choose
from safeserve.remedies.first_launch import forecast
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy
from safeserve.report.attempt_log import AttemptLog
from safeserve.report.console import Console
from safeserve.run import listeners, messages
from safeserve.run.invocation import Invocation, read_invocation
from safeserve.run.neighbours import held_by_others, may_have_left
from safeserve.run.turns import Turn
from safeserve.settings import Settings, mistyped_variables, read_settings
from safeserve.units import size


@dataclass
class Start:
    """Where a search begins."""

    knobs: Knobs
    history: list[Attempt] = field(default_factory=list)
    profile: Profile | None = None  # the saved one that the knobs come from
    is_tuned: bool = False  # `tune` has just pinned these knobs


@dataclass
class Session:
    console: Console
    signals: Signals
    settings: Settings
    store: Store
    program: Program
    invocation: Invocation
    machine: Machine
    log: AttemptLog

    @classmethod
    def open(cls, job: str, words: Sequence[str], console: Console, signals: Signals) -> "Session":
        """`job` is the command's name, and `words` are vLLM's arguments and the `--safe-*` options."""
        settings, rest = read_settings(words)
        listeners.open_files(console, settings)
        if job == "serve":  # Another job beside a server may inherit its variables, and must not speak for it.
            listeners.open_systemd(console)
        for text in mistyped_variables(os.environ):
            console.warn(text)
        store, program = Store(settings.profile_dir, console.warn), find_vllm(settings.vllm)
        invocation = read_invocation(rest, settings, find_release(program, store.cache), console.warn, program)
        console.scrub = invocation.scrubber
        log = listeners.open_archives(console, store, invocation, job, words)
        if job == "serve" and settings.metrics:
            listeners.open_metrics(console, settings.metrics, read_address(invocation.command))
        make_pipes_rereadable(word for entry in invocation.command.entries for word in entry.words)
        machine = Machine.take(invocation.command, invocation.asked, invocation.environ, use_hub=False)
        session = cls(console, signals, settings, store, program, invocation, machine, log)
        session._report(command_checks(invocation.command, invocation.environ))
        return session

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.machine, self.invocation.asked, self.settings.policy)

    @property
    def ranks_must_agree(self) -> bool:
        return self.machine.setup.options.one_of_several_launchers

    @cached_property
    def turn(self) -> Turn:
        name = without_credentials(self.invocation.command.model or "another safeserve")
        return Turn(self.store.folder / "turns", name, self.console.say, self.console.warn)

    def take_turn(self, knobs: Knobs | None = None) -> None:
        """Ranks that must start together have no GPUs listed, so they never wait for each other."""
        knobs = knobs or self.invocation.asked
        if self.turn.take(gpu.uuid for gpu in self.machine.gpus[: self.machine.setup.ranks(knobs)]):
            self.machine.read_gpus(knobs)

    @cached_property
    def asked(self) -> Knobs:
        """The user's settings within `--safe-memory` and the host's reserve. The first use says what that changed."""
        setup, typed, policy = self.machine.setup, self.invocation.asked, self.settings.policy
        if self.ranks_must_agree:
            setup = replace(setup, card=None)
        elif policy.memory != Policy.memory and not setup.model:
            self.machine.read_model(use_hub=True)
            setup = self.machine.setup
        if cannot_be_applied(setup, typed, policy):
            self.console.warn("too little is known of the GPU and the model for this --safe-memory; give a share")
        if (ceiling := within_ceilings(setup, typed, policy)).changes:
            messages.say_remedy(self.console, ceiling.why, ceiling)
        return ceiling.knobs

    def launch_for(self, knobs: Knobs, extra: Mapping[str, Value] | None = None) -> Launch:
        """The user's command with these knobs. `extra` holds flags for this launch alone."""
        return launch_of(self.program, self.invocation.command_for(knobs, extra), self.invocation.environ_for(knobs))

    def _report(self, checks: Iterable[Check]) -> None:
        errors = []
        for check in checks:
            if check.level == "error" and not self.program.runs_elsewhere:
                errors.append(str(check))
            else:
                self.console.warn(str(check))
        if errors:
            raise SafeserveError("\n".join([*(f"refused: {error}" for error in errors), messages.FORCE]), Exit.REFUSED)

    def check_port(self) -> None:
        if not self.settings.no_preflight:
            self._report(port_checks(self.machine.setup, read_address(self.invocation.command)))

    def check_machine(self, *, use_hub: bool) -> None:
        if self.settings.no_preflight:
            return
        if use_hub and self.machine.files.source != "safetensors headers":
            self.machine.read_model(use_hub=True)
        self._report(self.machine.checks(self.asked))

    def resume(self) -> Start | None:
        if self.settings.fresh or self.ranks_must_agree:
            return None
        setup = self.machine.setup
        saved = ProgressFile(self.store, self.fingerprint).load(setup.card)
        if not saved or not saved.confirmed or may_have_left(held_by_others(setup, saved.history), setup.card):
            return None
        if not saved.next_knobs:
            note = f"the same search failed less than {HOPELESS_SECONDS // 60} minutes ago, with as much memory free:"
            force = "To try again now, add --safe-fresh or set SAFESERVE_FRESH=1."
            raise SafeserveError(f"{note}\n{saved.verdict}\n{force}", Exit.MEMORY)
        failed = sum(not attempt.predicted for attempt in saved.history)
        self.console.say(f"resuming at attempt {failed + 1}: the one before {saved.history[-1].diagnosis.summary()}")
        messages.say_differences(
            self.console, self.machine.setup, self.invocation.asked, saved.next_knobs, saved.history
        )
        self.console.say(f"  {messages.UNDO}")
        return Start(self._within_ceilings(saved.next_knobs), list(saved.history))

    def _within_ceilings(self, saved: Knobs) -> Knobs:
        """Less may be available now than when these were saved."""
        asked = self.asked
        if asked == self.invocation.asked or not (asked.utilization and saved.utilization):
            return saved
        return replace(saved, utilization=min(saved.utilization, asked.utilization))

    def usable_profiles(self) -> list[Profile]:
        """Those that were made for this command on this machine and still apply, newest first."""
        if self.settings.fresh or self.ranks_must_agree:
            return []
        saved = self.store.made_for(self.fingerprint)
        return [profile for profile in saved if profile.record and not self.drift(profile.record)]

    def saved_profile(self, *, stressed: bool = False) -> Profile | None:
        """The newest usable profile. Says why, if there are only others."""
        if usable := self.usable_profiles():
            return next((profile for profile in usable if profile.stressed or not stressed), None)
        if self.settings.fresh or self.ranks_must_agree or self.invocation.named_profile:
            return None
        others = self.store.recent(self.fingerprint.model)
        if reasons := [drift for profile in others if profile.record and (drift := self.drift(profile.record))]:
            nearest = min(reasons, key=len)
            self.console.say(f"fitting again, since the saved profile no longer applies: {'; '.join(nearest)}")
        return None

    def drift(self, record: Record) -> list[str]:
        """Why a saved profile does not apply to this start."""
        card = self.machine.setup.card
        if drift := record.fingerprint.drift(self.fingerprint):
            return drift
        if may_have_left(record.neighbour_bytes, card):
            outcome = "that memory is free now" if card else "without NVML only a launch can tell if they still do"
            return [f"it was shrunk because other processes held {size(record.neighbour_bytes)}, and {outcome}"]
        return ["its cuts for an OOM while serving have lapsed"] if record.has_lapsed else []

    def knobs_of(self, profile: Profile) -> Knobs | None:
        """Only what safeserve chose is taken from the file, so secrets and addresses stay as they are typed now."""
        assert profile.record
        try:
            saved = read_knobs(Command.parse([], self.machine.setup.release, profile.config), profile.needs.variables)
        except UsageError as error:
            self.store.ignore(profile.path, f"{profile.path}: {error}")
            return None
        chosen = [knob for knob in self.invocation.asked.differences(saved) if knob in profile.record.changed]
        if profile.record.compiled_for_auto and not profile.edited:  # The number would make vLLM compile again.
            saved = replace(saved, max_model_len=AUTO)
        return replace(self.asked, **{knob: getattr(saved, knob) for knob in chosen})

    def start_from(self, profile: Profile) -> Start | None:
        if not (profile.record and (saved := self.knobs_of(profile))):
            return None
        knobs, setup, policy = self._within_ceilings(saved), self.machine.setup, self.settings.policy
        self.console.say(f"starting from the saved profile {profile.path}")
        messages.say_differences(self.console, self.machine.setup, self.asked, knobs, [])
        messages.say_when_cuts_lapse(self.console, profile.record)
        failure = None if self.settings.no_preflight else certain_failure(setup, knobs, policy)
        if not failure:
            return Start(knobs, [], profile)
        history = [Attempt(knobs, failure, setup.card, predicted=True)]
        if isinstance(remedy := choose(setup, self.asked, policy, history), DeadEnd):
            return None
        messages.say_remedy(self.console, messages.predicted(history[0], "the saved profile"), remedy)
        return Start(remedy.knobs, history)

    def first_launch(self) -> Start:
        """The user's own settings, unless they are certain to fail."""
        asked, policy = self.asked, self.settings.policy
        if self.settings.no_preflight or self.ranks_must_agree or self.program.runs_elsewhere:
            return Start(asked)
        try:
            if certain_failure(self.machine.setup, asked, policy):
                self.machine.wait_while_memory_is_released(asked)
            earlier = [] if self.settings.fresh else MeasurementFile(self.store, self.machine).load()
            expected = forecast(self.machine.setup, asked, policy, earlier)
        except Exception as error:  # A fault of ours must not stop a launch.
            self.console.warn(f"the memory estimate failed ({error!r}); leaving it to vLLM")
            return Start(asked)
        heading = messages.predicted(expected.failure, "this command") if expected.failure else None
        if isinstance(expected.outcome, DeadEnd):
            lines = [
                f"refused: {heading}",
                *messages.dead_end(self.machine, self.invocation, expected.outcome, asked),
                messages.FORCE,
            ]
            raise SafeserveError("\n".join(lines), Exit.REFUSED)
        if isinstance(remedy := expected.outcome, Remedy):
            messages.say_remedy(self.console, heading or remedy.why, remedy)
            return Start(remedy.knobs, [expected.failure] if expected.failure else [])
        return Start(asked)
