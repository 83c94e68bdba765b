"""A stand-in `vllm` that starts in a fraction of a second: real processes, signals and HTTP over a memory ledger.

It shares no code with safeserve. `STANDIN` holds the fields of `ledger.World` as JSON.
"""

import json
import os
import sys

NEWEST = "0.35.0"


def run():
    """safeserve asks for the version before every start, so that answer does not wait for the server's imports."""
    if sys.argv[1:] == ["--version"]:
        print(json.loads(os.environ.get("STANDIN", "{}")).get("version", NEWEST))
    else:
        from .main import main

        main()
