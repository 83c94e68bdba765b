from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from safeserve.budget.cache import cache_layout
from safeserve.budget.estimate import estimate
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, Stage
from safeserve.engine.vllm_settings import AUTO, FLAGS, VllmSettings, flag_changes, read_settings
from safeserve.planning.acceptance import shortfall_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.cures import CURES
from safeserve.remedies.learn import learn
from safeserve.remedies.prediction import predict
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.setting_table import PERMISSIONS, ROWS, SEARCHED
from safeserve.remedies.types import Attempt, NoRemedy, Outcome
from safeserve.safe_options import read_safe_options

from .rigs.models import SHAPES
from .rigs.runnable_models import CONFIGS
from .rigs.scenes import CAPTURE, GIB, IDLE, MIB, OOM, remedy, scene, short_cache
from .rigs.standin.in_process import in_process
from .rigs.standin.ledger import Flags, World
from .rigs.standin.situations import Situation, situation


def test_every_setting_has_a_row_or_a_cure():
    assert {setting.name for setting in SEARCHED} | {cure.setting for cure in CURES} == ROWS.keys() == FLAGS.keys()


@pytest.mark.parametrize("version", ["0.8.5", "0.11.0", "0.30.0", "0.35.0"])
@pytest.mark.parametrize("line", ["", "-tp 2 --enforce-eager", "--kv-cache-memory-bytes 3G"])
def test_before_any_launch_the_search_expects_the_cache_that_plan_shows(version, line):
    _, setup, asked = scene(line, version)
    calibrated = learn(setup, [Attempt(asked, Diagnosis(Stage.NONE), IDLE, Outcome.PREDICTED)])
    assert predict(calibrated, asked).cache_bytes == pytest.approx(estimate(setup, asked).kv_cache_bytes, abs=64 * MIB)


def test_lower_utilization_is_used_for_a_capture_oom_only_where_it_can_help():
    line, limits = (
        "--max-model-len 4096 --gpu-memory-utilization 0.97",
        "compilation-config max-num-seqs max-num-batched-tokens",
    )
    assert "utilization" in remedy(line, "0.30.0", Stage.GRAPH_CAPTURE, CAPTURE, locked="compilation-config")
    for version, part in (("0.35.0", ""), ("0.30.0", "trial")):
        assert remedy(line, version, Stage.GRAPH_CAPTURE, CAPTURE, part).keys() & {"max_capture_size", "max_num_seqs"}
        assert "eager" in remedy(line, version, Stage.GRAPH_CAPTURE, CAPTURE, part, locked=limits)


def test_the_log_overrules_the_sizing_mode_of_the_release():
    figures = CAPTURE | {"not_extensible": 1}
    assert "utilization" in remedy(
        "--max-model-len 4096 --gpu-memory-utilization 0.97",
        "0.35.0",
        Stage.GRAPH_CAPTURE,
        figures,
        locked="compilation-config",
    )


def test_freeing_memory_refits_the_context_in_the_same_launch():
    figures = {"free_bytes": 19.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 21.6 * GIB}
    changes = remedy("", "0.15.1", Stage.FREE_MEMORY, figures, card=None)
    assert 0.75 < float(changes["utilization"]) < 19.6 / 24 and 2048 <= int(changes["max_model_len"]) < 40960


def test_an_untyped_context_goes_first_and_a_typed_one_last():
    figures = short_cache(40960, 5.3)
    assert remedy("", "0.30.0", Stage.KV_TOO_SMALL, figures, card=None)["max_model_len"] == "auto"
    assert "max_model_len" not in remedy("--max-model-len 40960", "0.30.0", Stage.KV_TOO_SMALL, figures)


def test_utilization_rises_only_on_a_dedicated_card_and_never_past_a_typed_value():
    def utilization(line, card, **policy):
        figures = short_cache(40960, 5.1)
        return remedy(f"--max-model-len 40960 {line}", "0.30.0", Stage.KV_TOO_SMALL, figures, "", card, **policy).get(
            "utilization"
        )

    assert utilization("", IDLE) == "0.95"
    assert utilization("", replace(IDLE, dedicated=False)) is None
    assert utilization("", None) is None
    assert utilization("--gpu-memory-utilization 0.92", IDLE) is None
    assert utilization("--gpu-memory-utilization 0.92", IDLE, allowed="more-memory") == "0.95"


