"""The benchmarks' results, as the manual shows them."""


def markdown_table(heading, columns):
    """`columns` maps each player's name to its cells, by measure."""
    measures = next(iter(columns.values()))
    lines = [[heading, *columns], ["---"] * (len(columns) + 1)]
    lines += [[measure, *(column[measure] for column in columns.values())] for measure in measures]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
