"""Failures with a known cure, and the settings that need a permission: in `diagnose` and in the loop."""

import json
import signal
import sys
from dataclasses import replace

import pytest

from safeserve.budget.policy import Policy
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings, changed_words, flag_changes, read_settings, variable_changes
from safeserve.preflight import host
from safeserve.remedies.choose import choose
from safeserve.remedies.problem import Problem
from safeserve.remedies.setting_table import draft_tokens
from safeserve.remedies.types import Attempt, NoRemedy

from .rigs.harness import wait_for
from .rigs.runnable_models import CONFIGS
from .rigs.standin import narration
from .test_diagnosis import OOM, SERVING, TOO_SMALL, banner, fatal, logged, traceback
from .test_official_parser import ask as ask
from .test_remedies import GIB, IDLE, remedy, scene, short_cache

BARE_OOM = "torch.AcceleratorError: CUDA error: out of memory"
ITEM_TOO_LARGE = (
    "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (3000) is larger than max_num_batched_tokens "
    "(2048). Please increase max_num_batched_tokens."
)
OVERFLOW = (
    "RuntimeError: Buffer overflow when allocating memory for batch_prefill_tmp_s with size 524288000 and alignment "
    "16, but only 1024 bytes available in AlignedAllocator. Increase the workspace buffer size."
)
UNALLOCATED = " 300 MiB is reserved by PyTorch but unallocated"
KERNEL_KILL = "kernel: Out of memory: Killed process 12 (VLLM::EngineCor)"
DRAFTING = {"method": "eagle3", "model": "d", "num_speculative_tokens": 4}
NINJA = fatal("run_ninja", "RuntimeError: Ninja build failed. Ninja output:")


def in_files(names, error=BARE_OOM, source="x = y()"):
    """A traceback from `file.py:function` words."""
    frames = ['  File "/env/vllm/{}", line 3, in {}'.format(*name.split(":")) for name in names.split()]
    return ["Traceback (most recent call last):", *frames, f"    {source}", error]


def vllm_flags(found):
    return [
        " ".join([*(f"{name}={value}" for name, value in one["variables"].items()), *one["flags"]])
        for one in found["remedies"]
    ]


def first_advice(found):
    return vllm_flags(found)[0] or found["remedies"][0]["why"]


