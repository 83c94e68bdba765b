from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_fixed_flags
from safeserve.engine.knobs import AUTO, FLAGS, Knobs, flag_changes, read_knobs
from safeserve.engine.release import Release
from safeserve.remedies.acceptance import shortfall_in_log, surplus_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.types import PERMISSIONS, Attempt, DeadEnd, Policy
from scripts.benchmark import product
from scripts.benchmark.situations import situation

from .rigs.models import SHAPES

MIB, GIB = 2**20, 2**30
IDLE = Card("GPU", 24 * GIB, 24 * GIB, dedicated=True, usable_count=4)
OOM = {"tried_bytes": 200 * MIB, "free_bytes": 50 * MIB, "total_bytes": 24 * GIB, "weights_bytes": 15.27 * GIB}
CAPTURE = OOM | {"available_kv_bytes": 6.4 * GIB, "graphs_captured": 50, "graphs_planned": 51}


def short_cache(length, gib):
    needed = {"needed_kv_bytes": length * 147456, "available_kv_bytes": gib * GIB, "weights_bytes": 15.27 * GIB}
    return {"max_model_len": length, **needed}


def scene(line, version, card=IDLE, shape=SHAPES["qwen3-8b"]):
    command = Command.parse(["m", *line.split()], Release.parse(version))
    model = Model(read_shape(shape)) if shape else None
    return command, Setup(command.release, read_fixed_flags(command, {}), card, model), read_knobs(command, {})


def remedy(line, version, stage, figures, part="", card=IDLE, served=None, **policy):
    _, setup, asked = scene(line, version, card)
    policy = {name: frozenset(value.split()) if isinstance(value, str) else value for name, value in policy.items()}
    outcome = choose(
        setup, asked, Policy(**policy), [Attempt(asked, Diagnosis(stage, figures, (), part), card, served)]
    )
    return outcome if isinstance(outcome, DeadEnd) else {change.knob: change.new for change in outcome.changes}


def test_lower_utilization_is_used_for_a_capture_oom_only_where_it_can_help():
    line = "--max-model-len 4096 --gpu-memory-utilization 0.97"
    assert list(remedy(line, "0.30.0", Stage.GRAPH_CAPTURE, CAPTURE)) == ["utilization"]
    for version, part in (("0.35.0", ""), ("0.30.0", "trial")):
        changes = remedy(line, version, Stage.GRAPH_CAPTURE, CAPTURE, part)
        assert "max_capture_size" in changes and "utilization" not in changes


def test_the_log_overrules_the_sizing_mode_of_the_release():
    figures = CAPTURE | {"not_extensible": 1}
    assert "utilization" in remedy(
        "--max-model-len 4096 --gpu-memory-utilization 0.97", "0.35.0", Stage.GRAPH_CAPTURE, figures
    )


def test_freeing_memory_refits_the_context_in_the_same_launch():
    figures = {"free_bytes": 19.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 21.6 * GIB}
    changes = remedy("", "0.15.1", Stage.FREE_MEMORY, figures, card=None)
    assert 0.75 < float(changes["utilization"]) < 19.6 / 24 and 2048 <= int(changes["max_model_len"]) < 40960


def test_an_untyped_context_goes_first_and_a_typed_one_last():
    figures = short_cache(40960, 5.3)
    assert remedy("", "0.30.0", Stage.KV_TOO_SMALL, figures, card=None) == {"max_model_len": "auto"}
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


def test_without_nvml_a_typed_context_gets_every_saving_before_it_shrinks():
    changes = remedy("--max-model-len 40960", "0.35.0", Stage.KV_TOO_SMALL, short_cache(40960, 5), card=None)
    assert "max_model_len" not in changes and changes["max_num_batched_tokens"] == "256"


def test_auto_that_overshoots_a_typed_context_only_goes_back_to_it():
    _, setup, asked = scene("--max-model-len 8192", "0.30.0")
    knobs = replace(asked, max_model_len=AUTO, max_num_seqs=128)
    found = shortfall_in_log(Policy(), asked, knobs, Diagnosis(Stage.NONE, {"final_len": 9000, "max_concurrency": 1}))
    assert choose(setup, asked, Policy(), [Attempt(knobs, found)]).knobs == replace(knobs, max_model_len=8192)


