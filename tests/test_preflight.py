"""Checks before a launch: the real nvidia-ml-py over a stub library, and the real hub client on a local server."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from .rigs.harness import ROOT
from .rigs.models import SHAPES, write_model
from .rigs.nvml import NO_MEMORY_INFO, NO_PROCESSES, NO_V2, StubGpu
from .rigs.oracle.shapes import SHAPES as FAMILY_SHAPES

GIB = 2**30
COMMIT = "ab" * 20


def planned(rig, *flags, model=None, **environ):
    return rig.call("plan", model or rig.model("qwen3-0.6b"), *flags, *rig.address, "--json", env=environ).json()


def messages(plan):
    return " ".join(check["message"] for check in plan["checks"])


def test_a_model_that_cannot_fit_is_refused_with_no_launch(rig):
    rig.gpus(StubGpu(12))
    run = rig.serve(rig.model())
    assert run.wait() == 3 and "3.27 GiB short" in run.said and not rig.launches
    rig.serve(rig.model(), "--safe-no-preflight").ready()


@pytest.mark.parametrize("version", ["0.11.0", "0.30.0", "0.35.0"])
def test_a_default_context_that_cannot_fit_costs_no_failed_launch(rig, version):
    rig.gpus(StubGpu(20))
    rig.world(gib=20, version=version)
    run = rig.serve(rig.model()).ready()
    assert "had too small" not in run.said and 8000 < rig.context() < 40960 and "--max-model-len 40960 ->" in run.said


def test_a_neighbour_is_named_and_allowed_for(rig):
    rig.gpus(StubGpu(24, 4, holders=[(os.getpid(), 3, False), (4_000_000, 1, True)]))
    rig.world(neighbour_gib=4, version="0.30.0")
    run = rig.serve(rig.model()).ready()
    assert f"pid {os.getpid()} ({psutil.Process().name()}) holds 3.00 GiB" in run.said
    assert "not visible from here, a desktop" in run.said and len(rig.launches) == 1


def test_a_leftover_worker_is_called_out_and_left_alone(rig):
    (rig.folder / "VLLM::Worker").symlink_to("/bin/sleep")
    worker = rig.spawn(rig.folder / "VLLM::Worker", "60").process
    rig.gpus(StubGpu(24, 20, holders=[(worker.pid, 20, False)]))
    run = rig.serve(rig.model())
    assert run.wait() == 3 and "a vLLM worker, perhaps left over" in run.said and worker.poll() is None


def other_server(rig, program, *words):
    """A process with a server's command line, and the pid of its child."""
    script = "import subprocess as s, sys; p = s.Popen('cat', stdin=s.PIPE); print(p.pid, flush=True); sys.stdin.read()"
    (rig.folder / program).write_text(script)
    server = subprocess.Popen(
        [sys.executable, rig.folder / program, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    return server, int(server.stdout.readline())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("vllm serve org/chat --api-key hush", "org/chat"),
        ("vllm serve --hf-token hush --model=org/chat", "org/chat"),
        ("vllm serve --api-key hush hush2", "MODEL"),
        ("safeserve --safe-allow all --api-key=hush org/chat", "org/chat"),
        ("safeserve serve a;b", "'a;b'"),
        ("safeserve https://me:hush@store/chat", "https://store/chat"),
        ("train vllm serve org/chat", None),
    ],
)
def test_another_server_on_the_card_is_to_be_capped(rig, words, model):
    server, worker = other_server(rig, *words.split())
    with server:
        rig.gpus(StubGpu(24, 20, holders=[(worker, 19, False), (server.pid, 1, False)]))
        plan = planned(rig)
    (fix,) = [check["fix"] for check in plan["checks"] if check["name"] == "neighbours"]
    advice = f"(pid {server.pid}), restart it as `safeserve {model} ... --safe-memory needed`"
    assert (fix.count(advice) == 1 if model else not fix) and "hush" not in json.dumps(plan)


