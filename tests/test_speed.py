"""The estimate of speed, the table of GPUs, and the search for the most users within a goal."""

import shlex
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.budget.cards import CATALOGUE, find_card
from safeserve.budget.peaks import peaks_of
from safeserve.budget.policy import Policy
from safeserve.budget.step_time import FITTED_STEP
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.remedies.types import Attempt
from safeserve.speed.limits import limit_of
from safeserve.speed.sizing import one_server_for_the_goals
from safeserve.speed.timing import Curve, Lengths, Timing
from scripts.speed.estimate import measured_rows

from .rigs.nvml import StubGpu
from .rigs.scenes import scene

LOAD = ["--safe-concurrency", "64", "--safe-typical-len", "4500", "--safe-output-len", "500"]
GOALS = [*LOAD, "--safe-ttft", "4s", "--safe-tpot", "50ms"]


def plan(rig, *words, shape="qwen3-8b"):
    return rig.call("plan", rig.model(shape), "--vllm-version", "0.36.0", *words, "--json").json()


def test_every_gpu_of_the_catalogue_has_its_peaks():
    assert [card.name for card in CATALOGUE if not peaks_of(card.name)] == []
    assert [peaks_of(name).is_linked for name in ("H200", "H200 NVL", "H100 PCIe", "L4")] == [True, False, False, False]


def test_the_shipped_terms_still_fit_the_public_measurements():
    pairs = [(row, row.estimate(FITTED_STEP)) for row in measured_rows()]
    for is_dense, share in ((True, 0.9), (False, 0.7)):
        near = [abs(found.tpot_ms / row.tpot_ms - 1) <= 0.25 for row, found in pairs if row.is_dense is is_dense]
        assert sum(near) >= share * len(near) > 200
    assert all(found.prompt_ms < row.ttft_ms for row, found in pairs)


def test_the_range_holds_what_a_real_h200_did(rig):
    """Qwen3-8B took 5.2 ms for a token, and 105 ms for a prompt of 4,096. Neither figure is in the fit."""
    speed = plan(rig, "--gpu", "H200", "--safe-typical-len", "4224", "--safe-output-len", "128")["speed"]
    assert speed["tpot_ms_low"] < 5.2 < speed["tpot_ms_high"] and 50 < speed["prompt_ms"] < 105


def test_more_users_are_slower_each_and_faster_together(rig):
    few, many = (plan(rig, "--gpu", "H100", *LOAD, "--safe-concurrency", users)["speed"] for users in (2, 64))
    assert few["tpot_ms"] < many["tpot_ms"] and few["output_tokens_per_second"] < many["output_tokens_per_second"]
    quantized = plan(rig, "--gpu", "H100", *LOAD, "--quantization", "fp8_per_tensor")["speed"]
    assert quantized["tpot_ms"] < many["tpot_ms"] and quantized["prompt_ms"] < many["prompt_ms"]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--enforce-eager"], "CUDA graphs"),
        (["-cc", '{"cudagraph_mode": "PIECEWISE"}'], "CUDA graphs"),
        (["--cpu-offload-gb", "4"], "offloaded"),
        (["--runner", "pooling"], "no tokens"),
        (["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}'], "drafted"),
        (["--gpu", "Unheard-of", "--vram", "80GiB"], "bandwidth is not known"),
    ],
)
def test_no_speed_is_given_where_the_gpu_does_not_decide_it(rig, words, why):
    words = words if "--gpu" in words else [*words, "--gpu", "H100"]
    assert plan(rig, *words)["speed"] is None and why in rig.call("plan", rig.model(), *words).out


