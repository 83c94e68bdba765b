"""Each export is read by a real consumer."""

import csv
import json
import os
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from safeserve.profiles.exports import FORMATS
from safeserve.profiles.exports.containers import mounts_for
from safeserve.profiles.record import digest

from .rigs.harness import ROOT, SAFESERVE
from .rigs.nvml import StubGpu
from .rigs.tools import run_tool

PINNED = ROOT / "tests/fixtures/format-1/pinned.yaml"
MODEL = """/models/it's a "model", $(touch pwned) `touch pwned` ${HOME}: #1 100%h ; \\ é"""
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

    return lambda *words: exported(rig, *words)


def exported(rig, target, *options, profile="p.yaml"):
    result = rig.call("profile", "export", profile, "--format", target, *options)
    assert result.code == 0, result.err
    return result.out


def write(rig, text, **fingerprint):
    """A profile, with a record that vouches for it if any part of its fingerprint is given."""
    (rig.folder / "p.yaml").write_text(text)
    if fingerprint:
        record = json.loads(PINNED.with_suffix(".record.json").read_text())
        record |= {"profile_sha256": digest(text), "secrets": [], "fingerprint": record["fingerprint"] | fingerprint}
        (rig.folder / "p.record.json").write_text(json.dumps(record))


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
    script = exported(rig, "docker")
    assert "--publish 127.0.0.1:9000:9000" in script and "--host 0.0.0.0" in script


def compose_config(path, key):
    words = ["-f", path, "config", "--format", "json"]
    return run_tool("docker-compose", *words, env=os.environ | {"VLLM_API_KEY": key})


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


def pod_of(rig, *options):
    pod = validated(exported(rig, "kubernetes", *options))[0]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def docker_words(rig, *options):
    return run_with_recorder(rig, "docker", ["sh", "-c", exported(rig, "docker", *options)], "key")


def compose_service(rig, *options):
    (service,) = yaml.safe_load(exported(rig, "compose", *options))["services"].values()
    return service


def test_kubernetes_gets_what_a_pinned_server_needs(rig):
    cards = [{"name": "NVIDIA H100 80GB HBM3", "total_bytes": 80 * 2**30}]
    write(rig, "model: org/m\nkv-cache-memory-bytes: 5G\ncpu-offload-gb: 20\nshutdown-timeout: 90\n", gpus=cards)
    options = ["--name", "qwen", "--namespace", "0-ml", "--image", "example/own:1"]
    documents = deployment, _, claim = validated(exported(rig, "kubernetes", *options))
    pod, container = pod_of(rig, *options)
    assert {document["metadata"]["namespace"] for document in documents} == {"0-ml"}
    assert deployment["spec"]["strategy"] == {"type": "Recreate"} and container["image"] == "example/own:1"
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    assert container["resources"]["requests"] == {"memory": "28Gi"} and pod["terminationGracePeriodSeconds"] == 120
    assert {"name": "models", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}} in pod["volumes"]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("tensor-parallel-size: 2, data-parallel-size: 2", 4),
        ("tensor-parallel-size: 2, prefill-context-parallel-size: 2", 4),
        ("tensor-parallel-size: 8, pipeline-parallel-size: 2, nnodes: 2", 8),
        ("tensor-parallel-size: 2, data-parallel-size: 8, data-parallel-size-local: 2", 4),
        ("tensor-parallel-size: 2, data-parallel-size: 8, data-parallel-rank: 0", 2),
        ("data-parallel-size: 8, data-parallel-size-local: 0", 0),
    ],
)
def test_only_this_nodes_gpus_are_asked_for(rig, flags, count):
    write(rig, f"{{model: m, {flags}}}")
    assert pod_of(rig)[1]["resources"].get("limits", {}).get("nvidia.com/gpu", 0) == count
    assert re.findall(r"--gpus (\S+)", exported(rig, "docker")) == ([str(count)] if count else [])


def test_a_profile_for_ray_is_told_that_its_one_container_takes_every_gpu(rig):
    write(rig, "{model: m, tensor-parallel-size: 8, pipeline-parallel-size: 2, distributed-executor-backend: ray}")
    assert "asks for all 16 GPUs" in rig.call("profile", "export", "p.yaml", "--format", "kubernetes").err


