"""Each log here is written for the test, in the shape of what vLLM and its libraries print."""

import gzip
import json
import re
import subprocess
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.cli.main import main
from safeserve.diagnosis import patterns
from safeserve.diagnosis.lines import LineBuffer
from safeserve.diagnosis.reader import LogReader

GIB = 2**30
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 23.50 GiB "
    "of which 512.00 MiB is free. Including non-PyTorch memory, this process has 23.00 GiB memory in use."
)
TOO_SMALL = (
    "ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (2.00 GiB). Based on the available memory, the estimated "
    "maximum model length is 14560. Try increasing `gpu_memory_utilization`."
)
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"


def logged(*messages, level="INFO", pid=7):
    return [f"(Worker_TP0 pid={pid}) {level} 03-04 05:06:07 [core.py:12] {message}" for message in messages]


def traceback(frames, error=OOM):
    lines = [f'  File "/env/vllm/x.py", line 3, in {name}' for name in frames.split()]
    return ["Traceback (most recent call last):", *lines, error]


def fatal(frames, error=OOM, pid=7):
    return logged("WorkerProc hit an exception.", *traceback(frames, error), level="ERROR", pid=pid)


def banner(version="0.30.0", **arguments):
    return logged(
        f"vLLM server version {version}, serving model m", f"non-default args: { {'model': 'm'} | arguments }"
    )


SERVING = logged("init engine (profile, create kv cache, warmup model) took 9 s", "Starting vLLM server on http://x")


@pytest.mark.parametrize(
    ("frames", "stage"),
    [
        ("init_device", "free_memory"),
        ("load_model create_weights", "weights"),
        ("determine_available_memory profile_run _dummy_run", "profile"),
        ("determine_available_memory profile_cudagraph_memory capture_model", "graph_capture"),
        ("initialize_from_config initialize_kv_cache", "kv_alloc"),
        ("initialize_from_config compile_or_warm_up_model capture_model execute_model", "graph_capture"),
        ("compile_or_warm_up_model warmup_kernels execute_model sample_tokens", "warmup"),
        ("compile_or_warm_up_model _dummy_sampler_run", "warmup"),
        ("extend_kv_cache", "kv_alloc"),
        ("run_busy_loop execute_model", "serving"),
        ("_dummy_run forward", "unknown_oom"),
    ],
)
def test_frames_name_the_stage(diagnose, frames, stage):
    assert diagnose([*fatal(frames), WRAPPER])["stage"] == stage


@pytest.mark.parametrize(
    "error",
    [
        "torch.cuda.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
        "RuntimeError: XPU out of memory.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "torch.distributed.DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'",
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\nOutOfMemoryError: CUDA out of memory.",
    ],
)
def test_every_library_has_its_own_words_for_an_oom(diagnose, error):
    assert diagnose(traceback("capture_model", error))["stage"] == "graph_capture"


@pytest.mark.parametrize(
    ("line", "stage", "figures"),
    [
        (TOO_SMALL, "kv_too_small", {"estimated_max_model_len": 14560, "available_kv_bytes": 2 * GIB}),
        (
            "ValueError: The model's max seq len (4096) is larger than the maximum number of tokens that can be "
            "stored in KV cache (3664).",
            "kv_too_small",
            {"max_model_len": 4096, "estimated_max_model_len": 3664},
        ),
        (
            "ValueError: Free memory on device cuda:0 (5.5/24.0 GiB) on startup is less than desired GPU memory "
            "utilization (0.9, 21.6 GiB).",
            "free_memory",
            {"free_gib": 5.5, "total_gib": 24, "utilization": 0.9},
        ),
        (
            "ValueError: Available memory on node 0 (3.0/16.0 GiB) on kv cache allocation is less than requested "
            "memory for kv (8.0 GiB).",
            "kv_alloc",
            {"requested_gib": 8},
        ),
        ("ValueError: No available memory for the cache blocks.", "kv_none", {}),
        (
            "ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (9).",
            "state_blocks",
            {"state_blocks": 9},
        ),
        ("AssertionError: Error in memory profiling. Initial free memory 1, current 2.", "profiling_race", {}),
        ("RuntimeError: GPU driver error 2: out of memory", "kv_alloc", {}),
        ("RuntimeError: Insufficient space in /dev/shm: 9 MiB required, 2 MiB free.", "shm", {"shm_free_mib": 2}),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.", "host_memory", {}),
        ("kernel: Memory cgroup out of memory: Killed process 12 (python3)", "host_memory", {}),
        ("ERROR 01-01 00:00:00 [x.py:1] Worker proc W-1 died unexpectedly (exit code: -9), bye", "host_memory", {}),
        ("OSError: You are trying to access a gated repo.", "not_memory", {}),
        ("vllm: error: unrecognized arguments: --nope", "not_memory", {}),
        ("triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 9", "not_memory", {}),
        ("Killed", "host_memory", {}),
        ("./start.sh: line 3:  4242 Killed    vllm serve m", "host_memory", {}),
        ("h:1:1 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-x to 96 bytes", "shm", {}),
        ("Illegal instruction (core dumped)", "not_memory", {}),
        ("KeyError: 'mystery'", "not_memory", {}),
    ],
)
def test_messages_that_name_their_own_stage(diagnose, line, stage, figures):
    found = diagnose([line, WRAPPER])
    assert (found["stage"], found["evidence"][0]) == (stage, line)
    assert figures.items() <= found["figures"].items()


