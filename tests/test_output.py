import os
import re
import subprocess
import time

import pytest

from safeserve.report.output import Outlet

from .rigs.harness import wait_for

ODD = b"\xff\xfe not utf-8 \x00\x1b[31m\r 10%|#| \r100%|##|"


def test_both_streams_pass_through_live_and_unchanged(rig):
    rig.world(behaviour={"raw": [[2, (b"err" + ODD).hex()], [1, (b"out" + ODD).hex()]], "launches": {}, "quiet": True})
    run = rig.serve(rig.model()).ready()
    out, err = run.out_path.read_bytes(), run.err_path.read_bytes()
    assert b"out" + ODD in out and b"[safeserve]" not in out
    assert b"err" + ODD + b"\n[safeserve] attempt 1" in err and b"out" + ODD not in err


def test_a_stalled_reader_costs_lines_but_not_the_server_or_the_diagnosis(rig):
    rig.world(serving_factor=20, behaviour={"launches": {"1": {"chatter": 300_000}}})
    run = rig.serve(rig.model(), stdout=subprocess.PIPE).until("chatter done")
    assert rig.complete([7] * 4000) == 500
    run.ready(2)
    assert "ran out of memory while serving" in run.said
    run.process.terminate()
    kept = run.process.stdout.read()
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"dropped ([\d,]+) line", run.said))
    assert run.wait() == 0 and 7.9 < len(kept) / 2**20 < 8.3
    assert 300_000 <= dropped + kept.count(b"\n") < 300_100


def test_merged_streams_keep_their_order(rig):
    rig.world(behaviour={"raw": [[1 + at % 2, f"line {at}\n".encode().hex()] for at in range(1000)]})
    run = rig.serve(rig.model(), stderr=subprocess.STDOUT).ready()
    assert re.findall(r"^line (\d+)$", run.out, re.MULTILINE) == [str(at) for at in range(1000)]


def fail_unread(rig):
    """Returns once a start has failed behind more output than a pipe holds."""
    rig.world(behaviour={"fails_with": [*["x" * 60] * 1500, "ValueError: the real cause"]})
    run = rig.serve(rig.model(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_for((rig.folder / "termination-log").exists)
    return run


def test_a_reader_that_pauses_still_gets_the_error(rig):
    run = fail_unread(rig)
    time.sleep(3)
    assert b"[safeserve]   ValueError: the real cause" in run.process.stdout.read() and run.wait() == 1


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_reader(rig):
    assert fail_unread(rig).stop() == 1


def test_a_flood_costs_its_oldest_lines_and_none_of_our_own():
    reader, writer = os.pipe()
    outlet, lines = Outlet(writer), [b"%099d\n" % number for number in range(100_000)]
    for at in range(0, len(lines), 1000):
        outlet.relay(b"".join(lines[at : at + 1000]))
        if at == 5000:
            outlet.say("[safeserve] kept")
    with open(reader, "rb") as pipe:
        got = list(iter(pipe.readline, lines[-1]))
    os.close(writer)
    got.remove(b"[safeserve] kept\n")
    assert got == sorted(got) and set(got) < set(lines) and len(got) + 1 + outlet.take_dropped() == len(lines)


def test_an_inherited_pipe_reaches_every_attempt(rig):
    reader, writer = os.pipe()
    os.write(writer, b"{{ messages }}")
    os.close(writer)
    rig.world(gib=20, behaviour={"reads": "--chat-template"})
    run = rig.serve(rig.model(), "--chat-template", f"/dev/fd/{reader}", pass_fds=[reader]).ready()
    os.close(reader)
    assert run.out.count("read: {{ messages }}") == 2 and "a later start will not have" in run.said


def test_a_closed_reader_does_not_stop_the_server(rig):
    reader, writer = os.pipe()
    os.close(reader)
    rig.world(gib=20, behaviour={"chatter": 20_000})
    run = rig.until_healthy(rig.serve(rig.model(), stdout=writer, stderr=writer))
    os.close(writer)
    wait_for(lambda: list(rig.store.glob("*.yaml")))
    assert rig.complete() == 200 and run.stop() == 0
