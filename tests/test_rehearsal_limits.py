"""What `--rehearse` says when it cannot run. No vLLM is needed for that."""

import json
import subprocess
import sys

import pytest

from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.emulator import isolation
from safeserve.emulator.limits import known_limit

from .rigs.harness import free_port


def install(rig, version="0.35.0"):
    """What pip leaves of a vLLM, as far as safeserve looks before a launch."""
    packages = rig.folder / "env/lib/python3.12/site-packages"
    for folder in (packages / f"vllm-{version}.dist-info", packages / "torch", rig.folder / "env/bin"):
        folder.mkdir(parents=True)
    (packages / "torch/version.py").write_text("cuda: Optional[str] = None\n")
    (program := rig.folder / "env/bin/vllm").write_text(f"#!/bin/sh\n# from vllm.\ntouch {rig.folder}/started\n")
    program.chmod(0o755)
    rig.environ["SAFESERVE_VLLM"] = str(program)


LIMITS = {
    "no vLLM": (["--safe-vllm", "/no/such/vllm"], "is not an executable command"),
    "a wrapper": (["--safe-vllm", "env X=1 vllm"], "is not vLLM's own program"),
    "a PyTorch for the CPU": ([], "needs a CUDA build"),
    "another release": (["--vllm-version", "0.30.0"], "which is 0.35.0 and not 0.30.0"),
    "Ray": (["--distributed-executor-backend", "ray"], "Ray might join a real cluster"),
    "a shared KV cache": (["--kv-transfer-config", "{}"], "on to real servers"),
    "too many ranks": (["-tp", "8", "-dp", "1024"], "of RAM, and this machine has"),
}


@pytest.mark.parametrize(("words", "reason"), LIMITS.values(), ids=LIMITS)
def test_a_plan_names_the_limit_and_gives_the_estimate(rig, words, reason):
    install(rig)
    command = ["plan", rig.model(), "--gpu", "H100", *words, "--json"]
    run, estimate = rig.safeserve(*command, "--rehearse"), rig.call(*command).json()
    plan = run.json()
    assert run.wait() == 0 and not plan["rehearsed"] and not (rig.folder / "started").exists()
    assert (plan["verdict"], plan["budget"]) == (estimate["verdict"], estimate["budget"])
    assert plan["checks"][0]["name"] == "rehearsal" and reason in plan["checks"][0]["message"]


@pytest.mark.parametrize("card", [["MI300X"], ["DGX Spark"], ["Unheard Of", "--vram", "80GiB"]])
def test_a_card_that_cannot_be_emulated_is_named(rig, card):
    run = rig.call("plan", rig.model(), "--gpu", *card, "--rehearse")
    assert run.wait() == 0 and "cannot be emulated" in run.out and "Fits: by the estimate alone" in run.out


def test_a_strict_plan_fails_if_it_could_not_be_rehearsed(rig):
    words = ["plan", rig.model(), "--gpu", "H100", "--strict", "--safe-vllm", "/no/such/vllm"]
    assert (rig.call(*words).code, rig.call(*words, "--rehearse").code) == (0, 3)


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "cuDNN's"),
        ('  File "/x/humming/pack.py", line 1, in pack\n    f()\nIndexError: index 0', "Humming"),
        ("RuntimeError: Artifact not found locally: a.cubin", "would have to download"),
        ("INFO cudnn version 9\nValueError: no such architecture", None),
    ],
)
def test_only_a_failure_in_a_kernel_that_cannot_run_is_blamed_on_it(ending, named):
    limit = known_limit(Diagnosis(Stage.NOT_MEMORY), ending)
    assert named in limit if named else limit is None
    assert known_limit(Diagnosis(Stage.WARMUP), ending) is None


def test_a_profile_that_cannot_be_rehearsed_fails_as_not_checked_and_none_is_written(rig):
    install(rig, "0.35.0+cpu")
    (path := rig.folder / "own.yaml").write_text(f"model: {rig.model()}\n")
    check = rig.safeserve("profile", "check", path, "--gpu", "H100", "--rehearse", "--json")
    found = check.json()
    assert check.wait() == 3 and not (found["valid"] or found["rehearsed"]) and "0.35.0+cpu" in found["not_checked"][0]
    tune = rig.safeserve("tune", rig.model(), "--gpu", "H100", "--rehearse", "-o", "new.yaml")
    assert tune.wait() == 3 and "0.35.0+cpu" in tune.said and not (rig.folder / "new.yaml").exists()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["plan", "m", "--rehearse"], "name it, as in --gpu"),
        (["plan", "m", "--rehearse", "--gpu", "any"], "one kind of GPU"),
        (["plan", "m", "--rehearse", "--gpu", "L4", "--measure"], "leave out + and --measure"),
        (["tune", "m", "--rehearse", "--gpu", "L4"], "--output"),
        (["tune", "m", "--gpu", "L4"], "go with --rehearse"),
        (["m", "--rehearse"], "goes with `plan`"),
        (["run", "m", "--gpu", "L4", "--rehearse", "--", "true"], "goes with `plan`"),
    ],
)
def test_a_rehearsal_that_makes_no_sense_is_refused(rig, words, reason):
    run = rig.call(*words)
    assert run.wait() == 2 and reason in run.err


def test_tune_still_passes_on_vllms_abbreviation_of_the_utilization(rig):
    rig.world(behaviour={"fails_with": ["ValueError: enough"]})
    assert rig.safeserve("tune", rig.model(), "--gpu", "0.85").wait() == 1 and rig.flag("--gpu") == "0.85"


@pytest.mark.skipif(not isolation.is_allowed(), reason="this system allows no namespaces")
def test_an_isolated_process_has_only_loopback_and_cannot_open_the_driver(tmp_path):
    (device := tmp_path / "nvidiactl").write_text("the real driver")
    look = f"""import json, socket
socket.create_server(("127.0.0.1", {free_port()}))
print(json.dumps([socket.if_nameindex(), open({str(device)!r}).read()]))"""
    script = tmp_path / "isolation.py"  # The same code, with a device that this machine has.
    with open(isolation.__file__) as source:
        script.write_text(source.read().replace("/dev/nvidiactl", str(device)))
    output = subprocess.check_output([sys.executable, script, sys.executable, "-c", look])
    assert json.loads(output) == [[[1, "lo"]], ""] and device.read_text() == "the real driver"