def test_device_ids_go_to_the_runtime_which_numbers_them_anew(rig):
    write(rig, "model: m\ntensor-parallel-size: 2\ndevice-ids: 2,3\n")
    words, service = docker_words(rig), compose_service(rig)
    assert words[words.index("--gpus") + 1] == '"device=2,3"'
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["2", "3"]
    assert "--device-ids" not in words + service["command"] + pod_of(rig)[1]["args"]
    assert "--device-ids 2,3" in exported(rig, "shell")


def test_rocm_and_cpu_get_their_own_image_and_resources(rig):
    write(rig, "model: m\n", vllm_version="0.35.0+rocm101", gpus=[{"name": "AMD Instinct MI300X", "total_bytes": 1}])
    pod, container = pod_of(rig)
    assert (container["image"], container["resources"]["limits"]) == (
        "vllm/vllm-openai-rocm:v0.35.0",
        {"amd.com/gpu": 1},
    )
    assert "nodeSelector" not in pod and "amd.com/gpu.device-id" in exported(rig, "kubernetes")
    assert "--device /dev/kfd --device /dev/dri --group-add video" in " ".join(docker_words(rig))
    assert "nvidia" not in exported(rig, "compose") and "/dev/kfd" in compose_service(rig)["devices"]
    write(rig, "model: m\n", vllm_version="0.35.0+cpu", gpus=[])
    for target in ("docker", "compose", "kubernetes"):
        assert "vllm/vllm-openai-cpu:v0.35.0" in (text := exported(rig, target)) and "gpu" not in text


@pytest.mark.parametrize(
    ("flags", "version", "probe"),
    [
        ("grpc: true", "0.20.0", "grpc"),
        ("grpc: true", "0.19.0", "tcpSocket"),
        ("ssl-keyfile: /k, ssl-certfile: /c, ssl-cert-reqs: 2", "0.35.0", "tcpSocket"),
        ("headless: true", "0.35.0", None),
    ],
)
def test_the_probe_speaks_the_servers_protocol(rig, flags, version, probe):
    write(rig, f"{{model: m, {flags}}}", vllm_version=version)
    assert next(iter(pod_of(rig)[1].get("livenessProbe", [None]))) == probe


def test_supervised_keeps_safeserve_in_front_and_its_store(rig):
    write(rig, "model: m\n")
    container, words = pod_of(rig, "--supervised")[1], docker_words(rig, "--supervised")
    assert container["command"] == compose_service(rig, "--supervised")["entrypoint"] == ["safeserve", "serve"]
    assert container["args"] == words[words.index("serve") + 1 :] == ["m", "--safe-lock", "max-model-len"]
    assert container["livenessProbe"]["failureThreshold"] > pod_of(rig)[1]["livenessProbe"]["failureThreshold"]
    assert "/var/lib/safeserve" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert "Type=notify" in exported(rig, "systemd", "--supervised") and "Type=exec" in exported(rig, "systemd")


@pytest.mark.parametrize("option", ["--name=My Model", "--name=", "--namespace=a\nb", "--image=-v", "--image=a b"])
def test_a_name_that_a_format_would_refuse_is_refused_now(rig, option):
    write(rig, "model: m\n")
    result = rig.call("profile", "export", "p.yaml", "--format", "kubernetes", option)
    assert (result.code, result.out) == (2, "") and option.partition("=")[0] in result.said


def hub_snapshot(folder):
    (repository := folder / "hub/models--org--m").joinpath("blobs").mkdir(parents=True)
    (snapshot := repository / "snapshots/abc").mkdir(parents=True)
    (repository / "blobs/1").write_text("{}")
    (snapshot / "config.json").symlink_to("../../blobs/1")
    return snapshot