def test_without_nvml_a_typed_context_gets_other_savings_before_it_shrinks():
    changes = remedy("--max-model-len 40960", "0.35.0", Stage.KV_TOO_SMALL, short_cache(40960, 6.9), card=None)
    assert changes and "max_model_len" not in changes


def test_auto_that_overshoots_a_typed_context_goes_back_to_it():
    _, setup, asked = scene("--max-model-len 8192", "0.30.0")
    settings = replace(asked, max_model_len=AUTO, max_num_seqs=128)
    found = shortfall_in_log(
        scene("", "0.35.0")[1],
        Policy(),
        asked,
        settings,
        Diagnosis(Stage.NONE, {"final_len": 9000, "max_concurrency": 1}),
    )
    assert choose(setup, asked, Policy(), [Attempt(settings, found)]).settings.max_model_len == 8192


@pytest.mark.parametrize("typed", [False, True])
def test_a_floor_binds_the_users_own_auto_only_if_typed_even_at_its_default(typed):
    asked, seen = VllmSettings(max_model_len=AUTO), Diagnosis(Stage.NONE, {"final_len": 1500})
    policy = read_safe_options(["--safe-min-len", "2048"] * typed)[0].policy
    assert bool(shortfall_in_log(scene("", "0.35.0")[1], policy, asked, asked, seen)) == typed


@pytest.mark.parametrize(("allowed", "setting"), [("more-gpus", "tensor_parallel"), ("cpu-offload", "cpu_offload_gb")])
def test_weights_that_a_neighbour_crowds_out_get_the_allowed_remedy(allowed, setting):
    card = replace(IDLE, free_bytes=14 * GIB, dedicated=False)
    figures = {"free_bytes": 13.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 22 * GIB}
    changes = remedy("", "0.30.0", Stage.FREE_MEMORY, figures, card=card, allowed=allowed)
    assert setting in changes and float(changes["utilization"]) < 13.6 / 24


def test_no_cache_at_all_is_never_answered_with_a_shorter_context_alone():
    _, setup, asked = scene("--max-model-len 16384 --gpu-memory-utilization 0.68", "0.21.0", None)
    settings, history = asked, []
    figures = {"available_kv_bytes": -0.2 * GIB, "weights_bytes": 15.27 * GIB}
    while len(history) < 8:
        history.append(Attempt(settings, Diagnosis(Stage.KV_NONE, figures)))
        if isinstance(outcome := choose(setup, asked, Policy(), history), NoRemedy):
            break
        assert settings.differences(outcome.settings) != ["max_model_len"]
        settings = outcome.settings
    assert len(history) > 1


def test_batch_limits_that_save_nothing_soon_give_way_to_eager_mode():
    _, setup, asked = scene("", "0.11.0", None)
    cut = replace(asked, max_model_len=2048, max_num_seqs=32, max_num_batched_tokens=512)
    history = [
        Attempt(settings, Diagnosis(Stage.KV_TOO_SMALL, short_cache(length, 0.05)))
        for settings, length in ((asked, 40960), (cut, 2048))
    ]
    history.append(replace(history[1], settings=choose(setup, asked, Policy(), history).settings))
    assert history[2].settings.eager or choose(setup, asked, Policy(), history).settings.eager


def test_a_desktop_is_left_a_gib():
    def left_gib(desktop):
        card = replace(IDLE, free_bytes=21 * GIB, dedicated=False, desktop=desktop)
        figures = {"free_bytes": 20.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 22 * GIB}
        return 20.6 - 24 * float(remedy("", "0.30.0", Stage.FREE_MEMORY, figures, card=card)["utilization"])

    assert 0 < left_gib(False) < 0.75 and 1 <= left_gib(True) < 1.3


