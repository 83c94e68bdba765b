"""`safeserve plan MODEL`."""

from contextlib import suppress
from dataclasses import asdict, fields, replace

from safeserve.budget.cards import KnownCard, find_card, parse_vram
from safeserve.budget.estimate import Budget
from safeserve.budget.setup import Card
from safeserve.cli.help import help_text, wants_help
from safeserve.cli.own_options import take_options
from safeserve.cli.plain import print_json, warn
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.release import Release
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.preflight.checks import command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.preflight.program import find_release, find_vllm
from safeserve.profiles.store import Store
from safeserve.remedies.verdict import make_plan
from safeserve.run.invocation import read_invocation
from safeserve.settings import Settings, read_settings


def _card(options: dict[str, str]) -> Card | None:
    if not options.keys() & {"--gpu", "--vram"}:
        return None
    name = options.get("--gpu", "GPU")
    try:
        known = find_card(name)
    except UsageError:
        if "--vram" not in options:
            raise
        known = KnownCard(name, 0)
    if "--vram" in options:
        known = known._replace(total_bytes=parse_vram(options["--vram"]))
    return known.idle()


def _release(version: str | None, settings: Settings) -> Release:
    if version:
        if not (release := Release.parse(version)).version:
            raise UsageError(f"--vllm-version {version!r}: give a release such as 0.35.0")
        return release
    with suppress(SafeserveError):
        return find_release(find_vllm(settings.vllm), Store(settings.profile_dir, warn).cache)
    return Release()


def run(words: list[str]) -> int:
    if wants_help(words):
        print(help_text())
        return Exit.OK
    options, rest = take_options(words, ["--gpu", "--vram", "--vllm-version"], ["--json"])
    settings, rest = read_settings(rest)
    card = _card(options)
    invocation = read_invocation(rest, settings, _release(options.get("--vllm-version"), settings), warn)
    if not invocation.command.model:
        raise UsageError('name a model first, as in `safeserve plan Qwen/Qwen3-8B --gpu "RTX 4090"`')
    machine = Machine.take(invocation.command, invocation.asked, invocation.environ, use_hub=True, card=card)
    checks = [
        *command_checks(invocation.command, invocation.environ),
        *machine.checks(invocation.asked, this_machine=not card),
    ]
    if not card:
        # What holds the port may well be the server that this plan is to replace.
        checks += [replace(c, level="warning") for c in port_checks(machine.setup, read_address(invocation.command))]
    scrub = invocation.scrubber
    checks = [replace(check, message=scrub(check.message)) for check in checks]
    plan = make_plan(machine.setup, invocation.asked, settings.policy)
    if not machine.setup.card:
        plan = replace(plan, reason='no GPU can be read here; name one with --gpu "RTX 4090" or --vram 24GiB')
    if error := next((check for check in checks if check.level == "error"), None):
        plan = replace(plan, verdict="does_not_fit", reason=error.message, remedy=None, ways_out=())
    knobs = plan.remedy.knobs if plan.remedy else invocation.asked
    command = None if plan.verdict == "does_not_fit" else scrub(invocation.shown(knobs))
    if "--json" in options:
        print_json(
            {
                "verdict": plan.verdict,
                "reason": plan.reason,
                "budget": asdict(plan.budget) if plan.budget else {field.name: None for field in fields(Budget)},
                "max_concurrency": plan.max_concurrency,
                "max_model_len_that_fits": plan.longest,
                "shortfall_bytes": plan.shortfall_bytes,
                "short_of": plan.short_of,
                "changes": [asdict(change) for change in plan.remedy.changes] if plan.remedy else [],
                "alternatives": [asdict(way) for way in plan.ways_out],
                "checks": [asdict(check) for check in checks],
                "command": command,
            }
        )
    else:
        from safeserve.cli.plan_view import show_plan

        show_plan(plan, machine, invocation.asked, checks, command)
    return Exit.REFUSED if plan.verdict == "does_not_fit" else Exit.OK
