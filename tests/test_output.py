import os
import re
import subprocess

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


def test_a_closed_reader_does_not_stop_the_server(rig):
    reader, writer = os.pipe()
    os.close(reader)
    rig.world(gib=20, behaviour={"chatter": 20_000})
    run = rig.until_healthy(rig.serve(rig.model(), stdout=writer, stderr=writer))
    os.close(writer)
    wait_for(lambda: list(rig.store.glob("*.yaml")))
    assert rig.complete() == 200 and run.stop() == 0