def test_a_plan_says_how_many_replicas_a_goal_takes_and_strict_then_fails(rig):
    found = plan(rig, "--gpu", "H100", *GOALS)
    assert found["verdict"] == "fits" and found["replicas"] == -(-64 // found["concurrency_within_goals"]) > 1
    assert rig.call("plan", rig.model(), "--gpu", "H100", *GOALS, "--strict").code == 3
    assert rig.call("plan", rig.model(), "--gpu", "H100", *GOALS, "--safe-concurrency", "8", "--strict").code == 0
    assert "even one user misses" in rig.call("plan", rig.model(), "--gpu", "L4", "--safe-tpot", "10ms").out
    assert rig.call("plan", rig.model(), "--gpu", "H100", *GOALS).out.startswith("Too slow for the goal")
    assert "replicas. The command for that: vllm" in rig.call("plan", rig.model(), "--gpu", "4090", *GOALS).out


@pytest.mark.parametrize(
    ("gpu", "shape", "verdict"), [("4xH100", "qwen3-8b", "fits"), ("8xH100", "qwen3-32b", "does_not_fit")]
)
def test_a_command_that_is_too_slow_ends_with_one_for_the_spare_gpus_that_is_not(rig, gpu, shape, verdict):
    found, out = (
        plan(rig, "--gpu", gpu, *GOALS, shape=shape),
        rig.call("plan", rig.model(shape), "--gpu", gpu, *GOALS).out,
    )
    assert found["verdict"] == verdict and f"use 1 of the {gpu[0]} GPUs" in out
    assert shlex.split(out.splitlines()[-1]) == found["next"]
    assert rig.call("plan", *found["next"][1:], "--gpu", gpu, "--strict").code == 0


@pytest.mark.parametrize(("busy", "ranks"), [(0, "4"), (2, None)])
def test_a_gpu_that_another_process_fills_is_not_spare(rig, busy, ranks):
    h100 = partial(StubGpu, 80, name="NVIDIA H100 80GB HBM3")
    rig.gpus(*[h100()] * (4 - busy), *[h100(70)] * busy)
    words = [rig.model(), "--vllm-version", "0.36.0", *GOALS, "--safe-concurrency", "80", "--safe-ttft", "3s"]
    found = rig.safeserve("plan", *words, "--json").json()
    assert found["verdict"] == "fits" and found["replicas"] > 1
    assert (found["next"] and found["next"][found["next"].index("--tensor-parallel-size") + 1]) == ranks


def test_spare_gpus_for_the_goals_go_before_the_fewest_that_memory_takes(rig):
    found = plan(rig, "--gpu", "8xH100", *GOALS, "--safe-concurrency", "100")
    assert found["verdict"] == "does_not_fit" and found["next"][2:4] == ["--tensor-parallel-size", "4"]
    assert ["--tensor-parallel-size", "2"] in [one["flags"] for one in found["alternatives"]]


def test_the_command_for_spare_gpus_is_never_the_one_that_may_just_have_failed():
    _, setup, typed = scene("--max-model-len 4K", "0.36.0")
    setup = replace(setup, card=replace(find_card("H100").idle(), count=4))
    assert one_server_for_the_goals(setup, typed, Policy(ttft_ms=60_000)).count == 2


def test_no_gpus_are_proposed_for_a_goal_that_are_not_at_hand(rig):
    assert plan(rig, "--gpu", "H100", *GOALS)["next"] is plan(rig, "--gpu", "1xH100", *GOALS)["next"] is None


def test_each_offer_says_what_it_holds_within_the_goals_and_one_that_holds_all_comes_first(rig):
    found = plan(rig, "--gpu", "4090", *GOALS)
    assert found["alternatives"] and all("TPOT 50 ms" in one["text"] for one in found["alternatives"])
    for gpu, tpot in (("4xL40S", "110ms"), ("L40S", "80ms")):  # For the second, memory alone picks a slower command.
        words = ["--gpu", gpu, *LOAD, "--safe-ttft", "60s", "--safe-tpot", tpot]
        assert rig.call("plan", *plan(rig, *words)["next"][1:], "--gpu", gpu, "--strict").code == 0


def test_a_model_that_cannot_be_read_is_not_said_to_miss_the_goals(rig):
    result = rig.call("plan", "org/unknown", "--gpu", "any", *GOALS)
    assert result.code == 0 and "too little is known of the model" in result.out
    assert "--rehearse" not in rig.call("plan", "org/unknown", "--gpu", "H100").out


def test_a_gpu_that_cannot_run_the_command_is_dropped_with_the_reason(rig):
    out = rig.call("plan", rig.model(), "--gpu", "T4", "--gpu", "H100", "--dtype", "bfloat16").out
    assert "The T4 cannot run it: --dtype bfloat16 needs compute capability 8.0" in out


def test_no_cost_is_given_for_an_unknown_number_of_replicas(rig):
    for words in (["--price", "H100=2", "--enforce-eager"], ["--price", "GB10=2"]):
        (option,) = plan(rig, *GOALS, *words)["options"]
        assert option["replicas"] is option["cost_per_hour"] is None


def test_the_table_drops_gpus_that_surely_miss_and_shares_the_load(rig):
    words = ["--gpu", "1xL4", "--gpu", "H100", "--gpu", "L40S", *GOALS]
    options = plan(rig, *words)["options"]
    assert [one["gpu"] for one in options] == ["H100 80GB", "L40S"]
    assert all(one["replicas"] * one["concurrency_within_goals"] >= 64 for one in options)
    assert all(one["speed"]["tpot_ms"] <= 50 and one["cost_per_hour"] is None for one in options)
    assert "may meet the goal for: L4" in rig.call("plan", rig.model(), *words).out


def test_prices_sort_the_table_and_name_its_gpus(rig):
    for prices, first in ((("H100=2", "l40s=1.9"), "H100 80GB"), (("H100=20", "l40s=.5"), "L40S")):
        options = plan(rig, *GOALS, *(f"--price={one}" for one in prices))["options"]
        assert options[0]["gpu"] == first and options[0]["cost_per_hour"] < options[1]["cost_per_hour"]
    assert options[0]["cost_per_hour"] == 0.5 * options[0]["count"] * options[0]["replicas"]


def test_the_table_shows_the_gpus_that_clouds_rent_out(rig):
    table = rig.call("plan", rig.model("qwen3-0.6b"), "--gpu", "any").out
    assert all(f"\n{name} " in table for name in ("L4", "A100 80GB", "H100 80GB", "B200", "MI300X"))


@pytest.mark.parametrize("price", ["H100", "H100=", "H100=-1", "H100=nan", "H100=$2", "H9000=2", "=2"])
def test_a_price_that_cannot_be_read_is_refused(rig, price):
    assert rig.call("plan", rig.model(), "--gpu", "H100", "--price", price).code == 2


@given(st.integers(1, 2000), st.floats(0, 1.2), st.floats(0.0005, 0.2), st.floats(0.0005, 0.5), st.integers(1, 3000))
def test_a_few_loads_find_the_most_users_within_the_goals(wanted, alone, more_tpot, more_ttft, seqs):
    def timed(users):
        waits = 100 if users > seqs else 0
        return Timing(users, [more_ttft * users + waits], [alone + more_tpot * min(users, seqs)], 1)

    policy = Policy(ttft_ms=1, tpot_ms=1)
    timings = [timed(wanted)]
    while users := (curve := Curve(policy, Lengths(1, 2), wanted, seqs, tuple(timings))).next_users(wanted):
        assert 0 < users < wanted and not curve.at(users) and len(timings) < 7
        timings.append(timed(users))
    most = sum(timed(users).meets(policy) for users in range(1, wanted + 1))
    assert 0.95 * most - 1 <= curve.users_within_goals <= most


def searched(first, most, tpot_ms):
    """The users that seven loads find within a TPOT of 80 ms."""
    curve, users = Curve(Policy(tpot_ms=80), Lengths(640, 6), most, most), first
    while users and len(curve.timings) < 7:
        curve = replace(curve, timings=(*curve.timings, Timing(users, [1], [tpot_ms(users)], 1)))
        users = curve.next_users(most)
    return curve.users_within_goals


@pytest.mark.parametrize("wanted", [16, 300, 5000])
def test_a_latency_that_stays_just_above_its_goal_does_not_hide_the_few_users_within_it(wanted):
    """As on a CPU with small steps: from a few users on, every step was full, and TPOT the same."""
    assert searched(wanted, wanted, lambda users: min(24 * users, 84)) in (2, 3)


def test_a_latency_that_stays_just_below_its_goal_does_not_hide_the_room_to_spare():
    assert searched(40, 80, lambda users: 75) >= 70


def test_goals_that_cannot_be_checked_or_met_never_pass(rig):
    eager = [*GOALS, "--enforce-eager", "--gpu", "H100"]
    assert [one["replicas"] for one in plan(rig, *eager, "--gpu", "L40S")["options"]] == [None, None]
    for words in (eager, [*eager, "--gpu", "L40S"]):
        result = rig.call("plan", rig.model(), *words, "--strict")
        assert result.code == 3 and "CUDA graphs" in result.out
    result = rig.call("plan", rig.model(), "--gpu", "H100", "--gpu", "L4", "--safe-tpot", "0.1ms")
    assert result.code == 3 and "Fits" not in result.out and "vllm serve" not in result.out


def test_tiny_steps_are_raised_even_where_the_gaps_between_tokens_are_short():
    """As timed on the emulator: a step with prompts took 18 ms whatever its size, and one without 1.5."""
    _, setup, typed = scene("--max-model-len 8K --max-num-seqs 4 --max-num-batched-tokens 256", "0.36.0")
    timings = tuple(Timing(users, [ttft], [25], 50, step_ms=1.5) for users, ttft in ((16, 4900), (4, 1180), (3, 853)))
    curve = Curve(Policy(concurrency=16, typical_len=4096, ttft_ms=1000), Lengths(4080, 16), 110, 4, timings)
    larger = limit_of(setup, Attempt(typed, Diagnosis(Stage.NONE)), curve).settings
    assert larger.max_num_batched_tokens >= 2048 and larger.max_num_seqs >= 16


@pytest.mark.parametrize(("failed", "held"), [(0, 18), (1, 1)])
def test_one_slow_request_in_a_small_load_does_not_void_the_proof_but_a_failed_one_does(failed, held):
    """As timed on a CPU, where 7 users were timed briefly, only to draw the curve."""
    loads = ((15, 2340, 70), (17, 2690, 68), (18, 2730, 67), (19, 3010, 78), (1, 157, 16), (7, 1100, 89))
    timings = tuple(Timing(users, [ttft], [tpot], 36, failed=failed * (users == 7)) for users, ttft, tpot in loads)
    assert Curve(Policy(ttft_ms=3000, tpot_ms=80), Lengths(640, 6), 100, 64, timings).users_within_goals == held
