"""What a log may and may not be taken to prove."""

import json
import time

import pytest

from safeserve.diagnosis.lines import LineBuffer
from safeserve.diagnosis.logged_flags import logged_words
from safeserve.diagnosis.reader import LogReader
from safeserve.engine.release import Release

from .rigs.harness import http
from .rigs.standin.narration import api, engine, traceback

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
FATAL = "EngineCore encountered a fatal error."


def read(*lines, live=False):
    reader = LogReader(live)
    reader.feed("\n".join(lines) + "\n")
    return reader


def read_while_serving(text):
    reader = read(engine("Loading model from scratch..."), api("Starting vLLM server on http://x"), live=True)
    reader.is_serving = True
    reader.feed(LineBuffer().feed(f"{text}\n".encode(), has_progress_bars=False))
    return reader


@pytest.mark.parametrize(
    "text",
    [
        api(f"bad name x#012{FATAL}#012{OOM}", "ERROR"),
        api(f"bad name x\r{engine(FATAL, 'ERROR')}\r{engine(OOM, 'ERROR')}", "ERROR"),
        "\n".join(api(line, "ERROR") for line in ("bad name x", FATAL, OOM)),
        "\n".join(f"(APIServer pid=100) {engine(line, 'ERROR')}" for line in (FATAL, OOM)),
        f"ERROR 01-02 03:04:05 [serving.py:1] {FATAL}\nERROR 01-02 03:04:05 [serving.py:1] {OOM}",
        json.dumps({"levelname": "ERROR", "filename": "serving.py", "message": f"x\n{engine(FATAL, 'ERROR')}\n{OOM}"}),
        json.dumps({"levelname": "ERROR", "processName": "APIServer", "process": 100, "message": f"{FATAL}\n{OOM}"}),
        f"{FATAL}\n{OOM}",
        api("Maximum concurrency for 12 tokens per request: 1.00x"),
    ],
    ids=range(9),
)
def test_while_serving_nothing_that_a_client_can_write_is_evidence(text):
    reader = read_while_serving(text)
    assert not reader.has_failures and not reader.figures


@pytest.mark.parametrize(("pid", "stage"), [(200, "serving"), (201, "none")])
def test_under_the_api_servers_prefix_only_an_engine_that_was_forked_at_the_start_is_believed(pid, stage):
    def forked(pid, level, message):
        return f"(APIServer pid=100) (EngineCore_DP0 pid={pid}) {level} 01-02 03:04:05 [core.py:710] {message}"

    reader = read(
        forked(200, "INFO", "Loading model from scratch..."), api("Starting vLLM server on http://x"), live=True
    )
    reader.is_serving = True
    reader.feed(f"{forked(pid, 'ERROR', FATAL)}\n{forked(pid, 'ERROR', OOM)}\n")
    assert reader.diagnosis().stage.value == stage


@pytest.mark.parametrize("prefix", ["(EngineCore pid=101) ", "(Worker_TP1 pid=5) ", ""])
def test_while_serving_the_engine_is_believed(prefix):
    lines = [line.replace("(EngineCore pid=101) ", prefix) for line in traceback("run_busy_loop", OOM, FATAL)]
    reader = read_while_serving("\n".join(lines))
    assert reader.declaration and reader.diagnosis().stage == "serving"


def test_while_serving_the_engines_json_record_is_believed():
    record = {"levelname": "ERROR", "name": "vllm.v1.engine.core", "processName": "EngineCore", "process": 101}
    reader = read_while_serving(json.dumps(record | {"message": FATAL, "exc_info": OOM}))
    assert reader.declaration and reader.diagnosis().stage == "serving"


@pytest.mark.parametrize(
    ("message", "is_fatal"),
    [
        ("Worker proc VllmWorker-1 died unexpectedly, shutting down executor.", True),
        ("Process EngineCore_DP0:", True),
        ("Worker proc 1 is ready", False),
        ("Process Worker pool started", False),
        ("Process EngineCore is pinned to NUMA node 0", False),
        ("Exception in worker callback was handled", False),
        ("Process SpawnProcess-3:", False),
    ],
)
def test_only_a_whole_declaration_ends_a_start(message, is_fatal):
    assert bool(read(engine(message, "ERROR"), live=True).declaration) == is_fatal


