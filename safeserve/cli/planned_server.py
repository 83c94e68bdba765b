"""One server of a plan: its command, its machine, the checks and the verdict."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from safeserve.budget.estimate import Budget
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import Knobs
from safeserve.preflight.checks import Check, command_checks, port_checks
from safeserve.preflight.machine import Machine
from safeserve.remedies.verdict import Plan
from safeserve.run.invocation import Invocation
from safeserve.settings import Settings


@dataclass(frozen=True)
class PlannedServer:
    invocation: Invocation
    settings: Settings
    machine: Machine
    plan: Plan
    on_this_machine: bool
    # Where it shares the card, it is started with safeserve, which takes turns. These are its `--safe-*` options.
    safe_words: list[str] | None = None

    @property
    def knobs(self) -> Knobs:
        return self.plan.remedy.knobs if self.plan.remedy else self.invocation.asked

    def checks(self) -> list[Check]:
        invocation, machine = self.invocation, self.machine
        checks = [
            *command_checks(invocation.command, invocation.environ),
            *machine.checks(self.knobs, this_machine=self.on_this_machine),
        ]
        if self.on_this_machine:
            # What holds the port may well be the server that this plan is to replace.
            checks += [
                replace(c, level="warning") for c in port_checks(machine.setup, read_address(invocation.command))
            ]
        return [replace(check, message=invocation.scrubber(check.message)) for check in checks]

    def checked(self) -> "PlannedServer":
        """With the verdict that a failed check forces."""
        if error := next((check for check in self.checks() if check.level == "error"), None):
            return self.refused(error.message)
        return self

    def refused(self, reason: str) -> "PlannedServer":
        return replace(self, plan=replace(self.plan, verdict="does_not_fit", reason=reason, remedy=None, ways_out=()))

    @property
    def command(self) -> str | None:
        if self.plan.verdict == "does_not_fit":
            return None
        return self.invocation.scrubber(self.invocation.shown(self.knobs, safe_words=self.safe_words))

    def as_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "verdict": plan.verdict,
            "reason": plan.reason,
            "measured": plan.measured,
            "budget": asdict(plan.budget) if plan.budget else {field.name: None for field in fields(Budget)},
            "max_concurrency": plan.max_concurrency,
            "max_model_len_that_fits": plan.longest,
            "shortfall_bytes": plan.shortfall_bytes,
            "short_of": plan.short_of,
            "changes": [asdict(change) for change in plan.remedy.changes] if plan.remedy else [],
            "alternatives": [asdict(way) for way in plan.ways_out],
            "checks": [asdict(check) for check in self.checks()],
            "command": self.command,
        }
