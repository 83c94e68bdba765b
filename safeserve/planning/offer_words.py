"""An offer in words: what it takes, and what it gives."""

from collections.abc import Iterator, Sequence

from safeserve.budget.support import online_format
from safeserve.engine.vllm_settings import label_of
from safeserve.planning.offers import Offer
from safeserve.planning.variants import Variant
from safeserve.remedies.setting_table import HEADROOM
from safeserve.units import counted

# For a setting that an offer has changed. Those that cost little need no words: the command shows them.
_BY_SETTING = {
    "text_only": "text only (no images, video or audio)",
    "speculation": "no speculative decoding",
    "kv_cache_dtype": "an fp8 KV cache",
    "cpu_offload_gb": "{new:g} GiB of the weights in host RAM (many times slower)",
    "eager": "no CUDA graphs (slower)",
    "max_num_seqs": "at most {new} requests at once",
    "max_pixels": "smaller images",
    "media_limit": "fewer images in a prompt",
    "max_loras": "fewer LoRA adapters on the GPU",
}


def _ingredients(asked: Variant, offer: Offer) -> Iterator[str]:
    variant, settings = offer.variant, offer.settings
    changed = asked.permitted.differences(settings)
    if copy := variant.copy:
        yield f"the {int(copy.model.shape.weight_bits or 0)}-bit copy {copy.name}"
    if "quantization" in changed and (online := online_format(variant.setup, settings.quantization)):
        yield f"the weights quantized to {int(online.bits)} bits while they load"
    ranks, stages = variant.setup.ranks(settings), variant.setup.fixed_flags.pipeline_parallel
    if ranks != asked.setup.ranks(asked.typed) or "tensor_parallel" in changed:
        yield counted(ranks, "GPU") + (f" in {stages} pipeline stages" if stages > 1 else "")
    unset = (name for name in HEADROOM if getattr(asked.typed, name) and not getattr(settings, name))
    yield from (f"no {label_of(name)}" for name in unset)
    yield from (f"{option} {value}" if value else f"no {option}" for option, value in variant.options.items())
    for setting, words in _BY_SETTING.items():
        is_spare = setting == "max_num_seqs" and variant.policy.concurrency
        if setting in changed and not is_spare and (new := getattr(settings, setting)) is not None:
            yield words.format(new=new)


def _tokens(offer: Offer, whole: int) -> str:
    length = offer.length
    if length >= whole:
        return f"all {whole:,} tokens"
    if offer.settings.fixed_length:
        return f"{length:,} tokens"
    step = 1000 if length >= 10_000 else 100
    return f"about {length // step * step:,} tokens"


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def offer_in_words(asked: Variant, offer: Offer, corrections: Sequence[str] = ()) -> str:
    """Such as "with 2 GPUs, it fits with about 17,000 tokens"."""
    takes = listed([*corrections, *_ingredients(asked, offer)]) or "these flags"
    fits = "should fit" if offer.is_guess else "fits"
    whole, typed, settings = asked.whole_length, asked.typed, offer.settings
    has_fewer_bits = (settings.quantization or typed.quantization) != typed.quantization or offer.variant.copy
    is_lossy = has_fewer_bits or settings.kv_cache_dtype != typed.kv_cache_dtype
    return f"with {takes}, it {fits} with {_tokens(offer, whole)}{', and may lose accuracy' if is_lossy else ''}"