def test_only_vllms_own_banner_gives_the_release():
    others = [api("Connected to cache server version 0.3.9"), api("Peer runs vLLM server version 0.9.0")]
    assert read(*others).version is None
    assert read(*others, api(" ▄▄ ▄█ █     █     █ ▀▄▀ █  version 0.30.0"), *others).version == "0.30.0"


def test_a_dead_engine_is_a_failure_unless_a_stop_came_first():
    dead = [api(line, "ERROR") for line in ("Traceback (most recent call last):", "EngineDeadError: EngineCore died")]
    serving, stop = api("Starting vLLM server on http://x"), api("[shutdown] API server: shutdown triggered")
    assert read(serving, stop, *dead).diagnosis().stage == "none"
    assert read(serving, *dead, stop).diagnosis().stage == "not_memory"


@pytest.mark.parametrize(("frames", "part"), [("sample_tokens sample", "sampler"), ("execute_model", "forward")])
def test_the_new_runners_warmup_names_its_part(frames, part):
    found = read(*traceback(f"compile_or_warm_up_model warmup_kernels {frames}", OOM)).diagnosis()
    assert (found.stage, found.part) == ("warmup", part)


@pytest.mark.parametrize(
    ("messages", "figures"),
    [
        (["Chunked prefill is enabled with max_num_batched_tokens=256."], {"max_num_batched_tokens": 256}),
        (["non-default args: {'max_num_seqs': 48, 'seed': 1}"], {"max_num_seqs": 48}),
        (
            ["Raising max_num_batched_tokens from 2048 to 2496 to accommodate 'video' input for prefix-LM model m."],
            {"max_num_batched_tokens": 2496, "least_batched_tokens": 2496},
        ),
        (
            [
                "Forcing --disable_chunked_mm_input for models with multimodal-bidirectional attention.",
                "Encoder cache will be initialized with a budget of 9000 tokens, and profiled with 3 video items of "
                "the maximum feature size.",
            ],
            {"least_batched_tokens": 3000},
        ),
    ],
)
def test_logged_batch_limits_are_read(messages, figures):
    assert figures.items() <= read(*map(api, messages)).figures.items()


@pytest.mark.parametrize(
    ("version", "logged"),
    [
        (
            "0.11.0",
            '{"level":null,"backend":"","use_inductor":true,"cudagraph_mode":[2,0],"cudagraph_capture_sizes":[1,2],'
            '"inductor_compile_config":{"enable_auto_functionalized_v2":false},"pass_config":{},"max_capture_size":2}',
        ),
        (
            "0.30.0",
            "{'mode': None, 'backend': 'inductor', 'custom_ops': [], 'cudagraph_specialize_lora': True, "
            "'cudagraph_mode': <CUDAGraphMode.FULL_DECODE_ONLY: (2, 0)>, 'cudagraph_capture_sizes': [1, 2], "
            "'dynamic_shapes_config': {'type': <DynamicShapesType.BACKED: 'backed'>, 'evaluate_guards': False}, "
            "'inductor_compile_config': {'combo_kernels': True}, 'local_cache_dir': None, 'static_all_moe_layers': []}",
        ),
    ],
)
def test_only_what_was_typed_is_recovered_from_logged_arguments(version, logged):
    arguments = f"{{'model': 'm', 'chat_template': '<s>', 'lora_modules': [L(a=1)], 'compilation_config': {logged}}}"
    *words, graphs = logged_words(arguments, Release.parse(version))
    assert words == ["m", "--chat-template", "<s>", "--compilation-config"]
    assert json.loads(graphs) == {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "state",
    [
        {"shedding": True, "log": api("ValueError: too many requests", "ERROR")},
        {"paused": True, "log": "\n".join(traceback("add_lora", "KeyError: 1", "WorkerProc hit an exception."))},
    ],
    ids=["shedding load", "paused"],
)
def test_a_server_that_only_declines_to_work_is_left_running(rig, state):
    run = rig.hurried(rig.model()).ready()
    assert http(rig.port, "/test/set", state)[0] == 200
    time.sleep(6)
    http(rig.port, "/test/set", {"paused": False, "shedding": False})
    assert rig.complete() == 200 and len(rig.launches) == 1 and run.stop() == 0
