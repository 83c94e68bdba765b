"""One server of a plan: its command, its machine, the checks and the verdict."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, cast

from safeserve.budget.estimate import Budget
from safeserve.budget.support import rejection
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import parallel_changes, read_address
from safeserve.engine.flags import is_missing, is_retired, likely_meant
from safeserve.engine.retired_flags import has_old_media_limit
from safeserve.engine.vllm_settings import VllmSettings, changed_words
from safeserve.planning.ceilings import bound_typed
from safeserve.planning.layouts import Layout
from safeserve.planning.offers import Offer
from safeserve.planning.verdict import Plan
from safeserve.preflight.checks import FOR_A_FLAG, REJECTED_BY_VLLM, Check, command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.remedies.types import Attempt
from safeserve.run.advised import Advice
from safeserve.run.invocation import Invocation, Printed
from safeserve.run.next_command import Adviser
from safeserve.safe_options import SafeOptions
from safeserve.speed import words
from safeserve.speed.estimate import why_no_estimate
from safeserve.speed.sizing import Option, Sizing, judged_sizing, options

REJECTED = "rejected"  # the name of a check for which vLLM refuses the command, whatever the memory
GOAL = "goal"  # and of one for a load that this server alone is not expected to hold within the goals


def _mistakes(command: Command) -> Iterator[Check]:
    """A launch leaves these to vLLM's parser, which a plan never reaches."""
    release = command.release
    # A typo has its own check.
    for entry in (one for one in command.entries if one.flag and not likely_meant(one.name, release)):
        if missing := is_missing(entry.name, release):
            # A plugin may add a flag that vLLM never had.
            is_certain = is_retired(entry.name) or entry.known
            message = f"--{entry.name} is not a flag of vLLM {release}"
            yield Check(REJECTED, "error", message) if is_certain else Check("flag", "warning", message)
        elif missing is None:
            yield Check("flag", "warning", f"--{entry.name} is not known to this safeserve; vLLM {release} may have it")
    if has_old_media_limit(command):
        yield Check(REJECTED, "error", f"vLLM {release} takes --limit-mm-per-prompt only as JSON")
    for entry in [entry for entry in command.typed if not entry.flag and entry.words != ("--",)][1:]:
        message = f"vLLM serves one model, and would reject the further word {entry.words[0]!r}"
        yield Check("model", "warning", message, "To plan two servers, put + between them.")


def _speed_as_json(sizing: Sizing | None) -> dict[str, Any]:
    return {
        "speed": asdict(sizing.speed) if sizing and sizing.speed else None,
        "concurrency_within_goals": sizing and sizing.users_within_goals,
        "replicas": sizing and sizing.replicas,
    }


