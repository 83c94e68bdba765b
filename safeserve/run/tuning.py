"""`tune`: search under load on a private port, pin the result, and prove the pinned file with plain vLLM."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import FLAGS, Knobs, label_of, number
from safeserve.engine.secrets import VARIABLES
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import reason
from safeserve.preflight.config_file import parse_config
from safeserve.preflight.host import private_port
from safeserve.preflight.machine import Machine
from safeserve.probes.stress import Bounds, Stress
from safeserve.process.descriptors import file_in_memory
from safeserve.process.server import Launch, launch_of
from safeserve.profiles.document import Needs, settings_of, yaml_lines
from safeserve.profiles.record import Record
from safeserve.profiles.store import Profile, keep_backup, write_profile
from safeserve.remedies.acceptance import better_settings
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.pinning import pin
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Attempt, Remedy
from safeserve.run import messages, saving
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.loop import Failed, Loop
from safeserve.run.session import Session
from safeserve.run.start import Start, pick_start

_SMALLEST_VOCABULARY = 1000
_USUAL_VOCABULARY = 32000  # Above it, some models keep ids that their tokenizer does not have.
_DEFAULT_LOGPROBS, _MOST_LOGPROBS = 20, 100  # vLLM's default limit, and the most that the probe asks for
_SPARE_LAUNCH_PRICE = 0.005  # in halvings of speed. Nobody waits for this server, so a launch costs next to nothing.


def private_address(command: Command) -> dict[str, Value]:
    flags: dict[str, Value] = {"host": "127.0.0.1", "port": str(private_port())}
    return flags | ({"uds": ""} if command.given("uds") else {})


def _stress(session: Session, running: Running) -> None:
    setup, got, knobs, command = running.setup, saving.served(running), running.knobs, session.invocation.command
    limits, settings = setup.limits(knobs), session.settings
    session.console.say(f"attempt {running.number} is up on a private port{messages.capacity(got)}")
    length = got.max_model_len or settings.min_len
    sees = (setup.shape.vision or "encoder_tokens" in running.ready.figures) and not knobs.text_only
    logprobs = number(command, "max-logprobs", int, -1)
    bounds = Bounds(
        length=length,
        seqs=limits.step_seqs,
        batched_tokens=limits.step_tokens,
        cache_tokens=int(got.max_concurrency * length) if got.max_concurrency else got.kv_cache_tokens,
        vocab=min(setup.shape.vocab, _USUAL_VOCABULARY) if setup.model else _SMALLEST_VOCABULARY,
        logprobs=_DEFAULT_LOGPROBS if logprobs in (None, -1) else min(logprobs or 0, _MOST_LOGPROBS),
        images=(knobs.media_limit or 1) if sees else 0,
        prompt_logprobs=settings.stress_prompt_logprobs,
    )
    running.stress = running.server.run(
        Stress(running.ready, bounds, settings.stress_seconds), running.host_watch.while_starting
    )


def _search_under_load(session: Session, start: Start) -> tuple[Running, list[Attempt], int]:
    """The best start that held, every attempt, and the number of launches."""

    def trial(knobs: Knobs) -> Launch:
        return session.launch_for(knobs, private_address(session.invocation.command))

    asked, policy, attempts = session.permitted, session.settings.policy, session.settings.attempts
    launcher = ProcessLauncher(session, launch_for=trial, prove=partial(_stress, session))
    with launcher.supervising():
        Loop(launcher, asked, policy, start.knobs, start.history).run(attempts)
        history = (held := launcher.stop()).attempts
        # One launch is kept back for the proof. A server that is not wanted at once can afford the others.
        while launcher.launches < attempts - 1 and held.history:
            problem = Problem.of(launcher.setup, asked, policy, history)
            if not (bolder := better_settings(problem, held.attempt, _SPARE_LAUNCH_PRICE)):
                break
            remedy = Remedy(bolder, "", describe(problem.costs, held.knobs, bolder))
            messages.say_remedy(session.console, "that held; trying to win some capacity back", remedy)
            try:
                launcher.launch(bolder, history)
                history = (held := launcher.stop()).attempts
            except Failed as failure:
                history = [*history, failure.attempt]
                summary = failure.attempt.diagnosis.summary()
                session.console.say(f"attempt {launcher.launches} {summary}; keeping what held")
    return held, history, launcher.launches


class _Proof:
    """Pins settings that held, and launches plain vLLM from the very file that will be saved."""

    def __init__(self, session: Session, held: Running, folder: Path) -> None:
        self._session, self._held, self._candidate = session, held, folder / "candidate.yaml"
        got = saving.served(held)
        whole = got.max_model_len == held.setup.limits(session.typed).length
        self.pinned, self._pinned_because = pin(
            held.machine_setup, session.settings.policy, held.attempts, got.kv_cache_bytes, got.max_model_len, whole
        )
        self.text = ""

    def launch(self, knobs: Knobs) -> Launch:
        invocation, held, commit = self._session.invocation, self._held, self._session.machine.files.commit
        comments = {flag: why for knob, why in self._pinned_because.items() for flag in FLAGS[knob]}
        cut = invocation.asked.differences(held.knobs) + self.pinned.differences(knobs)
        remedied = {flag for knob in cut for flag in FLAGS[knob]}
        remedied -= {"gpu-memory-utilization"} if knobs.kv_cache_bytes else set()
        reasons = saving.reasons(invocation.asked, held, knobs)
        comments |= {flag: why for flag, why in reasons.items() if flag in remedied}
        comments["revision"] = "the commit that was tested"
        command = invocation.command_for(knobs, {"revision": commit} if commit else None)
        heading = f"Pinned by `safeserve tune` on vLLM {held.setup.release}. The record beside it says what was tested."
        self.text = saving.profile_text(invocation, command, knobs, heading, comments)
        config = parse_config(self._write_candidate(command), self._candidate.name)
        environ = invocation.environ_for(knobs)
        environ |= {variable: value for flag, variable in VARIABLES.items() if (value := command.text(flag))}
        plain = Command.parse(["--config", str(self._candidate)], command.release, config)
        return launch_of(self._session.program, plain.changed(private_address(command)), environ)

    def _write_candidate(self, command: Command) -> str:
        """The proof needs every flag. One with a credential may reach neither a disk nor the argument list."""
        self._candidate.unlink(missing_ok=True)
        if not Needs.read(self.text).flags:
            self._candidate.write_text(self.text, encoding="utf-8")
            return self.text
        whole = "\n".join(yaml_lines(settings_of(command, with_credentials=True), {})) + "\n"
        self._candidate.symlink_to(file_in_memory(whole))
        return whole


def _tune_in(session: Session, start: Start, folder: Path) -> tuple[Running, str]:
    """The launch that proved the pinned file, and that file's text."""
    held, history, launches = _search_under_load(session, start)
    proof, settings = _Proof(session, held, folder), session.settings
    session.machine.read_model(use_hub=False)
    session.console.say("pinning, and proving the pinned file with plain `vllm serve --config`")
    stress = partial(_stress, session)
    launcher = ProcessLauncher(session, launches_so_far=launches, launch_for=proof.launch, prove=stress)
    with launcher.supervising():
        # From here on the pinned values are the intent that remedies defend.
        Loop(launcher, proof.pinned, settings.policy, proof.pinned).run(max(2, settings.attempts - launches))
        proved = launcher.stop()
    return replace(proved, history=[*history, *proved.history]), proof.text