def test_a_dead_end_advises_capping_the_other_server(rig):
    server, worker = other_server(rig, "vllm", "serve", "org/chat")
    with server:
        rig.gpus(StubGpu(24, 20, holders=[(worker, 20, False)]))
        run = rig.serve(rig.model())
        assert run.wait() == 3
    assert "safeserve org/chat ... --safe-memory needed" in run.said.partition("what would help:")[2]


@pytest.mark.parametrize(
    ("shape", "flags", "hinted"),
    [
        ("qwen3-0.6b", "--runner pooling", True),
        ("qwen3-0.6b", "", False),
        ("qwen3-8b", "--runner pooling", False),
        ("qwen3-0.6b", "--runner pooling --gpu-memory-utilization 0.9", False),
        ("qwen3-0.6b", "--runner pooling --kv-cache-memory-bytes 5G", False),
    ],
)
def test_a_small_pooling_model_is_told_how_to_leave_room(rig, shape, flags, hinted):
    rig.gpus(StubGpu(24))
    fixes = {check["name"]: check["fix"] for check in planned(rig, *flags.split(), model=rig.model(shape))["checks"]}
    assert ("--safe-memory needed" in fixes.get("whole_card", "")) == hinted


@pytest.mark.parametrize(("name", "warned"), [("RTX 4090", True), ("NVIDIA GB10", False)])
def test_a_desktop_needs_headroom_only_on_a_card_with_its_own_memory(rig, name, warned):
    rig.gpus(StubGpu(24, 1, name=name, holders=[(4_000_000, 1, True)]))
    assert ("starve" in messages(planned(rig))) == warned


def test_unified_memory_is_not_told_to_find_more_ram(rig):
    rig.gpus(StubGpu(name="NVIDIA GB10"))
    checks = planned(rig, "--cpu-offload-gb", "90000")["checks"]
    assert [check["fix"].split(",")[0] for check in checks if check["name"] == "host_memory"] == [
        "Leave out --cpu-offload-gb"
    ]


@pytest.mark.slow
def test_the_next_attempt_waits_for_memory_to_return(rig):
    rig.gpus(StubGpu(24))
    rig.world(graph_mib=200, behaviour={"launches": {"1": {"busy_seconds": 1}}})
    run = rig.serve(rig.model()).until("non-default args")
    rig.gpus(StubGpu(24, 20))
    run.until("CUDA out of memory")
    time.sleep(2.5)
    assert len(rig.launches) == 1
    rig.gpus(StubGpu(24))
    run.ready()


@pytest.mark.parametrize(
    ("visible", "flags", "gib"),
    [("1", "", 30), ("GPU-22", "", 40), ("2,1", "-tp 2", 30), ("1,9,0", "", 30),
     ("MIG-44", "", 10), ("3", "", 10), ("0,2", "--device-ids 1", 40)],
)  # fmt: skip
def test_gpus_are_selected_as_cuda_selects_them(rig, visible, flags, gib):
    rig.gpus(StubGpu(20), StubGpu(30), StubGpu(40), StubGpu(80), StubGpu(10, parent=3))
    assert planned(rig, *flags.split(), CUDA_VISIBLE_DEVICES=visible)["budget"]["total_bytes"] == gib * GIB


@pytest.mark.parametrize(
    ("gpus", "total", "words"),
    [
        ([StubGpu(24, quirks=NO_V2 | NO_PROCESSES)], 24.5 * GIB, ""),
        ([StubGpu(24, 6)], 24 * GIB, "not visible from here"),
        ([StubGpu(24, quirks=NO_MEMORY_INFO)], None, "does not report the memory"),
        ([StubGpu(name="NVIDIA GB10", quirks=NO_MEMORY_INFO)], psutil.virtual_memory().total, ""),
        ([StubGpu(999, 998, name="NVIDIA Thor")], psutil.virtual_memory().total, ""),
        ([StubGpu(name="one"), StubGpu(name="other")], None, "CUDA_DEVICE_ORDER"),
    ],
    ids=["old driver", "hidden pids", "no memory query", "unified", "unified with figures", "mixed"],
)
def test_what_nvml_cannot_tell_is_survived(rig, gpus, total, words):
    rig.gpus(*gpus)
    plan = planned(rig)
    assert plan["budget"]["total_bytes"] == total and words in messages(plan)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 4", "need 4 GPUs, but only 3"),
        ("-tp 3", "not divisible"),
        ("--max-model-len 50000", "above the model's own limit of 40960"),
        ("--kv-cache-memory-bytes 90G --safe-lock kv-cache-memory-bytes", "larger KV cache than fits"),
    ],
)
def test_certain_failures_are_refused(rig, flags, words):
    rig.gpus(*[StubGpu(80)] * 3)
    run = rig.serve(rig.model(), *flags.split())
    assert run.wait() == 3 and words in run.said and not rig.launches


