"""What each generation of NVIDIA GPU can run. `scripts/check-release` holds these tables against vLLM's source.

They cover what safeserve itself proposes, and the commonest mistakes of a recipe that was written for another GPU. The
rest of vLLM's validation is not copied: a rehearsal runs it. `Shape.splits_over` has the parallel sizes.
"""

import re
from typing import NamedTuple

from safeserve.budget.parts import Tokens
from safeserve.budget.setup import Setup
from safeserve.engine.release import Feature
from safeserve.engine.vllm_settings import VllmSettings

Capability = tuple[int, int]
TURING, AMPERE, ADA = (7, 5), (8, 0), (8, 9)

# The least compute capability for a checkpoint, by its `quant_method`. Older releases may need more.
CHECKPOINT_FORMATS = {
    "gptq": (6, 0), "compressed-tensors": (7, 0), "awq": TURING, "fp8": TURING, "modelopt": TURING, "mxfp4": AMPERE,
}  # fmt: skip


class OnlineFormat(NamedTuple):
    """A value of --quantization with which vLLM quantizes a 16-bit checkpoint while it loads it."""

    bits: float  # for each weight, with its share of the scales
    covers_experts: bool
    least_capability: Capability
    needs: Feature
    rehearsed_on: tuple[int, ...]  # the major compute capabilities on which it has started, and so is proposed
    further_bits: float = 0  # that vLLM has held for each weight in rehearsals


ONLINE_FORMATS = {
    "fp8_per_tensor": OnlineFormat(8, True, TURING, Feature.ONLINE_FP8, (7, 8, 9, 10, 12)),
    # Four dense models of 8B to 32B held 0.5 to 1.1 further bits.
    "nvfp4_weight_only": OnlineFormat(4.5, False, TURING, Feature.ONLINE_NVFP4, (7, 8), further_bits=0.75),
    "mxfp4": OnlineFormat(4.25, True, AMPERE, Feature.ONLINE_MXFP4, (8,)),
}
_OTHER_SPELLINGS = {"fp8": "fp8_per_tensor"}

# Before Ada only FlashInfer reads an fp8 cache. It needs Ampere and one of these head sizes, and has no MLA or sinks.
FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
WITH_ATTENTION_SINKS = ("gpt_oss", "mimo_v2", "mimo_v2_flash")
# These refuse float16, so vLLM runs them in float32 on a GPU that lacks bfloat16.
WITHOUT_FLOAT16 = ("gemma2", "gemma3", "glm4")


def _is_before(setup: Setup, least: Capability) -> bool:
    return bool(setup.card and setup.card.capability and setup.card.capability < least)


def falls_back_to_float32(setup: Setup) -> bool:
    is_auto = setup.fixed_flags.dtype in (None, "auto")
    return is_auto and setup.shape.model_type in WITHOUT_FLOAT16 and _is_before(setup, AMPERE)


def _fp8_cache_needs(setup: Setup) -> Capability:
    caches = [cache for cache, _ in setup.shape.caches if isinstance(cache, Tokens)]
    suits_flashinfer = all(not one.latent and one.elements // 2 in FLASHINFER_HEAD_SIZES for one in caches)
    return AMPERE if suits_flashinfer and setup.shape.model_type not in WITH_ATTENTION_SINKS else ADA


def has_fp8_cache(setup: Setup) -> bool:
    return not _is_before(setup, _fp8_cache_needs(setup))


def cache_dtypes(setup: Setup, settings: VllmSettings) -> list[str]:
    """Those worth proposing."""
    return ["fp8"] if has_fp8_cache(setup) and not (settings.kv_cache_dtype or setup.shape.fp8_cache) else []


def online_format(setup: Setup, method: str | None) -> OnlineFormat | None:
    """None unless this release quantizes this model that way, and safeserve knows what comes of it."""
    found = ONLINE_FORMATS.get(_OTHER_SPELLINGS.get(method or "", method or ""))
    return found if found and setup.release.has(found.needs) and not setup.shape.quantization else None


def online_methods(setup: Setup) -> list[str]:
    """Those worth proposing, with the most bits first. None has been rehearsed on an AMD GPU."""
    if not (setup.model and setup.card) or setup.card.rocm or falls_back_to_float32(setup):
        return []
    names = ("fp8_per_tensor", "mxfp4" if setup.shape.experts else "nvfp4_weight_only")
    formats = {name: online_format(setup, name) for name in names}
    generation = setup.generation or AMPERE[0]  # where only the GPU's size was given
    usable = {name: one for name, one in formats.items() if one and not _is_before(setup, one.least_capability)}
    return [name for name, one in usable.items() if generation in one.rehearsed_on]


def loads_checkpoint(setup: Setup) -> bool:
    """Whether its quantization is known to run. A format that is not in the table may run too."""
    least = CHECKPOINT_FORMATS.get(setup.shape.quantization)
    return bool(least and setup.card and not setup.card.rocm and not _is_before(setup, least))


def rejection(setup: Setup, settings: VllmSettings) -> str | None:
    """Why vLLM will not run this on this GPU, however much memory it has."""
    card, release, shape = setup.card, setup.release, setup.shape
    if not (card and card.capability):
        return None
    needs: dict[str, Capability] = {}
    # Any other build has more than numbers in its version, such as +cu129.
    if release.has(Feature.CUDA_13) and re.fullmatch(r"[\d.]+", str(release)):
        needs[f"the usual build of vLLM {release}"] = TURING
    if least := CHECKPOINT_FORMATS.get(shape.quantization):
        needs[f"a checkpoint in {shape.quantization}"] = least
    if online := online_format(setup, settings.quantization):
        needs[f"--quantization {settings.quantization}"] = online.least_capability
    if (settings.kv_cache_dtype or "").startswith("fp8") and release.has(Feature.FP8_CACHE_CHECK):
        needs[f"for this model, --kv-cache-dtype {settings.kv_cache_dtype}"] = _fp8_cache_needs(setup)
    for what, least in needs.items():
        if card.capability < least:
            wanted, has = (".".join(map(str, one)) for one in (least, card.capability))
            return f"{what} needs compute capability {wanted}, and the {card.name} has {has}"
    return None
