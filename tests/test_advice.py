"""What `diagnose` advises, above all for pieces of a log. Each is written for the test."""

import pytest

from .test_diagnosis import OOM, SERVING, banner, fatal, logged, traceback

FRAGMENTED = (
    f"{OOM} Of the allocated memory 18.00 GiB is allocated by PyTorch, "
    "and 4.00 GiB is reserved by PyTorch but unallocated."
)
DUMP = (
    "Dumping scheduler output for model execution: SchedulerOutput(new={}, num_scheduled_tokens={{}}, "
    "total_num_scheduled_tokens=100, scheduled_spec_decode_tokens={{}})"
)


@pytest.mark.parametrize(
    ("frames", "flag"),
    [
        ("compile_or_warm_up_model _dummy_sampler_run", "--max-num-seqs"),
        ("run_busy_loop chunk_gated_delta_rule", "--max-num-batched-tokens"),
        ("run_busy_loop _compute_prefill_context", "--gpu-memory-utilization"),
        ("determine_available_memory profile_cudagraph_memory", "--max-num-seqs"),
        ("profile_run embed_multimodal", "--limit-mm-per-prompt"),
    ],
)
def test_a_fragment_gets_one_flag_and_a_direction_but_no_invented_value(diagnose, frames, flag):
    remedies = diagnose(traceback(frames))["remedies"]
    assert remedies[0]["why"].startswith(f"Lower {flag}") and not any(remedy["flags"] for remedy in remedies)


def test_the_utilization_is_not_advised_where_the_cache_comes_later_or_is_too_small_to_help(diagnose):
    huge = OOM.replace("1.50 GiB", "60.00 GiB")
    for log in (
        traceback("profile_run forward"),
        traceback("profile_cudagraph_memory"),
        traceback("run_busy_loop", huge),
    ):
        assert "--gpu-memory-utilization" not in str(diagnose(log)["remedies"])


def test_a_rise_in_utilization_closes_the_gap(diagnose):
    log = [
        *banner(gpu_memory_utilization=0.6, max_model_len=4096),
        *logged("Model loading took 16.00 GiB memory", "Available KV cache memory: -3.00 GiB"),
        *logged("The current --gpu-memory-utilization=0.6000 is equivalent to --gpu-memory-utilization=0.5900 without "
                "CUDA graph memory profiling. increase --gpu-memory-utilization to 0.6100."),
    ]  # fmt: skip
    rises = [
        float(one["flags"][1]) for one in diagnose(log)["remedies"] if one["flags"][:1] == ["--gpu-memory-utilization"]
    ]
    assert rises and min(rises) > 0.6 + 3 / 24


@pytest.mark.parametrize(
    ("prefix", "gpu", "advised"), [("", 0, True), ("", 5, False), ("(Worker_TP3 pid=9) ", 0, False)]
)
def test_expandable_segments_are_not_advised_for_several_ranks(diagnose, prefix, gpu, advised):
    log = [prefix + line for line in traceback("run_busy_loop forward", FRAGMENTED.replace("GPU 0", f"GPU {gpu}"))]
    assert any(remedy["variables"] for remedy in diagnose(log)["remedies"]) == advised


def test_only_numbers_are_taken_from_the_engines_dump_and_only_its_own(diagnose):
    def figures(request):
        return diagnose([*SERVING, *logged(DUMP.format(request), level="ERROR"), *fatal("run_busy_loop")])["figures"]

    assert figures("[]")["step_tokens"] == 100
    assert "step_tokens" not in figures("'a, total_num_scheduled_tokens=9, scheduled_spec_decode_tokens='")


def test_an_oom_in_a_trainers_own_frames_is_not_blamed_on_vllm(diagnose):
    frames = [
        '  File "/env/trl/trainer.py", line 3, in training_step',
        '  File "/env/torch/graph.py", line 3, in backward',
    ]
    report = diagnose([*banner(max_num_seqs=64), *SERVING[:1], "Traceback (most recent call last):", *frames, OOM])
    assert report["suspect"] is None and [remedy["flags"] for remedy in report["remedies"]] == [[]]
    assert "trainer's own batch size" in report["remedies"][0]["why"]


@pytest.mark.parametrize(
    "prefix", ["INFO 2026-01-02T03:04:05.6Z [container: vllm] ", "INFO 2026-01-02 03:04:05 relay: "]
)
def test_a_collectors_own_severity_does_not_hide_an_error(diagnose, prefix):
    assert diagnose([prefix + line for line in fatal("compile_or_warm_up_model")])["stage"] == "warmup"


def test_traffic_shows_that_a_fragment_is_from_serving_whatever_step_of_the_start_it_kept(diagnose):
    log = logged("Available KV cache memory: 9.00 GiB", "Engine 000: Avg prompt throughput: 1.0 tokens/s")
    assert diagnose([*log, *traceback("execute_model")])["stage"] == "serving"


def test_a_line_of_source_stands_in_for_a_frame_that_was_cut_off(diagnose):
    *frames, error = traceback("determine_available_memory")
    assert diagnose([*frames, "    size = self.runner.profile_cudagraph_memory()", error])["stage"] == "graph_capture"


def test_the_cap_on_pytorchs_allocator_is_read(diagnose):
    capped = f"{OOM} 20.00 GiB allowed; Of the allocated memory 19.90 GiB is allocated by PyTorch"
    assert "102 MiB left of what vLLM allows PyTorch" in diagnose(traceback("run_busy_loop", capped), as_json=False)


def test_weights_that_no_setting_can_fit_get_a_way_out_in_words(diagnose):
    found = diagnose([*banner(max_model_len=4096), *fatal("load_model")])
    assert found["stage"] == "weights" and any("quantized checkpoint" in one["why"] for one in found["remedies"])


OWN, OTHER = (
    " Including non-PyTorch memory, this process has 9.00 GiB memory in use.",
    " Process 4242 has 14.00 GiB memory in use.",
)
SHORT_OOM = OOM.partition(" is free.")[0] + " is free."


def test_a_neighbour_that_pytorch_names_comes_first_unless_it_may_be_vllm_itself(diagnose):
    named, unsure = (diagnose(traceback("forward", SHORT_OOM + more))["remedies"] for more in (OWN + OTHER, OTHER))
    assert "process 4242" in named[0]["why"] and "14.00 GiB" in named[0]["why"] and "4242" not in str(unsure)


def test_nothing_is_said_of_an_amount_or_an_option_that_the_log_does_not_show(diagnose):
    advice = str(diagnose(traceback("init_device", "torch.AcceleratorError: CUDA error: out of memory"))["remedies"])
    assert "other processes" in advice and "GiB" not in advice and "--safe-min-seqs" not in advice


@pytest.mark.parametrize("is_first", [True, False])
def test_vllms_sentence_about_the_sampler_gives_the_stage_wherever_it_stands(diagnose, is_first):
    sentence = logged("Note: CUDA out of memory occurred when warming up sampler with 256 dummy requests.")
    report = diagnose([*sentence, OOM] if is_first else [OOM, "", *sentence])
    assert (report["stage"], report["suspect"]) == ("warmup", "--max-num-seqs")


def test_the_lm_heads_logits_grow_with_the_sequences(diagnose):
    assert diagnose(traceback("run_busy_loop compute_logits forward _get_logits"))["suspect"] == "--max-num-seqs"