def test_changes_to_outputs_or_hardware_are_advised_until_allowed():
    figures, line = short_cache(40960, 3.2), "--max-model-len 40960 --gpu-memory-utilization 0.82"
    end = remedy(line, "0.30.0", Stage.KV_TOO_SMALL, figures, locked="max-model-len")
    assert "GiB short of 40,960 tokens" in end.reason
    assert not end.ways_out  # `planning/offers.py` has whole commands for it.
    for allowed, setting in (
        ("kv-fp8", "kv_cache_dtype"),
        ("more-gpus", "tensor_parallel"),
        ("cpu-offload", "cpu_offload_gb"),
    ):
        assert setting in remedy(line, "0.30.0", Stage.KV_TOO_SMALL, figures, locked="max-model-len", allowed=allowed)


def test_an_encoder_that_runs_out_of_memory_gets_fewer_media_only_if_allowed():
    def changes(**policy):
        return remedy("--max-model-len 4096", "0.35.0", Stage.PROFILE, OOM, "encoder", **policy)

    assert "media_limit" in changes(allowed="less-media") and "media_limit" not in changes()


def test_sequences_drop_below_the_number_of_state_blocks():
    changes = remedy(
        "--max-model-len 4096", "0.35.0", Stage.STATE_BLOCKS, {"state_blocks": 161, "available_kv_bytes": 5 * GIB}
    )
    assert 80 < int(changes["max_num_seqs"]) <= 161 and "eager" not in changes


def test_state_blocks_are_counted_before_an_extensible_cache_shrinks():
    _, setup, asked = scene("--max-model-len 8192", "0.35.0", Card("GPU", 80 * GIB, 80 * GIB), CONFIGS["qwen3.5-27b"])
    # What the official vLLM logged on the simulated GPU.
    figures = {"state_blocks": 513, "available_kv_bytes": 26.08 * GIB, "weights_bytes": 50.13 * GIB}
    calibrated = learn(setup, [Attempt(asked, Diagnosis(Stage.STATE_BLOCKS, figures), setup.card)])
    assert calibrated.state_bytes == pytest.approx(cache_layout(setup, asked).block_bytes, rel=0.01)


@pytest.mark.parametrize(("seqs", "certain"), [(605, False), (1024, True)])
def test_only_more_sequences_than_the_planned_cache_has_blocks_are_certain_to_fail(seqs, certain):
    line = f"--max-model-len 8192 --max-num-seqs {seqs}"
    _, setup, asked = scene(line, "0.35.0", Card("GPU", 80 * GIB, 80 * GIB), CONFIGS["qwen3.5-27b"])
    assert bool(certain_failure(setup, asked, Policy())) is certain


def test_fragmentation_gets_expandable_segments_where_vllm_permits():
    figures = CAPTURE | {"reserved_unallocated_bytes": 3 * GIB}
    assert remedy("--max-model-len 4096", "0.30.0", Stage.WARMUP, figures) == {"expandable_segments": "on"}
    for line in ("--kv-transfer-config {}", "-tp 2"):
        assert "expandable_segments" not in remedy(line, "0.30.0", Stage.WARMUP, figures)


def test_an_oom_while_serving_keeps_the_context():
    changes = remedy("--max-model-len auto", "0.30.0", Stage.SERVING, CAPTURE, "forward", served=30000)
    assert changes["max_model_len"] == "30000" and len(changes) > 1


def test_a_context_that_fills_a_pinned_cache_is_no_bar_to_a_restart():
    figures = OOM | {"available_kv_bytes": 2 * GIB, "final_len": 14560, "max_concurrency": 1}
    changes = remedy("--kv-cache-memory-bytes 2G --max-model-len auto", "0.30.0", Stage.SERVING, figures, served=14560)
    assert changes["max_model_len"] == "14560" and "kv_cache_bytes" not in changes


