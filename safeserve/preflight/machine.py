"""One look at the machine and the model, for a command."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from safeserve.budget.setup import Card, Setup
from safeserve.engine.command import DEFAULT_MODEL, Command
from safeserve.engine.fixed_flags import draft_model, read_fixed_flags
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight import amd, checks, nvidia
from safeserve.preflight.checks import Check
from safeserve.preflight.description import describe_model
from safeserve.preflight.gpus import Gpu, Holder, NoDriver, NoGpuInfo, binding_card
from safeserve.preflight.model_files import ModelFiles, find_model


def model_name(command: Command) -> str | None:
    """None when a flag that is not known here may have taken the model as its value."""
    hidden = any(not entry.known and entry.values for entry in command.typed)
    return command.model or (None if hidden else DEFAULT_MODEL)


def visible_gpus(command: Command, environ: Mapping[str, str], root: Path) -> list[Gpu]:
    """Those of the maker that this vLLM was built for. Where its version does not tell, NVIDIA's come first."""
    build, device_ids = (command.release.version or "").partition("+")[2], command.text("device-ids")
    target = environ.get("VLLM_TARGET_DEVICE") or command.text("device") or "auto"
    if target not in ("cuda", "rocm", "auto") or build.startswith(("cpu", "xpu")):
        raise NoGpuInfo("this vLLM does not run on NVIDIA or AMD GPUs")
    if target == "rocm" or "rocm" in build:
        return amd.visible_gpus(environ, device_ids, root)
    try:
        return nvidia.visible_gpus(environ, device_ids, root)
    except NoDriver:
        if build.startswith("cu") or not amd.has_driver(root):
            raise
    return amd.visible_gpus(environ, device_ids, root)


@dataclass
class Machine:
    command: Command
    environ: Mapping[str, str]
    setup: Setup
    files: ModelFiles
    gpus: list[Gpu]
    no_gpus_because: str | None = None
    root: Path = Path("/")  # where /sys, /dev and /etc are looked for
    is_elsewhere: bool = False  # Its GPU was named, so this machine's GPUs, RAM and disks say nothing of it.

    @classmethod
    def take(
        cls,
        command: Command,
        settings: VllmSettings,
        environ: Mapping[str, str],
        *,
        use_hub: bool,
        card: Card | None = None,
    ) -> "Machine":
        """With `card`, plan for as many of it as the flags need instead of reading this machine's."""
        setup = Setup(command.release, read_fixed_flags(command, environ), card)
        machine = cls(command, environ, setup, ModelFiles(), [], is_elsewhere=bool(card))
        machine.read_model(use_hub=use_hub)
        machine.read_gpus(settings)
        return machine

    def for_command(self, command: Command, settings: VllmSettings) -> "Machine":
        """For the same model with other flags."""
        model = self.setup.model and describe_model(self.files, command, self.environ, use_hub=False)
        if model and self.setup.model:  # Only the hub may have described it.
            model = replace(model, draft=self.setup.model.draft)
        setup = replace(self.setup, fixed_flags=read_fixed_flags(command, self.environ), model=model)
        machine = replace(self, command=command, setup=setup)
        machine.read_gpus(settings)
        return machine

    def read_model(self, *, use_hub: bool) -> None:
        name, command = model_name(self.command), self.command
        try:
            self.files = ModelFiles(problem="the model's name could not be told from the values of an unknown flag")
            if name:
                self.files = find_model(name, command, self.environ, revision=command.text("revision"), use_hub=use_hub)
            self.setup = replace(self.setup, model=describe_model(self.files, command, self.environ, use_hub=use_hub))
        except Exception as error:  # Whatever the files hold, and whatever fault they find here, vLLM may read them.
            self.files = ModelFiles(problem=f"the model's files could not be read ({error})")

    @property
    def hub_may_know_more(self) -> bool:
        is_all_local = os.path.isdir(self.command.model or "") and not draft_model(self.command)
        return not is_all_local and self.files.source != "safetensors headers"

    def read_downloaded_model(self) -> None:
        """After a launch, a model that vLLM has just downloaded can be identified. A rehearsal downloads none."""
        if not self.is_elsewhere:
            self.read_model(use_hub=False)

    def read_gpus(self, settings: VllmSettings) -> None:
        if self.is_elsewhere:
            return
        options = self.setup.fixed_flags
        try:
            if options.ray or options.one_of_several_launchers:
                raise NoGpuInfo("the ranks may be on other nodes, whose GPUs cannot be seen from here")
            self.gpus = visible_gpus(self.command, self.environ, self.root)
            self.setup = replace(self.setup, card=binding_card(self.gpus, self.setup.ranks(settings)))
        except NoGpuInfo as error:
            self.gpus, self.setup, self.no_gpus_because = [], replace(self.setup, card=None), str(error)

    def gpus_for(self, settings: VllmSettings) -> list[Gpu]:
        """Those that the ranks will take."""
        return self.gpus[: self.setup.ranks(settings)]

    def holders(self, settings: VllmSettings) -> list[Holder]:
        return [holder for gpu in self.gpus_for(settings) for holder in gpu.holders or ()]

    def held_bytes(self, settings: VllmSettings, besides: set[int]) -> int:
        """By the processes that can be seen from here, besides those with these ids."""
        return sum(one.used_bytes or 0 for one in self.holders(settings) if one.pid not in besides and one.visible)

    def checks(self, settings: VllmSettings, *, this_machine: bool = True) -> Iterator[Check]:
        yield from checks.model_checks(self.setup, settings, self.files, self.environ)
        yield from checks.dtype_checks(self.setup)
        yield from checks.whole_card_checks(self.setup, settings)
        if self.is_elsewhere or not this_machine:
            yield from checks.count_checks(self.setup, settings) if self.is_elsewhere else ()
            return
        if self.gpus:
            yield from checks.gpu_checks(self.setup, settings, self.gpus)
        else:
            yield Check("gpus", "warning", f"{self.no_gpus_because}, so only vLLM's log can show what fits")
        yield from checks.host_checks(self.setup, settings, self.files)