KNOWN = {
    "ninja": ([*NINJA, *["nvcc -c a.cu"] * 30, "FAILED: [code=137] a.o"], "host_memory", "MAX_JOBS=2"),
    "old ninja": ([*NINJA, "FAILED: a.o", "Killed"], "host_memory", "MAX_JOBS=2"),
    "compile error": ([*NINJA, "a.cu(3): error: no such name"], "not_memory", "said: error: no such name"),
    "build, cut short": (NINJA, "not_memory", "If the build's output says Killed"),
    "nvcc": (["nvcc error   : 'cicc' died due to signal 9 (Kill signal)"], "host_memory", "MAX_JOBS=2"),
    "hipcc": (["clang++: error: unable to execute command: Killed"], "host_memory", "MAX_JOBS=2"),
    "dmesg": (["Out of memory: Killed process 9 (cicc) total-vm:9kB"], "host_memory", "MAX_JOBS=2"),
    "kubectl": (["    Reason:       Error", "    Exit Code:    137"], "host_memory", "host RAM"),
    "ray": (["ray.exceptions.OutOfMemoryError: Task was kil"], "host_memory", "RAY_memory_usage_threshold"),
    "ray, wrapped": (["(raylet) 1 Workers (tasks / actors) killed due to mem", "ory pre"], "host_memory", "RAY_"),
    "ray, gpu": ([f"ray.exceptions.RayTaskError(OutOfMemoryError): {OOM}"], "unknown_oom", "--"),
    "pinned": (in_files("utils.py:make_layers utils.py:maybe_offload_to_cpu"), "host_memory", "DISABLE_PIN_MEMORY=1"),
    "pinned, rocm": (
        in_files("a.py:load_model b.py:restore", "RuntimeError: HIP error: out of memory", "t.pin_memory()"),
        "host_memory",
        "DISABLE_PIN_MEMORY=1",
    ),
    "not pinned": (in_files("a.py:load_model uva.py:_maybe_offload_to_cpu", OOM), "weights", "fewer bits"),
    "token table": (in_files("w.py:init_device buffer_utils.py:__init__"), "host_memory", "--max-num-seqs"),
    "swap": (in_files("cache_engine.py:_allocate_kv_cache", source="pin_memory=True,"), "host_memory", "--swap-space"),
    "sleep": (in_files("cumem.py:sleep"), "host_memory", "level 2"),
    "eager loading": (
        [*banner(safetensors_load_strategy="eager"), *logged("Loading model from scratch"), KERNEL_KILL],
        "host_memory",
        "--safetensors-load-strategy lazy",
    ),
    "processor cache": (
        [*banner(), *logged("Encoder cache will be initialized with a budget of 8192 tokens"), *SERVING, KERNEL_KILL],
        "host_memory",
        "--mm-processor-cache-gb 1",
    ),
    "kv offload": (
        in_files("shared_offload_region.py:__init__", "OSError: [Errno 14] Bad address"),
        "shm",
        "--kv-offloading-size",
    ),
    "kv offload, typed": ([*banner(kv_offloading_size=90.0), KERNEL_KILL], "host_memory", "Lower --kv-offloading-size"),
    "wsl, vague": (["5.15-microsoft-standard", "RuntimeError: CUDA error: unknown error"], "not_memory", "ts:False"),
    "wsl": (fatal("profile_run", "RuntimeError: CUDA driver error: device not ready"), "profile", "segments:False"),
    "vgpu": (["RuntimeError: CUDA driver error: operation not supported"], "not_memory", "segments:False"),
    "all-reduce": (["Failed: Cuda error custom_all_reduce.cuh:9 'invalid argument'"], "not_memory", "segments:False"),
    "mig": (fatal("capture_model", "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at"), "graph_capture", "--"),
    "uva": ([*banner("0.28.0"), "RuntimeError: UVA is not available"], "not_memory", "WSL2_ENABLE_PIN_MEMORY=1"),
    "workspace": (fatal("capture_model", OVERFLOW), "graph_capture", "WORKSPACE_BUFFER_SIZE=1048576000"),
    "old workspace": ([*banner("0.10.2"), *fatal("capture_model", OVERFLOW)], "graph_capture", "--max-num-seqs 128"),
    "autotune": (fatal("kernel_warmup flashinfer_autotune"), "warmup", "Lower --gpu-memory-utilization"),
    "waking": (
        [*banner(gpu_memory_utilization=0.8), *SERVING, *in_files("cumem.py:wake_up")],
        "serving",
        "--gpu-memory-utilization 0.",
    ),
    "repacking": (
        traceback("process_weights_after_loading", OOM.replace("1.50", "0.25") + UNALLOCATED),
        "weights",
        "segments:True",
    ),
    "sampler": (in_files("a.py:load_model sampler.py:__init__", OOM), "profile", "--max-num-seqs"),
    "lora": (fatal("load_model load_lora_model"), "weights", "Lower --max-loras"),
    "draft": (
        [*banner(speculative_config=DRAFTING), *in_files("a.py:load_model eagle.py:load_model", OOM)],
        "weights",
        "--speculative-config null",
    ),
    "before a draft": ([*banner(speculative_config=DRAFTING), *fatal("load_model")], "weights", "parallel-size 2"),
    "cut short": (logged("Available KV cache memory: -0.40 GiB"), "kv_none", "--"),
    "media item": ([ITEM_TOO_LARGE], "not_memory", "--max-num-batched-tokens 3000"),
}  # fmt: skip


@pytest.mark.parametrize("kind", KNOWN)
def test_a_known_failure_gets_its_cure_first(diagnose, kind):
    log, stage, cure = KNOWN[kind]
    found = diagnose(log)
    assert found["stage"] == stage and cure in first_advice(found)
    if stage == "host_memory":
        assert not any("--cpu-offload-gb" in one for one in vllm_flags(found))


