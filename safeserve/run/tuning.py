"""`tune`: search under load on a private port, pin the result, and prove the pinned file with plain vLLM."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from safeserve.diagnosis.stages import WHAT_HAPPENED, Stage
from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import FLAGS, Knobs, number
from safeserve.engine.secrets import VARIABLES
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import reason
from safeserve.preflight.config_file import parse_config
from safeserve.preflight.host import private_port
from safeserve.probes.stress import Bounds, Stress
from safeserve.process.descriptors import file_in_memory
from safeserve.process.server import Ended, Launch, launch_of
from safeserve.profiles.document import Needs, settings_of, yaml_lines
from safeserve.profiles.record import Record
from safeserve.profiles.store import Profile, keep_backup, write_profile
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.costs import describe
from safeserve.remedies.pinning import pin, win_back
from safeserve.remedies.types import Remedy
from safeserve.run import messages, saving
from safeserve.run.invocation import Invocation
from safeserve.run.loop import Loop, Running
from safeserve.run.session import Session, Start

_SMALLEST_VOCABULARY = 1000
_HELD = WHAT_HAPPENED[Stage.NONE]


def _private(command: Command) -> dict[str, Value]:
    flags: dict[str, Value] = {"host": "127.0.0.1", "port": str(private_port())}
    return flags | ({"uds": ""} if command.given("uds") else {})


class _Tuner:
    def __init__(self, session: Session, folder: Path) -> None:
        self.session, self.console = session, session.console
        self.loop = Loop(session, session.first_launch(), resumable=False)
        self.loop.launcher, self.loop.prove, self.loop.smoke = self._trial, self._stress, True
        self._candidate = folder / "candidate.yaml"
        self._pinned_because: dict[str, str] = {}
        self._held: Running | None = None
        self.text = ""

    @property
    def invocation(self) -> Invocation:
        return self.session.invocation  # A launch may correct it.

    def _trial(self, knobs: Knobs) -> Launch:
        command = self.invocation.command_for(knobs, _private(self.invocation.command))
        return launch_of(self.session.program, command, self.invocation.environ_for(knobs))

    def _stress(self, running: Running) -> None:
        setup, got = self.loop.setup_of(running), saving.served(self.loop, running)
        limits, knobs, settings = setup.limits(running.knobs), running.knobs, self.session.settings
        self.console.say(f"attempt {running.number} is up on a private port{messages.capacity(got)}")
        length = got.max_model_len or settings.min_len
        sees = (setup.shape.vision or "encoder_tokens" in running.ready.figures) and not knobs.text_only
        logprobs = number(self.invocation.command, "max-logprobs", int, -1)
        bounds = Bounds(
            length=length,
            seqs=min(limits.seqs, number(self.invocation.command, "max-num-active-seqs", int) or limits.seqs),
            batched_tokens=limits.batched_tokens,
            cache_tokens=int(got.max_concurrency * length) if got.max_concurrency else got.kv_cache_tokens,
            vocab=min(setup.shape.vocab, 32000) if setup.model else _SMALLEST_VOCABULARY,
            logprobs=20 if logprobs in (None, -1) else min(logprobs or 0, 100),
            images=(knobs.media_limit or 1) if sees else 0,
            prompt_logprobs=settings.stress_prompt_logprobs,
        )
        running.stress = running.server.run(Stress(running.ready, bounds, settings.stress_seconds))

    def _keep(self, running: Running) -> Running:
        self.loop.stop(running)
        self.loop.history.append(running.attempt)
        return running

    def search_under_load(self) -> Running:
        loop, attempts = self.loop, self.session.settings.attempts
        held = self._keep(loop.find(attempts))
        # One launch is kept back for the proof.
        while loop.launches < attempts - 1 and (bolder := win_back(loop.setup, loop.history, held.knobs)):
            changes = describe(Beliefs(loop.setup, loop.history), held.knobs, bolder)
            messages.say_remedy(
                self.console, "that held; trying to win some capacity back", Remedy(bolder, "", changes)
            )
            try:
                held = self._keep(loop.launch(bolder))
            except Ended as ended:
                loop.note_failure(ended)
                self.console.say(f"attempt {loop.launches} {ended.diagnosis.summary()}; keeping what held")
        return held

    def prove(self, held: Running) -> Running:
        loop, got = self.loop, saving.served(self.loop, held)
        shortened = got.max_model_len != loop.setup_of(held).limits(self.invocation.asked).length
        history = [*loop.history, held.attempt]
        loop.knobs, self._pinned_because = pin(
            loop.setup, self.session.settings.policy, history, got.kv_cache_bytes, got.max_model_len, not shortened
        )
        # From here on the pinned values are the intent that remedies defend.
        self._held, loop.launcher, loop.asked = held, self._from_file, loop.knobs
        self.session.machine.read_model(use_hub=False)
        self.console.say("pinning, and proving the pinned file with plain `vllm serve --config`")
        proof = loop.find(max(2, self.session.settings.attempts - loop.launches))
        loop.stop(proof)
        loop.asked = self.invocation.asked
        return proof

    def _from_file(self, knobs: Knobs) -> Launch:
        invocation, loop, commit = self.invocation, self.loop, self.session.machine.files.commit
        assert self._held
        comments = {flag: why for knob, why in self._pinned_because.items() for flag in FLAGS[knob]}
        cut = invocation.asked.differences(self._held.knobs) + loop.asked.differences(knobs)
        remedied = {flag for knob in cut for flag in FLAGS[knob]}
        remedied -= {"gpu-memory-utilization"} if knobs.kv_cache_bytes else set()
        comments |= {flag: why for flag, why in saving.reasons(loop, self._held, knobs).items() if flag in remedied}
        comments["revision"] = "the commit that was tested"
        command = invocation.command_for(knobs, {"revision": commit} if commit else None)
        heading = f"Pinned by `safeserve tune` on vLLM {loop.setup.release}. The record beside it says what was tested."
        self.text = saving.profile_text(loop, command, knobs, heading, comments)
        config = parse_config(self._write_candidate(command), self._candidate.name)
        environ = invocation.environ_for(knobs)
        environ |= {variable: value for flag, variable in VARIABLES.items() if (value := command.text(flag))}
        plain = Command.parse(["--config", str(self._candidate)], command.release, config)
        return launch_of(self.session.program, plain.changed(_private(command)), environ)

    def _write_candidate(self, command: Command) -> str:
        """The proof needs every flag. One with a credential may reach neither a disk nor the argument list."""
        self._candidate.unlink(missing_ok=True)
        if not Needs.read(self.text).flags:
            self._candidate.write_text(self.text, encoding="utf-8")
            return self.text
        whole = "\n".join(yaml_lines(settings_of(command, with_credentials=True), {})) + "\n"
        self._candidate.symlink_to(file_in_memory(whole))
        return whole


def _summary(loop: Loop, proof: Running, record: Record) -> Iterator[str]:
    yield "summary"
    for number_, attempt in enumerate(record.attempts, 1):
        settings = ", ".join(f"{name} {value}" for name, value in attempt.settings.items()) or "as asked"
        yield f"  attempt {number_} ({settings}): {'held' if attempt.summary == _HELD else attempt.summary}"
    yield "  asked -> got:"
    beliefs = Beliefs(loop.setup, [*loop.history, proof.attempt])
    for change in describe(beliefs, loop.asked, proof.knobs):
        yield f"    {change.flag} {change.old} -> {change.new}"
    yield f"  capacity{messages.capacity(record.served)}"
    if stress := record.stress:
        yield f"  throughput under the probe: {stress.tokens_per_second:,.0f} tokens/s, prompts included"
        yield from (f"  held: {load}" for load in stress.exercised)
        yield from (f"  not exercised: {load}" for load in stress.not_exercised)


def tune(session: Session, output: Path | None) -> Start:
    """Returns the pinned settings, for a caller that goes on to serve."""
    console, invocation = session.console, session.invocation
    if session.ranks_must_agree or read_address(invocation.command).protocol != "http":
        raise UsageError("tuning needs one launcher with an HTTP server; tune from a Ray head or one node instead")
    session.check_machine(invocation.asked, use_hub=True)
    try:
        with tempfile.TemporaryDirectory(prefix="safeserve-", dir=output.parent if output else None) as folder:
            tuner = _Tuner(session, Path(folder))
            with tuner.loop.leaving_nothing():
                proof = tuner.prove(tuner.search_under_load())
    except OSError as error:
        raise SafeserveError(f"cannot write the file to be proved: {reason(error)}") from None
    loop = tuner.loop
    record = saving.record_of(loop, proof, tuner.text, invocation.asked.differences(proof.knobs))
    console.say("\n".join(_summary(loop, proof, record)))
    if record.verified != "stressed":
        console.warn("the server took none of the load, so the profile is recorded as only booted")
    path = session.store.save(tuner.text, record, invocation.named_files)
    if output:
        try:
            if backup := keep_backup(output):
                console.say(f"kept the earlier {output.name} as {backup}")
            write_profile(output, tuner.text, record)
        except OSError as error:
            kept = f"It is kept in {path}" if path else f"It would have been:\n{tuner.text}"
            raise SafeserveError(f"cannot write {output}: {reason(error)}. {kept}", Exit.FAILED) from None
    if saved := output or path:
        console.say("\n".join([f"saved the pinned profile to {saved}", *saving.caveats(tuner.text)]))
    else:
        console.say(f"the pinned profile, which could not be saved:\n{tuner.text}")
    console.event("tuned", profile=str(saved) if saved else None, served=record.served.model_dump())
    profile = Profile(path, tuner.text, {}, record) if path else None
    return Start(proof.knobs, [], profile)
