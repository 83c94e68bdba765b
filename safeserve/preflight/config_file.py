"""A YAML file for `--config`, read as vLLM reads it."""

import re
from pathlib import Path
from typing import Any

from safeserve.engine.command import config_words
from safeserve.errors import UsageError
from safeserve.files import read_bounded, reason
from safeserve.units import MIB

MOST_BYTES = MIB
MOST_DEPTH = 32
# Counted with aliases expanded, since a few lines of them can stand for billions of values.
MOST_VALUES = 100_000


def read_config_text(name: str) -> str:
    try:
        data = read_bounded(Path(name), MOST_BYTES)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name}: {reason(error)}") from None
    if not name.endswith((".yaml", ".yml")):
        raise UsageError(f"{name}: vLLM reads a config file only if its name ends in .yaml or .yml")
    if b"\0" in data:
        raise UsageError(f"{name} is UTF-16 or binary, which vLLM cannot read; save it as UTF-8")
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))  # Line ends are read as vLLM's `open` reads them.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8, which vLLM cannot read; save it as UTF-8") from None


def _check_limits(text: str, name: str) -> None:
    import yaml

    values, anchored = 0, dict[str, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        # An alias to a collection that is still open is a cycle.
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) and event.anchor else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchored[event.anchor or ""] = MOST_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor or ""] = values - before
        if len(opened) > MOST_DEPTH or values > MOST_VALUES:
            raise UsageError(f"{name} is nested more than {MOST_DEPTH} deep or holds more than {MOST_VALUES:,} values")


def parse_config(text: str, name: str) -> dict[str, Any]:
    import yaml  # It is slow to import, and a first start has no file.

    try:
        _check_limits(text, name)
        config = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a key.
        lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        where = f"line {lines[0]}" + (f" or line {lines[-1]}" if len(lines) > 1 else "") if lines else "at its end"
        raise UsageError(f"{name}, {where}: {error.problem or error.context}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name}: {reason(error)}") from None
    except (LookupError, AttributeError, TypeError, ArithmeticError):  # PyYAML's own, as for `!!bool x`
        raise UsageError(f"{name}: a value does not suit its `!!` tag or its form; put it in quotes") from None
    if config is None:
        raise UsageError(f"{name} is empty, and vLLM crashes on an empty config file")
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise UsageError(f"{name}, line 1: expected `flag-name: value` lines")
    for key, value in config.items():
        try:
            if b"\0" in " ".join(config_words({key: value})).encode(errors="surrogateescape"):
                raise ValueError("it holds a NUL character")
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name}: {key[:80]!r} cannot be an argument: {reason(error)}") from None
    return config