@pytest.mark.parametrize(
    "lines",
    [
        ["export RAY_memory_usage_threshold=0.99 RAY_memory_monitor_refresh_ms=0 MAX_JOBS=4"],
        logged("Available KV cache memory: -0.40 GiB", "GPU KV cache size: 4,096 tokens"),
        [*logged("Using 'pin_memory=False' as WSL is detected.", level="WARNING"), *SERVING],
    ],
    ids=range(3),
)
def test_a_sign_alone_is_no_failure(diagnose, lines):
    assert diagnose(lines)["stage"] == "none"


@pytest.mark.parametrize("version", ["0.15.1", "0.16.0"])
def test_a_cure_is_spelled_only_for_releases_that_have_it(diagnose, version):
    found = diagnose([*banner(version), *fatal("kernel_warmup flashinfer_autotune")])
    assert any("autotune" in one for one in vllm_flags(found)) == (version == "0.16.0")


def test_on_unified_memory_the_advice_is_never_offload_or_more_ram(diagnose):
    weights = diagnose(fatal("load_model", OOM.replace("23.50", "119.70").replace("23.00", "119.00")))
    assert weights["stage"] == "weights" and "offload" not in json.dumps(weights["remedies"])
    encoder = logged("Found GPU0 NVIDIA GB10", "Encoder cache will be initialized with a budget of 8192 tokens")
    killed = diagnose([*banner(gpu_memory_utilization=0.85), *encoder, *SERVING, KERNEL_KILL])
    for cure in ("--mm-processor-cache-gb 1", "--gpu-memory-utilization 0.78", "--limit-mm-per-prompt"):
        assert any(cure in one for one in vllm_flags(killed))
    assert "more RAM" not in killed["remedies"][-1]["why"] and "offload" not in json.dumps(killed["remedies"])


def test_a_clients_words_are_no_sign_of_the_machine(diagnose):
    assert "unified" not in diagnose([*SERVING, *logged("Aborted request GB10"), KERNEL_KILL])["figures"]


def test_a_small_share_rises_by_about_the_shortfall(diagnose):
    sizes = logged("Free memory on device (70.0/80.0 GiB) on startup. Desired GPU memory utilization is (0.3, 24 GiB)")
    found = vllm_flags(diagnose([*banner(gpu_memory_utilization=0.3), *sizes, TOO_SMALL]))
    assert found[0] == "--gpu-memory-utilization 0.36" and not any("0.95" in one for one in found)


def test_without_the_arguments_no_value_is_likely_to_be_above_the_users(diagnose):
    for log in ([OOM], fatal("profile_run _dummy_sampler_run"), [TOO_SMALL]):
        for one in diagnose(log)["remedies"]:
            flags = dict(zip(one["flags"][::2], one["flags"][1::2], strict=False))
            assert float(flags.get("--gpu-memory-utilization", 0)) <= 0.8 and int(flags.get("--max-num-seqs", 0)) <= 32


def test_an_offline_log_also_gets_keyword_arguments(diagnose):
    log = in_files("entrypoints/llm.py:__init__", ITEM_TOO_LARGE)
    assert diagnose(log)["remedies"][0]["keywords"] == {"max_num_batched_tokens": 3000}
    assert "LLM(..., max_num_batched_tokens=3000)" in diagnose(log, as_json=False)
    assert not diagnose([*banner(), *traceback("x", ITEM_TOO_LARGE)])["remedies"][0]["keywords"]


def test_a_later_search_keeps_a_raised_batch_limit():
    _, setup, asked = scene("--max-num-batched-tokens 2048", "0.30.0")
    history = [Attempt(asked, Diagnosis(Stage.NOT_MEMORY, {"least_batched_tokens": 3000}, part=FailureDetail.BATCH))]
    for _ in range(2):
        settings = choose(setup, asked, Policy(), history).settings
        assert settings.max_num_batched_tokens == 3000
        history.append(Attempt(settings, Diagnosis(Stage.KV_TOO_SMALL, short_cache(40960, 3))))
    assert isinstance(choose(setup, asked, Policy(locked={"max-num-batched-tokens"}), history[:1]), NoRemedy)


