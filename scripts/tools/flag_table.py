"""Writes safeserve/engine/flag_names.py from the parser of the newest vLLM. A test keeps the committed one current."""

import json
import os
import textwrap
from contextlib import contextmanager

from safeserve.engine import flag_names
from tests.rigs import official
from tests.rigs.harness import ROOT
from tests.rigs.official_rig import oracle

PATH = ROOT / "safeserve/engine/flag_names.py"
HEADING = '"""The flags of `vllm serve`. `scripts/generate --flags` writes this file from the parser of vLLM {}."""\n'
# Each list, its comment, and which flags belong in it. Every flag is in one of the first four.
GROUPS = {
    "SWITCHES": ("No value and no negation.", lambda flag: flag["kind"] == "switch"),
    "TOGGLES": (
        "No value; `--no-x` negates them, and `--enable-x` pairs with `--disable-x`.",
        lambda flag: flag["kind"] == "toggle",
    ),
    "LISTS": ("One value or more.", lambda flag: flag["is_list"]),
    "SINGLE": (
        "One value (`--hf-token` may go without).",
        lambda flag: not flag["is_list"] and flag["kind"] not in ("switch", "toggle"),
    ),
    "SERVERS_OWN": ("`LLM(...)` has no argument for these.", lambda flag: flag["is_servers_own"]),
    "TEXTS": ("Their values are any text, even one that looks like a number.", lambda flag: flag["kind"] == "text"),
    "STRUCTURES": ("The parser builds their values, mostly from JSON.", lambda flag: flag["kind"] == "structure"),
    "FOLDED": ("The parser reads `Some-Name` as `some_name`.", lambda flag: flag["kind"] == "folded"),
}


@contextmanager
def parser_of(release):
    with oracle(
        "parser_oracle.py", os.environ | official.LOOPBACK_ONLY | {"VLLM_TARGET_DEVICE": "cpu"}, release
    ) as ask:
        yield ask


def listed_names():
    return {name for group in list(GROUPS)[:4] for name in getattr(flag_names, group).split()}


def _mapping(comment, name, rows):
    lines = "".join(f"    {json.dumps(key)}: {json.dumps(value)},\n" for key, value in sorted(rows.items()))
    return f"# {comment}\n{name}: dict[str, str] = " + (f"{{\n{lines}}}\n" if rows else "{}\n")


def text_of(flags, release):
    """What came and went is found by comparing `flags` with the table as it stands."""
    parts = [HEADING.format(release)]
    for group, (comment, belongs) in GROUPS.items():
        names = textwrap.fill(
            " ".join(sorted(name for name in flags if belongs(flags[name]))), 120, break_on_hyphens=False
        )
        parts.append(f'# {comment}\n{group} = """\n{names}\n"""\n')
    own_spellings = ("--", "--no-", "--enable-", "--disable-")
    aliases = {
        option: name
        for name, flag in flags.items()
        for option in flag["options"]
        if not any(option == prefix + stem for prefix in own_spellings for stem in (name, name.partition("-")[2]))
    }
    added = flag_names.ADDED | dict.fromkeys(flags.keys() - listed_names(), release)
    removed = flag_names.REMOVED | dict.fromkeys(listed_names() - flags.keys(), release)
    parts.append(_mapping("Other spellings.", "ALIASES", aliases))
    parts.append(_mapping("The first release that has the flag, where an earlier table lacked it.", "ADDED", added))
    parts.append(_mapping("The first release that lacks the flag, where an earlier table had it.", "REMOVED", removed))
    return "\n".join(parts)


if __name__ == "__main__":
    official.require_offline()
    with parser_of(official.RELEASES[0]) as ask:
        PATH.write_text(text_of(ask({"ask": "flags"}), official.RELEASES[0]))
