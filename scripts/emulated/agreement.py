"""The estimate against a rehearsal, for a few models that between them use every term of the budget."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from safeserve.units import GIB
from tests.rigs.runnable_models import write_runnable_model

from . import recordings
from .coverage import plan

MOST_ERROR_GIB = 0.5
CARDS = {
    "qwen3.5-9b": "H100",  # a hybrid
    "qwen3-30b-moe": "H100",
    "qwen3-8b": "H200",
    "llama-8b": "L40S",
    "qwen3-4b": "RTX 4090",
    "gemma2-9b": "A100 40GB",  # sliding windows
}


def _agrees(release, name):
    words = [write_runnable_model(recordings.folder() / "models", name), "--gpu", CARDS[name]]
    estimated, rehearsed = plan(*words, release=release), plan(*words, "--rehearse", release=release)
    errors = {term: (size - rehearsed["budget"][term]) / GIB for term, size in estimated["budget"].items()}
    terms = ", ".join(
        f"{term} {errors[f'{term}_bytes']:+.2f}" for term in ("weights", "activation", "non_torch", "cuda_graph")
    )
    if not rehearsed["rehearsed"]:
        return print(f"{name} on {CARDS[name]}: NOT REHEARSED", flush=True)
    print(
        f"{name} on {CARDS[name]}: {rehearsed['budget']['kv_cache_bytes'] / GIB:.2f} GiB of KV cache; "
        f"the estimate is off by {errors['kv_cache_bytes']:+.2f} ({terms})",
        flush=True,
    )
    return abs(errors["kv_cache_bytes"]) <= MOST_ERROR_GIB


def estimates_agree(release):
    with ThreadPoolExecutor(recordings.LAUNCHES_AT_ONCE) as pool:
        return all(list(pool.map(partial(_agrees, release), CARDS)))