def test_mounts_follow_links_to_where_the_container_will_look(tmp_path):
    snapshot, own = hub_snapshot(tmp_path), tmp_path / "deep/er/own"
    repository = str(snapshot.parents[1])
    assert mounts_for([str(snapshot), f"{snapshot}/config.json", "/", "/dev/fd/3"]) == {repository: repository}
    own.mkdir(parents=True)
    (own / "current").symlink_to(snapshot)
    assert mounts_for([f"{own}/current"]) == {
        f"{own}/current": f"{own}/current",
        f"{own.parent}/blobs": f"{repository}/blobs",
    }
    (tmp_path / "weights").write_text("")
    (own / "current").unlink()
    for name, target in {"w": "../../../weights", "loop": ".", "broken": "/no/such"}.items():
        (own / name).symlink_to(target)
    assert list(mounts_for([str(own)])) == [str(own), str(tmp_path / "weights")]


def systemd_reads(path):
    """Its complaints, and the words of the command as it parsed them."""
    verified = run_tool("systemd-analyze", "verify", "--man=no", path)
    dump = run_tool(
        "systemd-analyze", "verify", "--man=no", path, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    ).stdout
    line = re.search(r"Command Line: (.*)", dump)[1]
    words = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True).stdout
    complaints = [line for line in verified.stderr.splitlines() if path.name in line]
    return (verified.returncode, complaints), words.split("\0")[:-1], dump


@pytest.mark.tools
def test_systemd(rig, export):
    (path := rig.folder / "qwen.service").write_text(export("systemd", "--name", "qwen"))
    verdict, words, dump = systemd_reads(path)
    assert verdict == (0, []) and "Environment: PYTORCH_CUDA_ALLOC_CONF=a:$b c\n" in dump
    argv = [word.replace("$$", "$") for word in words]  # as systemd does when it starts the command
    assert run_with_recorder(rig, "vllm", argv, "key")[1:] == ["serve", *ARGUMENTS]
    assert run_with_recorder(rig, "vllm", argv, "") is None
    path.write_text(path.read_text().replace("Type=", "Tpye="))
    assert systemd_reads(path)[0] != (0, [])


def check_every_format(rig, profile, local_files):
    """Each export passes its validator, mounts the files, and passes the hub's token on without holding it."""
    for options in ([], ["--supervised"]):
        texts = {target: exported(rig, target, *options, profile=profile) for target in FORMATS.keys() - {"kwargs"}}
        assert [target for target, text in texts.items() if "HF_TOKEN" not in text or "hunter" in text] == ["shell"]
        for target in ("shell", "docker"):
            linted = run_tool("shellcheck", "-", input=texts[target])
            assert linted.returncode == 0, linted.stdout
        (unit := rig.folder / "vllm.service").write_text(texts["systemd"])
        assert systemd_reads(unit)[0] == (0, [])
        (path := rig.folder / "compose.yaml").write_text(texts["compose"])
        words = subprocess.run(
            ["sh", "-c", texts["docker"].replace("exec docker", "printf '%s\\n'")], capture_output=True, text=True
        ).stdout
        volumes = validated(texts["kubernetes"])[0]["spec"]["template"]["spec"]["volumes"]
        for mounted in (
            [volume["source"] for volume in json.loads(compose_config(path, "").stdout)["services"]["vllm"]["volumes"]],
            [row[1].removeprefix("source=") for row in csv.reader(re.findall("type=bind.*", words))],
            [volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume],
        ):
            assert [file for file in local_files if not any(map(Path(file).resolve().is_relative_to, mounted))] == []


@pytest.mark.tools
def test_local_files_reach_every_format_and_a_supervised_script_serves_from_another_folder(rig):
    draft = hub_snapshot(rig.folder)
    (rig.folder / "adapter").mkdir()
    (rig.folder / "chat.jinja").write_text("{{ messages }}")
    words = [
        "--chat-template",
        "chat.jinja",
        "--enable-lora",
        "--lora-modules",
        "sql=adapter",
        "--max-model-len",
        "4096",
    ]
    words += ["--speculative-config", json.dumps({"model": str(draft.relative_to(rig.folder))})]
    first = rig.serve(rig.model().relative_to(rig.folder), *words, env={"HF_TOKEN": "hunter2-hunter2"}).ready()
    first.stop()
    files = [rig.model(), rig.folder / "adapter", rig.folder / "chat.jinja", draft, draft / "config.json"]
    check_every_format(rig, first.profile_path, files)
    script = exported(rig, "shell", "--supervised", profile=first.profile_path)
    rig.spawn("sh", "-c", script, cwd="/", env={"PATH": f"{Path(SAFESERVE).parent}:{os.defpath}"}).ready()
    assert rig.complete() == 200