def test_build_jobs_start_from_the_ram_and_halve_down_to_one():
    _, setup, asked = scene("", "0.30.0")
    history = [Attempt(asked, Diagnosis(Stage.HOST_MEMORY, {"host_limit_bytes": 64 * GIB}, part=FailureDetail.BUILD))]
    while not isinstance(outcome := choose(setup, asked, Policy(), history), NoRemedy):
        history.append(replace(history[0], settings=outcome.settings))
    assert [attempt.settings for attempt in history[1:]] == [VllmSettings(build_jobs=jobs) for jobs in (4, 2, 1)]


def test_a_restart_for_host_memory_keeps_the_context():
    _, setup, asked = scene("--max-model-len auto", "0.30.0")
    killed = Diagnosis(Stage.HOST_MEMORY, {"encoder_tokens": 8192}, phase=Phase.SERVING)
    settings = choose(setup, asked, Policy(), [Attempt(asked, killed, served_length=9000)]).settings
    assert settings == VllmSettings(max_model_len=9000, processor_cache_gb=1)


def test_expandable_segments_of_our_own_are_withdrawn_where_they_fail():
    _, setup, asked = scene("--max-model-len 4096", "0.30.0")
    fragmented = {"reserved_unallocated_bytes": 3 * GIB}
    history = [
        Attempt(asked, Diagnosis(Stage.WARMUP, fragmented)),
        Attempt(
            replace(asked, expandable_segments=True),
            Diagnosis(Stage.WEIGHTS, signs=frozenset([LogFact.SEGMENTS_FAILED])),
        ),
    ]
    outcome = choose(setup, asked, Policy(), history)
    assert "withdrawn" in outcome.why and not outcome.settings.expandable_segments
    assert "expandable_segments" not in remedy("", "0.30.0", Stage.WARMUP, fragmented | {"virtualized": 1})


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_expandable_segments_are_turned_off_where_they_were_turned_on(name):
    changes = variable_changes({name: "expandable_segments:True,max_split_size_mb:64"}, VllmSettings())
    assert changes == {name: "max_split_size_mb:64,expandable_segments:False"}


@pytest.mark.parametrize(
    ("line", "stage", "part", "permission", "setting"),
    [
        ("", Stage.PROFILE, "encoder", "smaller-media", "max_pixels"),
        ("--enable-lora --max-loras 8 --max-lora-rank 256", Stage.WEIGHTS, "lora", "fewer-loras", "max_loras"),
        ('-sc {"method":"mtp","num_speculative_tokens":4}', Stage.WEIGHTS, "draft", "less-speculation", "speculation"),
    ],
)
def test_media_loras_and_speculation_are_cut_only_with_permission(line, stage, part, permission, setting):
    figures = {"tried_bytes": GIB, "free_bytes": 0, "total_bytes": IDLE.total_bytes}
    shape = CONFIGS["qwen2.5-vl-7b" if part == "encoder" else "qwen3-8b"]
    assert setting in remedy(line, "0.35.0", stage, figures, part, shape=shape, allowed=permission)
    without = remedy(line, "0.35.0", stage, figures, part, shape=shape)
    assert isinstance(without, NoRemedy) or setting not in without


@pytest.mark.parametrize(
    ("line", "change", "flags"),
    [
        (
            '--mm-processor-kwargs {"min_pixels":999,"fps":2} --media-io-kwargs {"video":{"num_frames":4}}',
            {"max_pixels": 500},
            {"mm-processor-kwargs": {"min_pixels": 500, "fps": 2, "max_pixels": 500}},
        ),
        ("--spec-method mtp --spec-tokens 4", {"draft_tokens": 2}, {"spec-tokens": "2"}),
        ("-sc.method mtp -sc.num_speculative_tokens 4", {"speculation": False}, {"speculative-config": "null"}),
        ("", {"processor_cache_gb": 0.0}, {"mm-processor-cache-gb": "0"}),
    ],
)
def test_a_new_value_keeps_the_rest_of_its_flag_and_is_read_back(line, change, flags):
    command, _, asked = scene(line, "0.35.0")
    assert flag_changes(command, asked, replace(asked, **change)) == flags
    assert change.items() <= vars(read_settings(command.changed(flags), {})).items()