@pytest.mark.parametrize(
    ("marker", "stage"),
    [
        ("Starting to load model m...", "weights"),
        ("Model loading took 9 GiB memory and 1 seconds", "profile"),
        ("Available KV cache memory: 3 GiB", "kv_alloc"),
        ("Capturing CUDA graphs (FULL):  8%| | 4/51 [00:01<00:09]", "graph_capture"),
        ("Starting vLLM API server 0 on http://x", "serving"),
    ],
)
def test_the_timeline_decides_when_frames_do_not(diagnose, marker, stage):
    assert diagnose([*logged(marker), *traceback("forward")])["stage"] == stage


def as_json(lines):
    messages = [line.partition("] ")[2] for line in lines]
    return [
        json.dumps({"levelname": "ERROR", "process": 7, "message": messages[0], "exc_info": "\n".join(messages[1:])})
    ]


DISGUISES = {
    "compose": lambda lines: [f"vllm-1  | {line}" for line in lines],
    "journald": lambda lines: [f"Mar 04 05:06:07 gpu-box vllm[991]: {line}" for line in lines],
    "kubectl": lambda lines: [f"[pod/a-5d/vllm] 2026-03-04T05:06:07.123456789Z {line}" for line in lines],
    "ray": lambda lines: [f"\x1b[36m(RayWorkerWrapper pid=9, ip=10.0.0.2)\x1b[0m {line}" for line in lines],
    "own prefix": lambda lines: [f"my text here {line}" for line in lines],
    "json": as_json,
    "docker json": lambda lines: [json.dumps({"log": line + "\n", "stream": "stdout"}) for line in lines],
    "wrapped at words": lambda lines: [*lines[:-1], *textwrap.wrap(lines[-1], 92)],
    "wrapped anywhere": lambda lines: [*lines[:-1], *(lines[-1][at : at + 92] for at in range(0, 400, 92))],
    "syslog, on one line": lambda lines: ["#012".join(line.partition("] ")[2] for line in lines)],
    "pasted, on one line": lambda lines: [" ".join(line.partition("] ")[2] for line in lines[1:])],
    "crlf with a mark": lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
    "powershell": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16 unmarked": lambda lines: "\n".join(lines).encode("utf-16-le"),
    "utf-16 big-endian": lambda lines: "\n".join(lines).encode("utf-16-be"),
    "rotated in place": lambda lines: bytes(300_000) + "\n".join(lines).encode(),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
    "not utf-8": lambda lines: b"\xff\xfa\n" + "\n".join(lines).encode(),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_log_reads_the_same_however_it_was_collected(diagnose, disguise):
    found = diagnose(DISGUISES[disguise](fatal("capture_model")))
    assert (found["stage"], found["figures"]["tried_gib"], found["figures"]["free_gib"]) == ("graph_capture", 1.5, 0.5)


def test_interleaved_ranks_keep_their_own_frames(diagnose):
    first, second = fatal("a b capture_model", pid=1), fatal("load_model b c", "KeyError: 1", pid=2)
    assert diagnose([line for pair in zip(first, second, strict=True) for line in pair])["stage"] == "graph_capture"


def test_the_first_fatal_error_is_the_cause(diagnose):
    fault = fatal("execute_model", "RuntimeError: CUDA error: an illegal memory access was encountered", pid=1)
    assert diagnose([*fault, *fatal("execute_model", pid=2)])["stage"] == "not_memory"


def test_an_oom_is_found_anywhere_in_a_chain(diagnose):
    chain = [
        "The above exception was the direct cause of the following exception:",
        *traceback("x", "RuntimeError: no"),
    ]
    assert diagnose([*fatal("profile_run"), *logged(*chain, level="ERROR")])["stage"] == "profile"


@pytest.mark.parametrize(
    "lines",
    [
        logged("If out-of-memory error occurs during cudagraph capture, consider decreasing `gpu_memory_utilization`."),
        logged("First inference may OOM due to autotuner.", "CUDA out of memory. Skipping it", level="WARNING"),
        logged(*traceback("autotune"), level="WARNING"),
        logged("No available shared memory broadcast block found in 60 seconds."),
        ["E0304 05:06:07.1 7 select_algorithm.py:2] Runtime error during autotuning:", OOM, "Ignoring this choice."],
        [*traceback("bench", "triton.runtime.errors.OutOfResources: out of resource: shared memory"), *SERVING],
        [*traceback("bench"), *SERVING],
        [*SERVING, *logged(f"Received request cmpl-1: prompt: {OOM!r}, params: x")],
        [*SERVING, *logged(f"Error in request: {{'content': {OOM!r}}}", level="ERROR")],
        [*SERVING, 'INFO:     1.2.3.4:5 - "GET /v1/CUDA out of memory HTTP/1.1" 404 Not Found'],
        [*SERVING, *logged(*traceback("create_completion", f"ValueError: too long: {OOM}"), level="ERROR")],
        [*SERVING, *traceback("run", "KeyboardInterrupt")],
        ["Exception ignored in: <function __del__>", *traceback("__del__", "AttributeError: gone")],
    ],
    ids=range(13),
)
def test_no_false_alarms(diagnose, lines):
    assert diagnose(lines)["stage"] == "none"


def test_a_fragment_is_placed_by_what_surrounds_it(diagnose):
    assert diagnose([*logged("Avg prompt throughput: 3.0 tokens/s"), OOM])["stage"] == "serving"
    assert diagnose([*logged("Available KV cache memory: -1.31 GiB"), WRAPPER])["stage"] == "kv_none"


def test_source_code_in_a_traceback_is_not_an_error(diagnose):
    lines = traceback("profile_run", "KeyError: 'x'")
    lines.insert(2, "    if 'CUDA out of memory' in str(e):")
    assert diagnose(lines)["stage"] == "not_memory"


def test_of_several_starts_the_last_that_finished_is_explained(diagnose):
    first, second = [*banner(), *fatal("load_model"), WRAPPER], [*banner(), *fatal("capture_model"), WRAPPER]
    assert diagnose([*first, *second, *banner()])["stage"] == "graph_capture"
    assert diagnose([*first, *banner(), *SERVING])["stage"] == "none"
    assert diagnose([*first, *second, *banner()])["starts"] == 3


def test_remedies_suit_the_release_and_the_logged_flags(diagnose):
    def flags(version):
        found = diagnose([*banner(version, gpu_memory_utilization=0.8), *fatal("capture_model")])
        return [" ".join(remedy["flags"]) for remedy in found["remedies"]]

    assert any("--gpu-memory-utilization 0." in remedy for remedy in flags("0.15.1"))
    assert not any("utilization" in remedy for remedy in flags("0.35.0"))
    assert "--max-num-seqs" in flags("0.35.0")[0] and "max_prefill_cudagraph_capture_tokens" in flags("0.35.0")[1]
    assert "--enforce-eager" in flags("0.35.0")[-1]


def test_a_length_above_the_one_that_vllm_stated_comes_only_with_a_larger_cache(diagnose):
    remedies = [
        dict(zip(one["flags"][::2], one["flags"][1::2], strict=False)) for one in diagnose([TOO_SMALL])["remedies"]
    ]
    alone = [int(flags["--max-model-len"]) for flags in remedies if flags.keys() == {"--max-model-len"}]
    assert "--max-model-len" in remedies[0] and len(alone) == 1 and 11000 <= alone[0] <= 14560


def test_eager_mode_is_not_offered_where_it_frees_no_cache(diagnose):
    def offers_eager(version):
        log = [
            *banner(version, max_model_len=40960),
            *fatal("x", TOO_SMALL.replace("(2.00", "(4.90").replace("14560", "35680")),
        ]
        return any("--enforce-eager" in remedy["flags"] for remedy in diagnose(log)["remedies"])

    assert not offers_eager("0.11.0") and not offers_eager("0.15.1")


def test_more_utilization_is_never_advised_after_an_overrun(diagnose):
    for remedy in diagnose([*banner(gpu_memory_utilization=0.8), *fatal("capture_model")])["remedies"]:
        flags = [*remedy["flags"], "--gpu-memory-utilization", "0.8"]
        assert float(flags[flags.index("--gpu-memory-utilization") + 1]) <= 0.8


def test_a_cache_that_shrank_with_graph_accounting_is_explained(diagnose):
    advice = (
        "The current --gpu-memory-utilization=0.9200 is equivalent to --gpu-memory-utilization=0.8800 without CUDA "
        "graph memory profiling. To maintain the same KV cache size, increase --gpu-memory-utilization to 0.9600."
    )
    text = diagnose([*logged("Available KV cache memory: 3.5 GiB", advice), *SERVING], as_json=False)
    assert "3.50 GiB" in text and "0.88 used to" in text and "--gpu-memory-utilization 0.96 restores" in text


def test_a_key_that_vllm_logged_is_not_repeated(diagnose):
    assert "hush-1234" not in json.dumps(diagnose([*banner(api_key=["hush-1234"]), "KeyError: 'hush-1234'"]))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b" \n\n", "is empty"), (bytes(range(256)) * 9, "binary"), (b"\x1f\x8bno", "cannot read")],
    ids=range(4),
)
def test_what_is_not_a_log_gets_a_clear_message(tmp_path, capsys, data, message):
    (tmp_path / "log").write_bytes(data)
    assert main(["diagnose", str(tmp_path / "log")]) == 2
    assert message in capsys.readouterr().err


