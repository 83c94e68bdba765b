"""What the emulator can run: each family of models on each generation of GPUs, and vLLM's optional features.

`scripts/test --families` runs them. The models have the width of public ones, and few layers.
"""

import json

import pytest

from scripts.emulated.loads import photograph

from .rigs.harness import http
from .rigs.official_rig import DUMMY
from .rigs.runnable_models import write_lora_adapter

pytestmark = [pytest.mark.vllm, pytest.mark.families, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30
FEW_LAYERS = {"num_hidden_layers": 4, "layer_types": None}
FAMILIES = {
    "dense": "qwen3-8b",
    "MoE": "qwen3-30b-moe",
    "hybrid": "qwen3.5-4b",
    "MLA": "deepseek-v2-lite",
    "AWQ": "qwen3-8b-awq",
    "FP8": "qwen3-8b-fp8",
    "vision": "qwen2.5-vl-7b",
}
GENERATIONS = {"Ampere": "A100 80GB", "Ada": "RTX 4090", "Hopper": "H100"}
EAGER = "--enforce-eager"


def serve(real, name, *flags):
    """With plain vLLM. A prompt of several steps must get exactly the tokens that it asks for."""
    model = real.model(name, **FEW_LAYERS)
    words = ["serve", model, *DUMMY, "--max-model-len", "16384", "--max-num-batched-tokens", "2048", *flags]
    run = real.until_healthy(real.spawn(real.vllm, *words, *real.address, merged=True))
    assert real.completion(model, [7] * 5000, 8).finish_reason == "length"
    return run


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_serves(real, family, generation):
    real.emulate(GENERATIONS[generation])
    serve(real, FAMILIES[family], EAGER)
    if family == "vision":
        status, answer = http(real.port, *photograph(16384))
        assert status == 200 and json.loads(answer)["usage"]["prompt_tokens"] > 15000, answer


@pytest.mark.parametrize("generation", GENERATIONS)
def test_tensor_parallel_2_takes_from_both_cards(real, generation):
    machine = real.emulate(GENERATIONS[generation], count=2)
    serve(real, "qwen3-0.6b", EAGER, "-tp", "2")
    assert all(machine.add_neighbour(card=card).hold(0) < 4 * GIB for card in (0, 1))


@pytest.mark.parametrize(("card", "flags"), [("RTX 5090", []), ("B200", ["--attention-backend", "TRITON_ATTN"])])
def test_blackwell(real, card, flags):
    real.emulate(card)
    serve(real, "qwen3-8b", EAGER, *flags)


def test_flashinfers_attention_with_an_fp8_cache(real):
    real.emulate()
    assert "FLASHINFER" in serve(real, "qwen3-8b", EAGER, "--kv-cache-dtype", "fp8").err


def test_a_lora_adapter(real):
    real.emulate()
    write_lora_adapter(real.folder / "adapter", 4096)
    serve(real, "qwen3-8b", EAGER, "--enable-lora", "--lora-modules", f"own={real.folder}/adapter")
    assert real.completion("own")


@pytest.mark.parametrize(("name", "method"), [("qwen3-8b", "ngram"), ("qwen3.5-4b", "mtp")])
def test_speculation(real, name, method):
    real.emulate()
    serve(real, name, EAGER, "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 2}))


def test_sleep_frees_the_card_and_a_neighbour_can_prevent_waking(real):
    neighbour = real.emulate().add_neighbour()
    real.environ["VLLM_SERVER_DEV_MODE"] = "1"
    run = serve(real, "qwen3-8b", EAGER, "--enable-sleep-mode")
    assert neighbour.hold(0) < 4 * GIB
    assert http(real.port, "/sleep", {"level": 1})[0] == 200 and neighbour.hold(0) > 20 * GIB
    assert http(real.port, "/wake_up", {"tags": None})[0] == real.complete() == 200
    http(real.port, "/sleep", {"level": 1})
    neighbour.leave_free(8 * GIB)
    assert http(real.port, "/wake_up", {"tags": None})[0] == 500 and "out of memory" in run.err
