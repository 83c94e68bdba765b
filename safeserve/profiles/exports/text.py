"""Writing words so that a shell, Compose and Kubernetes read them as they are."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import yaml


def lines_by_flag(words: Sequence[str]) -> list[list[str]]:
    lines: list[list[str]] = [[]]
    for word in words:
        lines += [[]] if word.startswith("--") else []
        lines[-1].append(word)
    return [line for line in lines if line]


def shell_lines(words: Sequence[str]) -> list[str]:
    return list(map(shlex.join, lines_by_flag(words)))


def script(heading: Iterable[str], command_lines: Sequence[str]) -> str:
    """Further arguments of the script go to the server."""
    return "\n".join(["#!/bin/sh", *heading, " \\\n  ".join([*command_lines, '"$@"'])]) + "\n"


def literal(text: str) -> str:
    """Compose, Kubernetes and systemd's command lines all expand `$`, and read `$$` as the character itself."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes any text that some YAML parser might read as a number, a date or a boolean."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"(--)?[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_file(heading: Iterable[str], *documents: dict[str, Any]) -> str:
    return "\n".join([*heading, yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**31)])
