"""Several servers on one GPU, and a GPU that shares the host's memory. Every size is simulated."""

import re
import shlex
import sys

import pytest

from .rigs.harness import ROOT, free_port, http, wait_for
from .rigs.nvml import StubGpu
from .rigs.standin.shared_card import SharedCard

GIB = 2**30
SHORT = ["--max-model-len", "4096"]


def share(rig, gib=24, version="0.35.0", **behaviour):
    card = rig.share_card(gib)
    rig.world(**card, version=version, behaviour=behaviour)
    return SharedCard(card["shared_card"])


def answers(port):
    return http(port, "/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
@pytest.mark.parametrize(("limit", "least", "most"), [("6GiB", 4, 6), ("50%", 10, 12), ("needed", 1.5, 3.5)])
def test_a_server_takes_no_more_than_safe_memory(rig, version, limit, least, most):
    card = share(rig, version=version)
    run = rig.serve(rig.model("qwen3-0.6b"), *SHORT, "--safe-memory", limit).ready()
    assert least < sum(card.holders().values()) / GIB <= most and f"--safe-memory {limit}" in run.said
    assert rig.context() == 4096 and len(rig.launches) == 1


@pytest.mark.parametrize("value", ["0.5", "6", "0%", "101%", "lots", "-1GiB"])
def test_an_unclear_safe_memory_is_refused(rig, value):
    run = rig.serve(rig.model(), f"--safe-memory={value}")
    assert run.wait() == 2 and "a share such as 25%" in run.said and not rig.launches


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
def test_three_servers_started_together_all_answer_with_the_commands_of_plan(rig, version):
    card, ports = share(rig, 32, version, load_seconds=1), [free_port() for _ in range(3)]
    small = [[rig.model("qwen3-0.6b", name), *SHORT] for name in ("embedder", "reranker")]
    words = [
        [*one, "--host", "127.0.0.1", "--port", port] for one, port in zip([[rig.model()], *small], ports, strict=True)
    ]
    plan = rig.safeserve("plan", *words[0], "+", *words[1], "+", *words[2], "--json").json()
    runs = [rig.safeserve(*shlex.split(server["command"])[1:]) for server in plan["servers"]]
    assert all(run.ready() for run in runs) and all(map(answers, ports)) and len(card.holders()) == 3
    assert len(rig.launches) == 3 and any("waiting for" in run.said for run in runs)


def test_plan_gives_each_server_a_port_and_refuses_a_set_that_cannot_fit(rig):
    small, large = rig.model("qwen3-0.6b"), rig.model()
    plan = rig.call("plan", small, "+", small, "--port", "8000", "--gpu", "L4", "--json").json()
    assert ["--port 8001" in server["command"] for server in plan["servers"]] == [True, False]
    run = rig.call("plan", large, "+", large, "--gpu", "L4", "--json")
    assert run.json()["verdict"] == "does_not_fit" and "together" in run.json()["reason"] and run.wait() == 3


def test_a_start_waits_for_its_turn_and_a_dead_holder_frees_it(rig):
    share(rig, launches={"1": {"stalls": True}})
    first = rig.serve(rig.model("qwen3-0.6b", "first"), "--safe-memory", "25%")
    wait_for(lambda: rig.launches)
    rig.port = free_port()
    second = rig.serve(rig.model("qwen3-0.6b"), "--safe-memory", "40%", "--safe-stall-timeout", "20").until("waiting")
    assert f"first (pid {first.process.pid})" in second.said and len(rig.launches) == 1
    first.process.kill()
    assert second.ready() and answers(rig.port)


def test_a_store_that_cannot_be_locked_costs_one_warning(rig):
    share(rig, 20)
    rig.store.mkdir()
    (rig.store / "turns").write_text("not a folder")
    run = rig.serve(rig.model(), "--safe-no-preflight").ready()
    assert run.said.count("will not take turns") == 1 and len(rig.launches) > 1


def on_a_spark(rig, *words, **behaviour):
    """safeserve, on a host whose available memory is what the simulated GPU has left."""
    ledger = share(rig, 120, **behaviour).ledger
    rig.gpus(StubGpu(120, name="NVIDIA GB10", ledger=str(ledger)))
    code = f"""import sys, psutil
sys.path.insert(0, {str(ROOT)!r})
from tests.rigs.standin.shared_card import SharedCard
from safeserve.cli.main import main
real, total = psutil.virtual_memory(), 120 * 2**30
card = SharedCard({str(ledger)!r})
psutil.virtual_memory = lambda: real._replace(total=total, available=total - card.held_by_others())
sys.exit(main())"""
    return rig.spawn(sys.executable, "-c", code, rig.model(), *words, *rig.address), SharedCard(ledger)


def test_unified_memory_leaves_the_host_a_reserve_from_the_first_launch(rig):
    run, card = on_a_spark(rig, "--safe-host-reserve", "20GiB")
    assert "--safe-host-reserve" in run.ready().said and len(rig.launches) == 1
    assert 20 <= 120 - sum(card.holders().values()) / GIB < 25


@pytest.mark.parametrize("words", [["--safe-host-reserve", "0"], ["--gpu-memory-utilization", "0.95"]])
def test_a_typed_utilization_or_no_reserve_is_left_alone(rig, words):
    on_a_spark(rig, *words)[0].ready()
    assert rig.flag("--gpu-memory-utilization") == (None if "0" in words else "0.95")


@pytest.mark.slow
def test_the_watchdog_ends_a_start_that_starves_the_host_and_it_recovers(rig):
    run, _ = on_a_spark(rig, host_gib=20)
    assert "the host had only" in run.ready().said and answers(rig.port)
    assert len(rig.launches) == 3  # A silent kernel build is the cheaper guess, so it is ruled out first.
    assert float(rig.flag("--gpu-memory-utilization")) < float(rig.flag("--gpu-memory-utilization", 0))
    assert "offload" not in run.said


def test_a_limit_below_the_weights_is_raised_by_name_or_kept(rig):
    share(rig)
    run = rig.serve(rig.model(), "--safe-memory", "12GiB")
    *others, last = [line for line in run.wait() and run.said.splitlines() if line.startswith("  safeserve ")]
    assert re.search(r"--safe-memory=2\dGiB", last) and "--quantization" not in last
    assert others and all("--safe-memory=12GiB" in one and "--quantization" in one for one in others)


@pytest.mark.parametrize("rest", [["+"], ["--port", "8000", "+", "other", "--port", "8000"]])
def test_a_set_of_servers_that_makes_no_sense_is_refused(rig, rest):
    run = rig.call("plan", rig.model(), *rest, "--gpu", "H100")
    assert run.wait() == 2 and ("each side of +" in run.err or "same address" in run.err)
