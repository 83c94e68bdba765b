"""safeserve as a container's first process, and under the Kubernetes stacks' commands."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from .rigs.harness import ROOT, SAFESERVE, http, is_running, wait_for
from .rigs.tools import run_tool

NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
# Remounts everything read-only, then drops to an id that has no entry in /etc/passwd and no capabilities.
NOTHING_WRITABLE = """
for mount in $(awk '$2 !~ "^/(proc|sys|dev$|dev/pts)" {print $2}' /proc/mounts); do
    mount -o remount,bind,ro $mount
done
exec unshare --user --map-user=54321 --map-group=54321 env -u HOME -u USER -u STANDIN_JOURNAL \
    -u SAFESERVE_PROFILE_DIR -u XDG_STATE_HOME \
    sh -c 'id -u; touch /tmp/x ./x 2>/dev/null && echo WRITABLE; exec "$@"' - "$@"
"""


@pytest.fixture
def container(rig):
    def start(*words, setup='exec "$@"'):
        probe = subprocess.run([*NEW_PID_NAMESPACE, "sh", "-c", setup, "-", "true"], capture_output=True, text=True)
        if probe.returncode:
            pytest.skip(f"namespaces are not allowed here: {probe.stderr.strip()}")
        run = rig.spawn(*NEW_PID_NAMESPACE, "sh", "-c", setup, "-", SAFESERVE, *words, *rig.address)
        run.init = wait_for(lambda: run.process.poll() is not None or psutil.Process(run.process.pid).children())
        return run

    yield start
    rig.journal.unlink(missing_ok=True)  # Its process ids belong to the namespace.


@pytest.mark.slow
def test_as_pid_1_it_recovers_reaps_and_drains(rig, container):
    rig.world(gib=20, behaviour={"workers": ["orphan", "stubborn"]})
    run = container(rig.model(), "--shutdown-timeout", "30").ready()
    (init,) = run.init
    assert Path(f"/proc/{init.pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()[-1] == "1"
    wait_for(lambda: [child.status() == "zombie" for child in init.children()] == [False], 3, "orphans to be reaped")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(rig.complete, seconds=2)
        wait_for(lambda: 'running{engine="0"} 1' in http(rig.port, "/metrics")[1])
        init.terminate()
        assert run.wait() == 0 and slow.result() == 200


def test_as_pid_1_it_keeps_exit_codes(rig, container):
    rig.world(behaviour={"fails_with": ["KeyError: 1"], "exit_code": 9})
    assert container(rig.model()).wait() == 9
    rig.world(gib=12)
    assert container(rig.model()).wait() == 4


def test_as_pid_1_it_spares_the_orphans_of_others(rig, container):
    rig.world(gib=20)
    run = container(rig.model(), setup='(sleep 600 &); exec "$@"').ready()
    assert "sleep" in [child.name() for child in run.init[0].children()]


def test_as_pid_1_sigkill_takes_everything(rig, container):
    rig.world(behaviour={"workers": ["own_session"]})
    (init,) = container(rig.model()).ready().init
    family = [process.pid for process in init.children(recursive=True)]
    init.send_signal(signal.SIGKILL)
    assert len(family) == 2 and wait_for(lambda: not any(map(is_running, family)), 5)


def test_an_arbitrary_user_with_nothing_writable(rig, container):
    rig.world(gib=20)
    run = container(rig.model(), setup=NOTHING_WRITABLE).ready()
    assert run.out.startswith("54321\n") and "WRITABLE" not in run.out
    assert run.said.count("cannot write to") == 1 and rig.complete() == 200
    run.init[0].terminate()
    assert run.wait() == 0


@pytest.fixture
def shimmed(rig):
    """Puts the shim on PATH ahead of the stand-in, twice, as a careless image might."""
    for name in ("shim", "shim-again"):
        (rig.folder / name).mkdir()
        (rig.folder / name / "vllm").symlink_to(Path(sys.executable).with_name("safeserve-shim"))
    del rig.environ["SAFESERVE_VLLM"]
    if Path(sys.executable).with_name("vllm").exists():
        pytest.skip("a real vLLM beside safeserve would be found first")
    folders = [rig.folder / "shim", rig.folder / "shim-again", rig.vllm.parent, Path(SAFESERVE).parent, os.defpath]
    rig.environ["PATH"] = ":".join(map(str, folders))
    return rig


STACKS = {
    "production-stack": """vllm serve {model} --no-enable-prefix-caching --gpu_memory_utilization 0.9
        --limit-mm-per-prompt '{{"image": 0}}' --tensor_parallel_size 1 {address}""",
    "kserve": """bash -c 'vllm --version | grep -q ^0.35 &&
        exec vllm serve {model} --served-model-name qwen publishers/ns/models/qwen {address}'""",
    "kubeai": "safeserve serve --model={model} --served-model-name=qwen {address}",
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_each_stack_recovers_under_its_override(shimmed, stack):
    shimmed.world(gib=20)
    words = shlex.split(STACKS[stack].format(model=shimmed.model(), address=" ".join(shimmed.address)))
    run = shimmed.spawn("env", *words).ready()
    assert shimmed.complete() == 200 and len(shimmed.launches) == 2 and run.stop() == 0


def test_the_shim_passes_other_commands_on_and_never_calls_itself(shimmed):
    wrapper = shimmed.folder / "wrapper"
    wrapper.write_text('#!/bin/sh\nexec vllm "$@"\n')
    wrapper.chmod(0o755)
    shimmed.environ["SAFESERVE_VLLM"] = str(wrapper)
    other = shimmed.spawn("env", "vllm", "bench", "a b")
    assert other.wait() == 0 and other.out == "stand-in ran ['bench', 'a b']\n"
    assert (
        shimmed.spawn("env", "vllm", "serve", shimmed.model(), *shimmed.address).ready().said.count("is serving") == 1
    )
    shimmed.vllm.unlink()
    assert shimmed.spawn("env", "vllm", "chat").wait() == 127


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--nnodes 2 --node-rank 0", "--headless", "-dp 2 --data-parallel-rank 1"])
def test_a_rank_among_several_launchers_is_diagnosed_but_never_changed(rig, flags):
    rig.world(gib=20)
    run = rig.serve(rig.model(), *flags.split())
    assert run.wait() == 4 and len(rig.launches) == 1
    assert "every node must use the same settings" in run.said and "--max-model-len" in run.said.splitlines()[-1]
    (rig.folder / "p.yaml").write_text("max-model-len: 4096\n")
    assert "context 4,096" in rig.serve(rig.model(), *flags.split(), "--safe-profile", "p.yaml").ready().said


@pytest.mark.tools
def test_the_dockerfile_passes_hadolint():
    result = run_tool("hadolint", ROOT / "Dockerfile")
    assert (result.returncode, result.stdout) == (0, "")
