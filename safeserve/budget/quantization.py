"""How many bits each matrix takes, from a checkpoint's `quantization_config`."""

import fnmatch
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from safeserve.budget.config import Config

PLAIN_BITS = 16
_MXFP4_BITS, _NVFP4_BITS = 4.25, 4.5  # An 8-bit scale for each 32 weights, or for each 16.
_IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
# GPTQ and AutoRound give single modules other sizes under these keys.
_EXCEPTION_KEYS = ("dynamic", "extra_config")
# What checkpoints put in front of a layer's name.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_OUTSIDE_THE_DECODER = re.compile(r"vis(ion|ual)|audio|mtp")


class _Modules:
    """A list of modules, which methods give as whole names, parts of names, shell patterns or `re:` expressions."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in map(str, entries):
            if entry.startswith("re:") or "*" in entry:
                pattern = entry[3:] if entry.startswith("re:") else fnmatch.translate(entry.rstrip("*") + "*")
                with suppress(re.error, OverflowError, RecursionError):
                    self._patterns.append(re.compile(pattern))
            elif not _OUTSIDE_THE_DECODER.search(entry):
                # A layer's routed experts are all quantized alike.
                self._names.add(re.sub(r"^.*\.(?=layers\.|lm_head)|(?<=\.experts)\..*", "", entry))

    def __contains__(self, name: str) -> bool:
        words = name.split(".")
        spans = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        if not self._names.isdisjoint(spans):
            return True
        name = name.replace(".experts.", ".experts.0.")
        return any(pattern.match(prefix + name) for pattern in self._patterns for prefix in _PREFIXES)


def _bits(method: str, details: Config) -> float | None:
    """For each weight, including its share of the scales and zero points."""
    if bits := details.number("bits", "num_bits", "w_bit"):
        group = details.number("group_size")
        scale_bits = 8 if details.get("type") == "float" else 16
        return bits + scale_bits / group if group else bits
    words = f"{method} {details.get('quant_algo')}".lower()
    if "fp4" in words or "bitsandbytes" in words:
        return 8 if details.get("load_in_8bit") else _MXFP4_BITS if "mxfp4" in words else _NVFP4_BITS
    return 8 if "fp8" in words or "int8" in words else None


def _scale_block(details: Config) -> int:
    groups = details.section("config_groups")
    schemes = [details, *(groups.section(name).section("weights") for name in groups.values)]
    blocks = [side for one in schemes for key in ("weight_block_size", "block_structure") for side in one.entries(key)]
    sizes = [*(one.number("group_size") for one in schemes), *(side for side in blocks if isinstance(side, int))]
    return max(1, *sizes)


class Quantization:
    def __init__(self, stated: Config, text: Config) -> None:
        self.method = str(stated.get("quant_method") or "").lower()
        details = stated
        if stated.section("producer").get("name") == "modelopt" and stated.get("quantization"):
            self.method, details = "modelopt", stated.section("quantization")  # as in hf_quant_config.json
        self._ignored = _Modules(entry for key in _IGNORE_KEYS for entry in details.entries(key))
        self.ignores_draft = any("mtp" in str(entry) for key in _IGNORE_KEYS for entry in details.entries(key))
        self._usual: float | None = None
        self._targets: list[tuple[_Modules, float | None]] = []
        if self.method:
            self._read_sizes(details, text)
        sizes = [bits for _, bits in self._targets] + ([self._usual] if self._usual else [])
        self.least_bits = min(filter(None, sizes), default=None)
        self.scale_block = _scale_block(details)

        cache = details.get("kv_cache_scheme", "kv_cache_quant_algo") if self.method else None
        self.fp8_cache = cache.get("num_bits") == 8 if isinstance(cache, dict) else str(cache).upper() == "FP8"
        self.unmodelled = [f"the quantization key {key}" for key in _EXCEPTION_KEYS if details.get(key)]
        if stated.values and not (sizes and all(sizes)):
            self.unmodelled.append(f"{self.method or 'unnamed'} quantization")
        if cache and not self.fp8_cache:
            self.unmodelled.append("the checkpoint's quantized cache")

    def _read_sizes(self, details: Config, text: Config) -> None:
        by_layer, groups = details.section("quantized_layers"), details.section("config_groups")
        if "mxfp4" in self.method or "fp4" in str(text.get("expert_dtype") or details.get("store_dtype")):
            self._targets.append((_Modules(["experts"]), _MXFP4_BITS))
        if by_layer.values:
            names: dict[float | None, list[str]] = {}
            for name in by_layer.values:
                names.setdefault(_bits("", by_layer.section(name)), []).append(name)
            self._targets += [(_Modules(listed), bits) for bits, listed in names.items()]
        elif groups.values:
            for group in map(groups.section, groups.values):
                bits, targets = _bits("", group.section("weights")), group.entries("targets") or ["Linear"]
                self._targets.append((_Modules(targets), bits))
                self._usual = bits if "Linear" in targets else self._usual
        elif "mxfp4" not in self.method:
            self._usual = _bits(self.method, details)
            if details.get("lm_head"):
                self._targets.append((_Modules(["lm_head"]), self._usual))

    def bits(self, name: str) -> float:
        if not self.least_bits or name in self._ignored:
            return PLAIN_BITS
        usual = None if name == "lm_head" else self._usual
        return next((bits for modules, bits in self._targets if name in modules), usual) or PLAIN_BITS
