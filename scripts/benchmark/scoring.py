"""What a strategy's result in one situation cost the user, and the table over many."""

from dataclasses import replace
from statistics import mean, median

from scripts.tools.tables import markdown_table

from .exhaustive import can_be_served, every_start

TYPICAL_REQUEST_TOKENS = 2000
FEW_SEQUENCES, FEW_TOKENS = 16, 256
LARGEST_GRAPH = 512  # vLLM makes none larger by itself


def judge(case, result):
    row = {"launches": result.launches, "served": bool(result.start), "nvml": case.nvml}
    row |= {"works": case.start().serves, "possible": can_be_served(case)}
    if not result.start:
        return row | {"kept_promise": bool(result.promised) and not can_be_served(case, result.promised)}
    start, flags, wanted = result.start, result.start.flags, case.wanted_length
    row["as_asked"] = result.launches == 1 and replace(flags, length=start.length) == replace(case.flags, length=wanted)
    if row["works"]:
        return row
    rivals = [start, *every_start(case, flags, result.launches)]
    row["context"] = min(start.length, wanted) / max(min(rival.length, wanted) for rival in rivals)
    row["requests"] = start.requests_at_once(TYPICAL_REQUEST_TOKENS) / max(
        rival.requests_at_once(TYPICAL_REQUEST_TOKENS) for rival in rivals
    )
    typed, final = replace(case.flags, length=wanted), replace(flags, length=min(start.length, wanted))
    row["settings"] = sum(value != vars(typed)[name] for name, value in vars(final).items())
    row["few_sequences"] = start.step_seqs <= FEW_SEQUENCES < case.start().seqs
    row["few_tokens"] = start.step_tokens <= FEW_TOKENS
    row["uncovered"] = 0 < max(start.sizes, default=0) < min(start.step_seqs * (1 + flags.drafts), LARGEST_GRAPH)
    with_graphs = every_start(case, replace(flags, eager=False), result.launches) if flags.eager else []
    row["needless_eager"] = any(rival.length >= min(start.length, wanted) for rival in with_graphs)
    return row


def failing(rows):
    """The situations in which the plain command fails, and the exhaustive search serves."""
    return [row for row in rows if row["possible"] and not row["works"]]


def _share(rows, test):
    count = sum(map(test, rows))
    return f"{count}/{len(rows)} ({count / len(rows):.1%})" if rows else "none"


def _mean(rows, key="launches"):
    return f"{mean(row[key] for row in rows):.2f}" if rows else "none"


def _spread(rows, key):
    values = [row[key] for row in rows]
    return f"{median(values):.0%}; {mean(value > 0.8 for value in values):.0%}" if values else "none"


def _column(rows):
    curable = failing(rows)
    rescued = [row for row in curable if row["served"]]
    working = [row for row in rows if row["works"]]
    hopeless = [row for row in rows if not (row["possible"] or row["served"])]
    with_nvml, without = ([row for row in curable if row["nvml"] == nvml] for nvml in (True, False))
    return {
        "Rescued": _share(curable, lambda row: row["served"]),
        "Lost because a restart keeps the context": _share(curable, lambda row: row.get("kept_promise", False)),
        "Rescued within 4 launches": _share(curable, lambda row: row["served"] and row["launches"] <= 4),
        "Mean launches": _mean(curable),
        "Mean launches with NVML; without": f"{_mean(with_nvml)}; {_mean(without)}",
        "Settings changed: mean": _mean(rescued, "settings"),
        "Context against the best: median; cases above 80%": _spread(rescued, "context"),
        "Requests at once against the best: the same": _spread(rescued, "requests"),
        f"Cut to {FEW_SEQUENCES} sequences or fewer": _share(rescued, lambda row: row["few_sequences"]),
        f"Cut to {FEW_TOKENS} tokens in a step": _share(rescued, lambda row: row["few_tokens"]),
        "Largest graph below the sequences": _share(rescued, lambda row: row["uncovered"]),
        "Eager where graphs could have stayed": _share(rescued, lambda row: row["needless_eager"]),
        "Working commands changed or refused": _share(working, lambda row: not row.get("as_asked")),
        "Mean launches where nothing can work": _mean(hopeless),
    }


def table(games):
    """Each game maps a strategy's name to its judged result in one situation."""
    columns = {name: _column([game[name] for game in games]) for name in games[0]}
    return markdown_table("Measure (simulated)", columns)
