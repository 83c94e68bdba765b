import shlex

import pytest

from safeserve.profiles.exports import FORMATS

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
        shown = rig.safeserve("profile", *words, run.profile_path)
        assert shown.wait() == 0
        texts += [shown.out, shown.err]
    assert [secret for secret in SECRETS if secret in "".join(texts)] == []
    assert "leaked ***" in "".join(texts) and "leaked flag-key-1" in run.out
    assert not any(secret in str(rig.launches[-1]["argv"]) for secret in ("yaml-token", "variable-secret"))
    assert "set VLLM_API_KEY" in run.said and "--tool-server" in run.profile_path.read_text()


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


def test_a_key_that_is_a_plain_word_does_not_garble_messages(rig):
    run = rig.serve(rig.model(), "--api-key", "vllm").ready()
    assert " vllm serve " in run.said and run.stop() == 0
    assert "'api_key': ['***']" in next(rig.store.glob("logs-*/*")).read_text()
