"""`safeserve completion bash|zsh`."""

from argparse import Namespace
from collections.abc import Iterator

import shtab

from safeserve.budget.cards import CATALOGUE
from safeserve.cli.parser import TAKE_VLLM_FLAGS, Parser, build, with_safe_options
from safeserve.engine.flags import CURRENT
from safeserve.errors import Exit
from safeserve.remedies.setting_table import PERMISSIONS

# By the name that the help gives to a value.
_PATHS = dict.fromkeys(("FILE", "LOG", "PROFILE", "MODEL", "COMMAND"), shtab.FILE) | {"DIR": shtab.DIRECTORY}
_CHOICES = {
    # A shell would split a name at its spaces, and `--gpu` reads a dash as one.
    "--gpu": ["any", "list", *(card.name.replace(" ", "-") for card in CATALOGUE)],
    "--safe-allow": list(PERMISSIONS),
    "--safe-verify": ["none", "smoke", "stress"],
    "--safe-memory": ["all", "needed"],
}


def _add_vllm_flags(parser: Parser) -> None:
    for spelling, flag in CURRENT.items():
        if spelling.startswith("--") and spelling not in ("--help", *parser.options):
            if flag.most_values == 0:
                parser.add(spelling, action="store_true", help="vLLM's")
            else:
                parser.add(spelling, metavar="FILE" if flag.name == "config" else "VALUE", help="vLLM's")


def _parsers(parser: Parser) -> Iterator[Parser]:
    yield parser
    for command in parser.commands.values():
        yield from _parsers(command)


def run(arguments: Namespace) -> int:
    root = with_safe_options(build())
    _add_vllm_flags(root)
    for name in TAKE_VLLM_FLAGS:
        root.commands[name].add("model", metavar="MODEL", help="a folder, or a name on the hub")
        _add_vllm_flags(root.commands[name])
    for parser in _parsers(root):
        for action in (*parser.positionals, *parser.options.values()):
            if action.metavar in _PATHS:
                vars(action)["complete"] = _PATHS[str(action.metavar)]
        for option in _CHOICES.keys() & parser.options.keys():
            parser.options[option].choices = _CHOICES[option]
    print(shtab.complete(root, arguments.shell))
    return Exit.OK
