"""One server of a plan: its command, its machine, the checks and the verdict."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, cast

from safeserve.budget.estimate import Budget
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.flags import is_missing, likely_meant
from safeserve.engine.vllm_settings import VllmSettings, changed_words
from safeserve.errors import Suggestion
from safeserve.planning.ceilings import bound_typed
from safeserve.planning.layouts import Layout
from safeserve.planning.verdict import Plan
from safeserve.preflight.checks import Check, command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.run.invocation import Invocation, Printed
from safeserve.safe_options import SafeOptions


def _mistakes(command: Command) -> Iterator[Check]:
    """A launch leaves these to vLLM's parser, which a plan never reaches."""
    release = command.release
    # A typo has its own check.
    for entry in (one for one in command.entries if one.flag and not likely_meant(one.name, release)):
        if missing := is_missing(entry.name, release):
            yield Check("flag", "warning", f"--{entry.name} is not a flag of vLLM {release}")
        elif missing is None:
            yield Check("flag", "warning", f"--{entry.name} is not known to this safeserve; vLLM {release} may have it")
    for entry in [entry for entry in command.typed if not entry.flag and entry.words != ("--",)][1:]:
        message = f"vLLM serves one model, and would reject the further word {entry.words[0]!r}"
        yield Check("model", "warning", message, "To plan two servers, put + between them.")


@dataclass(frozen=True)
class PlannedServer:
    invocation: Invocation
    safe_options: SafeOptions
    machine: Machine
    plan: Plan
    # Where it shares the GPU, it is started with safeserve, which takes turns. These are its `--safe-*` options.
    safe_words: list[str] | None = None

    layouts: Sequence[Layout] | None = None  # with several GPUs to choose from
    without_layout: Sequence[str] = ()  # the GPUs that were named, and have none
    named_cards: Collection[str] = ()  # Their layouts are shown even where nobody would build them.
    better_layout: Layout | None = None  # more of this GPU, where the context and the workload do not both fit
    checks: Sequence[Check] = ()  # only those of a rehearsal, until `checked` has run the others

    @property
    def settings(self) -> VllmSettings:
        return self.plan.settings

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
        ]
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
        refused = self.plan.refused(error.message)
        # The layouts have other GPUs and parallel sizes, so only an error about those leaves them standing.
        layouts = self.layouts if error.name in ("dtype", "heads", "gpus") else None
        return replace(self, checks=checks, plan=refused, layouts=layouts, better_layout=None)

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
        old, new = self.machine.setup.fixed_flags, layout.setup.fixed_flags
        sizes = {
            "pipeline-parallel-size": (old.pipeline_parallel, new.pipeline_parallel),
            "data-parallel-size": (old.data_parallel, new.data_parallel),
        }
        changes = {flag: str(after) for flag, (before, after) in sizes.items() if after != before}
        return Command.parse([], self.machine.setup.release).changed(changes).words

    def flags_for(self, layout: Layout) -> list[str]:
        blank = Command.parse([], self.machine.setup.release)
        return [*changed_words(blank, self.invocation.typed, layout.settings), *self._parallel_words(layout)]

    def command_for(self, layout: Layout) -> str:
        return self.invocation.scrubber(str(self._printed_for(layout)))

    def _printed_for(self, layout: Layout) -> Printed:
        return self.invocation.printed(layout.settings, self._parallel_words(layout))

    def _layout_as_json(self, layout: Layout) -> dict[str, Any]:
        return {
            "gpu": layout.card.name,
            "count": layout.count,
            "flags": self.flags_for(layout),
            "max_model_len": layout.length,
            "typical_concurrency": layout.typical_concurrency,
            "verdict": layout.verdict,
            **self._spelled(self._printed_for(layout)),
        }

    def as_json(self) -> dict[str, Any]:
        plan, ways_out = self.plan, list(self.plan.ways_out)
        if better := self.better_layout:
            text = f"{better.count} x {better.card.name} keep both the context and the workload"
            ways_out.insert(0, Suggestion(text, tuple(self.flags_for(better))))
        options = {} if self.layouts is None else {"options": [self._layout_as_json(one) for one in self.layouts]}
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
            "changes": [asdict(change) for change in plan.changes],
            "alternatives": [asdict(way) for way in ways_out],
            "checks": [asdict(check) for check in self.checks],
            **self._own_command,
            **options,
        }
