"""What the files beside a config add to it. Safetensors files here hold a header and no data."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.budget.estimate import least_weight_bytes
from safeserve.cli.main import main
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight.machine import Machine
from safeserve.preflight.weight_files import read_checkpoint

from .rigs.oracle.shapes import FP8, SHAPES, write_config

GIB = 2**30
LAYER = "model.layers.0"
PARAMS = {"dim": 2048, "n_layers": 12, "n_heads": 16, "n_kv_heads": 2, "hidden_dim": 6144, "vocab_size": 65536}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(flags="", code=0):
        assert (
            main(["plan", str(tmp_path), "--vllm-version", "0.35.0", "--vram", "2000", *flags.split(), "--json"])
            == code
        )
        return json.loads(capsys.readouterr().out)

    return run


def gib(plan):
    """Without the rotary tables, which are under 0.05 GiB here."""
    return round(plan["budget"]["weights_bytes"] / GIB, 1)


def write_header(path, header):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)


def write_tensors(path, sizes, dtype="BF16"):
    write_header(path, {name: {"dtype": dtype, "data_offsets": [0, size * GIB]} for name, size in sizes.items()})


def index(size):
    return {"model.safetensors.index.json": {"metadata": {"total_size": int(size * GIB)}}}


def test_headers_beat_the_index_which_beats_file_sizes(plan, tmp_path):
    with (write_config(tmp_path, SHAPES["qwen3"]) / "model.safetensors").open("wb") as file:
        file.truncate(GIB)
    assert gib(plan()) == 1
    write_config(tmp_path, SHAPES["qwen3"] | index(2))
    assert gib(plan()) == 2
    write_tensors(tmp_path / "model.safetensors", {"w": 5})
    assert gib(plan()) == 5
    write_tensors(tmp_path / "model.safetensors", {"w": 8}, "F32")
    assert gib(plan()) == 4


@pytest.mark.parametrize(
    ("shape", "name", "flags", "loaded"),
    [
        ("qwen3", "lm_head.weight", "", 8),
        ("qwen2", "lm_head.weight", "", 0),  # tied
        ("qwen3", "lm_head.weight", "--runner pooling", 0),
        ("qwen3", f"{LAYER}.self_attn.q_proj.weight", "-tp 8", 1),
        ("qwen3", f"{LAYER}.self_attn.k_proj.weight", "-tp 8", 2),  # four KV heads
        ("kimi_k2", f"{LAYER}.self_attn.q_a_proj.weight", "-tp 8", 8),
        ("kimi_k2", f"{LAYER}.mlp.gate.weight", "-tp 8", 8),
        ("kimi_k2", f"{LAYER}.mlp.experts.3.up_proj.weight", "-tp 2 -dp 2", 2),
        ("kimi_k2", f"{LAYER}.mlp.shared_experts.up_proj.weight", "-tp 2 -dp 2", 4),
        ("kimi_k2", "model.layers.12.eh_proj.weight", "", 0),
        ("kimi_k2", "model.layers.12.eh_proj.weight", "--spec-method mtp --spec-tokens 1", 8),
        ("kimi_k2", "model.layers.12.embed_tokens.weight", "--spec-method mtp --spec-tokens 1", 0),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight", "", 0),
        ("qwen3_5", "model.visual.blocks.20.attn.qkv.weight", "", 8),
        ("qwen3_5", "model.visual.blocks.20.attn.qkv.weight", "--language-model-only", 0),
    ],
)
def test_a_tensors_name_says_whether_it_is_loaded_and_split(plan, tmp_path, shape, name, flags, loaded):
    write_tensors(write_config(tmp_path, SHAPES[shape]) / "model.safetensors", {name: 8})
    assert gib(plan(flags)) == loaded


def test_a_checkpoint_larger_than_its_config_proves_no_refusal(plan, tmp_path):
    write_config(tmp_path, SHAPES["qwen3"] | {"quantization_config": FP8, "num_nextn_predict_layers": 1} | index(30))

    machine = Machine.take(Command.parse([str(tmp_path)], Release()), VllmSettings(), {}, use_hub=False)
    assert gib(plan()) > 25 and 0 < least_weight_bytes(machine.setup, VllmSettings()) < 1.1 * GIB


def test_mistrals_own_format_is_taken_where_vllm_takes_it(plan, tmp_path):
    write_config(tmp_path, SHAPES["llama"] | {"params.json": PARAMS})
    write_tensors(tmp_path / "model.safetensors", {"w": 3})
    pinned = "--max-model-len 8192 --kv-cache-memory-bytes 6G"
    usual = plan(pinned)
    write_tensors(tmp_path / "consolidated.safetensors", {"w": 5})
    own = plan(pinned)
    assert (gib(usual), gib(own), own["verdict"]) == (3, 5, "fits")
    assert own["max_concurrency"] == 2 * usual["max_concurrency"]  # Its params.json has half the KV heads.
    assert plan(f"{pinned} --config-format hf --load-format hf")["budget"] == usual["budget"]
    assert gib(plan("--vllm-version 0.11.0")) == 3
    (tmp_path / "config.json").unlink()
    assert plan(pinned)["max_concurrency"] == own["max_concurrency"]


def test_a_sentence_transformers_model_has_no_head_and_its_own_length(plan, tmp_path):
    write_config(tmp_path, SHAPES["qwen3"])
    whole = plan()["budget"]["weights_bytes"]
    write_config(tmp_path, SHAPES["qwen3"] | {"modules.json": [], "sentence_bert_config.json": {"max_seq_length": 512}})
    pooled = plan()
    assert whole - pooled["budget"]["weights_bytes"] >= 65536 * 2048 * 2 and pooled["max_model_len_that_fits"] == 512


def test_an_override_outside_the_text_config_proves_no_limit(plan, tmp_path):
    write_config(tmp_path, SHAPES["qwen3_5"])
    longer = '{"max_position_embeddings":131072}'
    assert plan("--max-model-len 128K", code=3)["verdict"] == "does_not_fit"
    assert plan(f"--max-model-len 128K --hf-overrides {longer}")["verdict"] == "uncertain"
    assert plan(f'--max-model-len 128K --hf-overrides {{"text_config":{longer}}}')["verdict"] == "fits"


def test_a_quantization_file_that_cannot_be_read_gives_no_estimate(plan, tmp_path):
    write_config(tmp_path, SHAPES["qwen3"] | {"hf_quant_config.json": "{broken"})
    result = plan("--vram 1")
    assert result["verdict"] == "uncertain" and "hf_quant_config.json" in result["checks"][0]["message"]


KEYS = st.sampled_from(["w", "dtype", "data_offsets", "metadata", "total_size", "weight_map"])
junk = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
tensors = st.fixed_dictionaries({"w": st.fixed_dictionaries({"data_offsets": st.lists(junk, min_size=2, max_size=2)})})


@given(
    header=junk | tensors,
    listed=junk | st.fixed_dictionaries({"metadata": st.fixed_dictionaries({"total_size": junk})}),
)
def test_any_header_and_index_give_a_size_or_none(tmp_path_factory, header, listed):
    folder = write_config(tmp_path_factory.mktemp("junk"), {"model.safetensors.index.json": json.dumps(listed)})
    write_header(folder / "model.safetensors", header)
    total = read_checkpoint(folder, consolidated_first=True).total_bytes
    assert total is None or 0 < total <= 2**60
