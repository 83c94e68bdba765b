"""What each player's launches cost the user, against the expert's answer."""

import json
import re
from statistics import mean, median

from scripts.tools.tables import markdown_table

from .situation import model_folder

# What a rescue should keep, and how much of the expert's.
KEPT = {
    "context": ("Context", 0.9),
    "cache_tokens": ("KV cache", 0.9),
    "batched_tokens": ("Tokens in a step", 0.5),
    "sequences": ("Sequences", 0.5),
}
HEADROOM = ("--gpu-memory-utilization", "--kv-cache-memory-bytes")
LARGEST_GRAPH, FEWEST_TOKENS_FOR_EXPERTS = 512, 2048  # vLLM makes no larger graph by itself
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


def config_of(situation):
    config = json.loads((model_folder(situation.model) / "config.json").read_text())
    return config.get("text_config", config)


def whole_context(situation):
    return config_of(situation)["max_position_embeddings"]


def is_slow(situation, got):
    """Whether some batches decode without a graph, or experts read prompts in small steps."""
    has_experts = any("experts" in name for name in config_of(situation))
    uncovered = got["graph_requests"] < min(got["sequences"], LARGEST_GRAPH)
    return uncovered, has_experts and got["batched_tokens"] < FEWEST_TOKENS_FOR_EXPERTS


def changed_settings(series):
    """What differs between the typed command and the last launch. An `auto` that shortened nothing is no change."""
    situation, last = series.situation, series.steps[-1]
    typed, final = situation.settings(situation.words()), situation.settings(last.words)
    if (
        "max-model-len" not in typed
        and last.recording.replies
        and served(series)["context"] == whole_context(situation)
    ):
        final.pop("max-model-len", None)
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
    beside_headroom = [flag for flag in changed_settings(series) if not flag.startswith(HEADROOM)]
    row["no_more_settings"] = len(beside_headroom) <= len(changed_settings(expert))
    # More of one thing does not make up for less of another.
    row |= {name: min(1, got[name] / best[name]) for name in KEPT}
    row["keeps_enough"] = all(row[name] >= least for name, (_, least) in KEPT.items())
    slow = zip(is_slow(series.situation, got), is_slow(series.situation, best), strict=True)
    return row | {"needlessly_slow": any(ours and not theirs for ours, theirs in slow)}


def _mean(rows, key):
    return f"{mean(row[key] for row in rows):.2f}" if rows else "none"


def _count(rows, key):
    return f"{sum(row[key] for row in rows)}/{len(rows)}"


def _kept(rows, key, least):
    shares = [row[key] for row in rows]
    return f"{median(shares):.0%}; {sum(share >= least for share in shares)}/{len(shares)}" if shares else "none"


def _column(rows):
    rescued = [row for row in rows if row["rescued"]]
    most_launches = max((row["launches"] for row in rescued), default=0)
    return {
        "Rescued": f"{len(rescued)}/{len(rows)}",
        "Launches of a rescue: mean; most": f"{_mean(rescued, 'launches')}; {most_launches}",
        "Compiles of a rescue: mean": _mean(rescued, "compiles"),
        "Settings changed: mean": _mean(rescued, "settings"),
        "No more settings than the expert, besides the headroom": _count(rescued, "no_more_settings"),
        **{
            f"{label} kept: median; {least:.0%} or more": _kept(rescued, key, least)
            for key, (label, least) in KEPT.items()
        },
        "All four kept": _count(rescued, "keeps_enough"),
        "Lost graphs, or under 2,048 tokens for experts, unlike the expert": _count(rescued, "needlessly_slow"),
    }


def table(games):
    """Each game maps a player's name to its series in one situation."""
    columns = {name: _column([judge(game[name], game["expert"]) for game in games]) for name in games[0]}
    return markdown_table("Measure (emulated)", columns)
