"""One judge stands behind every answer of `plan`. Every size is estimated."""

import shlex
from dataclasses import replace

import pytest

from safeserve.budget.policy import Policy
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.planning.judge import Answer, judge
from safeserve.planning.launched import Launched, as_rehearsed
from safeserve.planning.verdict import make_plan
from safeserve.remedies.types import Attempt, Outcome, Remedy

from .rigs.scenes import GIB, scene, short_cache

RELEASE = ["--vllm-version", "0.35.0"]


def plan(rig, shape, *words):
    return rig.call("plan", rig.model(shape), *RELEASE, *words, "--json").json()


def again(rig, command, *words):
    """The plan for a command that a plan has printed."""
    return rig.call("plan", *shlex.split(command)[2:], *RELEASE, *words, "--json").json()


@pytest.mark.parametrize("length", [[], ["--max-model-len", "32K"]], ids=["open", "32K"])
@pytest.mark.parametrize("shape", ["qwen3-8b", "hybrid-9b", "vision-7b"])
def test_one_card_and_the_table_give_the_same_command_and_verdict(rig, shape, length):
    table = plan(rig, shape, *length, "--gpu", "L4", "--gpu", "4090", "--gpu", "L40S")["options"]
    for gpu in ("L4", "RTX 4090", "L40S"):
        alone = plan(rig, shape, *length, "--gpu", gpu)
        rows = [(row["verdict"], row["command"]) for row in table if (row["gpu"], row["count"]) == (gpu, 1)]
        keeps_the_context = alone["max_model_len"] >= (32768 if length else 8192)
        verdict = again(rig, alone["command"], "--gpu", gpu)["verdict"]  # A row's is that of its command.
        assert rows == ([(verdict, alone["command"])] if keeps_the_context else [])


@pytest.mark.parametrize(
    ("shape", "words"),
    [("qwen3-8b", ["--max-model-len", "40960"]), ("qwen3-8b", []), ("hybrid-9b", []), ("qwen3-32b-awq", [])],
)
@pytest.mark.parametrize("gpu", ["L4", "4090"])
def test_a_command_that_is_said_to_fit_with_changes_then_fits_as_given(rig, shape, words, gpu):
    first = plan(rig, shape, *words, "--gpu", gpu)
    second = again(rig, first["command"], "--gpu", gpu)
    assert (
        second["verdict"] == "fits" if first["verdict"] == "fits_with_changes" else second["verdict"] != "does_not_fit"
    )
    assert not second["changes"]


@pytest.mark.parametrize("version", ["0.30.0", "0.35.0"])
@pytest.mark.parametrize("cache_gib", [1, 2.5, 3.5, 4, 4.5])
def test_a_long_shot_at_the_context_does_not_hide_a_shorter_one_that_fits(version, cache_gib):
    _, setup, typed = scene("--max-model-len 40960", version)
    short = replace(typed, max_model_len=2048)
    sizes = {"weights_bytes": 15.26 * GIB, "consumed_bytes": 17.46 * GIB, "kv_cache_bytes": cache_gib * GIB}
    earlier = [Attempt(short, Diagnosis(Stage.NONE, sizes), setup.card, Outcome.CAME_UP)]
    assert judge(setup, short, Policy(), earlier).answer is Answer.YES
    found = make_plan(setup, typed, Policy(), earlier)
    assert found.verdict != "does_not_fit" and (found.changes or found.verdict == "uncertain")


def test_a_fixed_number_of_blocks_must_hold_the_context_and_vllms_own_block(rig):
    words = ["--gpu", "H100", "--max-model-len", "4096", "--block-size", "16", "--num-gpu-blocks-override"]
    short, enough, huge = (plan(rig, "qwen3-8b", *words, blocks) for blocks in (256, 257, 100000))
    assert (short["verdict"], short["max_model_len"]) == ("fits_with_changes", 4080)
    assert (enough["verdict"], huge["verdict"]) == ("fits", "does_not_fit")
    assert "more than the GPU has" in huge["reason"]


def test_a_hybrid_whose_trial_cache_cannot_fit_gets_fewer_sequences(rig):
    # With piecewise graphs vLLM has no check for state blocks, but still gives its trial cache one for each sequence.
    words = ["--gpu", "5090", "--max-model-len", "4096", "--max-num-seqs", "512", "-cc.cudagraph_mode=PIECEWISE"]
    found = plan(rig, "hybrid-9b", *words, "--block-size", "1024", "--vllm-version", "0.30.0")
    assert found["verdict"] == "fits_with_changes" and "tries out its CUDA graphs" in found["reason"]
    assert {change["knob"] for change in found["changes"]} & {"max_num_seqs", "max_capture_size"}


