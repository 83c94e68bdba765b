"""Each export is read by a real consumer."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from .rigs.harness import ROOT

MODEL = """/models/it's a "model", $(touch pwned) `touch pwned` ${HOME}: #1 \\ é"""
GRAPHS = '{"cudagraph_mode": "PIECEWISE"}'
ARGUMENTS = [MODEL, "--served-model-name", "no", "1e3", "--compilation-config", GRAPHS, "--tensor-parallel-size", "2"]


@pytest.fixture
def export(rig):
    config = {
        "model": MODEL,
        "served-model-name": ["no", "1e3"],
        "compilation-config": GRAPHS,
        "tensor-parallel-size": 2,
    }
    header = '# needs secret: VLLM_API_KEY\n# needs variable: PYTORCH_CUDA_ALLOC_CONF="a:$b c"\n'
    (rig.folder / "p.yaml").write_text(header + yaml.safe_dump(config, sort_keys=False))

    def run(target):
        result = rig.safeserve("profile", "export", "p.yaml", "--format", target)
        assert result.wait() == 0
        return result.out

    return run


def run_with_recorder(rig, program, argv, key):
    """The arguments and allocator setting with which `program` is called, or None if the script refuses."""
    recorder = rig.folder / "bin" / program
    recorder.write_text('#!/bin/sh\nprintf "%s\\0" "$PYTORCH_CUDA_ALLOC_CONF" "$@"\n')
    recorder.chmod(0o755)
    environ = {"PATH": f"{recorder.parent}:{os.defpath}", "HOME": "/home/x", "VLLM_API_KEY": key}
    result = subprocess.run(argv, env=environ, cwd=rig.folder, capture_output=True, text=True)
    assert not (rig.folder / "pwned").exists()
    return result.stdout.split("\0")[:-1] if result.returncode == 0 else None


def test_shell(rig, export):
    script = ["bash", "-c", export("shell")]
    assert run_with_recorder(rig, "vllm", script, "key") == ["a:$b c", "serve", *ARGUMENTS]
    assert run_with_recorder(rig, "vllm", script, "") is None


def test_docker(rig, export):
    script = ["bash", "-c", export("docker")]
    words = run_with_recorder(rig, "docker", script, "hush")
    assert words[words.index("serve") + 1 :] == ARGUMENTS and "hush" not in words
    assert {"VLLM_API_KEY", "PYTORCH_CUDA_ALLOC_CONF=a:$b c", "8000:8000"} <= set(words)
    assert run_with_recorder(rig, "docker", script, "") is None


def test_a_loopback_server_stays_on_loopback_in_a_container(rig):
    (rig.folder / "p.yaml").write_text("model: m\nhost: 127.0.0.1\nport: 9000\n")
    run = rig.safeserve("profile", "export", "p.yaml", "--format", "docker")
    assert run.wait() == 0 and "--publish 127.0.0.1:9000:9000" in run.out and "--host 0.0.0.0" in run.out


def compose_config(path, key):
    candidates = [[str(Path(os.environ.get("RIG_TOOLS", ""), "compose/bin/docker-compose"))], ["docker", "compose"]]
    for argv in candidates:
        if shutil.which(argv[0]) and subprocess.run([*argv, "version"], capture_output=True).returncode == 0:
            words = [*argv, "-f", path, "config", "--format", "json"]
            return subprocess.run(words, env=os.environ | {"VLLM_API_KEY": key}, capture_output=True, text=True)
    return pytest.skip("Docker Compose is not installed")


@pytest.mark.tools
def test_compose(rig, export):
    path = rig.folder / "compose.yaml"
    path.write_text(export("compose"))
    service = json.loads(compose_config(path, "hush").stdout)["services"]["vllm"]
    # `config` prints a literal dollar sign doubled, so that its output can be read again.
    assert [word.replace("$$", "$") for word in service["command"]] == ARGUMENTS
    assert service["environment"]["VLLM_API_KEY"] == "hush"
    assert "set VLLM_API_KEY" in compose_config(path, "").stderr


@pytest.mark.tools
def test_the_compose_example_is_valid():
    assert (
        "max-model-len"
        in json.loads(compose_config(ROOT / "deploy/compose.yaml", "k").stdout)["services"]["vllm"]["command"]
    )


def validated(text):
    documents = list(yaml.safe_load_all(text))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    return documents


def test_kubernetes(rig, export):
    (container,) = validated(export("kubernetes"))[0]["spec"]["template"]["spec"]["containers"]
    assert "$(" not in "".join(container["args"]).replace("$$", "")
    argv = [word.replace("$$", "$") for word in container["command"] + container["args"]]  # as the kubelet does
    assert run_with_recorder(rig, "vllm", argv, "key")[1:] == ["serve", *ARGUMENTS]
    assert run_with_recorder(rig, "vllm", argv, "") is None
    assert (
        container["resources"]["limits"] == {"nvidia.com/gpu": 2}
        and "secretKeyRef" in container["env"][-1]["valueFrom"]
    )


def test_the_kubernetes_examples_validate_and_share_a_fingerprint():
    _, deployment, _ = validated((ROOT / "deploy/deployment.yaml").read_text())
    (job,) = validated((ROOT / "deploy/tune-job.yaml").read_text())
    serving, tuning = (kind["spec"]["template"]["spec"]["containers"][0]["args"] for kind in (deployment, job))
    assert serving == tuning and serving[serving.index("--safe-lock") + 1] == "max-model-len"
    with pytest.raises(kubernetes_validate.ValidationError):
        validated(yaml.safe_dump(job | {"spce": {}}))
