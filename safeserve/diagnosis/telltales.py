"""The quick test of whether a line is worth reading, which lets the rest of a busy log pass at speed."""

from safeserve.diagnosis import patterns, platforms, sites

# Every line worth reading holds one of these, or the longest literal of a row that holds none of them.
_COMMON_WORDS = (
    "rror", "ERROR", "xception", "emory", "KV", "raph", "model", "engine", "Engine", "Traceback", "File ", ", in ",
    "args: ", "version", "tokens per", "max_num_", "shards", "blocks: ", "block size", "Encoder cache", "Dynamo",
    "Model load", "Starting vLLM", "startup complete", "is ready to", "oom", "OOM", "ALLOC", "alloc", "OUT_OF", "shm",
    "fault", "Worker", "reempt", "in use", "gated", "peak", "died", "Killed", "supported", "Ignoring",
    "shutdown", "Shutting", "Exit Code", "Invocation of", "Dumping scheduler", *sites.CALLS,
)  # fmt: skip
_TELLTALES = _COMMON_WORDS + tuple(
    max(row.literals, key=len)
    for row in (*patterns.MARKERS, *patterns.SIGNATURES, *patterns.DECLARATIONS, *platforms.CIRCUMSTANCES)
    if not any(word in row.template for word in _COMMON_WORDS)
)
_LONGEST_WORDS = {telltale: max(telltale.split(), key=len) for telltale in _TELLTALES}


def telltale_lines(text: str) -> set[str]:
    """The lines that hold a telltale.

    A busy log repeats itself, so its distinct words are a small part of it. A telltale is looked for in the whole text
    only when its longest word is among them, which keeps a new row from slowing every line.
    """
    vocabulary = " ".join(set(text.split()))
    present = [telltale for telltale, word in _LONGEST_WORDS.items() if word in vocabulary and telltale in text]
    lines = text.split("\n") if present else []
    return {line for telltale in present for line in lines if telltale in line}