def test_a_pinned_cache_that_leaves_no_room_for_a_step_does_not_fit_as_given(rig):
    found = plan(rig, "qwen3-8b", "--gpu", "4090", "--max-model-len", "8K", "--kv-cache-memory-bytes", "8G")
    assert found["verdict"] != "fits" and "kv_cache_bytes" in [change["knob"] for change in found["changes"]]


def test_a_typed_context_that_would_be_lost_is_kept_by_the_last_command(rig):
    words = ["plan", rig.model("llama-8b"), "--gpu", "2xRTX A4500", "--max-model-len", "120K", *RELEASE]
    *_, what, command = rig.call(*words).out.splitlines()
    assert "all 122,880 tokens" in what and command.endswith("--max-model-len 120K --tensor-parallel-size 2")


def test_a_remedy_that_has_been_applied_is_not_offered(rig):
    found = plan(rig, "qwen3-8b", "--gpu", "L4", "--max-model-len", "40K", "--safe-allow", "kv-fp8")
    assert "--kv-cache-dtype fp8" in found["command"] and found["alternatives"]
    assert not any(
        "KV cache" in way["text"] and way["flags"] == ["--kv-cache-dtype", "fp8"] for way in found["alternatives"]
    )


def test_auto_comes_with_the_length_to_expect(rig):
    found, text = plan(rig, "qwen3-8b", "--gpu", "L4"), rig.call("plan", rig.model(), "--gpu", "L4", *RELEASE).out
    assert "--max-model-len auto" in found["command"] and 16384 < found["max_model_len"] < 32768
    assert f"expect a context of about {found['max_model_len']:,} tokens" in text


@pytest.mark.parametrize(("gpu", "suggests"), [("H100", True), ("MI300X", False)])
def test_an_uncertain_plan_suggests_a_rehearsal_where_there_can_be_one(rig, gpu, suggests):
    text = rig.call("plan", rig.model(model_type="brand_new"), "--gpu", gpu).out
    assert "Uncertain" in text and ("--rehearse" in text) is suggests


def test_servers_that_share_a_card_get_the_cuts_that_one_server_would(rig):
    small = [rig.model("qwen3-0.6b"), "--runner", "pooling", "--max-model-len", "2K"]
    found = plan(rig, "qwen3-8b", "--max-model-len", "8K", "+", *small, *RELEASE, "--gpu", "4090")
    assert found["verdict"] != "does_not_fit" and [one["max_model_len"] for one in found["servers"]] == [8192, 2048]


def test_servers_that_cannot_share_a_card_are_told_what_would_let_them(rig):
    found = plan(rig, "qwen3-8b", "+", rig.model("qwen3-4b"), *RELEASE, "--gpu", "L4")
    ways = [way["text"] for way in found["servers"][0]["alternatives"]]
    assert found["verdict"] == "does_not_fit" and "4-bit" in ways[0] and "another GPU" in ways[-1]


@pytest.mark.slow
def test_layouts_that_nobody_would_build_are_only_in_the_json_unless_the_card_is_named(rig):
    def rows(*gpus):
        text = rig.call("plan", rig.model("qwen3-32b"), *gpus, *RELEASE).out
        return [line for line in text.splitlines() if line.startswith("RTX 3060 Ti ")]

    counts = {(one["gpu"], one["count"]) for one in plan(rig, "qwen3-32b", "--gpu", "any")["options"]}
    assert ("RTX 3060 Ti", 16) in counts and not rows("--gpu", "any") and rows("--gpu", "3060 Ti", "--gpu", "H100")


def test_profile_check_agrees_with_plan_on_a_file_that_has_never_started(rig):
    (path := rig.folder / "own.yaml").write_text(f"model: {rig.model()}\nnum-gpu-blocks-override: 100000\n")
    found = rig.call("profile", "check", path, "--gpu", "H100", *RELEASE, "--json").json()
    assert not found["valid"] and not found["rehearsed"] and "more than the GPU has" in found["problems"][0]


