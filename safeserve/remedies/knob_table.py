"""The settings that the search may change, and the price list: the only statement of what is given up first."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from safeserve.budget.setup import Limits
from safeserve.diagnosis.stages import Stage
from safeserve.engine.knobs import AUTO, VIDEO_FRAMES, Knobs, exists_in
from safeserve.remedies.predict import load_of
from safeserve.remedies.problem import Problem
from safeserve.units import GIB

FP8_TRADE_OFF = "halves the cache's size; may lose accuracy, and is slower below about 7k tokens"
FEWEST_BATCHED_TOKENS = 256
_SMALLEST_CAPTURE = 8
# The values worth trying for a count: each power of two, and the number halfway to the next.
_COUNTS = sorted((base << shift for base in (2, 3) for shift in range(16)), reverse=True)
_POWERS_OF_TWO = [count for count in _COUNTS if count % 3]
_PIXELS = (2048**2, 1024**2, 512**2)
_MOST_GPUS_UNSEEN = 8  # in one machine; without NVML, vLLM is left to count them


@dataclass(frozen=True)
class Price:
    amount: float
    what: str


# The prices of what settings lead to. Those of the settings themselves are in the table below.
TYPED_CONTEXT = Price(22, "cutting a typed context at all")
TYPED_CONTEXT_HALVING = Price(4, "each halving of a typed context")
CONTEXT_HALVING = Price(2.5, "each halving of an untyped context, below 32,768 tokens")
LONG_CONTEXT, LONG_CONTEXT_HALVING = 32768, Price(2, "each halving of an untyped context, above 32,768 tokens")
REQUEST_TOKENS, REQUESTS_HALVING = 2000, Price(2, "each halving of the 2,000-token requests that can run at once")
CACHE_HALVING = Price(0.1, "each halving of the KV cache")
ANY_CHANGE = Price(0.02, "each setting that differs from the last launch's")
WASTED_LAUNCH = Price(1.5, "each launch that is likely to be wasted; 2, 6 and 24 times that after 2, 3 and 4 failures")
FURTHER_LAUNCH = Price(1, "one more launch, to improve on a start that works")
TYPED_FACTOR = 2  # A setting that the user typed costs this many times as much to change.
OUTCOME_PRICES = (
    TYPED_CONTEXT,
    TYPED_CONTEXT_HALVING,
    CONTEXT_HALVING,
    LONG_CONTEXT_HALVING,
    REQUESTS_HALVING,
    CACHE_HALVING,
    ANY_CHANGE,
    WASTED_LAUNCH,
    FURTHER_LAUNCH,
)


@dataclass(frozen=True)
class Knob:
    """A row of the table. `engine/knobs.py` knows how each release spells it."""

    name: str  # the field of `Knobs`
    cost: str  # what a change costs, in words; `{new}` is its value
    price: Price | None = None
    values: Callable[[Problem], Iterable[Any]] = lambda _: ()  # worth trying, the one that saves most memory last
    share: Callable[[Problem, Knobs, Limits], float] = lambda *_: 1  # of the price that these settings pay
    allows: Callable[[Problem, Knobs, Limits], bool] = lambda *_: True  # vLLM's rules between this and other flags
    permission: tuple[str, str] | None = None  # its name for --safe-allow, and what that permits
    risky: bool = True  # it sends vLLM down another code path, which may crash
    mention: str = ""  # a pattern for how vLLM's errors refer to it, besides by its flag


def _lengths(problem: Problem) -> Iterable[int]:
    """The search fits the context to the cache by itself. These are for costs that grow with the context."""
    if problem.may_use_auto:
        yield AUTO
    whole_prompts = problem.setup.options.chunked_prefill is False
    suspected = problem.costs.guesses or any(one.follows == "context" for one in problem.costs.overheads)
    if problem.may_shorten and problem.known_length and (whole_prompts or suspected):
        length = problem.known_length
        while length > problem.least_length:
            yield (length := max(length // 2, problem.least_length))


def fewest_seqs(problem: Problem) -> int:
    return max(problem.policy.min_seqs, problem.workload.requests, problem.setup.options.least_seqs)


def _seqs(problem: Problem) -> Iterable[int]:
    fewest = fewest_seqs(problem)
    counts = sorted({*_COUNTS, fewest}, reverse=True)
    return [count for count in counts if fewest <= count < problem.first_limits.seqs]


def _batched_tokens(problem: Problem) -> Iterable[int]:
    options = problem.setup.options
    if options.whole_media_items or options.chunked_prefill is False:
        return ()
    block = max(load_of(problem.costs, problem.first).blocks.block_tokens, problem.logged("block_tokens"))
    fewest = max(FEWEST_BATCHED_TOKENS, options.least_batched_tokens, block, problem.logged("least_batched_tokens"))
    return [count for count in _POWERS_OF_TWO if fewest <= count < problem.first_limits.batched_tokens]


def _batch_has_room(problem: Problem, knobs: Knobs, limits: Limits) -> bool:
    """A batch must hold every sequence, with slots for its drafts, and the largest graph that was asked for."""
    drafts = problem.setup.options.speculative_tokens
    seqs = knobs.max_num_seqs or problem.first_limits.seqs
    return limits.batched_tokens >= max(seqs * (2 * (1 + drafts) if drafts else 1), knobs.max_capture_size or 0)


def _capture_sizes(problem: Problem) -> Iterable[int]:
    smallest = max(_SMALLEST_CAPTURE, 1 + problem.setup.options.speculative_tokens)
    return [count for count in _POWERS_OF_TWO if smallest <= count < problem.first_limits.capture_size]


def _graph_modes(problem: Problem) -> Iterable[str]:
    setup, mode = problem.setup, problem.first.graph_mode
    # Piecewise graphs were the default until full ones joined them.
    full = mode in ("FULL_AND_PIECEWISE", "FULL") or (mode is None and setup.release.number >= (0, 11))
    return ["PIECEWISE"] if full and problem.first_limits.capture_size and setup.options.optimization_level != 1 else []


def _tensor_parallel_sizes(problem: Problem) -> Iterable[int]:
    card, now = problem.costs.card, problem.first.tensor_parallel
    most = card.usable_count * now // problem.setup.ranks(problem.first)
    if not card.measured:
        most = min(_MOST_GPUS_UNSEEN, 2 * problem.last.knobs.tensor_parallel)
    return [size for size in range(now + 1, most + 1) if problem.setup.shape.splits_over(size)]


def _offloads(problem: Problem) -> Iterable[float]:
    now = problem.first.cpu_offload_gb or 0
    weights = load_of(problem.costs, problem.first).weight_bytes / GIB
    host_is_full = any(attempt.diagnosis.stage is Stage.HOST_MEMORY for attempt in problem.history)
    spare_ram = not (problem.setup.cpu or is_unified(problem) or host_is_full)
    return [now + float(gib) for gib in (1, *reversed(_COUNTS)) if gib < weights and spare_ram]


def is_unified(problem: Problem) -> bool:
    card = problem.costs.card
    return card.unified or (not card.measured and bool(problem.logged("unified")))


def is_multimodal(problem: Problem) -> bool:
    failed_there = any(attempt.diagnosis.part == "encoder" for attempt in problem.history)
    return bool(problem.setup.shape.vision or problem.logged("encoder_tokens") or failed_there)


def _pixels(problem: Problem) -> Iterable[int]:
    return [most for most in _PIXELS if is_multimodal(problem) and most < (problem.first.max_pixels or math.inf)]


def _halvings(count: int | None) -> Iterable[int]:
    while count and (count := count // 2):
        yield count


def _cut(limit: str, floor: int) -> Callable[[Problem, Knobs, Limits], float]:
    """The first halvings of a limit are hardly felt, and the last are: the price follows its inverse square root."""
    return lambda problem, _, limits: max(
        0,
        math.sqrt(floor / max(1, getattr(limits, limit))) - math.sqrt(floor / getattr(problem.first_limits, limit)),
    )


MORE_MEMORY = "more-memory"
_MORE_MEMORY = (MORE_MEMORY, "raise a typed utilization or cache size")
_LESS_SPECULATION = ("less-speculation", "draft fewer tokens, or turn speculative decoding off")
# Dearest first, which is the order in which the search tries to do without them.
KNOBS = (
    Knob("max_model_len", "requests longer than {new} tokens are rejected", values=_lengths, risky=False),
    Knob(
        "cpu_offload_gb",
        "{new} GiB of weights cross PCIe on every step, which is much slower",
        Price(16, "CPU offload, and as much again for each 8 GiB"),
        _offloads,
        share=lambda _, knobs, __: 1 + (knobs.cpu_offload_gb or 0) / 8,
        permission=("cpu-offload", "keep part of the weights in host RAM"),
        mention="offload",
    ),
    Knob(
        "eager",
        "no compilation or CUDA graphs: decoding is slower, most of all for small batches",
        Price(14, "eager mode"),
        lambda problem: [] if problem.setup.cpu else [True],
    ),
    Knob(
        "text_only",
        "images, video and audio are rejected",
        Price(13, "text only"),
        lambda problem: [True] if is_multimodal(problem) else [],
        permission=("text-only", "turn multimodal input off"),
    ),
    Knob(
        "tensor_parallel",
        "uses {new} GPUs for each replica",
        Price(12, "each doubling of the GPUs"),
        _tensor_parallel_sizes,
        share=lambda problem, knobs, _: math.log2(knobs.tensor_parallel / problem.first.tensor_parallel),
        permission=("more-gpus", "raise the tensor-parallel size onto other free GPUs"),
        mention="tensor.parallel|world.size|available GPUs",
    ),
    Knob(
        "kv_cache_dtype",
        FP8_TRADE_OFF,
        Price(8, "an fp8 KV cache"),
        lambda problem: [] if problem.first.kv_cache_dtype or problem.setup.shape.fp8_cache else ["fp8"],
        permission=("kv-fp8", "store the KV cache in fp8"),
        mention="fp8",
    ),
    Knob(
        "speculation",
        "no speculative decoding: the same answers, more slowly",
        Price(7, "no speculative decoding"),
        lambda problem: [False] if problem.first.speculation else [],
        permission=_LESS_SPECULATION,
        risky=False,
    ),
    Knob(
        "max_pixels",
        f"images are scaled to {{new}} pixels and videos cut to {VIDEO_FRAMES} frames, which changes answers",
        Price(4, "images of 2048 x 2048 pixels, and a quarter more for each halving of a side"),
        _pixels,
        share=lambda _, knobs, __: 1 + math.log2(_PIXELS[0] / (knobs.max_pixels or 1)) / 8,
        permission=("smaller-media", "scale images down, and keep fewer frames of a video"),
        mention="_pixels|num_frames",
    ),
    Knob(
        "max_loras",
        "the GPU holds {new} of the LoRA adapters at once; requests for others wait",
        Price(3, "each halving of the LoRA slots"),
        lambda problem: _halvings(problem.setup.options.lora_slots and problem.first.max_loras),
        share=lambda problem, knobs, _: math.log2((problem.first.max_loras or 1) / (knobs.max_loras or 1)),
        permission=("fewer-loras", "keep fewer LoRA adapters on the GPU"),
        risky=False,
    ),
    Knob(
        "draft_tokens",
        "speculation drafts {new} tokens a step, so decoding may be slower",
        Price(3, "each halving of the draft tokens"),
        lambda problem: _halvings(problem.first.draft_tokens),
        share=lambda problem, knobs, _: math.log2((problem.first.draft_tokens or 1) / (knobs.draft_tokens or 1)),
        allows=lambda _, knobs, __: knobs.speculation is not False,
        permission=_LESS_SPECULATION,
        mention="speculative.tokens",
    ),
    Knob(
        "media_limit",
        "a prompt may hold at most {new} of each kind of media",
        Price(3, "one image, video or sound in a prompt"),
        lambda problem: [1] if is_multimodal(problem) and problem.first.media_limit not in (0, 1) else [],
        permission=("less-media", "accept fewer images, videos and sounds in a prompt"),
    ),
    Knob(
        "max_num_seqs",
        "at most {new} requests run at once; more wait",
        Price(2.2, "8 sequences; less for a smaller cut"),
        _seqs,
        share=_cut("seqs", 8),
        risky=False,
    ),
    Knob(
        "graph_mode",
        "decoding is a little slower",
        Price(0.7, "piecewise CUDA graphs only"),
        _graph_modes,
        mention="cudagraph.?mode",
    ),
    Knob(
        "max_capture_size",
        "batches of more than {new} tokens run without a CUDA graph, a little slower",
        Price(0.3, "CUDA graphs up to 8 tokens; less for a smaller cut"),
        _capture_sizes,
        share=_cut("capture_size", _SMALLEST_CAPTURE),
        allows=lambda _, knobs, __: not knobs.eager,
        mention="cudagraph.capture|capture.size",
    ),
    Knob(
        "max_num_batched_tokens",
        "long prompts are read in smaller steps, so their first token comes later",
        Price(0.25, "256 batched tokens; less for a smaller cut"),
        _batched_tokens,
        share=_cut("batched_tokens", FEWEST_BATCHED_TOKENS),
        allows=_batch_has_room,
        risky=False,
    ),
    # The search solves for these two, so they have no values. They cost what they take from the cache.
    Knob("utilization", "", permission=_MORE_MEMORY, risky=False),
    Knob("kv_cache_bytes", "", permission=_MORE_MEMORY, risky=False),
)
PERMISSIONS = dict(knob.permission for knob in KNOBS if knob.permission)


def permission_of(name: str) -> str | None:
    return next((knob.permission[0] for knob in KNOBS if knob.name == name and knob.permission), None)


def values_of(knob: Knob, problem: Problem) -> list[Any]:
    permitted = not knob.permission or knob.permission[0] in problem.policy.allowed
    usable = permitted and problem.may_change(knob.name) and exists_in(problem.setup.release, knob.name)
    return list(knob.values(problem)) if usable else []


def wasted_launch_price(failures: int) -> float:
    """It soon outweighs any setting, so that the last attempts go to what is sure to work, not to another gamble."""
    return WASTED_LAUNCH.amount * math.factorial(failures)


def context_price(problem: Problem, length: int) -> float:
    wanted = problem.wanted_length
    if length >= wanted:
        return 0
    if problem.length_is_typed:
        return TYPED_CONTEXT.amount + TYPED_CONTEXT_HALVING.amount * math.log2(wanted / length)
    middle = min(max(length, LONG_CONTEXT), wanted)
    above, below = math.log2(wanted / middle), math.log2(middle / length)
    return LONG_CONTEXT_HALVING.amount * above + CONTEXT_HALVING.amount * below