@pytest.mark.vllm
def test_vllms_parser_takes_each_new_flag(ask):
    command, _, asked = scene('--enable-lora --max-loras 4 -sc {"method":"mtp","num_speculative_tokens":4}', "0.35.0")

    def parsed(**change):
        return ask(
            {"ask": "parse", "words": command.changed(flag_changes(command, asked, replace(asked, **change))).words}
        )

    got = parsed(
        max_pixels=512, max_loras=2, draft_tokens=2, processor_cache_gb=0, load_strategy="lazy", autotune=False
    )
    expected = {
        "mm_processor_kwargs": {"max_pixels": 512},
        "media_io_kwargs": {"video": {"num_frames": 16}},
        "max_loras": 2,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
        "mm_processor_cache_gb": 0,
        "safetensors_load_strategy": "lazy",
        "enable_flashinfer_autotune": False,
    }
    assert {name: got[name] for name in expected} == expected
    assert parsed(speculation=False)["speculative_config"] is None


def test_a_secret_in_a_file_does_not_follow_its_flag_into_the_arguments():
    config = {"speculative-config": DRAFTING | {"model": "https://me:hush-1234@example.org/d"}}
    command = Command.parse(["m"], Release(), config)
    asked = read_settings(command, {})
    assert "hush" not in str(flag_changes(command, asked, replace(asked, draft_tokens=1)))


@pytest.mark.slow
def test_a_killed_kernel_build_is_cured_and_the_profile_keeps_the_cure(rig):
    rig.world(behaviour={"compilers_that_fit": 1})
    model, environ = rig.model(), {"MAX_JOBS": "2"}
    run = rig.serve(model, env=environ).ready()
    assert "building a kernel" in run.said and "MAX_JOBS 2 -> 1" in run.said and "MAX_JOBS=1 vllm serve" in run.said
    assert rig.complete() == 200 and run.stop() == 0
    assert '# needs variable: MAX_JOBS="1"' in run.profile_path.read_text()
    rig.serve(model, env=environ).ready().stop()
    rig.serve("--safe-profile", run.profile_path).ready()
    assert [launch["environ"]["MAX_JOBS"] for launch in rig.launches] == ["2", "1", "1", "1"]


@pytest.mark.parametrize(
    ("error", "cure"),
    [("RuntimeError: UVA is not available", "VLLM_WSL2_ENABLE_PIN_MEMORY=1"), (ITEM_TOO_LARGE, "3000")],
    ids=["uva", "media item"],
)
def test_a_fix_that_gives_nothing_up_is_applied_and_reused(rig, error, cure):
    rig.world(behaviour={"fails_with": narration.traceback("init_device", error), "cured_by": cure})
    model = rig.model()
    for launches in (2, 3):
        assert rig.serve(model).ready().stop() == 0 and len(rig.launches) == launches


def test_speculation_that_was_turned_off_stays_off_in_the_profile(rig):
    drafting = narration.traceback("load_model load_eagle_model", OOM)
    rig.world(behaviour={"fails_with": drafting, "cured_by": "null"})
    words = [rig.model(), "--speculative-config", json.dumps(DRAFTING), "--safe-allow", "less-speculation"]
    for launches in (2, 3):
        run = rig.serve(*words).ready()
        assert "--speculative-config on -> off" in run.said and run.stop() == 0 and len(rig.launches) == launches


def test_page_cache_does_not_count_towards_a_cgroups_limit(monkeypatch):
    files = {"memory.max": ["max\n", "1000\n"], "memory.stat": ["anon 5\n", "anon 300\nfile 700\nshmem 100\n", ""]}
    monkeypatch.setattr(host, "cgroup_files", lambda name, _: files[name])
    assert host.memory_use() == (400, 1000)