@pytest.mark.parametrize(
    ("flags", "environ", "named"),
    [
        ("--load-format ipc_cache", {}, "--load-format"),
        ("--flag-of-the-future 3", {}, "--flag-of-the-future"),
        ("--offload-group-size 4", {}, "--offload-group-size"),
        ("-pp 2", {"VLLM_PP_LAYER_PARTITION": "30,6"}, "VLLM_PP_LAYER_PARTITION"),
        ("-tp 4", {"VLLM_OF_THE_FUTURE": "1"}, "VLLM_OF_THE_FUTURE"),
        ('--hf-overrides {"model_type":"novelty"}', {}, "novelty"),
    ],
)
def test_nothing_is_refused_on_a_guess(rig, flags, environ, named):
    rig.gpus(StubGpu(6), StubGpu(6))
    plan = planned(rig, *flags.split(), model=rig.model(), **environ)
    assert plan["verdict"] == "uncertain" and named in plan["reason"]


def test_settings_that_have_no_bearing_on_memory_leave_a_refusal_standing(rig):
    rig.gpus(StubGpu(6))
    environ = {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_API_PORT_8000_TCP_ADDR": "x", "VLLM_USE_V1": "1"}
    plan = planned(rig, "--seed", "1", "--load-format", "safetensors", model=rig.model(), **environ)
    assert plan["verdict"] == "does_not_fit"


def test_cards_of_different_sizes_prove_nothing(rig):
    rig.gpus(StubGpu(80, 60), StubGpu(24))
    assert planned(rig, "-tp", "2", model=rig.model())["verdict"] == "uncertain"


def test_a_rope_override_replaces_the_checkpoints_scaling(rig):
    folder = rig.model(rope_scaling={"rope_type": "llama3", "factor": 8})
    override = json.dumps({"rope_parameters": {"rope_type": "linear", "factor": 2}})
    plan = planned(rig, "--vram", "80", "--max-model-len", "80000", "--hf-overrides", override, model=folder)
    assert plan["verdict"] == "fits"


def test_the_compute_capability_comes_from_nvml(rig):
    query = "int nvmlDeviceGetCudaComputeCapability(void *GPU, int *a, int *b) { *a = 7; *b = 5; return 0; }"
    rig.gpus(StubGpu(24))
    compiler = [
        "cc",
        "-shared",
        "-fPIC",
        "-o",
        rig.folder / "libnvidia-ml.so.1",
        ROOT / "tests/rigs/nvml.c",
        "-xc",
        "-",
    ]
    subprocess.run(compiler, input=query.encode(), check=True)
    assert "has 7.5" in planned(rig, "--dtype", "bfloat16", LD_LIBRARY_PATH=str(rig.folder))["reason"]


def test_a_port_in_use_is_refused(rig):
    with socket.create_server(("127.0.0.1", rig.port)):
        run = rig.serve(rig.model())
        assert run.wait() == 3 and "already in use" in run.said and not rig.launches


def test_local_nvml_is_not_taken_for_a_ray_cluster(rig):
    rig.gpus(StubGpu(8))
    rig.world(count=4)
    rig.serve(rig.model(), "-tp", "4", "--distributed-executor-backend", "ray").ready()


@pytest.mark.parametrize("config", ["{broken", "[]", '{"model_type": "novelty"}'])
def test_a_model_that_cannot_be_read_costs_one_warning(rig, config):
    rig.gpus(StubGpu(24))
    rig.world(behaviour={"model_folder": str(rig.model())})
    (rig.model(name="odd") / "config.json").write_text(config)
    assert rig.serve(rig.folder / "models/odd").ready().said.count("warning:") == 1


@pytest.mark.parametrize("card", ["RTX 2060", "H100"])
def test_a_plan_refuses_a_context_above_the_models_limit_whatever_a_remedy_would_cut_it_to(rig, card):
    plan = planned(rig, "--gpu", card, "--max-model-len", "9999999")
    assert plan["verdict"] == "does_not_fit" and plan["reason"].startswith("--max-model-len 9999999 is above")


@pytest.mark.parametrize(("value", "verdict"), [("0", "does_not_fit"), ("True", "fits")])
def test_only_a_true_value_allows_a_context_above_the_models_limit(rig, value, verdict):
    plan = planned(rig, "--gpu", "H100", "--max-model-len", "50000", VLLM_ALLOW_LONG_MAX_MODEL_LEN=value)
    assert plan["verdict"] == verdict


def test_misleading_settings_and_unknown_releases_get_a_warning(rig):
    plan = planned(
        rig, "--swap-space", "4", "--skip-mm-profiling", "--vllm-version", "0.99.0", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1"
    )
    assert [check["name"] for check in plan["checks"]][:4] == ["release", *["misleading"] * 3]


def test_more_offload_than_the_host_has_is_refused(rig):
    folder = rig.model(num_hidden_layers=4000, intermediate_size=2**20)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 10**14}}))
    assert "of host RAM" in planned(rig, "--cpu-offload-gb", "90000", model=folder)["reason"]


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_HEAD(self):
        _, _, model, _, revision, name = self.path.split("/")
        files = {
            "config.json": SHAPES["qwen3-0.6b" if revision == "small" else "qwen3-8b"],
            "model.safetensors.index.json": {
                "metadata": {"total_size": {"huge": 10**16}.get(model, 16 * GIB if revision == "main" else GIB)},
                "weight_map": {str(shard): f"{shard}.safetensors" for shard in range(20)},
            },
        }
        if model == "modelopt":
            files["hf_quant_config.json"] = FAMILY_SHAPES["llama, ModelOpt"]["hf_quant_config.json"]
        if model == "mistral":
            files["params.json"] = {"dim": 4096, "n_layers": 2, "n_heads": 32, "hidden_dim": 4096, "vocab_size": 1024}
            files["consolidated.safetensors.index.json"] = {"metadata": {"total_size": GIB}, "weight_map": {}}
        if self.command == "GET":
            self.server.asked.append(name)
        if model == "slow":
            time.sleep(30)
        if model == "flaky" and name == "hf_quant_config.json":
            return self.send_error(418)
        locked = model == "gated" and self.headers.get("Authorization") != "Bearer open-sesame"
        error = "GatedRepo" if locked else "RepoNotFound" if model == "missing" else None
        error = error or (None if name in files else "EntryNotFound")
        body = b"" if error else json.dumps(files[name]).encode()
        self.send_response(403 if locked else 404 if error else 200)
        for header in {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": f'"{sha1(body).hexdigest()}"'}.items():
            self.send_header(*header) if header[1] else None
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        if "/resolve/" in self.path:
            self.wfile.write(self.do_HEAD())
        else:
            self.send_error(404)


@pytest.fixture
def hub(rig):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.block_on_close = [], False
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        rig.environ |= {"HF_ENDPOINT": address, "HF_HOME": str(rig.folder / "hf"), "HF_HUB_OFFLINE": "0"}
        rig.environ |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        rig.environ.pop("HF_HUB_CACHE", None)
        yield server
        server.shutdown()


def test_the_hub_gives_the_size_without_any_weights(rig, hub):
    assert planned(rig, "--vram", "80", model="org/model")["budget"]["weights_bytes"] == pytest.approx(
        16 * GIB, rel=0.001
    )
    assert set(hub.asked) == {"config.json", "model.safetensors.index.json"}
    assert not (rig.folder / "hf/hub/models--org--model").exists()


def test_the_hub_gives_the_files_beside_the_config(rig, hub):
    plain, modelopt, mistral = (
        planned(rig, "--vram", "80", model=f"org/{name}") for name in ("model", "modelopt", "mistral")
    )
    assert modelopt["max_concurrency"] == pytest.approx(2 * plain["max_concurrency"], rel=0.01)
    assert mistral["budget"]["weights_bytes"] == pytest.approx(GIB, rel=0.02)


def test_a_file_that_the_hub_could_not_check_makes_a_guess(rig, hub):
    plan = planned(rig, "--vram", "8", model="org/flaky")
    assert plan["verdict"] == "uncertain" and "hf_quant_config.json" in plan["reason"]


def test_the_revision_and_the_token_are_honoured(rig, hub):
    plan = planned(rig, "--vram", "80", "--revision", "small", "--hf-token", "open-sesame", model="org/gated")
    assert plan["budget"]["weights_bytes"] == pytest.approx(GIB, rel=0.02) and "open-sesame" not in json.dumps(plan)


@pytest.mark.parametrize(
    ("model", "words"), [("gated", "is gated"), ("missing", "does not exist"), ("huge", "download needs")]
)
def test_a_model_that_cannot_be_had_is_refused(rig, hub, model, words):
    run = rig.serve(f"org/{model}")
    assert run.wait() == 3 and words in run.said and not rig.launches


def test_a_token_is_found_by_a_relative_path_and_nothing_is_imported_from_there(rig, hub):
    (rig.folder / "token").write_text("open-sesame")
    (rig.folder / "huggingface_hub.py").write_text("raise SystemExit")
    assert planned(rig, "--vram", "80", model="org/gated", HF_TOKEN_PATH="./token")["verdict"] == "fits"


def test_what_a_killed_download_left_does_not_count_as_fetched(rig, hub, monkeypatch):
    (blobs := rig.folder / "hf/hub/models--org--model/blobs").mkdir(parents=True)
    for name in ("whole", "half.incomplete"):
        (blobs / name).touch()
        os.truncate(blobs / name, 4 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * GIB, free=GIB))
    assert "the download needs 12.00 GiB" in messages(planned(rig, model="org/model"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=0, free=0))  # as ramfs reports
    assert "the download needs" not in messages(planned(rig, model="org/model"))