@pytest.mark.parametrize(("comment", "end"), [("# ", "\r"), ("# ", "\r\n"), ("  #", "\n")])
def test_however_a_profile_was_saved_its_exports_demand_the_key(rig, comment, end):
    (rig.folder / "p.yaml").write_bytes(f"# mine{end}{comment}needs secret: VLLM_API_KEY{end}model: m{end}".encode())
    assert run_with_recorder(rig, "vllm", ["sh", "-c", exported(rig, "shell")], "") is None


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["50%", "needed"])
def test_a_supervised_export_keeps_the_users_limits_and_names_the_variables_that_it_drops(rig, memory):
    rig.gpus(StubGpu(24))
    limits = ["--safe-memory", memory, "--safe-lock", "max-num-seqs", "--max-model-len", "4096"]
    words = ["tune", rig.model("qwen3-0.6b"), *limits, "--output", "p.yaml"]
    assert rig.serve(*words, env={"CUDA_VISIBLE_DEVICES": "0"}).wait() == 0
    result = rig.call("profile", "export", "p.yaml", "--supervised")
    assert "not exported: CUDA_VISIBLE_DEVICES" in result.said
    for text in (result.out, exported(rig, "docker", "--supervised")):
        assert f"--safe-memory {memory}" in text and "--safe-lock max-model-len,max-num-seqs" in text
    run = rig.spawn("sh", "-c", result.out, env={"PATH": f"{Path(SAFESERVE).parent}:{os.defpath}"}).ready()
    assert " -> " not in run.said and "warning" not in run.said


def documents(rig, *options):
    return {one["kind"]: one for one in yaml.safe_load_all(exported(rig, "kubernetes", *options))}


@pytest.mark.parametrize(("version", "path"), [("0.35.0", "/health_generate?timeout_s=20"), ("0.34.0", "/health")])
def test_only_readiness_asks_whether_the_engine_generates(rig, version, path):
    write(rig, "model: org/m\n", vllm_version=version)
    (server,) = documents(rig)["Deployment"]["spec"]["template"]["spec"]["containers"]
    paths = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert paths == ["/health", path, "/health"] and (server["readinessProbe"]["timeoutSeconds"] > 20) == ("?" in path)


def test_a_supervised_unit_outlives_a_child_that_is_killed_for_memory(export):
    assert "\nOOMPolicy=continue\n" in export("systemd", "--supervised") and "OOMPolicy" not in export("systemd")


def test_every_port_that_takes_requests_is_published_and_ipv6_is_kept(rig):
    ranks = "data-parallel-size: 3\ndata-parallel-size-local: 3\ndata-parallel-multi-port-external-lb: true\n"
    write(rig, f"model: org/m\nhost: '::'\ngrpc-port: 50051\n{ranks}")
    ports, service = [8000, 8001, 8002, 50051], yaml.safe_load(exported(rig, "compose"))["services"]["vllm"]
    assert [one["target"] for one in service["ports"]] == ports and "::" in service["command"]
    assert [one["port"] for one in documents(rig)["Service"]["spec"]["ports"]] == ports
    assert re.findall(r":(\d+):\1", exported(rig, "docker")) == list(map(str, ports))


@pytest.mark.parametrize("target", ["docker", "compose", "kubernetes"])
def test_models_from_elsewhere_get_their_cache_or_a_warning(rig, target):
    write(rig, '# needs variable: VLLM_USE_MODELSCOPE="True"\nmodel: org/m\n')
    assert "/root/.cache/modelscope" in exported(rig, target)
    write(rig, "model: s3://bucket/m\n")
    assert "credentials" in rig.call("profile", "export", "p.yaml", "--format", target).err


@pytest.mark.parametrize(("version", "warned"), [("0.30.0+cu129", True), ("0.11.0+rocm700", True), ("0.30.0", False)])
def test_an_image_that_may_be_another_build_is_warned_of(rig, version, warned):
    write(rig, "model: org/m\n", vllm_version=version)
    assert ("--image" in rig.call("profile", "export", "p.yaml", "--format", "docker").err) == warned
