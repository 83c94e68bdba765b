"""What an operator sets up, around the official vLLM. The GPU is emulated."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from .rigs import official
from .rigs.harness import ROOT, free_port, http, wait_for
from .rigs.official_rig import NO_HEADROOM
from .rigs.runnable_models import write_lora_adapter
from .rigs.tools import find_tool
from .test_exports import check_every_format, exported

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SMALL_MODEL_WIDTH, GIB = 576, 2**30


def start_prometheus(rig, target_port):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/alerts.yaml")],
        "scrape_configs": [{"job_name": "safeserve", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}],
    }
    (rig.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    port = free_port()
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb", f"--web.listen-address=127.0.0.1:{port}"]
    rig.spawn(find_tool("prometheus"), *options)

    def query(expression):
        status, text = http(port, f"/api/v1/query?query={expression}")
        return json.loads(text)["data"]["result"] if status == 200 else []

    return query


def test_prometheus_alerts_after_an_oom_while_serving_and_status_tells_the_story(real):
    query = start_prometheus(real, metrics_port := free_port())

    def firing():
        return {one["metric"]["alertname"] for one in query("ALERTS") if one["metric"]["alertstate"] == "firing"}

    real.emulate()
    run = real.serve(real.small_model(), *NO_HEADROOM, "--safe-metrics", f"127.0.0.1:{metrics_port}").ready()
    wait_for(lambda: query("safeserve_up==1"))
    assert firing() == set()

    assert real.complete([7] * 4000, prompt_logprobs=1) == 500
    wait_for(lambda: query("safeserve_up==0"))
    assert http(real.port, "/health")[0] != 200
    run.ready(2)

    wait_for(
        lambda: firing() == {"SafeserveRestarted", "SafeserveDegraded"}, what=lambda: f"two alerts, not {firing()}"
    )
    assert query("max_over_time(safeserve_downtime_seconds_total[1m])>1")
    story = real.safeserve("status")
    assert story.wait() == 0 and "serving, degraded" in story.out
    pattern = r"DOWN after .* ran out of memory while serving.*\n(.*\n)+.* -> .*\n(.*\n)*.*serving again, after \d"
    assert re.search(pattern, story.out), story.out
    report = real.call("report").out
    assert "OutOfMemoryError: CUDA out of memory. Tried to allocate" in report and "prompt_token_ids_len=4000" in report


def test_a_relative_template_and_an_adapter_export_to_every_format_and_serve_from_another_folder(real):
    real.environ |= official.plain_cpu() | {"HF_TOKEN": "hunter2-hunter2"}
    write_lora_adapter(real.folder / "adapter", SMALL_MODEL_WIDTH)
    (real.folder / "chat.jinja").write_text("The capital of {{ messages[0].content }} is")
    words = ["--chat-template", "./chat.jinja", "--enable-lora", "--lora-modules", "own=adapter", "--enforce-eager"]
    first = real.serve(official.SMALL_MODEL, *words, "--kv-cache-memory-bytes", "200M").ready()
    assert first.stop() == 0
    check_every_format(real, first.profile_path, [real.folder / "adapter", real.folder / "chat.jinja"])
    assert "vllm-openai-cpu" in exported(real, "docker", profile=first.profile_path)

    script, path = exported(real, "shell", profile=first.profile_path), f"{Path(real.vllm).parent}:{os.defpath}"
    real.until_healthy(real.spawn("sh", "-c", script, cwd="/", env={"PATH": path}))
    body = {"model": "own", "messages": [{"role": "user", "content": "France"}], "max_tokens": 3, "temperature": 0}
    assert "Paris" in http(real.port, "/v1/chat/completions", body)[1]


def test_a_tuned_profile_stays_inside_safe_memory_by_nvmls_count_or_is_refused(real):
    real.emulate()
    real.foresee()
    words = [real.small_model(), "--enforce-eager", "--max-model-len", "8192", "--max-num-seqs", "16"]
    tuning = real.serve("tune", *words, "--output", "pinned.yaml")
    assert tuning.wait() == 0 and tuning.profile["kv-cache-memory-bytes"] > 15 * GIB

    refused = real.serve("--safe-profile", "pinned.yaml", "--safe-memory", "2GiB")
    assert refused.wait() == 3 and "--safe-memory=4GiB" in refused.said.splitlines()[-1]

    run = real.serve("--safe-profile", "pinned.yaml", "--safe-memory", "6GiB").ready()
    assert real.complete([7] * 8191) == 200 and "cannot be applied" not in run.said
    count = "import pynvml as n; n.nvmlInit(); GPU = n.nvmlDeviceGetHandleByIndex(0)\n"
    count += "print(sum(one.usedGpuMemory for one in n.nvmlDeviceGetComputeRunningProcesses(GPU)))"
    taken_bytes = real.spawn(sys.executable, "-c", count).json()
    print(f"taken by NVML's count: {taken_bytes / GIB:.2f} GiB")
    assert 4 * GIB < taken_bytes <= 6 * GIB
