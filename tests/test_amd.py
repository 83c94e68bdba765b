"""AMD GPUs and Jetsons, read from a fake tree of the driver's files."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest

from safeserve.budget.estimate import margin_bytes
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight import amd, nvidia
from safeserve.preflight.gpus import Holder, NoGpuInfo
from safeserve.preflight.machine import Machine

GIB = 2**30
NODES, DEVICE = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD129/device"
STRIX_HALO = {"device_id": 0x1586, "gfx_target_version": 110501, "unique_id": 0}


def write(root, name, text=""):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(f"{text}\n")


def add_card(root, node, gib=192, used_gib=0, gtt_gib=500, gtt_used_gib=0, **changes):
    properties = {"simd_count": 1216, "drm_render_minor": 128 + node, "location_id": node << 8, "domain": 0}
    properties |= {"unique_id": 0xAB00 + node, "device_id": 0x74A1, "gfx_target_version": 90402} | changes
    write(root, f"{NODES}/0/properties", "cpu_cores_count 64\nsimd_count 0")
    write(root, f"{NODES}/{node}/properties", "\n".join(f"{name} {value}" for name, value in properties.items()))
    write(root, f"{NODES}/{node}/gpu_id", 1000 + node)
    write(root, f"dev/dri/renderD{128 + node}")
    sizes = {"vram_total": gib, "vram_used": used_gib, "gtt_total": gtt_gib, "gtt_used": gtt_used_gib}
    for name, amount in sizes.items():
        write(root, f"sys/class/drm/renderD{128 + node}/device/mem_info_{name}", int(amount * GIB))


def machine_at(root, version="0.35.0", **environ):
    machine = Machine.take(Command.parse([str(root)], Release.parse(version)), VllmSettings(), environ, use_hub=False)
    machine.root = root
    machine.read_gpus(VllmSettings())
    return machine


@pytest.fixture(autouse=True)
def host_without_nvml(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * GIB, available=90 * GIB))


def test_a_card_is_read_with_its_own_processes(tmp_path):
    add_card(tmp_path, 1, used_gib=30)
    add_card(tmp_path, 2)
    write(tmp_path, "sys/class/drm/renderD130/device/product_name", "AMD Instinct MI300X OAM")
    for name, text in {"77/vram_1001": 29 * GIB, "77/vram_1002": 0, "78/pasid": 1, "79/vram_1001": "?"}.items():
        write(tmp_path, f"sys/class/kfd/kfd/proc/{name}", text)
    busy, idle = amd.visible_gpus({}, root=tmp_path)
    assert (busy.name, busy.total_bytes, busy.free_bytes) == ("AMD Instinct MI300X", 192 * GIB, 162 * GIB)
    assert busy.holders == (Holder(77, 29 * GIB, False),) and busy.uuid == "GPU-000000000000ab01" and not busy.unified
    assert idle.dedicated and idle.name == "AMD Instinct MI300X OAM"


@pytest.mark.parametrize(
    ("environ", "device_ids", "nodes"),
    [
        ({}, None, [2, 9, 10]),
        ({"ROCR_VISIBLE_DEVICES": "2,0", "HIP_VISIBLE_DEVICES": "1"}, None, [2]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1"}, None, [10]),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, None, [9]),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "2, 7, 0"}, None, [10]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000ab09,0"}, None, [9, 2]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000AB09,1,0"}, None, [9, 2]),
        ({"HIP_VISIBLE_DEVICES": "1,2"}, "1", [10]),
    ],
)
def test_cards_that_can_be_opened_are_selected_as_rocm_selects_them(tmp_path, environ, device_ids, nodes):
    for node in (1, 2, 9, 10):
        add_card(tmp_path, node, gib=node)
    (tmp_path / "dev/dri/renderD129").unlink()
    assert [gpu.total_bytes // GIB for gpu in amd.visible_gpus(environ, device_ids, tmp_path)] == nodes


def test_cards_without_a_serial_number_still_differ(tmp_path):
    add_card(tmp_path, 1, unique_id=0)
    add_card(tmp_path, 2, unique_id=0)
    assert [gpu.uuid for gpu in amd.visible_gpus({}, root=tmp_path)] == ["PCI-0000:01:00", "PCI-0000:02:00"]


def test_only_the_partitioned_card_is_not_trusted(tmp_path):
    add_card(tmp_path, 1)
    add_card(tmp_path, 2, location_id=(1 << 8) + 1)
    add_card(tmp_path, 3)
    assert "partitioned" in machine_at(tmp_path, HIP_VISIBLE_DEVICES="0").no_gpus_because
    assert len(machine_at(tmp_path, HIP_VISIBLE_DEVICES="2").gpus) == 1


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"gib": 0.5, "gtt_gib": 64, "gtt_used_gib": 4}, (64, 60, True)),
        ({"gib": 0.5, "gtt_gib": 120, "gtt_used_gib": 4}, (120, 90, True)),
        ({"gib": 96, "used_gib": 1, "gtt_gib": 16}, (96, 95, False)),
    ],
    ids=["GTT binds", "the host binds", "set aside in the BIOS"],
)
def test_an_apu_shares_the_hosts_memory(tmp_path, sizes, expected):
    add_card(tmp_path, 1, **sizes, **STRIX_HALO)
    card = machine_at(tmp_path).setup.card
    assert (card.total_bytes / GIB, card.free_bytes / GIB, card.unified) == expected


@pytest.mark.parametrize("content", [None, b"", b"\xff\x00 x\n", b"-5", b"9" * 5000], ids=range(5))
@pytest.mark.parametrize(
    "name", [f"{NODES}/1/properties", f"{DEVICE}/mem_info_vram_total", f"{DEVICE}/mem_info_vram_used"]
)
def test_a_damaged_or_missing_file_leaves_the_cards_unknown(tmp_path, name, content):
    add_card(tmp_path, 1)
    add_card(tmp_path, 2)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(NoGpuInfo):
        amd.visible_gpus({}, root=tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [("mem_info_vram_total", 0, "does not report"), ("current_compute_partition", "CPX", "partitioned")],
)
def test_figures_that_mean_nothing_are_not_used(tmp_path, name, text, words):
    add_card(tmp_path, 1)
    write(tmp_path, f"{DEVICE}/{name}", text)
    assert words in machine_at(tmp_path).no_gpus_because


@pytest.mark.parametrize(
    ("version", "environ", "jetson", "margin_gib"),
    [
        ("0.35.0+rocm721", {}, True, 3),
        ("0.35.0", {"VLLM_TARGET_DEVICE": "rocm"}, True, 3),
        ("0.35.0", {}, True, 1),
        ("0.35.0", {}, False, 3),
        ("0.35.0+cu130", {}, False, None),
        ("0.35.0+cpu", {}, False, None),
    ],
)
def test_the_build_picks_the_maker_and_its_margin(tmp_path, version, environ, jetson, margin_gib):
    add_card(tmp_path, 1)
    if jetson:
        write(tmp_path, "etc/nv_tegra_release")
    setup = machine_at(tmp_path, version, **environ).setup
    assert (setup.card and margin_bytes(setup) / GIB) == margin_gib


@pytest.mark.parametrize(("version", "words"), [("0.35.0", "NVML is not"), ("0.35.0+rocm721", "AMD's driver is not")])
def test_a_missing_driver_is_named(tmp_path, version, words):
    assert words in machine_at(tmp_path, version).no_gpus_because


def test_a_jetson_without_nvml_has_the_hosts_memory(tmp_path):
    write(tmp_path, "etc/nv_tegra_release", "# R36 (release), REVISION: 4.3")
    (gpu,) = nvidia.visible_gpus({"CUDA_VISIBLE_DEVICES": "0"}, root=tmp_path)
    assert (gpu.total_bytes, gpu.free_bytes, gpu.unified) == (128 * GIB, 90 * GIB, True) and gpu.uuid
    assert "no NVIDIA GPU is visible" in machine_at(tmp_path, CUDA_VISIBLE_DEVICES="").no_gpus_because


def test_an_apu_has_no_more_than_the_pool_that_hip_gets(tmp_path):
    add_card(tmp_path, 1, gib=1, gtt_gib=120, **STRIX_HALO | {"gfx_target_version": 110700})
    write(tmp_path, f"{NODES}/1/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {63 * GIB}")
    (gpu,) = amd.visible_gpus({}, root=tmp_path)
    assert (gpu.total_bytes, gpu.free_bytes, gpu.unified) == (63 * GIB, 63 * GIB, True)
