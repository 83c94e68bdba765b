"""One situation under every strategy, and the tables over many."""

from dataclasses import replace
from statistics import mean, median

from . import alternatives, product
from .situations import situation

ALTERNATIVES = {
    "plain `vllm serve`": alternatives.plain,
    "`--max-model-len auto`": alternatives.auto,
    "fixed ladder": alternatives.ladder,
    "one eager relaunch": alternatives.eager_relaunch,
}
WITH, WITHOUT = "safeserve with NVML", "safeserve without NVML"


def _shares(start, rivals, wanted):
    """This start's context and cache as shares of the best among its rivals."""
    rivals = [start, *filter(None, rivals)]
    longest = max(min(rival.length, wanted) for rival in rivals)
    return start.length / longest, start.cache / max(rival.cache for rival in rivals)


def _judge(case, result, nvml):
    row = {"launches": result.launches, "served": bool(result.flags)}
    if not result.flags:
        return row | {"kept_promise": result.promised and not alternatives.search_serves(case, nvml, result.promised)}
    start, flags = case.start(result.flags), result.flags
    wanted = case.flags.length or start.full_length
    row["context"], row["cache"] = _shares(start, alternatives.every_start(case, flags, nvml), wanted)
    row["like_context"], row["like_cache"] = _shares(start, [alternatives.roomiest(case, flags, nvml)], wanted)
    graphs = alternatives.every_start(case, replace(flags, eager=False), nvml) if flags.eager else []
    row["needless_eager"] = any(rival.length >= start.length for rival in graphs)
    row["auto"] = flags.length == -1
    row["as_asked"] = replace(flags, length=start.length) == replace(case.flags, length=wanted)
    return row


def play(seed, nvml_library):
    """Without a stub library to give it, only safeserve's deciding code is run."""
    case = situation(seed)
    rows = {}
    for name, nvml in ((WITH, True), (WITHOUT, False)):
        if nvml_library:
            result = product.as_processes(case, nvml_library if nvml else None)
        else:
            result = product.in_process(case, nvml)
        rows[name] = _judge(case, result, nvml) | {"possible": alternatives.search_serves(case, nvml)}
    for name, strategy in ALTERNATIVES.items():
        rows[name] = _judge(case, strategy(case), False) | {"possible": rows[WITHOUT]["possible"]}
    lightest = case.start(replace(alternatives.permitted(case), utilization=0.01))
    heavy = bool(lightest.failure) and lightest.failure.stage == "weights"
    shared = {"seed": seed, "works": case.start().serves, "too_heavy": heavy, "faults": len(case.faults)}
    return {name: row | shared for name, row in rows.items()}


def _share(count, total):
    return f"{count}/{total} ({count / total:.1%})" if total else "none"


def _spread(rows, key):
    values = [row[key] for row in rows]
    return f"{median(values):.0%}; {mean(value > 0.8 for value in values):.0%}" if values else "none"


def _most(rows):
    return str(max((row["launches"] for row in rows), default=0))


def _column(rows):
    possible, working = [row for row in rows if row["possible"]], [row for row in rows if row["works"]]
    failing = [row for row in possible if not row["works"]]
    rescued = [row for row in failing if row["served"]]
    impossible = [row for row in rows if not (row["possible"] or row["served"])]
    launches = [row["launches"] for row in failing] or [0]
    foreseeable = [row["launches"] for row in failing if not row["faults"]] or [0]
    return {
        "Served, of those the search serves": _share(sum(row["served"] for row in possible), len(possible)),
        "Not served because a restart must keep the context": str(
            sum(bool(row.get("kept_promise")) for row in possible)
        ),
        "Rescued, where the plain command fails": _share(len(rescued), len(failing)),
        "Launches there: mean": f"{mean(launches):.2f}",
        "Launches there: mean, without injected faults": f"{mean(foreseeable):.2f}",
        "Served there within 4 launches": _share(sum(row["launches"] <= 4 for row in rescued), len(failing)),
        "Context against the best: median; cases above 80%": _spread(rescued, "context"),
        "KV cache against the best: median; cases above 80%": _spread(rescued, "cache"),
        "Context against the best at equal batch limits": _spread(rescued, "like_context"),
        "KV cache against the best at equal batch limits": _spread(rescued, "like_cache"),
        "Eager where graphs could have stayed": _share(sum(row["needless_eager"] for row in rescued), len(rescued)),
        "Working commands changed or refused": _share(sum(not row.get("as_asked") for row in working), len(working)),
        "Working commands given `auto`, to no effect": str(sum(row.get("auto", False) for row in working)),
        "Most launches, weights cannot fit": _most(row for row in impossible if row["too_heavy"]),
        "Impossible cases ended within 3 launches": _share(
            sum(row["launches"] <= 3 for row in impossible), len(impossible)
        ),
        "Most launches, otherwise impossible": _most(row for row in impossible if not row["too_heavy"]),
    }


def table(games):
    columns = {name: _column([game[name] for game in games]) for name in games[0]}
    lines = [["Measure (simulated)", *columns], ["---"] * (len(columns) + 1)]
    lines += [[measure, *(column[measure] for column in columns.values())] for measure in columns[WITH]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
