"""AMD's GPUs and their processes, read from the files of the amdgpu driver. No ROCm library is needed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from safeserve.preflight.gpus import Gpu, Holder, NoDriver, NoGpuInfo, select

_NODES, _PROCESSES = "sys/class/kfd/kfd/topology/nodes", "sys/class/kfd/kfd/proc"
# By PCI device id, for the GPUs that have no `product_name` file.
_NAMES = {
    0x74A1: "Instinct MI300X", 0x74B5: "Instinct MI300X", 0x74A2: "Instinct MI308X", 0x74A5: "Instinct MI325X",
    0x74B9: "Instinct MI325X", 0x744C: "Radeon RX 7900", 0x7550: "Radeon RX 9070", 0x7551: "Radeon AI PRO R9700",
    0x150E: "Radeon 890M", 0x1586: "Radeon 8060S",
}  # fmt: skip
# GPUs that are part of the processor, by `gfx_target_version`, in which gfx1151 (Strix Halo) is 110501.
_APU_TARGETS = {90012, 100303, 100305, 100306, 110003, 110500, 110501, 110502, 110503, 110700, 110701}
# Each of a node's MI300As has a part of the host's memory, which neither the VRAM nor the GTT counters describe.
_MI300A = 0x74A0


@dataclass(frozen=True, eq=False)
class _Node:
    """One GPU, or one partition of a GPU, as ROCm counts them."""

    folder: Path
    properties: Mapping[str, int]

    @property
    def render_name(self) -> str:
        return f"renderD{self.properties['drm_render_minor']}"

    @property
    def pci_address(self) -> str:
        """Without the function, which is all that tells the partitions of one GPU apart."""
        bus, device = divmod(self.properties["location_id"] >> 3, 32)
        return f"{self.properties.get('domain', 0):04x}:{bus:02x}:{device:02x}"

    @property
    def uuid(self) -> str:
        """As ROCR_VISIBLE_DEVICES takes it. Some GPUs have no serial number, and are told apart by their slot."""
        serial = self.properties.get("unique_id")
        return f"GPU-{serial:016x}" if serial else f"PCI-{self.pci_address}"


def has_driver(root: Path) -> bool:
    return os.path.isdir(root / _NODES)


def _number(file: Path) -> int:
    text = file.read_text(errors="replace").strip()
    if not text.isdecimal():
        raise NoGpuInfo(f"{file} does not hold a number")
    return int(text)


def _gpu_nodes(root: Path) -> Iterator[_Node]:
    """A damaged node is an error, because leaving it out would give the later ones the wrong index."""
    for folder in sorted((root / _NODES).glob("[0-9]*"), key=lambda folder: int(folder.name)):
        try:
            rows = map(str.split, (folder / "properties").read_text(errors="replace").splitlines())
        except PermissionError:
            continue  # A container is refused the GPUs that it was not given.
        properties = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        if properties.get("simd_count") == 0:
            continue  # a CPU
        if missing := {"simd_count", "drm_render_minor", "location_id"} - properties.keys():
            raise NoGpuInfo(f"{folder / 'properties'} lacks {', '.join(sorted(missing))}")
        yield _Node(folder, properties)


def _holders(node: _Node, root: Path) -> tuple[Holder, ...] | None:
    """Only compute processes are listed, so a desktop shows as memory in use and not as a holder."""
    try:
        counter, folders = f"vram_{_number(node.folder / 'gpu_id')}", sorted((root / _PROCESSES).iterdir())
    except (OSError, NoGpuInfo):
        return None
    holders = []
    for folder in folders:
        with suppress(OSError, ValueError, NoGpuInfo):  # The process may have just ended.
            if used_bytes := _number(folder / counter):
                holders.append(Holder(int(folder.name), used_bytes, graphics=False))
    return tuple(holders)


def _optional_text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _pool_bytes(node: _Node) -> int | None:
    """What the driver lets HIP have of an APU's GTT, which is half of the RAM unless ttm.pages_limit is raised."""
    rows = map(str.split, _optional_text(node.folder / "mem_banks/0/properties").splitlines())
    return next((int(row[1]) for row in rows if row[:1] == ["size_in_bytes"] and row[-1].isdecimal()), None)


def _read(node: _Node, all_nodes: Sequence[_Node], root: Path) -> Gpu:
    device, device_id = root / "sys/class/drm" / node.render_name / "device", node.properties.get("device_id", 0)
    name = _optional_text(device / "product_name") or f"AMD {_NAMES.get(device_id, f'GPU {device_id:#06x}')}"
    partitions = sum(other.pci_address == node.pci_address for other in all_nodes)
    # A container may be shown just one partition. SPX is the mode in which the GPU is whole.
    if partitions > 1 or _optional_text(device / "current_compute_partition") in ("DPX", "TPX", "QPX", "CPX"):
        raise NoGpuInfo(f"the {name} is partitioned, and its driver counts memory only for the whole GPU")
    if device_id == _MI300A:
        raise NoGpuInfo("the driver does not show how much memory an MI300A can use")
    # An APU's VRAM is only what the BIOS set aside. Unless that is the larger, ROCm uses host memory (GTT) instead.
    is_apu = node.properties.get("gfx_target_version") in _APU_TARGETS
    unified = is_apu and _number(device / "mem_info_gtt_total") > _number(device / "mem_info_vram_total")
    total, used = (_number(device / f"mem_info_{'gtt' if unified else 'vram'}_{part}") for part in ("total", "used"))
    if not total:
        raise NoGpuInfo(f"the driver does not report the memory of the {name}")
    total = min(total, _pool_bytes(node) or total) if unified else total
    free = max(0, total - used)
    if unified:
        free = min(free, psutil.virtual_memory().available)
    return Gpu(name, total, free, _holders(node, root), unified, uuid=node.uuid, rocm=True)


def visible_gpus(environ: Mapping[str, str], device_ids: str | None = None, root: Path = Path("/")) -> list[Gpu]:
    if not has_driver(root):
        raise NoDriver(f"AMD's driver is not available ({root / _NODES} is missing)")
    try:
        all_nodes = list(_gpu_nodes(root))
        # A container sees every GPU in sysfs, and ROCm numbers only those that it can open.
        nodes = [node for node in all_nodes if os.access(root / "dev/dri" / node.render_name, os.R_OK | os.W_OK)]
        if not nodes:
            raise NoGpuInfo("no AMD GPU can be opened; check the permissions of /dev/dri/renderD*")
        for_hip = environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES")
        if (for_rocr := environ.get("ROCR_VISIBLE_DEVICES")) is not None:  # ROCr ignores the case of a UUID.
            nodes = list(dict.fromkeys(select(nodes, for_rocr.upper(), lambda node: node.uuid.upper())))
        for listed in (for_hip, device_ids):
            if listed is not None:
                nodes = list(dict.fromkeys(select(nodes, listed, lambda node: node.uuid)))
        if not nodes:
            raise NoGpuInfo("no AMD GPU is visible")
        return [_read(node, all_nodes, root) for node in nodes]
    except (OSError, ValueError) as error:
        raise NoGpuInfo(f"the files of AMD's driver could not be read ({error})") from None
