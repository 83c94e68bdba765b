"""Runs inside vLLM's environment, and answers each JSON line with what vLLM's own code makes of it.

A line is an object with `ask`, the name of a function below, and that function's arguments.
"""

import dataclasses
import inspect
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output.

from vllm import LLM  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402

parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def options():
    return {option: [action.dest, action.nargs] for option, action in serve._option_string_actions.items()}


def _arguments(words):
    with redirect_stderr(StringIO()) as complaint:
        try:
            arguments = parser.parse_args(["serve", *words])
        except SystemExit:
            raise ValueError(complaint.getvalue().rpartition("error: ")[2]) from None
    arguments.model = arguments.model_tag or arguments.model
    return arguments


def parse(words):
    """The parsed arguments, or None if the parser refuses them."""
    try:
        parsed = vars(_arguments(words))
    except Exception:
        return None
    del parsed["model_tag"]
    return parsed | {"compilation_config": vars(parsed["compilation_config"])}


def servers_own():
    """The flags that `LLM(...)` does not take."""
    taken = {field.name for field in dataclasses.fields(EngineArgs)} | set(inspect.signature(LLM.__init__).parameters)
    names = (action.dest for action in serve._actions if action.option_strings)
    return [name.replace("_", "-") for name in names if name not in taken]


def _configure(words, variables):
    os.environ.update(variables)
    try:
        arguments = _arguments(words)
        ServeSubcommand().validate(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        return {"error": repr(error)}
    return {"error": None, "cudagraph_mode": config.compilation_config.cudagraph_mode.name}


def configure(words, variables):
    """Whether a start gets as far as its engine's configuration. That changes global state, so a child does it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_configure, words, variables).result()


QUESTIONS = {"options": options, "parse": parse, "servers_own": servers_own, "configure": configure}
for question in map(json.loads, sys.stdin):
    answer = QUESTIONS[question.pop("ask")](**question)
    print(json.dumps(answer, default=repr), file=answers, flush=True)
