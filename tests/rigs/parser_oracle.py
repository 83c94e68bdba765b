"""Runs inside vLLM's environment, and answers each JSON line with what vLLM's own code makes of it.

A line is an object with `ask`, the name of a function below, and that function's arguments.
"""

import dataclasses
import inspect
import json
import multiprocessing
import os
import sys
from argparse import BooleanOptionalAction
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output.


from vllm import LLM, envs, triton_utils  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.v1.engine.llm_engine import LLMEngine  # noqa: E402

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


def _made_of(action, text):
    try:
        return (action.type or str)(text)
    except Exception as error:
        return error


def _kind(action):
    if action.nargs == 0:
        return "toggle" if isinstance(action, BooleanOptionalAction) else "switch"
    if _made_of(action, "A-b") == "a_b":
        return "folded"
    if action.choices:
        return "choice"
    if isinstance(_made_of(action, "{}"), dict):
        return "structure"
    one = _made_of(action, "1")
    return "text" if one == "1" else "number" if isinstance(one, int | float) else "structure"


def flags():
    """Each flag of `vllm serve`, with what the parser does with its values."""
    taken = {field.name for field in dataclasses.fields(EngineArgs)} | set(inspect.signature(LLM.__init__).parameters)
    return {
        action.dest.replace("_", "-"): {
            "options": action.option_strings,
            "kind": _kind(action),
            "is_list": action.nargs in ("+", "*"),
            "is_servers_own": action.dest not in taken,
        }
        for action in serve._actions
        if action.option_strings
    }


def variables():
    return [name for name in envs.environment_variables if name.startswith("VLLM_")]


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


class _Configured(Exception):
    pass


def _construct(keywords):
    def stop_before_the_engine(engine_args, usage_context, **_):
        engine_args.create_engine_config(usage_context)
        raise _Configured

    LLMEngine.from_engine_args = stop_before_the_engine
    triton_utils.HAS_TRITON = True  # The CPU platform asks for it, though no kernel runs here.
    try:
        LLM(**keywords)
    except _Configured:
        return None
    except Exception as error:
        return repr(error)


def construct(keywords):
    """The error with which `LLM(...)` refuses these, or None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_construct, keywords).result()


QUESTIONS = {function.__name__: function for function in (options, parse, flags, variables, configure, construct)}
for question in map(json.loads, sys.stdin):
    answer = QUESTIONS[question.pop("ask")](**question)
    print(json.dumps(answer, default=repr), file=answers, flush=True)