@pytest.mark.parametrize("floor", [8, 100, 256])
def test_sequences_never_fall_below_their_floor(floor):
    _, setup, asked = scene("--max-model-len 4096", "0.35.0")
    history = [Attempt(asked, Diagnosis(Stage.WARMUP, OOM, part=FailureDetail.SAMPLER))]
    while not isinstance(outcome := choose(setup, asked, Policy(min_seqs=floor), history), NoRemedy):
        history.append(replace(history[0], settings=outcome.settings))
    fewest = min(setup.limits(attempt.settings).seqs for attempt in history)
    assert floor <= fewest < 2 * floor


def test_the_same_stage_after_a_cut_turns_the_search_to_other_settings():
    _, setup, asked = scene("", "0.35.0")
    lean = replace(asked, max_num_seqs=8, max_num_batched_tokens=256)
    history = [
        Attempt(settings, Diagnosis(Stage.PROFILE, OOM, part=FailureDetail.FORWARD)) for settings in (asked, lean)
    ]
    history.append(replace(history[0], settings=choose(setup, asked, Policy(), history).settings))
    assert history[2].settings.eager and history[2].settings.max_num_batched_tokens is None
    assert 0 < choose(setup, asked, Policy(), history).settings.max_model_len < 40960


@pytest.mark.parametrize(
    ("logged", "least"),
    [({"max_num_batched_tokens": 256}, 256), ({"max_num_batched_tokens": 2496, "least_batched_tokens": 2496}, 2496)],
)
def test_the_batch_limit_that_vllm_logged_is_neither_raised_nor_cut_below_its_floor(logged, least):
    assert remedy("", "0.30.0", Stage.PROFILE, OOM | logged, "forward").get(
        "max_num_batched_tokens", str(least)
    ) == str(least)


def test_the_default_for_sequences_is_the_one_that_vllm_logged():
    _, setup, asked = scene("", "0.30.0")
    failure = Attempt(asked, Diagnosis(Stage.PROFILE, OOM | {"max_num_batched_tokens": 2048, "max_num_seqs": 32}), IDLE)
    assert learn(setup, [failure]).setup.limits(asked).seqs == 32


def test_with_speculation_the_cap_on_decode_graphs_counts_requests():
    command, _, asked = scene('--speculative-config {"num_speculative_tokens":3}', "0.35.0")
    graphs = flag_changes(command, asked, replace(asked, max_capture_size=128))["compilation-config"]
    assert graphs == {"max_prefill_cudagraph_capture_tokens": 128, "max_decode_cudagraph_capture_requests": 32}


@pytest.mark.parametrize(
    ("death", "withdrawn"),
    [
        ({"cause": "KeyError: 7"}, True),
        ({"cause": "gated repo", "fix": "Set HF_TOKEN."}, False),
        ({"part": FailureDetail.SIGNAL}, False),
    ],
)
def test_a_risky_change_is_withdrawn_once_after_a_death_that_is_not_recognised(death, withdrawn):
    _, setup, asked = scene("--max-model-len 4096", "0.30.0")
    history = [Attempt(asked, Diagnosis(Stage.WARMUP, CAPTURE | {"reserved_unallocated_bytes": 3 * GIB}))]
    history.append(Attempt(choose(setup, asked, Policy(), history).settings, Diagnosis(Stage.NOT_MEMORY, **death)))
    outcome = choose(setup, asked, Policy(), history)
    assert history[1].settings.expandable_segments and isinstance(outcome, NoRemedy) != withdrawn
    if withdrawn:
        assert "withdrawn" in outcome.why and not outcome.settings.expandable_segments
        history.append(replace(history[1], settings=replace(outcome.settings, eager=True)))
        assert isinstance(choose(setup, asked, Policy(), history), NoRemedy)


def test_a_crash_that_names_a_changed_flag_is_no_rejection_once_the_server_has_been_up():
    _, setup, asked = scene("--max-model-len 32768", "0.30.0")
    crash = Diagnosis(Stage.NOT_MEMORY, cause="AssertionError: 16385 > max_model_len: 16384")
    history = [Attempt(asked, Diagnosis(Stage.KV_TOO_SMALL)), Attempt(replace(asked, max_model_len=16384), crash)]
    assert "withdrawn" in choose(setup, asked, Policy(), history).why
    assert isinstance(
        choose(setup, asked, Policy(), [history[0], replace(history[1], outcome=Outcome.WENT_DOWN)]), NoRemedy
    )


