"""What `plan` says to type, and what vLLM rejects, with the official vLLM on an emulated GPU."""

import pytest

from .rigs.runnable_models import write_runnable_model
from .test_official_rehearsal import stage as stage

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
QUICK = ["--enforce-eager", "--max-num-seqs", "8", "--max-num-batched-tokens", "512", "--safe-stress-seconds", "2"]
YARN = '{"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32768}'


@pytest.mark.parametrize(
    ("name", "gpu", "flags", "method"),
    [
        ("qwen3-30b-moe", ["A10G", "--vram", "5GiB"], ["--max-model-len", "4K", "-tp", "4"], "mxfp4"),
        ("qwen3-32b", ["L4", "--vram", "7.8GiB"], ["--max-model-len", "48K", "--rope-scaling", YARN], "fp8_per_tensor"),
    ],
)
def test_the_next_command_starts_with_the_weights_that_were_estimated(stage, name, gpu, flags, method):
    model, gpu = write_runnable_model(stage.folder, name, num_hidden_layers=4), ["--gpu", f"1x{gpu[0]}", *gpu[1:]]
    refused = stage.call("plan", model, *flags, *QUICK, *gpu, "--json").json()
    assert refused["verdict"] == "does_not_fit" and method in refused["next"]
    words = ["plan", *refused["next"][1:], *gpu, "--json"]
    estimated, rehearsed = stage.call(*words).json(), stage.safeserve(*words, "--rehearse").json()
    assert rehearsed["rehearsed"] and rehearsed["reason"].startswith("vLLM started") and not rehearsed["changes"]
    assert rehearsed["budget"]["weights_bytes"] == pytest.approx(estimated["budget"]["weights_bytes"], rel=0.02)


def test_a_backend_that_vllm_refuses_is_a_verdict(stage):
    model = write_runnable_model(stage.folder, "qwen3-0.6b", num_hidden_layers=2)
    run = stage.safeserve(
        "plan", model, "--attention-backend=FLASH_ATTN", *QUICK, "--gpu", "T4", "--rehearse", "--json"
    )
    found = run.json()
    assert (run.wait(), found["verdict"], found["command"], found["next"]) == (3, "does_not_fit", None, None)
    assert found["checks"][0]["name"] == "rejected" and "compute capability not supported" in found["reason"]
