"""Which flag a spelling means, as vLLM's parser would resolve it."""

import re
from dataclasses import dataclass

from safeserve.engine import flag_names
from safeserve.engine.release import Feature, Release


@dataclass(frozen=True)
class Flag:
    name: str  # the long name, without dashes or negation
    spelling: str  # the long spelling with the same effect as what was typed, such as `no-enable-lora`
    most_values: int | None  # None when there is no limit
    negated: bool = False


def _table() -> dict[str, Flag]:
    flags = [Flag(name, name, 0) for name in flag_names.SWITCHES.split()]
    flags += [Flag(name, name, 1) for name in flag_names.SINGLE.split()]
    flags += [Flag(name, name, None) for name in flag_names.LISTS.split()]
    for name in flag_names.TOGGLES.split():
        verb, _, subject = name.partition("-")
        flags += [Flag(name, name, 0), Flag(name, f"no-{name}", 0, negated=True)]
        if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
            flags.append(Flag(name, f"{opposite}-{subject}", 0, negated=True))
    table = {f"--{flag.spelling}": flag for flag in flags}
    return table | {alias: table[f"--{name}"] for alias, name in flag_names.ALIASES.items()}


CURRENT = _table()
_RETIRED = {f"--{name}": Flag(name, name, 1) for name in flag_names.RETIRED.split()}
_RETIRED["--cuda-graph-sizes"] = Flag("cuda-graph-sizes", "cuda-graph-sizes", None)
# A prefix that newer flags made ambiguous still means one of these to an older release.
_LONG_STANDING = {"max-model-len", "max-num-seqs", "max-num-batched-tokens", "kv-cache-dtype", "cpu-offload-gb"}


def resolve(option: str, release: Release) -> Flag | None:
    """The flag behind an option without its `=value` or dotted keys; None for one that safeserve does not know."""
    if option == "-O":
        option = "--optimization-level" if release.has(Feature.OPTIMIZATION_LEVEL) else "--compilation-config"
    if option.startswith("--"):
        option = option.replace("_", "-")
    if exact := CURRENT.get(option) or _RETIRED.get(option):
        return exact
    matches = {flag for spelling, flag in CURRENT.items() if spelling.startswith(option)}
    if len(matches) > 1 and not release.has(Feature.EXTENSIBLE_CACHE):
        matches = {flag for flag in matches if flag.name in _LONG_STANDING}
    return matches.pop() if len(matches) == 1 else None


def human_int(text: str) -> int:
    """Read `32k` as 32,000 and `32K` as 32,768, as vLLM does. Raises ValueError."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])", text.strip())
    if not match:
        return int(text)
    number, suffix = match.groups()
    power = "kmgt".index(suffix.lower()) + 1
    return int(float(number) * 1000**power if suffix.islower() else int(number) * 1024**power)
