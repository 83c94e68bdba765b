"""Expected sizes are worked out from the architectures, not taken from the estimator."""

import json
import os
import pty
import struct
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.budget.cache import layout
from safeserve.budget.cards import find_card
from safeserve.budget.estimate import estimate
from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.cli.main import main
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Release
from safeserve.errors import UsageError

from .rigs.models import SHAPES, write_model

MIB, GIB = 2**20, 2**30
MLA = {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
DELTA_NET = {
    "model_type": "qwen3_next",
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MAMBA = {
    "model_type": "bamba",
    "attn_layer_indices": [9, 18, 27],
    "num_hidden_layers": 30,
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(flags="", shape="qwen3-8b", code=0, text=False, **changes):
        folder = shape if isinstance(shape, os.PathLike) else write_model(tmp_path, shape, **changes)
        words = ["plan", str(folder), "--vllm-version", "0.30.0", "--vram", "80", *flags.split()]
        assert main(words if text else [*words, "--json"]) == code
        output = capsys.readouterr().out
        return output if text else json.loads(output)

    return run


@pytest.mark.parametrize(
    ("flags", "shape", "changes", "request_bytes"),
    [
        ("", "qwen3-8b", {}, 8192 * 36 * 2 * 8 * 128 * 2),
        ("--kv-cache-dtype fp8", "qwen3-8b", {}, 8192 * 36 * 2 * 8 * 128),
        ("-tp 4", "qwen3-8b", {}, 8192 * 36 * 2 * 2 * 128 * 2),
        ("-tp 16", "qwen3-8b", {}, 8192 * 36 * 2 * 1 * 128 * 2),
        ("-pp 2", "qwen3-8b", {}, 8192 * 18 * 2 * 8 * 128 * 2),
        ("-tp 4", "qwen3-8b", MLA, 8192 * 36 * 576 * 2),
        # Half the layers hold the window, two batches in flight and one block more.
        ("--max-num-batched-tokens 512", "gemma2-9b", {}, (8192 + 4096 + 1024 + 16) * 21 * 2 * 8 * 256 * 2),
        # A state is 1,097,728 bytes, so pages grow to 272 tokens; three groups of states hold two pages each.
        ("", "qwen3-8b", DELTA_NET, (31 + 3 * 2) * 9 * 272 * 4096),
        # A state is 2,147,840 bytes, so pages grow to 528 tokens; nine groups of three layers hold one each.
        ("--no-enable-prefix-caching", "qwen3-8b", MAMBA, (16 + 9) * 3 * 528 * 4096),
    ],
)
def test_capacity_is_exact_for_each_kind_of_layer(plan, flags, shape, changes, request_bytes):
    pinned = f"--max-model-len 8192 --kv-cache-memory-bytes {5 * request_bytes} {flags}"
    assert plan(pinned, shape, **changes)["max_concurrency"] == 5


@pytest.mark.parametrize(
    ("flags", "shape", "gib"),
    [
        ("", "qwen3-8b", 8.19e9 * 2 / GIB),
        ("-tp 2", "qwen3-8b", 8.19e9 / GIB),
        ("--cpu-offload-gb 4", "qwen3-8b", 8.19e9 * 2 / GIB - 4),
        ("", "qwen3-8b-awq", 5.68),
        ("", "qwen3-30b-moe", 30.53e9 * 2 / GIB),
        ("-dp 4 -ep", "qwen3-30b-moe", (1.54e9 + 28.99e9 / 4) * 2 / GIB),
        ('--hf-overrides {"num_hidden_layers":18}', "qwen3-8b", (1.245e9 + 6.946e9 / 2) * 2 / GIB),
    ],
)
def test_weights_follow_from_the_config_alone(plan, flags, shape, gib):
    assert plan(flags, shape)["budget"]["weights_bytes"] / GIB == pytest.approx(gib, rel=0.01)


def write_safetensors(path, size):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())


def test_headers_beat_the_index_which_beats_file_sizes(plan, tmp_path):
    folder = write_model(tmp_path, "qwen3-8b")

    def gib():
        return round(plan(shape=folder)["budget"]["weights_bytes"] / GIB, 1)

    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(14 * GIB)
    assert gib() == 14
    index = {"metadata": {"total_size": 16 * GIB}, "weight_map": {"w": "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert gib() == 16
    write_safetensors(folder / "model.safetensors", 17 * GIB)
    write_safetensors(folder / "consolidated.safetensors", 17 * GIB)
    assert gib() == 17


def test_a_draft_model_and_lora_slots_are_counted(plan, tmp_path):
    alone = plan()["budget"]["weights_bytes"]
    drafted = plan(f"--spec-tokens 3 --spec-model {write_model(tmp_path, 'qwen3-0.6b')}")
    assert (drafted["budget"]["weights_bytes"] - alone) / GIB == pytest.approx(1.11, abs=0.02)
    assert drafted["verdict"] == "uncertain"
    slots = plan("--enable-lora --max-loras 4 --max-lora-rank 64")["budget"]["weights_bytes"] - alone
    assert slots == 4 * 64 * 36 * 2 * (2 * 8192 + 2 * 5120 + 3 * 16384)


@pytest.mark.parametrize(
    ("flags", "verdict", "short_of", "code"),
    [
        ("", "fits", None, 0),
        ("--vram 20", "fits_with_changes", "cache", 0),
        ("--vram 24 --max-model-len 37000", "uncertain", None, 0),
        ("--vram 12", "does_not_fit", "weights", 3),
        ("--vram 20 --max-model-len 40960 --safe-lock max-model-len", "does_not_fit", "cache", 3),
        ("--max-model-len 99999", "does_not_fit", None, 3),
        ("-tp 3", "does_not_fit", None, 3),
    ],
)
def test_verdicts(plan, flags, verdict, short_of, code):
    result = plan(flags, code=code)
    assert (result["verdict"], result["short_of"], result["command"] is None) == (verdict, short_of, code == 3)


def test_what_would_fit_depends_on_what_is_short(plan):
    weights = plan("--vram 12", code=3, text=True)
    assert all(words in weights for words in ("3.26 GiB short", "2 such GPUs", "4-bit", "--cpu-offload-gb"))
    assert "fp8" not in weights
    assert "slower below about 7k tokens" in plan("--vram 22", text=True)


@pytest.mark.parametrize(
    ("batched", "seqs", "expected"), [(2496, None, (2496, 256)), (256, 64, (256, 64)), (8192, None, (8192, 1024))]
)
def test_logged_batch_limits_overrule_the_defaults(batched, seqs, expected):
    limits = Setup(Release(), logged_batched_tokens=batched, logged_seqs=seqs).limits(Knobs())
    assert (limits.batched_tokens, limits.seqs) == expected


def test_the_suggested_context_fits(plan):
    longest = plan("--vram 20")["max_model_len_that_fits"]
    assert 1 <= plan(f"--vram 20 --max-model-len {longest}")["max_concurrency"] < 1.01


def test_what_is_not_modelled_is_uncertain(plan):
    assert plan(model_type="novelty")["verdict"] == plan(num_kv_shared_layers=4)["verdict"] == "uncertain"
    unknown = plan(hidden_size=None)
    assert (unknown["verdict"], unknown["budget"]["weights_bytes"], unknown["max_concurrency"]) == (
        "uncertain",
        None,
        None,
    )


@pytest.mark.parametrize(
    ("typed", "name"),
    [("4090", "RTX 4090"), ("NVIDIA GeForce RTX 4090", "RTX 4090"), ("a100", "A100 80GB"),
     ("NVIDIA H100 80GB HBM3", "H100 80GB"),
     ("A100-SXM4-40GB", "A100 40GB"), ("l4", "L4"), ("l40s", "L40S"), ("rtx pro 6000", "RTX PRO 6000 Blackwell")],
)  # fmt: skip
def test_gpu_names_match_loosely(typed, name):
    assert find_card(typed)[0] == name


def test_an_unknown_gpu_lists_the_near_ones():
    with pytest.raises(UsageError, match=r"Near ones: .*RTX 4090"):
        find_card("RTX 4095")


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_terminals_that_want_it(rig, terminal, no_color, coloured):
    reader, writer = pty.openpty() if terminal else os.pipe()
    rig.environ.pop("NO_COLOR", None)
    environ = {"TERM": "xterm"} | ({"NO_COLOR": no_color} if no_color else {})
    assert rig.safeserve("plan", rig.model(), "--gpu", "L40S", stdout=writer, env=environ).wait() == 0
    output = os.read(reader, 9999)
    os.close(reader), os.close(writer)
    assert b"WWWW" in output and (b"\x1b[" in output) == coloured


def test_plan_and_diagnose_need_nothing_that_windows_lacks(rig):
    windows = "import os, signal; del signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD, os.getuid, os.killpg"
    code = f"import sys, platformdirs, psutil; {windows}; from safeserve.cli.main import main; sys.exit(main())"
    for words in (["plan", rig.model(), "--gpu", "L40S", "--vllm-version", "0.35.0"], ["diagnose", rig.vllm]):
        assert rig.spawn(sys.executable, "-c", code, *words).wait() == 0


junk = (
    st.none()
    | st.booleans()
    | st.integers(-2, 10**5)
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(), max_size=2)
)
KEYS = sorted({*SHAPES["qwen3-30b-moe"], *MLA, *DELTA_NET, *MAMBA, "layer_types", "rope_scaling", "vision_config"})


@given(st.sampled_from([{}, MLA, DELTA_NET, MAMBA]), st.dictionaries(st.sampled_from(KEYS), junk, max_size=4))
def test_any_config_gives_ordered_bounds_or_no_shape(kind, changes):
    if shape := read_shape(SHAPES["qwen3-30b-moe"] | kind | changes):
        setup = Setup(Release(), card=Card("GPU", 80 * GIB, 80 * GIB), model=Model(shape))
        budget, blocks = estimate(setup, Knobs()), layout(setup, replace(Knobs(), tensor_parallel=2))
        assert budget.kv_cache_bytes_low <= budget.kv_cache_bytes <= budget.kv_cache_bytes_high
        assert 0 < blocks.request_bytes(100) <= blocks.request_bytes(10000)
