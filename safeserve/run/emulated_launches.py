"""Launches on an emulated GPU. Each has a new machine and an empty compile cache, as a first real start has."""

import site
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis
from safeserve.emulator import EmulatorError, limits, weightless
from safeserve.emulator.build import build_emulator
from safeserve.emulator.machine import Cards, EmulatedMachine, emulate
from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import TLS_FLAGS
from safeserve.engine.release import Feature
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight.machine import model_name
from safeserve.preflight.program import Program
from safeserve.process.server import Launch, launch_of
from safeserve.run.invocation import Invocation

# These name no place, but would select real GPUs or another hub, or hide the lines from which the budget is read.
_DROPPED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "VLLM_TARGET_DEVICE", "VLLM_USE_MODELSCOPE", "VLLM_LOGGING_LEVEL", "VLLM_CONFIGURE_LOGGING",
)  # fmt: skip
# In --compilation-config. A real start would load what an emulated one had put there.
_COMPILATION_FOLDERS = ("cache_dir", "debug_dump_path")


@dataclass
class Rehearsal:
    """Made by `rehearsing`."""

    card: Cards  # Each launch gets as many of it as its flags need.
    _program: Program
    _setup: Setup
    _cache: Path
    _scratch: Path
    prefix: tuple[str, ...]  # for vLLM's command, to isolate it
    leaves_out_media: bool = False
    _flags: dict[str, Value] = field(default_factory=dict)
    _machine: EmulatedMachine | None = None
    _failed_log: str = ""
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def prepare(self, invocation: Invocation, *, may_leave_out_media: bool) -> None:
        """Builds the emulator and gathers the model's files. Raises EmulatorError."""
        command, setup = invocation.command, self._setup
        build_emulator(limits.environment_of(self._program), self._cache)
        folders = weightless.gather(command, invocation.environ, self._scratch / "hub")
        model = folders.get(model_name(command) or "")
        tokenizer = folders.get(command.text("tokenizer") or "", model)
        if tokenizer and tokenizer.is_dir() and not weightless.has_tokenizer(tokenizer):
            self._flags["tokenizer"] = str(weightless.write_stand_in_tokenizer(self._scratch / "tokenizer"))
            self._flags["tokenizer-mode"] = "hf" if command.release.has(Feature.LANGUAGE_MODEL_ONLY) else "auto"
        has_media = (setup.shape.vision or setup.shape.audio) and not invocation.typed.text_only
        if has_media and model and ("tokenizer" in self._flags or not weightless.has_media_processor(model)):
            if setup.shape.audio or not (may_leave_out_media and command.release.has(Feature.LANGUAGE_MODEL_ONLY)):
                raise EmulatorError(f"vLLM needs this model's tokenizer and media processor, which {model} lacks")
            self._flags["language-model-only"] = self.leaves_out_media = True

    def _own_flags(self, command: Command, ranks: int) -> dict[str, Value]:
        """These are for one launch alone. They never join the settings, from which profiles and commands are made."""
        instead: dict[str, Value] = {
            **dict.fromkeys(TLS_FLAGS, ""),  # A certificate is seldom at hand where a rehearsal runs.
            "device-ids": ",".join(map(str, range(ranks))),
            "download-dir": str(self._scratch / "hub"),
        }
        flags = {name: value for name, value in instead.items() if command.given(name)}
        if (compilation := command.mapping("compilation-config")).keys() & _COMPILATION_FOLDERS:
            flags["compilation-config"] = {
                key: one for key, one in compilation.items() if key not in _COMPILATION_FOLDERS
            }
        # Only this user can open the socket, and it can be reached from outside vLLM's network namespace.
        address = {"uds": str(self._scratch / "vllm.sock"), "host": "127.0.0.1"}
        return flags | self._flags | weightless.dummy_weights(command) | address

    def _own_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """With another home, even a library that is not known here keeps its cache away from real starts."""
        (home := self._cache / "home").mkdir(parents=True, exist_ok=True)
        return {name: value for name, value in environ.items() if name not in _DROPPED_VARIABLES} | {
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "HF_HOME": str(self._scratch),
            "HF_HUB_CACHE": str(self._scratch / "hub"),
            "HF_HUB_OFFLINE": "1",
        }

    def launch(self, command: Command, environ: Mapping[str, str], settings: VllmSettings) -> Launch:
        """Raises EmulatorError."""
        self.close()
        ranks = self._setup.ranks(settings)
        cards, most_ram = replace(self.card, count=ranks), limits.ram_limit_bytes(ranks)
        compilations = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
        guarded = emulate(cards, limits.environment_of(self._program), self._cache, most_ram)
        self._machine = self._cleanup.enter_context(guarded)
        environ = self._machine.environment(self._own_variables(environ), compilations)
        launch = launch_of(self._program, command.changed(self._own_flags(command, ranks)), environ)
        return replace(launch, argv=[*self.prefix, *launch.argv], is_emulated=True)

    @property
    def least_free_bytes(self) -> int:
        """On the fullest GPU, at any moment of the last launch."""
        assert self._machine
        return self._machine.least_free_bytes()

    def require_the_cards_own_failure(self, found: Diagnosis, log: str) -> None:
        """Raises EmulatorError for a failure that says nothing of the GPU, so that no remedy answers it."""
        self._failed_log = log
        if self._machine and self._machine.guard.tripped:
            self.close()
        if limit := limits.known_limit(found, log):
            raise EmulatorError(limit)

    def not_for_memory(self, found: Diagnosis, *, is_as_given: bool) -> EmulatorError:
        """What vLLM says of a remedy is no verdict on the command."""
        rejected = limits.rejection_in(found, self._setup.release, self._failed_log) if is_as_given else None
        return rejected or limits.unexplained(found, self._setup.release)

    def close(self) -> None:
        """Raises EmulatorError if the RAM guard has ended the launch."""
        self._cleanup.close()
