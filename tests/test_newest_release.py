"""What changed from vLLM 0.35 to 0.36, and what holds on a release that is newer than any known."""

from dataclasses import replace

import pytest

from safeserve.budget.cache import cache_layout
from safeserve.budget.cards import find_card
from safeserve.budget.estimate import margin_bytes, overhead
from safeserve.diagnosis.stages import Stage
from safeserve.engine.fixed_flags import read_fixed_flags

from .rigs.models import SHAPES
from .rigs.runnable_models import CONFIGS
from .rigs.scenes import GIB, IDLE, remedy, scene, short_cache

OLD, NEW = "0.35.0", "0.36.0"


def costs(version, card="RTX 4090", line="", **variables):
    command, setup, settings = scene(line, version, find_card(card).idle())
    return overhead(replace(setup, fixed_flags=read_fixed_flags(command, variables)), settings)


@pytest.mark.parametrize(
    ("version", "variables", "is_counted"),
    [
        (OLD, {}, True),
        (NEW, {}, False),
        (NEW, {"VLLM_USE_AOT_COMPILE": "0"}, True),
        (NEW, {"VLLM_DISABLE_COMPILE_CACHE": "1"}, True),
    ],
)
def test_a_compile_ahead_of_time_takes_nothing_from_the_cache(version, variables, is_counted):
    found = costs(version, **variables)
    assert found.compile > GIB and (found.activation == found.compile) is is_counted


@pytest.mark.parametrize(("version", "changes_nothing"), [(OLD, True), (NEW, False)])
def test_the_same_settings_are_tried_again_only_where_a_warm_compile_leaves_more(version, changes_nothing):
    figures = short_cache(40960, 5.4) | {"compiled": 1}
    found = remedy("--max-model-len 40960 --no-enable-extensible-kv-cache", version, Stage.KV_TOO_SMALL, figures)
    assert (found == {}) is changes_nothing


@pytest.mark.parametrize(("card", "sorts"), [("T4", True), ("W7900", True), ("L4", False), ("MI300X", False)])
def test_old_gpus_sort_their_logits_again(card, sorts):
    assert (costs(NEW, card).sampler > 2 * costs(OLD, card).sampler) is sorts


def test_flashinfers_sampler_is_not_counted_when_it_is_off():
    on, off = (costs(NEW, "H200", VLLM_USE_FLASHINFER_SAMPLER=value).sampler for value in "10")
    assert on - off == pytest.approx(1.25 * GIB, abs=0.25 * GIB)


def test_rocm_keeps_a_smaller_margin():
    assert [margin_bytes(scene("", version, find_card("MI300X").idle())[1]) / GIB for version in (OLD, NEW)] == [3, 2]


def test_a_hybrid_holds_one_more_state_with_decode_context_parallelism():
    def request_bytes(version, line):
        _, setup, settings = scene(f"-tp 8 {line}", version, IDLE, CONFIGS["qwen3.5-9b"])
        return cache_layout(setup, settings).request_bytes(8192)

    assert request_bytes(NEW, "") == request_bytes(OLD, "") and request_bytes(NEW, "-dcp 2") > request_bytes(
        OLD, "-dcp 2"
    )


def test_lora_for_the_towers_turns_lora_on(rig):
    def weights(version, *words):
        plan = rig.call("plan", rig.model(), "--gpu", "H100", "--vllm-version", version, *words, "--json").json()
        return plan["budget"]["weights_bytes"]

    towers = "--enable-tower-connector-lora"
    assert weights(OLD, towers) == weights(NEW) < weights(NEW, towers) == weights(NEW, "--enable-lora")


def test_proportional_rope_does_not_stretch_the_context():
    shape = SHAPES["qwen3-8b"] | {"rope_scaling": {"rope_type": "proportional", "factor": 4}}
    scenes = (scene("", version, shape=shape) for version in (OLD, NEW))
    assert [setup.limits(settings).length for _, setup, settings in scenes] == [4 * 40960, 40960]


@pytest.mark.parametrize(("ending", "item_tokens"), [("items of the maximum feature size.", 4096), ("items.", 5461)])
def test_both_wordings_of_the_encoders_line_bound_an_items_size(diagnose, ending, item_tokens):
    line = f"Encoder cache will be initialized with a budget of 16384 tokens, and profiled with 4 image {ending}"
    log = [f"INFO 01-01 00:00:00 [x.py:1] {text}" for text in ("Forcing --disable_chunked_mm_input for models", line)]
    assert diagnose(log)["figures"]["least_batched_tokens"] == item_tokens


def test_the_batch_limit_is_not_read_from_a_compile_range_that_a_speculator_has_moved(diagnose):
    lines = ["Chunked prefill is enabled with max_num_batched_tokens=2048.", "'compile_ranges_endpoints': [2304]"]
    assert (
        diagnose([f"INFO 01-01 00:00:00 [x.py:1] {text}" for text in lines])["figures"]["max_num_batched_tokens"]
        == 2048
    )


@pytest.mark.parametrize("setting", ["kv-fp8", "more-gpus"])
def test_weights_that_a_daemon_holds_are_not_loaded_a_second_time(setting):
    def changes(line):
        found = remedy(
            f"--max-model-len 40960 {line}", NEW, Stage.KV_TOO_SMALL, short_cache(40960, 3.5), allowed=setting
        )
        return set(found) if isinstance(found, dict) else set()

    moved = {"kv_cache_dtype", "tensor_parallel"}
    assert changes("") & moved and not changes("--load-format ipc_cache") & moved


@pytest.mark.parametrize("version", [NEW, "0.36.1", "0.99.0"])
def test_a_misspelt_profile_fails_its_check_on_every_newer_release(rig, version):
    (rig.folder / "p.yaml").write_text(f"model: {rig.model()}\nmax-model-lenn: 4096\n")
    check = rig.call("profile", "check", "p.yaml", "--gpu", "H100", "--vllm-version", version)
    assert check.code == 3 and "did you mean `max-model-len`" in check.out + check.err


def test_a_flag_that_resembles_none_may_be_a_newer_releases_own(rig):
    (rig.folder / "p.yaml").write_text(f"model: {rig.model()}\nfrobnicate: 3\n")
    check = rig.call("profile", "check", "p.yaml", "--gpu", "H100", "--vllm-version", "0.99.0")
    assert check.code == 0 and "not known to this safeserve" in check.out + check.err
