import json
import shlex

import pytest

from safeserve.diagnosis.reader import LogReader
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.profiles.document import Needs, render
from safeserve.profiles.exports import FORMATS
from safeserve.run.invocation import Invocation

SECRETS = ["flag-key-1", "flag-key-2", "yaml-token", "variable-secret", "url-password", "json-secret", "query-secret"]


@pytest.mark.parametrize("command", ["serve", "tune"])
def test_no_secret_reaches_anything_that_safeserve_writes(rig, command):
    rig.world(gib=20, behaviour={"raw": [[1, f"leaked {' '.join(SECRETS)}\n".encode().hex()]]})
    (rig.folder / "c.yaml").write_text("hf_token: yaml-token\nmax-num-seqs: 16\n")
    flags = """--config c.yaml --api-key flag-key-1 flag-key-2 --otlp-traces-endpoint https://me:url-password@127.0.0.1/
        --model-loader-extra-config '{"s3_secret_access_key": "json-secret"}' --safe-events events
        --tool-server http://127.0.0.1/?api_key=query-secret"""
    run = rig.serve(command, rig.model(), *shlex.split(flags), env={"AWS_SECRET_ACCESS_KEY": "variable-secret"})
    assert (run.wait() if command == "tune" else run.ready().stop()) == 0
    texts = [run.said, *(path.read_text() for path in (*rig.store.rglob("*"), rig.folder / "events") if path.is_file())]
    for words in (["show"], *(["export", "--format", target] for target in FORMATS)):
        shown = rig.call("profile", *words, run.profile_path)
        assert shown.wait() == 0
        texts += [shown.out, shown.err]
    assert [secret for secret in SECRETS if secret in "".join(texts)] == []
    assert "leaked ***" in "".join(texts) and "leaked flag-key-1" in run.out
    assert not any(secret in str(rig.launches[-1]["argv"]) for secret in ("yaml-token", "variable-secret"))
    assert "set VLLM_API_KEY" in run.said and "--tool-server" in run.profile_path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("given_by", ["flag", "variable"])
def test_a_profile_made_with_a_key_does_not_start_without_one(rig, given_by):
    key = {"VLLM_API_KEY": "hush-hush"}
    run = rig.serve(
        rig.model(), *["--api-key", "hush-hush"] * (given_by == "flag"), env=key if given_by != "flag" else {}
    )
    assert run.ready().stop() == 0
    alone = rig.folder / "alone.yaml"
    alone.write_text(run.profile_path.read_text())
    for words in (["--safe-profile", alone], ["--config", alone], ["profile", "check", alone]):
        refused = rig.safeserve(*words, env={"VLLM_API_KEY": ""})
        assert refused.wait() == 3 and "VLLM_API_KEY" in refused.err + refused.out
    assert len(rig.launches) == 1
    rig.safeserve("--safe-profile", alone, env=key).ready()
    assert (rig.complete(), rig.complete(key="hush-hush")) == (401, 200)


def written(*words):
    """The printed command as the console shows it, and the profile."""
    invocation = Invocation(Command.parse(["m", *words], Release()), {}, VllmSettings())
    profile = render(invocation.command, Needs.of(invocation.command, {}), "", {})
    return invocation, invocation.scrubber(str(invocation.printed(VllmSettings()))), profile


@pytest.mark.parametrize(
    "value",
    [
        '{"password"\n :\t"7351902"}',
        '{"pass\\u0077ord": 7351902}',
        "{'clientSecret': '7351902'}",
        '{"a": [{"AWS_SESSION_TOKEN": "7351902"}]}',
        '{"vault_token": "7351902"}',
        '{"storage_key_2": "7351902"}',
        '{"credentials": {"anything": "7351902"}}',
        json.dumps({"a": json.dumps({"b": json.dumps({"private_key": "7351902"})})}),
        '{"dsn": "Server=db;Uid=me;Pwd=7351902;"}',
        '{"dsn": "host=db password=7351902"}',
        '{"url": "redis://:a/7351902@b@db:6379/0"}',
        '{"url": "https://db.test/blob?sv=1&sig=7351902"}',
        '{"headers": ["Authorization: Bearer 7351902"]}',
        '{"headers": ["X-Api-Key: 7351902"]}',
    ],
)
def test_a_credential_is_found_in_any_spelling_and_its_absence_is_stated(value):
    invocation, shown, profile = written("--kv-transfer-config", value)
    assert "7351902" not in shown + profile + invocation.scrubber(f"args: {value!r}")
    assert shown.endswith("left out: --kv-transfer-config") and "needs flag: --kv-transfer-config" in profile


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--hf-overrides", '{"classifier_from_token": ["no", "yes"], "query_token": "[Q]"}'),
        ("--hf-overrides.classifier_from_token", '["no", "yes"]'),
        ("--default-chat-template-kwargs", '{"tool_token": "<tool>"}'),
        ("--compilation-config", '{"inductor_passes": {"post_pass": "my.pass"}}'),
        ("--kv-transfer-config", '{"cache_key": "tenant-a", "use_auth_token": true, "password": ""}'),
        ("--chat-template", 'Reply as {"password": "example"} or token=abcd'),
        ("--otlp-traces-endpoint", "http://collector.test:4318/v1/a@b"),
        ("--tokenizer", "hf://org/name@main"),
    ],
)
def test_what_only_resembles_a_credential_is_kept(flag, value):
    _, shown, profile = written(flag, value)
    assert shlex.split(shown)[-2:] == [flag, value] and "needs flag" not in profile


def test_a_secret_is_not_cut_in_half_before_it_is_masked():
    invocation = written("--api-key", "sk-0123456789abcdef")[0]
    for padding in range(570, 600):
        reader = LogReader()
        reader.feed(f"KeyError: {'x' * padding} sk-0123456789abcdef\n")
        found = reader.diagnosis()
        assert "sk-" not in invocation.scrubber(" ".join([found.cause, *found.evidence]))


@pytest.mark.parametrize("hidden_in", ["the command", "a script"])
def test_a_key_that_a_wrapper_sets_is_needed_and_not_shown(rig, hidden_in):
    wrapper = f"env VLLM_API_KEY=hush-hush {rig.vllm}"
    if hidden_in == "a script":
        (rig.folder / "wrapper").write_text(f'exec {wrapper} "$@"')
        wrapper = "sh wrapper"
    run = rig.serve(rig.model(), "--safe-vllm", wrapper).ready()
    assert "needs secret: VLLM_API_KEY" in run.profile_path.read_text() and "${VLLM_API_KEY:?}" in run.said
    mistyped = rig.serve(rig.model(), "--safe-vllm", "nosuchenv VLLM_API_KEY=hush-hush vllm")
    assert mistyped.wait() == 127 and "hush-hush" not in run.said + mistyped.said


def test_a_key_that_is_a_plain_word_does_not_garble_messages(rig):
    run = rig.serve(rig.model(), "--api-key", "vllm").ready()
    assert " vllm serve " in run.said and run.stop() == 0
    assert "'api_key': ['***']" in next(rig.store.glob("logs-*/*")).read_text()