def test_a_layout_has_only_parallel_sizes_that_divide_the_heads(rig):
    model = rig.model("qwen3-32b", num_attention_heads=12, num_key_value_heads=4)
    rows = rig.call("plan", model, *RELEASE, "--gpu", "T4", "--gpu", "3060", "--json").json()["options"]
    assert {row["count"] for row in rows} >= {8} and not any("size 8" in row["command"] for row in rows)


def test_a_shorter_context_alone_is_no_reason_to_list_more_cards(rig):
    rows = plan(rig, "qwen3-8b", "--gpu", "L4", "--gpu", "4090")["options"]
    assert [(row["count"], row["command"].split()[-1]) for row in rows] == [(1, "auto"), (1, "auto")]


def test_a_guess_that_is_far_from_the_whole_context_is_listed_with_a_useful_one(rig):
    model = rig.model("qwen3-8b", model_type="novel", architectures=["NovelForCausalLM"], max_position_embeddings=10**6)
    first = rig.call("plan", model, *RELEASE, "--gpu", "L4", "--gpu", "T4", "--json").json()["options"][0]
    assert (first["count"], first["verdict"]) == (1, "uncertain") and 8192 <= first["max_model_len"] < 40000
    assert "--max-model-len" in first["command"]


def test_a_plan_says_when_it_is_still_a_close_call_after_its_changes_and_only_then(rig):
    close, sure = (plan(rig, "qwen3-8b", "--max-model-len", length, "--gpu", "L4") for length in ("32K", "40K"))
    assert "after the changes" in close["reason"] and "after the changes" not in sure["reason"]
    assert "after the changes" not in plan(rig, "qwen3-8b", "--max-model-len", "32K", "--gpu", "4090")["reason"]


def test_a_typed_context_that_is_cut_in_any_case_does_not_starve_the_other_server(rig):
    def second_servers_command(*typed):
        words = [rig.model(), *typed, *RELEASE, "+", rig.model("qwen3-0.6b"), "--gpu", "4090", "--json"]
        return rig.call("plan", *words).json()["servers"][1]["command"]

    assert second_servers_command("--max-model-len", "40K") == second_servers_command()


def rehearsed(*attempts, least_free_bytes=GIB, **policy):
    """Each attempt is its changes to the typed settings, and its diagnosis. The last one has held the load."""
    _, setup, typed = scene("--gpu-memory-utilization 0.92", "0.30.0")
    starts = [Attempt(replace(typed, **changes), found, setup.card) for changes, found in attempts]
    starts[-1] = replace(starts[-1], outcome=Outcome.HELD_LOAD)
    launched = Launched(starts, Remedy(starts[-1].settings, ""), least_free_bytes)
    return as_rehearsed(replace(setup, is_emulated=True), typed, Policy(**policy), launched)


def held_with(cache_gib):
    return Diagnosis(Stage.NONE, {"weights_bytes": 15.27 * GIB, "available_kv_bytes": cache_gib * GIB})


def test_a_rehearsal_is_sure_only_beyond_the_emulators_error():
    assert rehearsed(({}, held_with(6.2))).verdict == "fits"  # The context needs 5.63 GiB.
    assert rehearsed(({}, held_with(5.8))).verdict == "uncertain"
    assert rehearsed(({}, held_with(6.2)), least_free_bytes=GIB // 5).verdict == "uncertain"


@pytest.mark.parametrize(("cache_gib", "verdict"), [(4, "fits_with_changes"), (5.5, "uncertain")])
def test_a_context_that_a_rehearsal_shortens_allows_for_the_emulators_error(cache_gib, verdict):
    short, longest = Diagnosis(Stage.KV_TOO_SMALL, short_cache(40960, cache_gib)), int(cache_gib * GIB // 147456)
    found = rehearsed(({}, short), ({"max_model_len": longest}, held_with(cache_gib)))
    assert found.verdict == verdict and 2000 < longest - found.settings.max_model_len < 2600  # 300 MiB is 2,133 tokens.


def test_the_allowance_for_the_emulators_error_never_goes_below_the_shortest_context_permitted():
    short, longest = Diagnosis(Stage.KV_TOO_SMALL, short_cache(40960, 4)), 4 * GIB // 147456
    found = rehearsed(({}, short), ({"max_model_len": longest}, held_with(4)), min_len=longest - 1000)
    assert (found.verdict, found.settings.max_model_len) == ("uncertain", longest)
