"""Expected sizes are worked out from the architectures, not taken from the estimator."""

import json
import os
import pty
import sys

import pytest

from safeserve.budget.cache import most_seqs
from safeserve.budget.cards import CATALOGUE, find_card
from safeserve.budget.estimate import estimate
from safeserve.budget.setup import Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.cli.main import main
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import UsageError

from .rigs.models import SHAPES, write_model
from .rigs.oracle.cases import frozen
from .rigs.oracle.shapes import SHAPES as FAMILY_SHAPES
from .rigs.scenes import scene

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


def test_a_draft_model_and_lora_slots_are_counted(plan, tmp_path):
    alone = plan()["budget"]["weights_bytes"]
    drafted = plan(f"--spec-tokens 3 --spec-model {write_model(tmp_path, 'qwen3-0.6b')}")
    assert (drafted["budget"]["weights_bytes"] - alone) / GIB == pytest.approx(1.11, abs=0.02)
    assert drafted["verdict"] == "uncertain"
    assert (
        plan('--speculative-config {"method":"ngram"}', num_nextn_predict_layers=1)["budget"]["weights_bytes"] == alone
    )
    slots = plan("--enable-lora --max-loras 4 --max-lora-rank 64")["budget"]["weights_bytes"] - alone
    assert slots == 4 * 64 * 36 * 2 * (2 * 8192 + 2 * 5120 + 3 * 16384)


@pytest.mark.parametrize(
    ("flags", "verdict", "short_of", "code"),
    [
        ("", "fits", None, 0),
        ("--vram 20", "fits_with_changes", "cache", 0),
        ("--vram 24 --max-model-len 28000", "uncertain", None, 0),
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
    assert "3.27 GiB short" in weights and "--quantization" in weights.splitlines()[-1]
    assert "--tensor-parallel-size" not in weights and "--cpu-offload-gb" not in weights
    assert "may lose accuracy" in plan("--vram 22", text=True)


@pytest.mark.parametrize(
    ("batched", "seqs", "expected"), [(2496, None, (2496, 256)), (256, 64, (256, 64)), (8192, None, (8192, 1024))]
)
def test_logged_batch_limits_overrule_the_defaults(batched, seqs, expected):
    limits = Setup(Release(), logged_batched_tokens=batched, logged_seqs=seqs).limits(VllmSettings())
    assert (limits.batched_tokens, limits.seqs) == expected


def test_the_suggested_context_fits(plan):
    longest = plan("--vram 20")["max_model_len_that_fits"]
    assert 1 <= plan(f"--vram 20 --max-model-len {longest}")["max_concurrency"] < 1.01


def test_what_is_not_modelled_is_uncertain(plan):
    for changes in (
        {"model_type": "novelty"},
        {"architectures": ["NoveltyForCausalLM"]},
        {"layer_types": ["novelty"] * 36},
    ):
        assert "novelty" in plan(**changes)["reason"].lower()
    for key in (
        "num_kv_shared_layers",
        "kv_lora_rank",
        "attention_chunk_size",
        "cache_compression",
        "use_sliding_window",
    ):
        result = plan(**{key: 4})
        assert result["verdict"] == "uncertain" and key in result["reason"]
    assert (
        plan(attention_dropout=0.1, unsloth_version="1", num_kv_shared_layers=0, hidden_act="SILU")["verdict"] == "fits"
    )
    for key in ("vocab_size", "intermediate_size", "num_key_value_heads"):
        assert f"a config without {key}" in plan(**{key: None})["reason"]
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
     ("A100-SXM4-40GB", "A100 40GB"), ("l4", "L4"), ("DGX Spark", "GB10"),
     ("NVIDIA GH200 480GB", "GH200 96GB"), ("3090ti", "RTX 3090 Ti"),
     ("RTX 5060 Ti", "RTX 5060 Ti 16GB"), ("5060 ti 8g", "RTX 5060 Ti 8GB"), ("RTX 4090 24GB", "RTX 4090"),
     ("Radeon RX 7900 XTX", "RX 7900 XTX"), ("AMD Instinct MI300X", "MI300X"), ("A10G", "A10G"), ("a10", "A10"),
     ("Tesla V100-SXM2-16GB", "V100 16GB"), ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Blackwell"),
     ("l40s", "L40S"), ("rtx pro 6000", "RTX PRO 6000 Blackwell")],
)  # fmt: skip
def test_gpu_names_match_loosely(typed, name):
    assert find_card(typed)[0] == name


def test_every_card_is_found_by_its_own_name():
    assert [find_card(known.name) for known in CATALOGUE] == list(CATALOGUE)


def test_bfloat16_needs_a_card_that_has_it(plan):
    assert "compute capability 8.0, and the T4 has 7.5" in plan("--gpu T4 --dtype bfloat16", code=3)["reason"]
    assert plan("--gpu T4")["verdict"] == plan("--gpu L4 --dtype bfloat16")["verdict"] == "fits"


def test_rocm_leaves_a_larger_margin(plan):
    nvidia, amd = (plan(f"--vllm-version 0.35.0 --vram 48 --gpu {name}")["budget"] for name in ("L40S", "W7900"))
    assert nvidia["kv_cache_bytes"] - amd["kv_cache_bytes"] == 2 * GIB


@pytest.mark.parametrize(
    ("shape", "version", "settings", "checked"),
    [
        ("qwen3_5", "0.35.0", VllmSettings(), True),
        ("qwen3_5", "0.35.0", VllmSettings(graph_mode="FULL_DECODE_ONLY"), True),
        ("qwen3_5", "0.35.0", VllmSettings(graph_mode="PIECEWISE"), False),
        ("qwen3_5", "0.35.0", VllmSettings(eager=True), False),
        ("qwen3_5", "0.19.0", VllmSettings(), False),
        ("qwen3", "0.35.0", VllmSettings(), False),
    ],
)
def test_full_graphs_limit_a_hybrid_to_a_sequence_for_each_block(shape, version, settings, checked):
    setup = Setup(Release.parse(version), model=Model(read_shape(FAMILY_SHAPES[shape])))
    assert most_seqs(setup, settings, 64 * GIB) == (frozen()["answers"][shape]["blocks"] if checked else None)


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


@pytest.mark.parametrize(
    ("version", "card", "is_kept"), [("0.36.0", "H100", False), ("0.34.0", "H100", True), ("0.36.0", "A100 80GB", True)]
)
def test_the_experts_workspace_stays_allocated_unless_flashinfer_runs_them(version, card, is_kept):
    dense, experts = (
        scene("", version, find_card(card).idle(), SHAPES[name])[1:] for name in ("qwen3-8b", "qwen3-30b-moe")
    )
    assert (estimate(*experts).non_torch_bytes > estimate(*dense).non_torch_bytes) is is_kept
