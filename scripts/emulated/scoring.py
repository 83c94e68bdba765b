"""What each player's launches cost the user, against the expert's answer."""

import json
import re
from statistics import mean, median

from scripts.tools.tables import markdown_table

KEPT = {
    "context": "Context",
    "cache_tokens": "KV cache",
    "batched_tokens": "Batched tokens",
    "sequences": "Sequences",
    "graph_requests": "Largest batch with a CUDA graph",
}
MOST_OF_IT = 0.9
CACHE_LABELS = ("num_gpu_blocks", "block_size")


def served(series):
    """What the last launch offers, by vLLM's own account where it gives one."""
    last = series.steps[-1]
    replies, log = last.recording.replies, last.recording.start_log
    blocks, block_tokens = (int(re.search(rf'\b{name}="(\d+)"', replies["/metrics"])[1]) for name in CACHE_LABELS)
    tokens, sequences = series.situation.batch_limits(last.words)
    largest_graphs = re.findall(r"'max_(?:decode_cudagraph_capture_requests|cudagraph_capture_size)': (\d+)", log)
    return {
        "context": json.loads(replies["/v1/models"])["data"][0]["max_model_len"],
        "cache_tokens": blocks * block_tokens,
        "batched_tokens": tokens,
        "sequences": sequences,
        "graph_requests": min(sequences, *map(int, largest_graphs)),
    }


def changed_settings(series):
    """What differs between the typed command and the last launch."""
    situation, last = series.situation, series.steps[-1]
    typed, final = situation.settings(situation.words()), situation.settings(last.words)
    flags = [
        " ".join(final.get(name, [f"(no --{name})"])) for name in typed | final if typed.get(name) != final.get(name)
    ]
    return flags + [f"{name}={value}" for name, value in last.variables.items()]


def judge(series, expert):
    row = {"launches": len(series.steps), "compiles": sum(step.recording.compiled for step in series.steps)}
    if not (series.steps and series.steps[-1].recording.held):
        return row | {"rescued": False}
    got, best = served(series), served(expert)
    row |= {"rescued": True, "settings": len(changed_settings(series))}
    row["no_more_settings"] = row["settings"] <= len(changed_settings(expert))
    # More of one thing does not make up for less of another, and where the expert has no graphs none can be lost.
    return row | {name: min(1, got[name] / best[name]) for name in KEPT if best[name]}


def _mean(rows, key):
    return f"{mean(row[key] for row in rows):.2f}" if rows else "none"


def _kept(rows, key):
    shares = [row[key] for row in rows if key in row]
    return f"{median(shares):.0%}; {sum(share >= MOST_OF_IT for share in shares)}/{len(shares)}" if shares else "none"


def _column(rows):
    rescued = [row for row in rows if row["rescued"]]
    most_launches = max((row["launches"] for row in rescued), default=0)
    return {
        "Rescued": f"{len(rescued)}/{len(rows)}",
        "Launches of a rescue: mean; most": f"{_mean(rescued, 'launches')}; {most_launches}",
        "Compiles of a rescue: mean": _mean(rescued, "compiles"),
        "Settings changed: mean": _mean(rescued, "settings"),
        "No more settings changed than by the expert": f"{sum(r['no_more_settings'] for r in rescued)}/{len(rescued)}",
        **{f"{label} kept: median; {MOST_OF_IT:.0%} or more": _kept(rescued, key) for key, label in KEPT.items()},
    }


def table(games):
    """Each game maps a player's name to its series in one situation."""
    columns = {name: _column([judge(game[name], game["expert"]) for game in games]) for name in games[0]}
    return markdown_table("Measure (emulated)", columns)
