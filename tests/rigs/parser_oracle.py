"""Runs inside vLLM's environment: answers each JSON line of arguments with what vLLM's own parser makes of them."""

import json
import os
import sys

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output.

from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
options = {option: [action.dest, action.nargs] for option, action in serve._option_string_actions.items()}
print(json.dumps(options), file=answers, flush=True)
for line in sys.stdin:
    try:
        parsed = vars(parser.parse_args(["serve", *json.loads(line)]))
        parsed["model"] = parsed.pop("model_tag") or parsed["model"]
        parsed["compilation_config"] = vars(parsed["compilation_config"])
    except (SystemExit, Exception):
        parsed = None
    print(json.dumps(parsed, default=repr), file=answers, flush=True)