@dataclass(frozen=True)
class PlannedServer:
    invocation: Invocation
    safe_options: SafeOptions
    machine: Machine
    plan: Plan
    # Where it shares the GPU, it is started with safeserve, which takes turns. These are its `--safe-*` options.
    safe_words: list[str] | None = None

    options: Sequence[Option] | None = None  # with several GPUs to choose from
    without_layout: Mapping[str, str] = field(default_factory=dict)  # named GPUs that have none, with any reason
    named_cards: Collection[str] = ()  # Their layouts are shown even where nobody would build them.
    has_only_usual_gpus: bool = False
    earlier: Sequence[Attempt] = ()  # the launches that the plan rests on
    advice: Advice = field(default_factory=Advice)
    checks: Sequence[Check] = ()  # only those of a rehearsal, until `checked` has run the others

    @property
    def settings(self) -> VllmSettings:
        return self.plan.settings

    @cached_property
    def sizing(self) -> Sizing | None:
        """None for a command that does not start, and for one that shares its GPU."""
        if self.plan.verdict == "does_not_fit" or self.safe_words is not None:
            return None
        return judged_sizing(self.machine.setup, self.settings, self.safe_options.policy, self.earlier)

    def _goal_checks(self) -> Iterator[Check]:
        setup, policy, own = self.machine.setup, self.safe_options.policy, self.sizing
        if not policy.has_goals:
            return
        hint = " ".join(words.about_the_length(policy))
        if own and not own.speed:
            yield Check(GOAL, "warning", f"the goals are not checked, since {why_no_estimate(setup, self.settings)}")
        elif own and self.misses_the_goals:
            fix = hint or "`safeserve tune` measures it."
            held = words.against_goals(own, policy, setup)
            yield Check(GOAL, "warning", f"on {self._gpus(setup.ranks(self.settings))}, {held}", fix)
        elif not (own or self.options) and setup.card and self.safe_words is None:
            for one in options(setup, self.invocation.typed, policy, [replace(setup.card, count=None)], {}):
                if one.sizing.users_within_goals:
                    held = words.against_goals(one.sizing, policy, one.layout.setup)
                    fix = f"{hint} The command for that: {self.command_for(one.layout)}"
                    yield Check(GOAL, "warning", f"on {self._gpus(one.layout.count)}, {held}", fix.strip())

    def _gpus(self, count: int) -> str:
        assert self.machine.setup.card
        return f"{count} x {self.machine.setup.card.name}"

    @property
    def spare_gpus(self) -> int:
        """Of those that this machine has, or that were named with their count."""
        setup = self.machine.setup
        return max(0, setup.card.usable_count - setup.ranks(self.settings)) if setup.card and setup.card.count else 0

    @property
    def misses_the_goals(self) -> bool:
        return bool(self.sizing and self.sizing.speed and self.sizing.replicas != 1)

    def _unmet_limits(self) -> Sequence[str]:
        return bound_typed(self.machine.setup, self.invocation.typed, self.safe_options.policy).unmet

    def _run_checks(self) -> list[Check]:
        invocation, machine = self.invocation, self.machine
        # A launch refuses a typed context above the model's limit before any remedy can shorten it.
        settings = replace(self.settings, max_model_len=invocation.typed.max_model_len)
        checks = [
            *self.checks,
            *command_checks(invocation.command, invocation.environ),
            *machine.checks(settings),
            *(Check("limit", "warning", text) for text in self._unmet_limits()),
            *_mistakes(invocation.command),
            *self._goal_checks(),
        ]
        if self.plan.verdict == "does_not_fit" and self.plan.reason == rejection(machine.setup, invocation.typed):
            checks.append(Check(REJECTED, "error", self.plan.reason))
        typical, length = self.safe_options.typical_len or 0, machine.setup.limits(invocation.typed).length
        if length and typical > length:
            message = f"--safe-typical-len {typical} is above the context of {length}"
            checks.append(Check("workload", "error", message, "Raise --max-model-len, if the model allows it."))
        if (seqs := machine.setup.limits(self.settings).seqs) < self.safe_options.policy.workload(
            machine.setup
        ).requests:
            message = f"only {seqs} requests run at once on each replica, whatever the cache holds"
            checks.append(Check("workload", "warning", message, "Raise --max-num-seqs."))
        if not machine.is_elsewhere:
            # What holds the port may well be the server that this plan is to replace.
            taken = port_checks(machine.setup, read_address(invocation.command))
            checks += [replace(check, level="warning") for check in taken]
        return [replace(check, message=invocation.scrubber(check.message)) for check in checks]

    def checked(self) -> "PlannedServer":
        """With its checks, and the verdict that a failed one forces."""
        checks = self._run_checks()
        if self.plan.rehearsed:  # What the estimate lacks no longer matters.
            checks = [one for one in checks if one.name not in ("uncertain", "model")]
        if not (error := next((check for check in checks if check.level == "error"), None)):
            return replace(self, checks=checks)
        # The layouts have other GPUs and parallel sizes, so only an error about those leaves them standing.
        is_for_the_gpu = error.name in ("dtype", "heads", "gpus") or error.message == self.plan.reason
        checks = [
            replace(one, name=REJECTED) if one.level == "error" and one.name in REJECTED_BY_VLLM else one
            for one in checks
        ]
        options = self.options if is_for_the_gpu else None
        return replace(self, checks=checks, plan=self.plan.refused(error.message), options=options)

    def advised(self) -> "PlannedServer":
        """With what to type, unless that is the command as given, or an error is about more than its flags."""
        plan, errors = self.plan, {check.name for check in self.checks if check.level == "error"}
        if self.options or not errors <= {REJECTED, *FOR_A_FLAG}:
            return self
        adviser = Adviser(self.machine, self.invocation, self.safe_options.policy, self.earlier)
        if plan.verdict == "fits":
            return replace(self, advice=Advice(adviser.on_spare_gpus())) if self.misses_the_goals else self
        if plan.rehearsed and REJECTED in errors and not adviser.corrected().corrections:
            return self  # Whatever vLLM has refused would still be there.
        is_remedied = plan.verdict == "fits_with_changes" and plan.served_length
        known = Offer(adviser.asked, plan.settings, plan.served_length or 0, False) if is_remedied else None
        advice = (adviser.respelled() if self.invocation.own_words else None) or adviser.advice(known)
        is_as_given = advice.next == self.invocation.printed_again(self.invocation.typed).argv
        return self if is_as_given else replace(self, advice=advice)

    def _spelled(self, printed: Printed) -> dict[str, Any]:
        scrub = self.invocation.scrubber
        return {
            "command": scrub(str(printed)),
            "argv": list(map(scrub, printed.argv)),
            "variables": {name: scrub(value) for name, value in printed.variables.items()},
            "secrets": printed.secrets,
        }

    @property
    def _own_command(self) -> dict[str, Any]:
        spelled = self._spelled(self.invocation.printed(self.settings, safe_words=self.safe_words))
        return dict.fromkeys(spelled) if self.plan.verdict == "does_not_fit" else spelled

    @property
    def command(self) -> str | None:
        return cast(str | None, self._own_command["command"])

    def _parallel_words(self, layout: Layout) -> list[str]:
        changes = parallel_changes(self.machine.setup.fixed_flags, layout.setup.fixed_flags)
        return Command.parse([], self.machine.setup.release).changed(changes).words

    def flags_for(self, layout: Layout) -> list[str]:
        blank = Command.parse([], self.machine.setup.release)
        return [*changed_words(blank, self.invocation.typed, layout.settings), *self._parallel_words(layout)]

    def command_for(self, layout: Layout) -> str:
        return self.invocation.scrubber(str(self._printed_for(layout)))

    def _printed_for(self, layout: Layout) -> Printed:
        return self.invocation.printed(layout.settings, self._parallel_words(layout))

    def _option_as_json(self, option: Option) -> dict[str, Any]:
        layout = option.layout
        return {
            "gpu": layout.card.name,
            "count": layout.count,
            "flags": self.flags_for(layout),
            "max_model_len": layout.length,
            "typical_concurrency": layout.typical_concurrency,
            "verdict": layout.verdict,
            **_speed_as_json(option.sizing),
            "cost_per_hour": option.cost,
            **self._spelled(self._printed_for(layout)),
        }

    def _alternatives(self) -> Iterator[dict[str, Any]]:
        def one(text: str, flags: Sequence[str], plain: Printed | None, verdict: str | None, length: int | None) -> Any:
            argv = self._spelled(plain)["argv"] if plain else None
            return {"text": text, "flags": flags, "argv": argv, "verdict": verdict, "max_model_len": length}

        for way in (way for way in (*self.advice.commands, self.advice.elsewhere) if way and not way.is_remedy):
            yield one(way.text, way.flags, way.plain, "uncertain" if way.is_guess else "fits", way.length)
        yield from (one(way.text, way.flags, None, None, None) for way in self.plan.ways_out)

    @property
    def _for_the_next_command(self) -> dict[str, Any]:
        """A program that runs it without the key would start an open server."""
        if self.command or not self.advice.commands:
            return {}
        spelled = self._spelled(self.advice.commands[0].with_safeserve)
        return {key: spelled[key] for key in ("variables", "secrets")}

    def as_json(self) -> dict[str, Any]:
        plan = self.plan
        rows = {} if self.options is None else {"options": list(map(self._option_as_json, self.options))}
        return {
            "verdict": plan.verdict,
            "reason": plan.reason,
            "measured": plan.measured,
            "rehearsed": plan.rehearsed,
            "budget": asdict(plan.budget) if plan.budget else {field.name: None for field in fields(Budget)},
            "max_concurrency": plan.max_concurrency,
            "typical_concurrency": plan.typical_concurrency,
            "max_model_len_that_fits": plan.longest,
            "max_model_len": plan.served_length,
            "shortfall_bytes": plan.shortfall_bytes,
            "short_of": plan.short_of,
            **_speed_as_json(self.sizing),
            "changes": [asdict(change) for change in plan.changes],
            "alternatives": list(self._alternatives()),
            "next": self.advice.next and list(map(self.invocation.scrubber, self.advice.next)),
            "checks": [asdict(check) for check in self.checks],
            **self._own_command,
            **self._for_the_next_command,
            **rows,
        }