@pytest.mark.parametrize(
    ("line", "earlier", "concurrency", "policy", "expected"),
    [
        ("", {}, 4, Policy(), 15872),
        ("", {}, 1.3, Policy(), None),
        ("", {}, 4, Policy(concurrency=2), 7936),
        ("--max-model-len 5000", {}, 1.3, Policy(), 5000),
        ("--no-enable-chunked-prefill", {}, 4, Policy(), None),
        ("", {"served_length": 4096}, 4, Policy(), None),
        ("", {"diagnosis": Diagnosis(Stage.UNKNOWN_OOM)}, 4, Policy(), None),
        ("", {"diagnosis": Diagnosis(Stage.NONE)}, 4, Policy(), None),
    ],
)
def test_only_a_context_that_was_cut_needlessly_is_taken_back(line, earlier, concurrency, policy, expected):
    _, setup, asked = scene(line, "0.15.1")
    first = replace(Attempt(asked, Diagnosis(Stage.KV_NONE)), **earlier)
    cut = replace(asked, max_model_len=4096, eager=True)
    start = Attempt(cut, Diagnosis(Stage.NONE, {"final_len": 4096, "max_concurrency": concurrency}))
    found = surplus_in_log(setup, asked, policy, [first, start], 2)
    longer = found and choose(setup, asked, policy, [first, Attempt(cut, found)]).knobs
    assert longer == (expected and replace(cut, max_model_len=expected))


@pytest.mark.parametrize(("allowed", "knob"), [("more-gpus", "tensor_parallel"), ("cpu-offload", "cpu_offload_gb")])
def test_weights_that_a_neighbour_crowds_out_get_the_allowed_remedy(allowed, knob):
    card = replace(IDLE, free_bytes=14 * GIB, dedicated=False)
    figures = {"free_bytes": 13.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 22 * GIB}
    changes = remedy("", "0.30.0", Stage.FREE_MEMORY, figures, card=card, allowed=allowed)
    assert knob in changes and float(changes["utilization"]) < 13.6 / 24


def test_no_cache_at_all_is_never_answered_with_a_shorter_context_alone():
    _, setup, asked = scene("--max-model-len 16384 --gpu-memory-utilization 0.68", "0.21.0", None)
    knobs, history = asked, []
    figures = {"available_kv_bytes": -0.2 * GIB, "weights_bytes": 15.27 * GIB}
    while len(history) < 8:
        history.append(Attempt(knobs, Diagnosis(Stage.KV_NONE, figures)))
        if isinstance(outcome := choose(setup, asked, Policy(), history), DeadEnd):
            break
        assert knobs.differences(outcome.knobs) != ["max_model_len"]
        knobs = outcome.knobs
    assert len(history) > 2


def test_batch_limits_that_saved_nothing_are_not_cut_again():
    _, setup, asked = scene("", "0.11.0", None)
    cut = replace(asked, max_model_len=2048, max_num_seqs=128, max_num_batched_tokens=1024)
    history = [
        Attempt(knobs, Diagnosis(Stage.KV_TOO_SMALL, short_cache(length, 0.05)))
        for knobs, length in ((asked, 40960), (cut, 2048))
    ]
    assert choose(setup, asked, Policy(), history).knobs.eager


def test_typed_batch_limits_are_not_traded_for_an_untyped_context():
    figures = short_cache(40960, 1.5)
    assert "max_num_batched_tokens" not in remedy(
        "--max-num-batched-tokens 16384", "0.30.0", Stage.KV_TOO_SMALL, figures
    )


def test_a_desktop_keeps_a_gib_more():
    def utilization(desktop):
        card = replace(IDLE, free_bytes=21 * GIB, dedicated=False, desktop=desktop)
        figures = {"free_bytes": 20.6 * GIB, "total_bytes": 24 * GIB, "requested_bytes": 22 * GIB}
        return float(remedy("", "0.30.0", Stage.FREE_MEMORY, figures, card=card)["utilization"])

    assert (utilization(False) - utilization(True)) * 24 == pytest.approx(1, abs=0.2)


def test_changes_to_outputs_or_hardware_are_advised_until_allowed():
    figures, line = short_cache(40960, 3.2), "--max-model-len 40960 --gpu-memory-utilization 0.82"
    end = remedy(line, "0.30.0", Stage.KV_TOO_SMALL, figures, locked="max-model-len")
    assert "GiB short of 40,960 tokens" in end.reason
    assert ("--kv-cache-dtype", "fp8") in [way.flags for way in end.ways_out]
    for allowed, knob in (
        ("kv-fp8", "kv_cache_dtype"),
        ("more-gpus", "tensor_parallel"),
        ("cpu-offload", "cpu_offload_gb"),
    ):
        assert knob in remedy(line, "0.30.0", Stage.KV_TOO_SMALL, figures, locked="max-model-len", allowed=allowed)


def test_the_frame_picks_the_limit_to_cut():
    figures = OOM | {"tried_bytes": 9 * GIB, "free_bytes": 8 * GIB}
    assert "max_num_batched_tokens" in remedy("", "0.35.0", Stage.PROFILE, figures, "forward")
    assert "max_num_seqs" in remedy("", "0.35.0", Stage.PROFILE, figures, "sampler")
    assert "media_limit" in remedy("", "0.35.0", Stage.PROFILE, figures, "encoder", allowed="less-media")
    assert "media_limit" not in remedy("", "0.35.0", Stage.PROFILE, figures, "encoder")


def test_sequences_drop_to_the_number_of_state_blocks():
    assert remedy("", "0.35.0", Stage.STATE_BLOCKS, {"state_blocks": 161}) == {"max_num_seqs": "161"}