def test_standard_input_is_read(rig):
    run = rig.safeserve("diagnose", "-", "--json", stdin=subprocess.PIPE)
    run.process.communicate(gzip.compress(TOO_SMALL.encode()))
    assert run.json()["stage"] == "kv_too_small"


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["x" * 50000, "1," * 25000, "(a pid=1) " * 5000, "plain line\n" * 5000], ids=range(4))
def test_memory_stays_flat_on_a_long_log_or_an_endless_line(piece):
    lines, reader = LineBuffer(), LogReader()
    tracemalloc.start()
    for _ in range(400):
        reader.feed(lines.feed(piece.encode()))
    reader.feed(lines.feed(f"\n{TOO_SMALL}\n".encode()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 and reader.diagnosis().stage == "kv_too_small"


def test_no_pattern_hides_behind_the_quick_filter():
    for signature in patterns.SIGNATURES:
        reader = LogReader()
        reader.feed("x " + re.sub(r"\{\w*\}", "1", signature.template.replace("{tried_bytes}", "1 GiB")) + " x\n")
        assert reader.diagnosis().stage == signature.stage, signature


PIECES = [OOM, TOO_SMALL, WRAPPER, *fatal("capture_model"), *banner(max_model_len=5), *SERVING, '{"message": 3}']


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=30), max_size=12), st.integers(1, 300))
def test_the_diagnosis_does_not_depend_on_how_the_bytes_arrive(lines, step):
    data, results = "\n".join(lines).encode(errors="replace"), []
    for size in (step, len(data) + 1):
        buffer, reader = LineBuffer(), LogReader()
        for at in range(0, len(data), size):
            reader.feed(buffer.feed(data[at : at + size]))
        reader.feed(buffer.close())
        results.append(reader.diagnosis())
    assert results[0] == results[1]