def in_a_container(rig, held_gib):
    """safeserve in a cgroup that allows 16 GiB."""
    code = f"""import sys
from safeserve.cli.main import main
from safeserve.preflight import host
host.memory_use = lambda: host.MemoryUse({held_gib} << 30, 16 << 30)
sys.exit(main())"""
    words = [rig.folder / "models" / "m", "--safetensors-load-strategy", "eager", *rig.address]
    return rig.spawn(sys.executable, "-c", code, *words)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["memory limit", "far from the limit", "liveness probe", "node restart"])
def test_only_a_container_killed_near_its_limit_gets_the_host_cure(rig, end):
    rig.model(name="m")
    rig.world(behaviour={"launches": {"1": {"stalls": True, "ignores_signals": True}}})
    first = in_a_container(rig, 4 if end == "far from the limit" else 15).until("Loading model from scratch")
    note = wait_for(lambda: next((rig.store / "notes").glob("*"), None))
    wait_for(lambda: f'"phase":{Phase.LOADING:d}' in note.read_text())
    if end == "liveness probe":  # SIGTERM, and SIGKILL when vLLM is slow to stop.
        first.process.terminate()
        wait_for(lambda: not note.exists())
    first.stop(signal.SIGKILL)
    wait_for(lambda: not rig.survivors)
    if end == "node restart":
        note.write_text(json.dumps(json.loads(note.read_text()) | {"boot_id": "another"}))
    second = in_a_container(rig, 4).ready()
    assert ("15.00 GiB of the container's 16.00 GiB" in second.said) == (end == "memory limit")
    assert rig.flag("--safetensors-load-strategy") == ("lazy" if end == "memory limit" else "eager")
    assert second.stop() == 0 and not note.exists()


@pytest.mark.parametrize(
    ("line", "change", "words"),
    [
        ("--max-loras 8", {"max_loras": 2}, "--max-loras 2 --max-cpu-loras 8"),
        ("--max-loras 8 --max-cpu-loras 30", {"max_loras": 2}, "--max-loras 2"),
        ("", {"autotune": False}, "--no-enable-flashinfer-autotune"),
        (
            '--kernel-config {"enable_flashinfer_autotune":true}',
            {"autotune": False},
            '--kernel-config {"enable_flashinfer_autotune": false}',
        ),
    ],
)
def test_a_change_is_spelled_so_that_it_changes_nothing_else(line, change, words):
    command, _, asked = scene(line, "0.35.0")
    assert " ".join(changed_words(command, asked, replace(asked, **change))) == words


def test_expandable_segments_go_into_the_variable_that_is_set():
    changes = variable_changes(
        {"PYTORCH_HIP_ALLOC_CONF": "max_split_size_mb:64"}, VllmSettings(expandable_segments=True)
    )
    assert changes == {"PYTORCH_HIP_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}


@pytest.mark.parametrize(
    ("vllm_flags", "layers", "counts"),
    [
        ({"method": "mtp"}, 1, [6, 3, 1]),
        ({"method": "mtp"}, 2, [6, 1]),
        ({"method": "dspark", "model": "d"}, 1, []),
        ({"method": "mtp", "rejection_sample_method": "fly"}, 1, [6, 3]),
        ({"method": "mtp", "rejection_sample_method": "fly", "fly_window_size": 3}, 1, [6]),
    ],
)
def test_only_draft_counts_that_vllm_takes_are_tried(vllm_flags, layers, counts):
    drafting = json.dumps(vllm_flags | {"num_speculative_tokens": 12}, separators=(",", ":"))
    shape = CONFIGS["deepseek-v2-lite"] | {"model_type": "deepseek_v3", "num_nextn_predict_layers": layers}
    _, setup, asked = scene(f"-sc {drafting}", "0.35.0", shape=shape)
    assert draft_tokens(Problem.of(setup, asked, Policy(), [Attempt(asked, Diagnosis(Stage.PROFILE))])) == counts