def test_fragmentation_gets_expandable_segments_where_vllm_permits():
    figures = CAPTURE | {"reserved_unallocated_bytes": 3 * GIB}
    assert remedy("--max-model-len 4096", "0.30.0", Stage.WARMUP, figures) == {"expandable_segments": "on"}
    assert "expandable_segments" not in remedy("--kv-transfer-config {}", "0.30.0", Stage.WARMUP, figures)


def test_an_oom_while_serving_keeps_the_context():
    changes = remedy("--max-model-len auto", "0.30.0", Stage.SERVING, CAPTURE, "forward", served=30000)
    assert changes["max_model_len"] == "30000" and {"utilization", "max_num_batched_tokens"} <= changes.keys()


def test_an_oom_of_unknown_stage_climbs_the_plain_ladder():
    _, setup, knobs = scene("", "0.15.1", None, None)
    history, rungs = [], []
    for _ in range(4):
        history.append(Attempt(knobs, Diagnosis(Stage.UNKNOWN_OOM)))
        outcome = choose(setup, Knobs(), Policy(), history)
        knobs = outcome.knobs
        rungs.append(outcome.changes[-1].knob)
    assert rungs == ["utilization", "max_model_len", "max_capture_size", "eager"]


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
    part=st.sampled_from(["", "sampler", "forward", "encoder", "compile", "trial"]),
)


def assert_vllm_accepts(command, setup, asked, knobs):
    """The constraints between flags that vLLM enforces, read from the flags as emitted."""
    emitted = command.changed(flag_changes(command, asked, knobs))
    again, before = read_knobs(emitted, {}), setup.limits(asked)
    seqs, graphs = again.max_num_seqs or before.seqs, emitted.mapping("compilation-config")
    if again.max_num_batched_tokens != asked.max_num_batched_tokens:
        assert again.max_num_batched_tokens >= seqs * (1 + setup.options.speculative_tokens)
        assert again.max_num_batched_tokens >= (again.max_capture_size or 0)
        assert not command.given("disable-chunked-mm-input") and not command.given("enable-chunked-prefill")
    assert seqs >= int(command.text("max-num-active-seqs") or 1)
    if again.max_model_len not in (None, AUTO):
        assert again.max_model_len >= int(command.text("long-prefill-token-threshold") or 1)
    if again.max_capture_size != asked.max_capture_size:
        assert again.max_capture_size > setup.options.speculative_tokens
        old = emitted.values("cudagraph-capture-sizes"), graphs.get("max_cudagraph_capture_size")
        assert not (any(old) and "max_prefill_cudagraph_capture_tokens" in graphs)
        assert not all(old) or int(old[0][-1]) == old[1]
    assert 0 < (again.utilization or 1) <= 1


@settings(max_examples=400)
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
    ),
    st.lists(failures, min_size=1, max_size=4),
)
def test_any_run_of_failures_ends_within_the_rules(typed, version, card, shape, policy, cycle):
    command, setup, asked = scene(" ".join(typed), version, card, shape)
    knobs, history = asked, []
    for launch in range(40):
        history.append(Attempt(knobs, cycle[launch % len(cycle)], card))
        outcome = choose(setup, asked, policy, history)
        if isinstance(outcome, DeadEnd):
            return
        knobs = outcome.knobs
        repeats = sum(attempt.knobs == knobs for attempt in history)
        assert repeats == 0 or (repeats == 1 and history[-1].diagnosis.stage is Stage.PROFILING_RACE)
        assert outcome.changes or repeats
        assert not flag_changes(command, asked, knobs).keys() & policy.locked
        if knobs.max_model_len not in (asked.max_model_len, AUTO):
            stated = [a.diagnosis.figures["max_model_len"] for a in history if a.diagnosis.figures.get("max_model_len")]
            assert knobs.max_model_len >= min(policy.min_len, setup.limits(asked).length or 10**9, *stated)
            assert asked.max_model_len in (None, AUTO) or knobs.max_model_len <= asked.max_model_len
        if "more-memory" not in policy.allowed:
            assert not asked.utilization or knobs.utilization <= asked.utilization
            assert not asked.kv_cache_bytes or knobs.kv_cache_bytes <= asked.kv_cache_bytes
        for knob, permission in (
            ("kv_cache_dtype", "kv-fp8"),
            ("tensor_parallel", "more-gpus"),
            ("text_only", "text-only"),
        ):
            assert permission in policy.allowed or knob not in asked.differences(knobs)
        assert_vllm_accepts(command, setup, asked, knobs)
    pytest.fail("the remedies never ran out")


def test_a_command_that_works_is_never_changed_or_refused():
    working = [case for case in map(situation, range(400)) if case.start().serves]
    assert len(working) > 100
    for case in working:
        result = product.in_process(case, nvml=True)
        assert result.launches == 1 and result.flags in (case.flags, replace(case.flags, length=-1)), case
        assert case.start(result.flags).length == case.start().length