def test_an_oom_of_unknown_stage_on_an_unknown_model_gets_room_first_and_no_guessed_context():
    _, setup, asked = scene("", "0.15.1", None, None)
    history = [Attempt(asked, Diagnosis(Stage.UNKNOWN_OOM))]
    while not isinstance(outcome := choose(setup, asked, Policy(), history), NoRemedy):
        history.append(replace(history[0], settings=outcome.settings))
    assert history[1].settings.utilization < 0.9 and not history[1].settings.eager and len(history) > 3
    assert {attempt.settings.max_model_len for attempt in history} == {None}


TYPED = [
    "--max-model-len 1024", "--max-model-len 32768", "--max-model-len auto", "--gpu-memory-utilization 0.8",
    "--kv-cache-memory-bytes 4G", "--max-num-seqs 300", "--max-num-batched-tokens 40960", "--no-enable-chunked-prefill",
    "--no-enable-extensible-kv-cache", "--long-prefill-token-threshold 1000", "--disable-chunked-mm-input",
    "--max-num-active-seqs 200", "--cudagraph-capture-sizes 16 512", '-cc {"max_cudagraph_capture_size":512}',
    "--spec-tokens 9", "--enforce-eager", "-tp 2",
]  # fmt: skip
SIZES = "tried free total weights available_kv needed_kv requested graph process reserved_unallocated kv_cache"
COUNTS = "max_model_len estimated_max_model_len state_blocks graphs_captured graphs_planned max_concurrency final_len"
figures = st.dictionaries(
    st.sampled_from([f"{name}_bytes" for name in SIZES.split()]), st.integers(-GIB, 40 * GIB), max_size=6
).flatmap(
    lambda sizes: st.dictionaries(st.sampled_from(COUNTS.split()), st.integers(0, 50000), max_size=3).map(sizes.__or__)
)
failures = st.builds(
    Diagnosis,
    st.sampled_from([stage for stage in Stage if stage not in (Stage.HOST_MEMORY, Stage.SHM) and stage.is_memory]),
    figures | st.sampled_from([OOM, CAPTURE, short_cache(40960, 3)]),
    part=st.sampled_from(
        [
            FailureDetail.NONE,
            FailureDetail.SAMPLER,
            FailureDetail.FORWARD,
            FailureDetail.ENCODER,
            FailureDetail.COMPILE,
            FailureDetail.CUDAGRAPH_PROFILING,
        ]
    ),
)


def assert_vllm_accepts(command, setup, asked, settings):
    """The constraints between flags that vLLM enforces, read from the flags as emitted."""
    emitted = command.changed(flag_changes(command, asked, settings))
    again, before = read_settings(emitted, {}), setup.limits(asked)
    seqs, graphs = again.max_num_seqs or before.seqs, emitted.mapping("compilation-config")
    if again.max_num_batched_tokens != asked.max_num_batched_tokens:
        assert again.max_num_batched_tokens >= seqs * (1 + setup.fixed_flags.speculative_tokens)
        assert again.max_num_batched_tokens >= (again.max_capture_size or 0)
        assert not command.given("disable-chunked-mm-input") and not command.given("enable-chunked-prefill")
    assert seqs >= int(command.text("max-num-active-seqs") or 1)
    if again.max_model_len not in (None, AUTO):
        assert again.max_model_len >= int(command.text("long-prefill-token-threshold") or 1)
    if again.max_capture_size != asked.max_capture_size:
        assert again.max_capture_size > setup.fixed_flags.speculative_tokens
        old = emitted.values("cudagraph-capture-sizes"), graphs.get("max_cudagraph_capture_size")
        assert not (any(old) and "max_prefill_cudagraph_capture_tokens" in graphs)
        assert not all(old) or int(old[0][-1]) == old[1]
    assert 0 < (again.utilization or 1) <= 1


