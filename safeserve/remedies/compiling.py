"""Which launches find their compilation in vLLM's cache. Those start sooner, and before 0.36 get a larger KV cache."""

from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import LogFact
from safeserve.engine.vllm_settings import SPELLINGS, VllmSettings
from safeserve.remedies.types import Attempt

NOT_IN_THE_KEY = [setting for setting, spelling in SPELLINGS.items() if not spelling.recompiles]
_BLANKS = dict.fromkeys(NOT_IN_THE_KEY)


def compile_key(setup: Setup, settings: VllmSettings) -> VllmSettings:
    """With `--max-model-len auto` vLLM compiles for the model's whole context, and shortens it afterwards."""
    return replace(settings, max_model_len=settings.fixed_length or setup.default_length, **_BLANKS)  # type: ignore[arg-type]


def has_compiled(attempt: Attempt) -> bool:
    return LogFact.COMPILED in attempt.diagnosis.signs


def was_warm(attempt: Attempt) -> bool:
    return LogFact.COMPILE_REUSED in attempt.diagnosis.signs and not has_compiled(attempt)


def keeps_compilations(setup: Setup, history: Sequence[Attempt]) -> bool:
    """False once vLLM has compiled one thing twice, or has sized its cache without a word about compiling."""
    compiled = [compile_key(setup, attempt.settings) for attempt in history if has_compiled(attempt)]
    sized = (one for one in history if one.diagnosis.figures.keys() & {"available_kv_bytes", "max_concurrency"})
    is_silent = any(not (one.settings.eager or has_compiled(one) or was_warm(one)) for one in sized)
    return len(set(compiled)) == len(compiled) and not (is_silent or setup.is_emulated)


def warm_keys(setup: Setup, history: Sequence[Attempt]) -> frozenset[VllmSettings]:
    """What the next launch finds compiled. A failed start keeps its compilation too."""
    keys = (compile_key(setup, one.settings) for one in history if has_compiled(one) or was_warm(one))
    return frozenset(keys if keeps_compilations(setup, history) else ())
