"""`plan --measure`, and earlier starts that correct the estimate. Every size is simulated."""

import pytest

from .rigs.nvml import StubGpu

GIB = 2**30


def measure(rig, *words):
    return rig.safeserve("plan", rig.model(), *words, "--measure", "--json").json()


@pytest.mark.slow
@pytest.mark.parametrize("nvml", [True, False])
def test_the_next_real_start_fits_at_once_and_never_has_dummy_weights(rig, nvml):
    rig.world(non_torch_gib=2)
    if nvml:
        rig.gpus(StubGpu(24))
    words = ["--max-model-len", "40960", *rig.address]
    plan = measure(rig, *words)
    trials = len(rig.launches)
    assert plan["measured"] and plan["verdict"] == "fits_with_changes" and trials > 1
    assert all(rig.flag("--load-format", at) == "dummy" for at in range(trials)) and not rig.survivors
    assert rig.flag("--host") == "127.0.0.1" and rig.flag("--port") != str(rig.port)
    assert plan["budget"]["kv_cache_bytes"] < 5.5 * GIB
    run = rig.serve(rig.model(), *words[:2]).ready()
    assert len(rig.launches) == trials + 1 and rig.flag("--load-format") is None
    written = [plan["command"], run.said, *(path.read_text() for path in rig.store.rglob("*.yaml"))]
    assert len(written) > 2 and not any("load-format" in text or "skip-tokenizer" in text for text in written)


def test_a_model_that_cannot_fit_is_a_verdict_and_another_failure_is_an_error(rig):
    rig.world(gib=12)
    assert measure(rig)["verdict"] == "does_not_fit" and len(rig.launches) == 1
    rig.world(behaviour={"fails_with": ["ValueError: unknown architecture"]})
    run = rig.safeserve("plan", rig.model(), "--measure")
    assert run.wait() == 1 and "unknown architecture" in run.said and not run.out


def test_measuring_is_for_this_machine(rig):
    run = rig.safeserve("plan", rig.model(), "--measure", "--gpu", "H100")
    assert run.wait() == 2 and "--gpu" in run.err and not rig.launches


@pytest.mark.slow
def test_an_earlier_start_corrects_the_plan_of_another_command(rig):
    rig.world(non_torch_gib=2.2)
    rig.gpus(StubGpu(24))
    words = [rig.model(), "--max-model-len", "40960"]
    before = rig.safeserve("plan", *words, "--json").json()
    rig.serve(rig.model(), "--max-model-len", "2048").ready().stop()
    after = rig.safeserve("plan", *words, "--json").json()
    assert (before["measured"], after["measured"], bool(after["changes"])) == (False, True, True)
    assert before["budget"]["kv_cache_bytes"] - after["budget"]["kv_cache_bytes"] > GIB / 2

    (saved,) = (rig.store / "measurements").iterdir()
    saved.write_text(saved.read_text()[:200])
    damaged = rig.safeserve("plan", *words, "--json")
    assert not damaged.json()["measured"] and saved.name in damaged.err


def test_a_neighbour_of_an_earlier_start_changes_nothing_once_it_has_gone(rig):
    rig.world(neighbour_gib=5)
    rig.gpus(StubGpu(24, used_gib=5))
    rig.serve(rig.model(), "--max-model-len", "2048").ready().stop()
    rig.world()
    rig.gpus(StubGpu(24))
    rig.serve(rig.model(), "--max-model-len", "32768").ready()
    assert rig.launches[-1]["argv"][2:] == ["--max-model-len", "32768", *rig.address] and len(rig.launches) == 2
