"""A plan, for reading."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from safeserve.budget.estimate import Budget
from safeserve.cli.gpu_table import gpu_table, which_gpus
from safeserve.cli.planned_server import GOAL, REJECTED, PlannedServer
from safeserve.engine import shell
from safeserve.engine.secrets import without_credentials
from safeserve.engine.vllm_settings import AUTO
from safeserve.planning.verdict import Plan
from safeserve.preflight.checks import Check
from safeserve.report.style import table
from safeserve.speed import words
from safeserve.speed.estimate import why_no_estimate
from safeserve.speed.sizing import Option
from safeserve.units import size

_BAR_WIDTH = 60
_VERDICTS = {
    "fits": ("Fits", "green"),
    "fits_with_changes": ("Fits with changes", "yellow"),
    "uncertain": ("Uncertain", "yellow"),
    "does_not_fit": ("Does not fit", "red"),
}


def _bar(budget: Budget, source: str) -> Iterator[Text]:
    bounds = f"between {size(max(0, budget.kv_cache_bytes_low))} and {size(max(0, budget.kv_cache_bytes_high))}"
    # Each part has its own letter, so the bar reads without colour.
    parts = [
        ("W", "blue", "weights", budget.weights_bytes, f"from {source}"),
        ("a", "magenta", "activations", budget.activation_bytes, ""),
        ("n", "yellow", "outside PyTorch", budget.non_torch_bytes, ""),
        ("g", "cyan", "CUDA graphs", budget.cuda_graph_bytes, ""),
        ("K", "green", "KV cache", max(0, budget.kv_cache_bytes), bounds if budget.kv_cache_bytes_high > 0 else ""),
    ]
    used = sum(part[3] for part in parts)
    parts.append((".", "dim", "the rest", max(0, budget.total_bytes - used), "the CUDA context, and what stays free"))
    bar, done = Text(), 0
    for letter, colour, _, amount, _ in parts:
        done += amount
        bar.append(letter * (round(_BAR_WIDTH * done / max(used, budget.total_bytes)) - len(bar)), colour)
    over = f"  {size(used - budget.total_bytes)} more than the GPU has" if used > budget.total_bytes else ""
    yield Text.assemble("  [", bar, "]", (over, "red"))
    rows = table([(label, size(amount), note) for _, _, label, amount, note in parts], numbers=[1])
    for (letter, colour, *_), row in zip(parts, rows, strict=True):
        yield Text.assemble("  ", (letter, colour), " ", row)


def _capacity(plan: Plan, replicas: int) -> Iterator[Text]:
    if not plan.capacity:
        return
    each = f", on each of {replicas} replicas" if replicas > 1 else ""
    rows = [(f"{length:,}", f"{held:.1f}" if held >= 1 else "does not fit") for length, held in plan.capacity]
    heading, *lines = table([("context", f"maximum concurrency{each}"), *rows], numbers=[0], gap="   ")
    yield Text(f"\n    {heading}", "bold")
    yield from (Text(f"    {line}") for line in lines)


def _checks(checks: Sequence[Check]) -> Iterator[Text]:
    if checks:
        yield Text()
    for check in checks:
        yield Text.assemble((f"{check.level}: ", "red" if check.level == "error" else "yellow"), str(check))


def _verdict(server: PlannedServer) -> Text:
    plan = server.plan
    title, colour = _VERDICTS[plan.verdict]
    title = "Cannot start" if any(check.level == "error" for check in server.checks) else title
    if plan.verdict == "fits_with_changes":
        title = "Does not fit as given, but fits with changes"
    elif plan.verdict == "fits" and server.misses_the_goals:
        title, colour = "Too slow for the goal, though it fits", "yellow"
    return Text.assemble((f"{title}: ", f"bold {colour}"), f"{plan.reason.removesuffix('.')}.")


def _budget(server: PlannedServer) -> Iterator[Text]:
    plan, machine, settings = server.plan, server.machine, server.invocation.typed
    setup, model, policy = machine.setup, without_credentials(machine.command.model or ""), server.safe_options.policy
    if card := setup.card:
        cards = f"{setup.ranks(settings):,} x {'emulated ' * plan.rehearsed}{card.name} ({size(card.total_bytes)})"
        yield Text(f"\n{model} on {cards}, vLLM {setup.release}", "bold")
    if not plan.budget or any(check.name == REJECTED for check in server.checks):
        return
    start = "the rehearsal" if plan.rehearsed else "a start on this machine"
    yield from _bar(plan.budget, start if plan.measured else machine.files.source)
    yield from _capacity(plan, setup.fixed_flags.data_parallel)
    if policy.concurrency or policy.typical_len:
        typical = policy.workload(setup).length_within(plan.length or 0)
        wanted = f"; you asked for {policy.concurrency:,}" if policy.concurrency else ""
        yield Text(f"\n  In all, {plan.typical_concurrency or 0:.1f} requests of {typical:,} tokens fit{wanted}.")


def _speed(server: PlannedServer) -> Iterator[str]:
    if not (sizing := server.sizing):
        return
    if not sizing.speed:
        if not server.safe_options.policy.has_goals:  # With goals, a check says it.
            yield f"\n  Speed is not estimated, since {why_no_estimate(server.machine.setup, server.settings)}."
        return
    yield "\n" + "\n".join(f"  {line}" for line in words.estimated(sizing, sizing.speed))
    if sizing.users_within_goals and sizing.replicas == 1:  # Otherwise a check says it.
        yield f"    {words.against_goals(sizing, server.safe_options.policy, server.machine.setup)}"


def _lines(server: PlannedServer) -> Iterator[Text]:
    plan = server.plan
    yield _verdict(server)
    if server.spare_gpus and (plan.verdict != "fits" or server.misses_the_goals):
        used = server.machine.setup.ranks(server.settings)
        yield Text(f"  These flags use {used} of the {used + server.spare_gpus} GPUs.")
    # Changes that are themselves a close call are not worth reading beside a command that fits.
    if not server.advice.commands or any(str(one.plain) == server.command for one in server.advice.commands):
        yield from (Text(f"  {change}") for change in plan.changes)
        if plan.settings.max_model_len == AUTO and plan.served_length:
            yield Text(f"  With `auto`, expect a context of about {plan.served_length:,} tokens.")
    if plan.can_rehearsal_tell and plan.verdict == "uncertain":
        gpu = "" if server.machine.is_elsewhere else "--measure, or add --gpu NAME "
        yield Text(f"  To find out in a few minutes, add {gpu}--rehearse, which runs your vLLM on an emulated GPU.")
    yield from _budget(server)
    yield from map(Text, _speed(server))
    if plan.ways_out:
        yield Text("\nWhat would make it fit:", "bold")
    for way in plan.ways_out:
        yield Text(f"  {way.text}" + (f"\n    {shell.join(way.flags)}" if way.flags else ""))
    superseded = ("uncertain", "length") if server.advice.commands else ("uncertain",)
    yield from _checks([check for check in server.checks if str(check) != plan.reason and check.name not in superseded])


def _what_to_type(server: PlannedServer) -> Iterator[Text]:
    lines = list(server.advice.lines()) or filter(None, [server.command])
    yield from (Text(server.invocation.scrubber(line)) for line in lines)


def _comparison(server: PlannedServer, options: Sequence[Option]) -> Iterator[Text]:
    if options:
        yield from gpu_table(server, options)
        yield from _checks([check for check in server.checks if check.name != GOAL])
        return
    if not server.machine.setup.model:
        yield Text("No GPUs can be compared, since too little is known of the model.", "bold")
        yield from _checks(server.checks)
        return
    if (policy := server.safe_options.policy).has_goals:
        yield Text(f"No layout of these GPUs fits and may meet {words.goals(policy)}.", "bold")
        yield from which_gpus(server)
        yield from _checks(server.checks)
        return
    yield Text("No layout of these GPUs is known to meet the request.", "bold")
    yield from which_gpus(server)
    yield Text("\nOn the last of them:", "bold")
    yield from _lines(server)
    yield Text()
    yield from _what_to_type(server)


def _all_lines(servers: Sequence[PlannedServer], note: str) -> Iterator[Text]:
    if servers[0].options is not None:
        yield from _comparison(servers[0], servers[0].options)
        return
    for server in servers:
        yield from _lines(server)
        yield Text()
    if note and any(server.command or server.plan.measured for server in servers):
        yield Text(f"{note}\n")
    yield from (line for server in servers for line in _what_to_type(server))


def show_plan(servers: Sequence[PlannedServer], note: str = "") -> None:
    console = Console(soft_wrap=True, highlight=False)
    if console.no_color:
        console = Console(soft_wrap=True, highlight=False, color_system=None)
    for line in _all_lines(servers, note):
        line.plain = line.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(line)
