"""The emulator by itself, under PyTorch, NVML and safeserve's own preflight. vLLM's environment has CUDA's headers."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent

import pytest

from safeserve.budget.cards import CATALOGUE, find_card
from safeserve.emulator import EmulatorError
from safeserve.emulator.build import build_emulator
from safeserve.emulator.machine import Cards, emulate

from .rigs import official
from .rigs.harness import ROOT, is_running, wait_for

MIB, GIB = 2**20, 2**30
needs_headers = pytest.mark.vllm
# Prints what safeserve's preflight sees: for each GPU its UUID, its free bytes and its holders.
LOOK = """import json, os
from safeserve.preflight.nvidia import visible_gpus
gpus = visible_gpus(os.environ)
print(json.dumps([[g.uuid, g.free_bytes, [[h.pid, h.used_bytes, h.graphics] for h in g.holders]] for g in gpus]))"""
# CUDA with no PyTorch, which takes seconds to import.
CUDA = """import ctypes, json, os, sys
cuda = ctypes.CDLL("libcuda.so.1")
def malloc(size):
    return cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))
"""


def run(machine, code, python=sys.executable, **variables):
    environ = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | variables
    result = subprocess.run([python, "-c", code], env=machine.environment(environ), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def start(machine, code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=machine.environment(os.environ), **pipes)


@pytest.fixture
def machine():
    with official.emulated("RTX 3090", count=3, gib=24) as machine:
        yield machine


def context_bytes(machine):
    return machine.cards.costs.context_bytes


@needs_headers
@pytest.mark.releases
def test_pytorch_keeps_its_books_and_raises_its_own_error(release):
    code = """
        import json, torch
        def free():
            return torch.cuda.mem_get_info()[0]
        seen = {"name": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
        before = free()
        block = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        seen["taken"] = before - free()
        del block
        torch.cuda.empty_cache()
        seen["kept"] = before - free()
        seen["copied"] = torch.tensor([1, 2, 3]).cuda().tolist()
        seen["computed"] = (torch.tensor([7, 8, 9]).cuda() + 1).tolist(), torch.tensor([7, 8]).cuda().add_(1).tolist()
        scales = [torch.ones((), dtype=kind, device="cuda") for kind in (torch.float, torch.half, torch.bfloat16)]
        seen["scales"] = [[bool(scale > 0), bool(scale > 5), bool(scale < 0)] for scale in scales]
        try:
            torch.empty(21 * 2**30, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            seen["error"] = str(error)
        print(json.dumps(seen))"""
    with official.emulated("RTX 3090", release=release) as machine:
        neighbour = machine.add_neighbour(3 * GIB)
        seen = run(machine, dedent(code), official.program("python", release))
    assert (seen["name"], seen["capability"], seen["taken"], seen["kept"]) == ("NVIDIA RTX 3090", [8, 6], GIB, 0)
    assert seen["copied"] == [1, 2, 3] and seen["computed"] == [[0, 0, 0], [0, 0]]
    assert seen["scales"] == [[True, False, False]] * 3
    assert "Tried to allocate 21.00 GiB. GPU 0 has a total capacity of 23.56 GiB" in seen["error"]
    assert f"Process {neighbour.pid} has 3.00 GiB memory in use" in seen["error"]


@needs_headers
def test_a_graph_has_a_private_pool_and_expandable_segments_return_their_pages(machine):
    code = """
        import json, torch
        def used():
            free, total = torch.cuda.mem_get_info()
            return total - free
        before, side = used(), torch.cuda.Stream()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # It has joined the capture.
                torch.ones(2**30, dtype=torch.uint8, device="cuda")
            torch.cuda.current_stream().wait_stream(side)
        torch.cuda.empty_cache()
        with_graph = used() - before
        del graph
        torch.cuda.empty_cache()
        print(json.dumps([with_graph, used() - before]))"""
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with_graph, without = run(machine, dedent(code), official.program("python"), **variables)
    assert with_graph - without == pytest.approx(GIB, abs=30 * MIB)
    assert without == pytest.approx(machine.cards.costs.first_graph_bytes, abs=2 * MIB)


@needs_headers
def test_the_script_for_real_cards_finds_the_emulators_constants():
    with official.emulated("H100", count=2) as machine:
        argv = [official.program("python"), ROOT / "scripts/driver-costs.py", "--json"]
        found = json.loads(subprocess.check_output(argv, env=machine.environment(os.environ)))
    costs = machine.cards.costs._asdict()
    # Its libraries are cuBLAS and the few dozen kernels that it launches.
    kernels = (found["library_bytes"] - costs.pop("cublas_bytes")) / costs.pop("kernel_bytes")
    assert 5 < kernels < 60 and kernels == int(kernels)
    assert {name: found[name] for name in costs} == costs and found["multiprocessors"] == 132


@needs_headers
@pytest.mark.parametrize(
    ("listed", "cards"),
    [("2,0", [2, 0]), (" 1 , 2", [1, 2]), ("1,7,0", [1]), ("1,-1,0", [1]), ("GPU-e2,GPU-e1", [2, 1]), ("0,GPU-e", [0])],
)
def test_cuda_and_safeserve_see_the_same_cards(machine, listed, cards):
    for card in range(3):
        machine.add_neighbour((card + 1) * GIB, card)
    code = """
count, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
cuda.cudaGetDeviceCount(ctypes.byref(count))
def free_on(device):
    assert cuda.cudaSetDevice(device) == cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value
print(json.dumps([free_on(device) for device in range(count.value)]))"""
    free = [(23 - card) * GIB for card in cards]
    assert run(machine, CUDA + code, CUDA_VISIBLE_DEVICES=listed) == [each - context_bytes(machine) for each in free]
    assert [gpu[1] for gpu in run(machine, LOOK, CUDA_VISIBLE_DEVICES=listed)] == free


@needs_headers
def test_an_empty_list_hides_every_card_and_a_fork_may_choose_its_own(machine):
    no_device = 100
    assert run(machine, CUDA + "print(malloc(1))", CUDA_VISIBLE_DEVICES="") == no_device
    code = """
malloc(2**30)
if not os.fork():
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    print(malloc(2**31), os.getpid(), flush=True)
sys.stdin.read()"""
    with start(machine, CUDA + code) as parent:
        error, child = map(int, parent.stdout.readline().split())
        holders, context = [gpu[2] for gpu in run(machine, LOOK)], context_bytes(machine)
    assert not error and holders == [[[parent.pid, GIB + context, False]], [], [[child, 2 * GIB + context, False]]]


@needs_headers
def test_processes_get_no_more_than_the_card_has_and_a_dead_one_frees_its_share(machine):
    processes = [start(machine, CUDA + "print(malloc(10 * 2**30), flush=True)\nsys.stdin.read()") for _ in range(4)]
    winners = [process for process in processes if process.stdout.readline() == "0\n"]
    assert len(winners) == 2
    before = run(machine, LOOK)[0][1]
    winners[0].kill()  # Not collected, so it is still listed in /proc.
    wait_for(lambda: not is_running(winners[0].pid))
    assert run(machine, LOOK)[0][1] == before + 10 * GIB + context_bytes(machine)
    for process in processes:
        process.communicate()


@needs_headers
def test_neighbours_come_grow_and_go(machine):
    desktop, other = machine.add_neighbour(GIB, desktop=True), machine.add_neighbour()
    other.leave_free(3 * GIB)
    assert run(machine, LOOK)[0][1:] == [3 * GIB, [[other.pid, 20 * GIB, False], [desktop.pid, GIB, True]]]
    with pytest.raises(EmulatorError, match=r"cannot hold 5\.00 GiB, since the GPU has room for 4\.00 GiB"):
        desktop.hold(5 * GIB)
    other.close()
    assert run(machine, LOOK)[0][1:] == [23 * GIB, [[desktop.pid, GIB, True]]]


@needs_headers
def test_the_guard_ends_what_runs_on_the_machine_and_nothing_else():
    # The glutton has lost its parent and its variables by the time that it grows.
    code = """import os, sys, time
if not os.fork():
    time.sleep(1.5)
    print(os.getpid(), flush=True)
    os.execve(sys.executable, [sys.executable, "-c", "food = b'x' * 2**29; input()"], {})
time.sleep(1)"""
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        with (
            pytest.raises(EmulatorError, match="took over 256 MiB of RAM"),
            official.emulated(ram_limit_bytes=256 * MIB) as machine,
            start(machine, code) as parent,
        ):
            glutton = int(parent.stdout.readline())
            wait_for(lambda: not is_running(glutton))
        assert bystander.poll() is None
        bystander.kill()


@needs_headers
def test_nothing_outlives_a_machine_and_no_real_cache_is_used():
    with official.emulated() as machine:
        process, neighbour = start(machine, "input()"), machine.add_neighbour()
        environ = machine.environment({"VLLM_CACHE_ROOT": "/real", "TRITON_CACHE_DIR": "/real", "CUDA_HOME": "/real"})
    assert process.wait(10) == -9 and not is_running(neighbour.pid) and not Path(environ["EMULATED_MACHINE"]).exists()
    assert "/real" not in environ.values()


@needs_headers
def test_a_build_is_made_once_in_any_folder_and_then_needs_no_compiler(tmp_path, monkeypatch):
    cache = tmp_path / "a cache, with $paces"
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: build_emulator(official.environment(), cache), range(2))
    assert first == second and sorted(path.name for path in cache.iterdir() if path.is_dir()) == [first.folder.name]
    monkeypatch.setenv("CC", "no-such-compiler")
    with emulate(Cards(find_card("L4")), official.environment(), cache) as machine:
        assert run(machine, CUDA + "print(malloc(1))") == 0


@needs_headers
@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "`no-such-cc` was not found.\nInstall a C"), ("false", "`false` failed")]
)
def test_a_missing_or_failing_compiler_is_named_and_leaves_no_build(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(EmulatorError, match=message):
        build_emulator(official.environment(), tmp_path)
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


def test_an_environment_without_a_cuda_build_is_named(tmp_path):
    with pytest.raises(EmulatorError, match=r"needs a CUDA build of vLLM, and .* has no torch/version\.py"):
        build_emulator(tmp_path, tmp_path / "cache")
    (torch := tmp_path / "lib/python3.12/site-packages/torch").mkdir(parents=True)
    (torch / "version.py").write_text("cuda: Optional[str] = None\nhip: Optional[str] = '7.0.1'\n")
    with pytest.raises(EmulatorError, match=r"the PyTorch in .* is not one"):
        build_emulator(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("kind", CATALOGUE, ids=lambda kind: kind.name)
def test_each_known_card_is_emulated_under_a_name_that_leads_back_to_it_or_is_refused(kind):
    if kind.unified or kind.vendor != "NVIDIA":
        with pytest.raises(EmulatorError, match="cannot be emulated"):
            Cards(kind)
    else:
        assert find_card(Cards(kind).description().splitlines()[0]) == kind