def _summary(asked: Knobs, proof: Running, record: Record) -> Iterator[str]:
    yield "summary"
    for count, attempt in enumerate(record.attempts, 1):
        settings = ", ".join(f"{label_of(name)} {value}" for name, value in attempt.settings.items()) or "as asked"
        yield f"  attempt {count} ({settings}): {attempt.summary}"
    if changes := describe(learn(proof.machine_setup, proof.attempts), asked, proof.knobs):
        yield "  asked -> got:"
        yield from (f"    {change.flag} {change.old} -> {change.new}" for change in changes)
    yield f"  capacity{messages.capacity(record.served)}"
    if stress := record.stress:
        yield f"  throughput under the probe: {stress.tokens_per_second:,.0f} tokens/s, prompts included"
        yield from (f"  held: {load}" for load in stress.exercised)
        yield from (f"  not exercised: {load}" for load in stress.not_exercised)


def _forget_choices_for_another_machine(session: Session) -> None:
    """Or the cache of the card that a named profile was made for would be pinned on this one too."""
    profile = session.invocation.named_profile
    if not (profile and profile.record):
        return
    if not (drift := profile.record.drift_of_machine(session.fingerprint.where_known(profile.record.fingerprint))):
        return
    invocation = session.invocation.without_choices_in(profile)
    if forgotten := session.typed.differences(invocation.asked):
        session.console.say(f"{'; '.join(drift)}, so these are chosen anew: {', '.join(map(label_of, forgotten))}")
        session.invocation, session.permitted = invocation, invocation.asked
        session.machine = Machine.take(invocation.command, invocation.asked, invocation.environ, use_hub=False)
    if invocation.asked.kv_cache_bytes and "kv-cache-memory-bytes" in profile.config:
        session.console.warn(f"the KV cache keeps the size that {profile.path} asks for, though {'; '.join(drift)}")


def tune(session: Session, output: Path | None) -> Start:
    """Returns the pinned settings, for a caller that goes on to serve."""
    if session.ranks_must_agree or read_address(session.invocation.command).protocol != "http":
        raise UsageError("tuning needs one launcher with an HTTP server; tune from a Ray head or one node instead")
    _forget_choices_for_another_machine(session)
    console, invocation, start = session.console, session.invocation, pick_start(session, reuses=False)
    try:
        with tempfile.TemporaryDirectory(prefix="safeserve-", dir=output.parent if output else None) as folder:
            proof, text = _tune_in(session, start, Path(folder))
    except OSError as error:
        raise SafeserveError(f"cannot write the file to be proved: {reason(error)}") from None
    record = saving.record_of(session, proof, text, invocation.asked.differences(proof.knobs))
    console.say("\n".join(_summary(invocation.asked, proof, record)))
    if record.verified != "stressed":
        console.warn("the server took none of the load, so the profile is recorded as only booted")
    path = session.store.save(text, record, invocation.named_files)
    if output:
        try:
            if backup := keep_backup(output):
                console.say(f"kept the earlier {output.name} as {backup}")
            write_profile(output, text, record)
        except OSError as error:
            kept = f"It is kept in {path}" if path else f"It would have been:\n{text}"
            raise SafeserveError(f"cannot write {output}: {reason(error)}. {kept}", Exit.FAILED) from None
    if saved := output or path:
        console.say("\n".join([f"saved the pinned profile to {saved}", *saving.caveats(text)]))
    else:
        console.say(f"the pinned profile, which could not be saved:\n{text}")
    console.event("tuned", profile=str(saved) if saved else None, served=record.served.model_dump())
    profile = Profile(path, text, {}, record) if path else None
    return Start(proof.knobs, [], profile, is_tuned=True)
