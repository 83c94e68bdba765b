"""End to end on the official vLLM wheel. The GPU is emulated.

The most common failures are in test_releases.py and test_scenarios.py, and `tune` is also in the tutorial.
"""

import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from .rigs import loopback, official
from .rigs.harness import ROOT, free_port, wait_for
from .rigs.official_rig import DUMMY, NO_HEADROOM

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30
EAGER = "--enforce-eager"


def test_no_room_for_a_cache(real):
    real.emulate()
    real.serve(
        model := real.small_model(), EAGER, "--gpu-memory-utilization", "0.04", "--safe-allow", "more-memory"
    ).ready()
    assert real.completion(model) and real.stages[0] == "kv_none"


def test_weights_spread_over_two_cards_where_that_is_allowed(real):
    real.emulate(gib=5.5, count=2)
    model = real.model("qwen3-8b", num_hidden_layers=8)
    run = real.serve(model, *DUMMY, EAGER, "--max-model-len", "8192", "--safe-allow", "more-gpus").ready()
    assert real.completion(model) and real.stages[0] == "weights" and run.profile["tensor-parallel-size"] == 2
    # GPUs this small then have no room for the extensible cache's margin, which fewer sequences would not mend.
    assert len(real.stages) <= 2 and "max-num-seqs" not in run.profile


def test_an_oom_while_serving_with_tensor_parallel_2(real):
    real.emulate(count=2)
    run = real.serve(real.small_model(), *DUMMY, *NO_HEADROOM, "-tp", "2").ready()
    assert real.complete([7] * 4000, prompt_logprobs=1) == 500
    run.ready(2)
    assert real.complete([7] * 4000) == 200 and real.context() == 40960 and real.stages == ["serving"]


def test_a_failure_that_is_not_about_memory_stops_after_one_launch(real):
    real.emulate()
    run = real.serve(real.small_model(), "--max-model-len", "99999")
    assert run.wait() == 1 and real.stages == ["not_memory"]
    assert "greater than the derived max_model_len" in run.said
    assert run.said.splitlines()[-1].startswith("  safeserve ") and "99999" not in run.said.splitlines()[-1]


def test_a_hybrid_recovers_from_too_many_sequences_or_foresees_them(real):
    """The cache holds the context many times over, but not a block of state for each sequence."""
    real.emulate("L4")
    words = [real.model("qwen3.5-9b"), *DUMMY, "--max-model-len", "8192", "--max-num-seqs", "384"]
    run = real.serve(*words).ready()
    blocks = int(re.search(r"exceeds available Mamba cache blocks \((\d+)\)", run.out + run.err)[1])
    assert real.completion(words[0]) and real.stages == ["state_blocks"] and real.context() == 8192
    assert blocks / 4 < run.profile["max-num-seqs"] <= blocks and run.stop() == 0

    launches = len(real.events("attempt"))
    real.foresee()
    real.serve(*words, "--safe-fresh").ready()
    assert real.completion(words[0]) and len(real.events("attempt")) == launches + 1 and real.context() == 8192


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-moe", "gemma2-9b"])
def test_the_plan_agrees_with_vllms_own_weights_and_capacity(real, name):
    real.emulate(gib=68)
    flags = "--kv-cache-memory-bytes 5G --max-model-len 8192 --max-num-batched-tokens 1024 --enforce-eager"
    words = [real.model(name), *DUMMY, *flags.split()]
    plan = real.safeserve("plan", *words, "--json").json()
    log = real.serve(*words).ready().out
    weights, concurrency = (
        float(re.search(words, log)[1]) for words in (r"loading took ([\d.]+)", r"request: ([\d.]+)x")
    )
    assert plan["budget"]["weights_bytes"] / GIB == pytest.approx(weights, rel=0.002)
    assert plan["max_concurrency"] == pytest.approx(concurrency, abs=0.006)


def test_the_images_install_step_changes_no_package_and_its_shim_serves(real):
    def packages():
        return sorted(path.name for path in Path(os.environ["RIG_VLLM_ENV"]).glob("lib/*/site-packages/*"))

    before, prefix = packages(), real.folder / "opt"
    path = f"{Path(official.program()).parent}:{os.defpath}"
    wheels = os.environ["RIG_WHEELS"]
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "UV_OFFLINE": "1", "UV_FIND_LINKS": wheels}
    subprocess.run([ROOT / "scripts/install-isolated", prefix], env=os.environ | offline | {"PATH": path}, check=True)
    assert packages() == before
    real.emulate(gib=5)
    # The image's vLLM spawns its engine, as it does by default.
    del real.environ["SAFESERVE_VLLM"], real.environ["VLLM_WORKER_MULTIPROC_METHOD"]
    model, compilers = real.small_model(), os.get_exec_path(real.environ)[0]
    words = ["vllm", "serve", model, EAGER, "--no-enable-prefix-caching", "--max_num_seqs", "64", *real.address]
    real.spawn("env", f"PATH={prefix}/shim:{compilers}:{path}", *words).ready()
    assert real.completion(model) and real.stages == ["kv_too_small"]


def test_a_recovery_over_a_local_ray_cluster(real):
    if not loopback.is_the_only_network():
        pytest.skip("Ray reaches beyond loopback, and network namespaces are not allowed here")
    real.emulate(gib=3.5, count=2)
    del real.environ["VLLM_WORKER_MULTIPROC_METHOD"]
    model, port = real.small_model(), free_port()
    # Ray otherwise swaps 127.0.0.1 for the machine's own address, and listens on every interface.
    real.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": f"127.0.0.1:{port}"}
    real.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    options = "--head --block --node-ip-address=127.0.0.1 --num-gpus=2 --num-cpus=4 --include-dashboard=false"
    options += f" --disable-usage-stats --object-store-memory=200000000 --port={port} --temp-dir=/tmp/ray-{port}"
    options += " --min-worker-port=0 --max-worker-port=0"  # Ray refuses a port that lies in its workers' usual range.
    head = real.spawn(official.program("ray"), "start", *options.split()).until("Ray runtime started")
    cluster = psutil.Process(head.process.pid).children(recursive=True)
    try:
        listeners = {c.laddr.ip for p in cluster for c in p.net_connections() if c.status == "LISTEN"}
        assert listeners <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        run = real.serve(model, *DUMMY, EAGER, "-tp", "2", "--distributed-executor-backend", "ray").ready()
        assert real.completion(model) and real.stages == ["kv_too_small"] and "Ray" in run.out + run.err
        assert run.stop() == 0
    finally:
        head.stop()
        for process in psutil.wait_procs(cluster, 20)[1]:
            process.kill()
        wait_for(lambda: not psutil.wait_procs(cluster, 1)[1])
        shutil.rmtree(f"/tmp/ray-{port}", ignore_errors=True)
