"""Which of vLLM's processes a line comes from. The API server logs what clients send; the engine and workers do not."""

import re

from safeserve.diagnosis.lines import Line

_ENGINE_FILE = re.compile(r"core(\.py)?$|executor|worker|runner|(?<!serving_)engine\.py")


def is_engines_own(line: Line, engine_has_prefix: bool) -> bool:
    """`engine_has_prefix`: this log has shown that the engine's lines begin with its name and id."""
    if line.from_api_server:
        return False
    if line.process and not line.is_record:
        return True
    # Ranks that write at the same moment can part a line from its prefix, but not from the name of its file.
    if line.source:
        return _ENGINE_FILE.search(line.source) is not None
    return line.is_record or not engine_has_prefix
