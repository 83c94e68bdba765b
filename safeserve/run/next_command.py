"""What to type now: the offers for a command, as lines to paste."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from safeserve.budget.policy import Policy
from safeserve.budget.support import has_fp8_cache, online_format, rejection
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import parallel_changes
from safeserve.engine.flags import is_missing
from safeserve.engine.retired_flags import in_todays_spelling
from safeserve.engine.vllm_settings import FLAGS, changed_words, read_settings
from safeserve.planning.layouts import Layout, with_more_cards
from safeserve.planning.offer_words import listed, offer_in_words
from safeserve.planning.offers import MOST_OFFERS, Offer, offers
from safeserve.planning.variants import Variant, on_the_gpus_there_are
from safeserve.planning.verdict import failing
from safeserve.preflight import host
from safeserve.preflight.copies import find_copies
from safeserve.preflight.machine import Machine
from safeserve.remedies.dead_ends import lighter_checkpoints
from safeserve.remedies.types import Attempt
from safeserve.run.advised import Advice, Advised
from safeserve.run.invocation import Invocation
from safeserve.speed import words
from safeserve.speed.sizing import judged_sizing, one_server_for_the_goals
from safeserve.units import GIB, counted

# What vLLM's own processes take of the host's RAM. PyTorch rounds a pinned allocation up to a power of two, so the
# offloaded weights get only half of the rest.
_PROCESS_RAM_BYTES, _OFFLOAD_SHARE = 4 * GIB, 0.5
_OF_THE_ORIGINAL = ("code-revision", "tokenizer-revision", "model")
# For each failed check that a flag is to blame for: the flag, and the value that stands for leaving it out.
_BLAMED = {"dtype": ("dtype", "auto"), "length": ("max-model-len", "auto"), "host_memory": ("cpu-offload-gb", "0")}


@dataclass(frozen=True)
class Adviser:
    machine: Machine
    invocation: Invocation
    policy: Policy
    earlier: Sequence[Attempt] = ()  # launches of this command
    corrections: Sequence[str] = field(default_factory=list)  # of the command that was given, in words

    @property
    def asked(self) -> Variant:
        launched = [one for one in self.earlier if not one.predicted]
        return Variant(self.machine.setup, self.invocation.typed, self.policy, launched)

    def _for_command(self, command: Command, corrections: Sequence[str]) -> "Adviser":
        if not corrections:
            return self
        typed = read_settings(command, self.invocation.environ)
        machine = self.machine.for_command(command, typed)
        invocation = replace(self.invocation, command=command, typed=typed)
        return Adviser(machine, invocation, self.policy, (), [*self.corrections, *corrections])

    def _in_todays_spelling(self) -> "Adviser":
        return self._for_command(*in_todays_spelling(self.invocation.command, self.machine.files.config or {}))

    def corrected(self) -> "Adviser":
        """Without the flags that vLLM would reject on this GPU, whatever its memory."""
        spelled = self._in_todays_spelling()
        setup, typed, command = spelled.machine.setup, spelled.invocation.typed, spelled.invocation.command
        failed = (check.name for check in spelled.machine.checks(typed) if check.level == "error")
        blamed = dict(_BLAMED[name] for name in failed if name in _BLAMED and command.given(_BLAMED[name][0]))
        if typed.kv_cache_dtype and not has_fp8_cache(setup) and rejection(setup, typed):
            blamed["kv-cache-dtype"] = "auto"
        if online_format(setup, typed.quantization) and rejection(setup, replace(typed, kv_cache_dtype=None)):
            blamed["quantization"] = "None"
        for flag, default in blamed.items():
            command = command.unset(flag, default)
        return spelled._for_command(command, [f"no --{flag}" for flag in blamed])

    def _command_of(self, offer: Offer) -> tuple[Command, dict[str, Value]]:
        """Before its settings are applied, and the parallel sizes."""
        command, variant = self.invocation.command, offer.variant
        if copy := variant.copy:
            kept = command.without(_OF_THE_ORIGINAL)
            rest = kept.words[1:] if kept.typed and not kept.typed[0].flag else kept.words
            command = Command.parse([copy.name, *rest], command.release, command.config)
            command = command.changed({"revision": copy.commit})
        defaults = {"utilization": str(variant.setup.utilization(offer.settings)), "cpu_offload_gb": "0"}
        for name in self.invocation.typed.differences(offer.settings):
            if getattr(offer.settings, name) is None:
                command = command.unset(FLAGS[name][0], defaults.get(name, "None"))
        old, new = self.machine.setup.fixed_flags, variant.setup.fixed_flags
        return command, parallel_changes(old, new)

    def advised(self, offer: Offer, text: str = "", *, is_remedy: bool = False) -> Advised:
        """`text` stands in for the offer's own words."""
        (command, sizes), variant = self._command_of(offer), offer.variant
        invocation, options = replace(self.invocation, command=command.changed(sizes)), variant.options
        blank = Command.parse([], command.release)
        flags = [*changed_words(blank, invocation.typed, offer.settings), *blank.changed(sizes).words]
        flags += [f"{option}={value}" for option, value in options.items()]
        is_added = command == self.invocation.command and not self.corrections
        text, setup, policy = text or offer_in_words(self.asked, offer, self.corrections), variant.setup, variant.policy
        sizing = judged_sizing(setup, offer.settings, policy, variant.earlier) if policy.has_goals else None
        return Advised(
            f"{text}; {words.against_goals(sizing, policy, setup)}" if sizing and sizing.speed else text,
            tuple(flags) if is_added else (),
            invocation.printed_again(offer.settings, options),
            invocation.printed(offer.settings),
            offer.length,
            offer.is_guess,
            bool(sizing and (sizing.users_within_goals or 0) >= (self.policy.concurrency or 1)),
            is_remedy,
        )

    def _spare_ram_bytes(self) -> float:
        """A GPU that was named is taken to stand in a machine that can spare as much RAM as the GPU has memory."""
        assert self.machine.setup.card
        if self.machine.is_elsewhere:
            return self.machine.setup.card.total_bytes
        return _OFFLOAD_SHARE * (min(host.available_memory_bytes(), host.memory_limit_bytes()) - _PROCESS_RAM_BYTES)

    def _otherwise(self, found: Sequence[Offer]) -> Advice:
        """What would do, though it is not at hand."""
        given = on_the_gpus_there_are(self.asked) or self.asked
        setup, typed, policy = given.setup, given.typed, given.policy
        assert setup.card
        if found and not (found[0].settings.cpu_offload_gb or "--safe-concurrency" in found[0].variant.options):
            return Advice()
        if why := rejection(setup, typed):
            return Advice(otherwise=f"No command can run it here: {why}.") if not found else Advice()
        failure = Diagnosis(Stage.KV_TOO_SMALL)
        takes = [way.text for way in lighter_checkpoints(failing(setup, given.permitted, policy, failure))][:1]
        layout = None if found and not policy.concurrency else with_more_cards(setup, typed, policy)
        takes += [f"{layout.count} x {layout.card.name}"] if layout else []
        here = f"{counted(given.most_gpus, 'GPU')} of this kind"
        start = "" if found else f"No command is known to fit {here}. "
        goal = "It" if not found else "Without offload, it" if found[0].settings.cpu_offload_gb else "For all users, it"
        rest = f"{goal} would take {', or '.join(takes)}." if takes else ""
        elsewhere = self._in_layout(layout, f"on other hardware: {takes[-1]}") if layout else None
        return Advice(otherwise=(start + rest).strip(), elsewhere=elsewhere)

    def _in_layout(self, layout: Layout, text: str = "") -> Advised:
        variant = replace(self.asked, setup=layout.setup, earlier=())
        return self.advised(Offer(variant, layout.settings, layout.length, layout.verdict != "fits"), text)

    def on_spare_gpus(self) -> list[Advised]:
        """The command with which more of the GPUs at hand meet the goals, if there is one."""
        given = self.asked
        if not (self.policy.has_goals and given.setup.card and given.most_gpus > given.setup.ranks(given.typed)):
            return []
        only_free = replace(given.setup, card=replace(given.setup.card, count=given.most_gpus))
        layout = one_server_for_the_goals(only_free, given.typed, self.policy)
        return [self._in_layout(layout)] if layout else []

    def _only_corrected(self) -> Advice | None:
        if not self.corrections:
            return None
        typed, text = self.invocation.typed, f"try it with {listed(self.corrections)}"
        return Advice(
            [Advised(text, (), self.invocation.printed_again(typed), self.invocation.printed(typed), None, True)]
        )

    def respelled(self) -> Advice | None:
        """The command in today's spelling, whether or not it fits."""
        return self._in_todays_spelling()._only_corrected()

    def advice(self, known: Offer | None = None) -> Advice:
        """`known` is the search's own remedy, if the judge has passed that."""
        adviser = self.corrected()
        setup, invocation = adviser.machine.setup, adviser.invocation
        if any(entry.flag and is_missing(entry.name, setup.release) for entry in invocation.command.from_file):
            return Advice(otherwise="Take the flags that this vLLM lacks out of the --config file.")
        if not (setup.model and setup.card and setup.limits(invocation.typed).length):
            return adviser._only_corrected() or Advice()
        known = None if adviser.corrections else known
        found = offers(adviser.asked, cache(partial(find_copies, adviser.machine)), adviser._spare_ram_bytes(), known)
        commands = [adviser.advised(one, is_remedy=one is known) for one in found]
        commands += [] if any(one.meets_the_goals for one in commands) else adviser.on_spare_gpus()
        commands.sort(key=lambda one: not one.meets_the_goals)
        return replace(adviser._otherwise(found), commands=commands[:MOST_OFFERS])
