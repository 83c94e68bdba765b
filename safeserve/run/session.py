"""What one run of safeserve works with."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from safeserve.budget.setup import Card
from safeserve.engine.command import Command, Value
from safeserve.engine.secrets import without_credentials
from safeserve.engine.side_effects import contained_variables
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Exit, Suggestion
from safeserve.preflight import host
from safeserve.preflight.checks import FOR_A_FLAG, Check, command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.preflight.program import Program, find_release, find_vllm
from safeserve.process.descriptors import make_pipes_rereadable
from safeserve.process.job import Job
from safeserve.process.server import Launch, launch_of
from safeserve.process.signals import Signals
from safeserve.profiles.conditions import Surroundings
from safeserve.profiles.record import Fingerprint
from safeserve.profiles.store import Store
from safeserve.remedies.types import Attempt
from safeserve.report.attempt_log import AttemptLog
from safeserve.report.console import Console
from safeserve.report.events import now
from safeserve.run import listeners, messages
from safeserve.run.advised import Advice
from safeserve.run.containing import contained
from safeserve.run.invocation import Invocation, read_invocation
from safeserve.run.next_command import Adviser
from safeserve.run.startup_lock import GpuStartupLock
from safeserve.run.waiting import WaitForOthers
from safeserve.safe_options import SafeOptions, mistyped_variables, read_safe_options, typed_options

if TYPE_CHECKING:
    from safeserve.run.emulated_launches import Rehearsal

_REHEARSALS = "rehearsals"  # a store within the store, at which no real start looks


@dataclass
class Session:
    console: Console
    signals: Signals
    safe_options: SafeOptions
    store: Store
    program: Program
    invocation: Invocation
    machine: Machine
    log: AttemptLog
    permitted: (
        VllmSettings  # what was typed, within `--safe-memory` and the host's reserve. `start.permit` applies those.
    )
    host_used_bytes: int = field(default_factory=host.used_memory_bytes)  # before vLLM took any
    unmet_ceilings: set[str] = field(default_factory=set)  # that have been warned of
    rehearsal: "Rehearsal | None" = None
    job: Job | None = None  # of `safeserve run`
    _has_waited: bool = False
    _has_named_left_out: bool = False

    @classmethod
    def open(
        cls, job: str, words: Sequence[str], console: Console, signals: Signals, emulated: Card | None
    ) -> "Session":
        """`job` is the command's name, and `words` are vLLM's arguments and the `--safe-*` options."""
        safe_options, rest = read_safe_options(words)
        if job not in ("serve", "tune"):  # Standard output is for the answer, or belongs to the user's command.
            console.stdout = console.stderr
        if job in ("run", "rehearse"):
            safe_options = safe_options.model_copy(update={"quiet": True})
        if emulated:
            folder = Store(safe_options.profile_dir, console.warn).folder / _REHEARSALS
            safe_options = safe_options.model_copy(update={"profile_dir": str(folder), "fresh": True})
            console.is_rehearsal = True
        listeners.open_files(console, safe_options)
        if job == "serve":  # Another job beside a server may inherit its variables, and must not speak for it.
            listeners.open_systemd(console)
        for text in mistyped_variables(os.environ):
            console.warn(text)
        store, program = Store(safe_options.profile_dir, console.warn), find_vllm(safe_options.vllm)
        release = find_release(program, store.cache, signals.held)
        invocation = read_invocation(
            rest, safe_options, release, console.warn, None if emulated else program, typed_options(words)
        )
        console.scrub = invocation.scrubber
        if job == "run":
            invocation = invocation.for_a_job()
        log = listeners.open_archives(console, store, invocation, job, words)
        if job in ("serve", "run") and safe_options.metrics:
            listeners.open_metrics(console, safe_options.metrics, invocation.address)
        make_pipes_rereadable(word for entry in invocation.command.entries for word in entry.words)
        machine = Machine.take(
            invocation.command, invocation.typed, invocation.environ, use_hub=bool(emulated), card=emulated
        )
        machine.setup = replace(machine.setup, is_emulated=bool(emulated))
        session = cls(console, signals, safe_options, store, program, invocation, machine, log, invocation.typed)
        session._report(command_checks(invocation.command, invocation.environ))
        return session

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.machine, self.invocation.typed, self.safe_options.policy)

    @property
    def typed(self) -> VllmSettings:
        return self.invocation.typed

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.machine.setup.card, self.host_used_bytes, host.memory_limit_bytes(), now())

    @property
    def uses_store(self) -> bool:
        """Whether what earlier runs have saved may change a setting."""
        return not (self.safe_options.fresh or self.ranks_must_agree)

    @property
    def ranks_must_agree(self) -> bool:
        return self.machine.setup.fixed_flags.one_of_several_launchers

    @cached_property
    def turn(self) -> GpuStartupLock:
        name = without_credentials(self.invocation.command.model or "another safeserve")
        return GpuStartupLock(self.store.folder / "turns", name, self.console.say, self.console.warn)

    def wait_for_others_to_leave(self, *, needs_port: bool = False) -> None:
        """Once in a run, for as long as --safe-wait-for-gpu allows."""
        if not self.safe_options.wait_for_gpu or self._has_waited or self.machine.is_elsewhere:
            return
        self._has_waited, address = True, self.invocation.address if needs_port else None
        wait = WaitForOthers(self.machine, self.typed, self.safe_options, address, self.console)
        # Whoever has the turn is about to take memory, and perhaps the port, so only a look with the turn counts.
        while self.console.despite_faults(wait.until_clear, False, "other servers are not waited for"):
            self.take_turn()
            if not wait.obstacle():
                break
            self.turn.give_up()
        self.host_used_bytes = host.used_memory_bytes()

    def take_turn(self, settings: VllmSettings | None = None) -> None:
        """Ranks that must start together have no GPUs listed, so they never wait for each other."""
        settings = settings or self.invocation.typed
        uuids = [gpu.uuid for gpu in self.machine.gpus_for(settings)]
        if self.turn.take(uuids, is_restart=self.console.state.state == "restarting"):
            self.machine.read_gpus(settings)
            self.host_used_bytes = host.used_memory_bytes()

    def launch_for(self, settings: VllmSettings) -> Launch:
        """The user's command with these settings."""
        command = self.invocation.command_for(settings, self.invocation.own_address)
        return launch_of(self.program, command, self.invocation.environ_for(settings))

    def private_launch(
        self,
        command: Command,
        settings: VllmSettings,
        variables: Mapping[str, str] | None = None,
        has_dummy_weights: bool = False,
    ) -> Launch:
        """One that no client can find, and that leaves real servers and their files alone."""
        environ = {**self.invocation.environ_for(settings), **(variables or {})}
        environ = contained_variables(environ, is_emulated=bool(self.rehearsal))
        command, left_out = contained(command, has_real_weights=not (self.rehearsal or has_dummy_weights))
        if left_out and not self._has_named_left_out:
            self._has_named_left_out = True
            self.console.say(f"left out, since this is not your server: {', '.join(f'--{name}' for name in left_out)}")
        if self.rehearsal:
            return self.rehearsal.launch(command, environ, settings)
        address: dict[str, Value] = {"host": "127.0.0.1", "port": str(host.private_port())}
        return launch_of(
            self.program, command.changed(address | ({"uds": ""} if command.given("uds") else {})), environ
        )

    def private_launch_for(self, settings: VllmSettings) -> Launch:
        return self.private_launch(self.invocation.command_for(settings), settings)

    def adviser(self, history: Sequence[Attempt] = ()) -> Adviser:
        return Adviser(self.machine, self.invocation, self.safe_options.policy, history)

    def advice(self, history: Sequence[Attempt] = ()) -> Advice:
        """Ranks on other nodes would have to change with this one."""
        find = Advice if self.ranks_must_agree else self.adviser(history).advice
        return self.console.despite_faults(find, Advice(), "no other command is suggested")

    def _report(self, checks: Iterable[Check]) -> None:
        errors = []
        for check in self.console.despite_faults(lambda: list(checks), list[Check](), "some checks are left out"):
            if check.level == "error" and not self.program.runs_elsewhere:
                errors.append(check)
            else:
                self.console.warn(str(check))
        if errors:
            lines = [*(f"refused: {error}" for error in errors), messages.FORCE]
            advice = self.advice() if all(error.name in FOR_A_FLAG for error in errors) else Advice()
            raise advice.error(lines, Exit.REFUSED, (Suggestion(error.fix) for error in errors if error.fix))

    def check_port(self) -> None:
        if not self.safe_options.no_preflight:
            self._report(port_checks(self.machine.setup, self.invocation.address))

    def check_machine(self, *, use_hub: bool) -> None:
        if self.safe_options.no_preflight:
            return
        if use_hub and self.machine.hub_may_know_more:
            self.machine.read_model(use_hub=True)
        self._report(self.machine.checks(self.permitted))