@pytest.mark.slow
@hypothesis_settings(max_examples=50)
@given(
    st.lists(st.sampled_from(TYPED), max_size=4),
    st.sampled_from(["0.8.5", "0.11.0", "0.15.1", "0.21.0", "0.30.0", "0.35.0"]),
    st.sampled_from([None, IDLE, replace(IDLE, free_bytes=20 * GIB, dedicated=False, desktop=True)]),
    st.sampled_from([None, SHAPES["qwen3-8b"], SHAPES["gemma2-9b"]]),
    st.builds(
        Policy,
        st.sampled_from([2048, 6000]),
        st.none() | st.integers(1, 20),
        st.frozensets(st.sampled_from(sorted({flag for flags in FLAGS.values() for flag in flags})), max_size=3),
        st.frozensets(st.sampled_from(sorted(PERMISSIONS))),
        st.sampled_from([8, 100]),
    ),
    st.lists(failures, min_size=1, max_size=3),
)
def test_any_run_of_failures_ends_within_the_rules(typed, version, card, shape, policy, cycle):
    command, setup, asked = scene(" ".join(typed), version, card, shape)
    settings, history = asked, []
    for launch in range(30):
        history.append(Attempt(settings, cycle[launch % len(cycle)], card))
        outcome = choose(setup, asked, policy, history)
        if isinstance(outcome, NoRemedy):
            return
        settings = outcome.settings
        repeats = sum(attempt.settings == settings for attempt in history)
        assert repeats == 0 or (repeats == 1 and history[-1].diagnosis.stage is Stage.PROFILING_RACE)
        assert outcome.changes or repeats
        assert not flag_changes(command, asked, settings).keys() & policy.locked
        if settings.max_model_len not in (asked.max_model_len, AUTO):
            stated = [a.diagnosis.figures["max_model_len"] for a in history if a.diagnosis.figures.get("max_model_len")]
            assert settings.max_model_len >= min(policy.min_len, setup.limits(asked).length or 10**9, *stated)
            assert asked.max_model_len in (None, AUTO) or settings.max_model_len <= asked.max_model_len
        assert settings.max_num_seqs == asked.max_num_seqs or settings.max_num_seqs >= policy.min_seqs
        if "more-memory" not in policy.allowed:
            assert not asked.utilization or settings.utilization <= asked.utilization
            assert not asked.kv_cache_bytes or settings.kv_cache_bytes <= asked.kv_cache_bytes
        for setting, permission in (
            ("kv_cache_dtype", "kv-fp8"),
            ("tensor_parallel", "more-gpus"),
            ("text_only", "text-only"),
        ):
            assert permission in policy.allowed or setting not in asked.differences(settings)
        assert_vllm_accepts(command, setup, asked, settings)
    pytest.fail("the remedies never ran out")


def test_a_command_that_works_is_never_changed_or_refused():
    working = [case for case in map(situation, range(400)) if case.start().serves]
    assert len(working) > 80
    for case in working:
        result = in_process(replace(case, nvml=True))
        assert result.launches == 1 and result.start.flags in (case.flags, replace(case.flags, length=-1)), case
        assert result.start.length == case.start().length


@pytest.mark.slow
def test_seeded_failures_end_in_a_server_or_a_reason_and_most_in_a_server():
    """The costs are invented, so this finds crashes and loops, and says little about the quality of a remedy."""
    results = [in_process(case) for case in map(situation, range(120)) if not case.start().serves]
    launches = [result.launches for result in results if result.start]
    assert len(launches) > 0.55 * len(results) > 40 and sum(launches) < 3.3 * len(launches)


@pytest.mark.parametrize("nvml", [True, False])
def test_memory_outside_pytorch_is_not_chased_with_ever_smaller_batches(nvml):
    result = in_process(Situation("qwen3-8b", World(non_torch_gib=3), Flags(length=32768), nvml))
    assert result.start and result.launches <= 4 and result.start.batched == 2048