@pytest.mark.slow
def test_a_hub_that_hangs_does_not_stop_a_launch(rig, hub):
    rig.world(behaviour={"model_folder": str(rig.model())})
    assert "no answer within 6 s" in rig.serve("org/slow").ready().said


@pytest.mark.slow
def test_a_start_from_a_saved_profile_does_not_ask_the_hub(rig, hub):
    rig.world(behaviour={"model_folder": str(rig.model())})
    rig.serve("org/model").ready().stop()
    hub.asked.clear()
    assert "starting from the saved" in rig.serve("org/model").ready().said and hub.asked == []


def test_a_cached_model_needs_no_hub(rig, hub):
    repository = rig.folder / "downloads/models--org--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (repository / "snapshots").mkdir()
    rig.model().rename(repository / "snapshots" / COMMIT)
    plan = planned(rig, "--vram", "80", "--download-dir", "downloads", model="org/model", HF_HUB_OFFLINE="1")
    assert plan["verdict"] == "fits" and hub.asked == []


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "~/x"},
        {"HF_HOME": "$HOME/h"},
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"},
    ],
)
def test_the_cache_is_where_the_hubs_client_keeps_it(rig, variables):
    rig.environ = {
        name: value for name, value in rig.environ.items() if not name.startswith(("HF_", "XDG_CACHE", "HUGGING"))
    }
    rig.environ |= variables | {"HOME": str(rig.folder), "HF_HUB_OFFLINE": "1"}
    where = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE, end='')"
    cache = subprocess.check_output([sys.executable, "-c", where], env=rig.environ, text=True)
    write_model(f"{cache}/models--org--model/snapshots", "qwen3-8b", name=COMMIT)
    assert planned(rig, "--vram", "80", "--revision", COMMIT, model="org/model")["verdict"] == "fits"
