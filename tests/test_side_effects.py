"""What is the user's stays as it was: real servers' files and peers, and the hub's cache."""

import json
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from safeserve.engine.side_effects import contained_variables

from .rigs.models import SHAPES

REACHING = ["--otlp-traces-endpoint", "http://collector:4317", "--kv-events-config", '{"publisher": "zmq"}']
OLD, NEW, SHARDS = "a" * 40, "b" * 40, ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
GATHER = """import os, pathlib
from safeserve.emulator.weightless import gather
from safeserve.engine.command import Command
from safeserve.engine.release import Release
gather(Command.parse(["org/m"], Release()), os.environ, pathlib.Path("own"))"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [["plan", "--measure"], ["tune"]], ids=["measuring", "tuning"])
def test_a_private_launch_reports_to_nobody_and_the_result_keeps_the_flags(rig, words):
    rig.world(gib=40, version="0.36.0")
    variables = {"PROMETHEUS_MULTIPROC_DIR": "/real/metrics", "VLLM_CACHE_ROOT": "/real/cache"}
    run = rig.safeserve(words[0], rig.model(), *words[1:], *REACHING, env=variables)
    assert run.wait() == 0 and rig.launches
    for launch in rig.launches:
        assert not set(REACHING[1::2]) & set(launch["argv"]) and "PROMETHEUS_MULTIPROC_DIR" not in launch["environ"]
        assert launch["environ"]["VLLM_CACHE_ROOT"] == "/real/cache"
    assert rig.flag("--otlp-traces-endpoint") == ("None" if rig.flag("--config") else None)
    assert "http://collector:4317" in (run.out if words[0] == "plan" else run.profile_path.read_text())


@pytest.mark.parametrize("where", ["typed", "in a file"])
def test_dummy_weights_are_offered_to_no_peer(rig, where):
    rig.world(gib=40, version="0.36.0")
    (rig.folder / "c.yaml").write_text(yaml.safe_dump({"model-share-config": {"token_file": "/t"}}))
    words = ["--model-share-config", '{"token_file": "/t"}'] if where == "typed" else ["--config", "c.yaml"]
    assert rig.safeserve("plan", rig.model(), *words, "--measure").wait() == 0
    assert rig.flag("--load-format") == "dummy" and rig.flag("--model-share-config") == (
        None if where == "typed" else "None"
    )


@pytest.mark.parametrize(
    ("version", "words"),
    [("0.36.0", ["--kv-transfer-config", '{"kv_connector": "NixlConnector"}']), ("0.99.0", ["--share-with", "peer"])],
)
def test_a_flag_that_can_be_neither_kept_nor_left_out_stops_the_measuring(rig, version, words):
    rig.world(gib=40, version=version)
    run = rig.safeserve("plan", rig.model(), *words, "--measure")
    assert run.wait() == 2 and f"{words[0]} " in run.err and "leave it out" in run.err and not rig.launches


def test_a_rehearsal_gets_no_variable_that_names_a_place_unless_it_only_reads_there():
    kept = {"PATH": "/bin", "VLLM_USE_AOT_COMPILE": "0", "LD_LIBRARY_PATH": "/lib", "OMP_NUM_THREADS": "2"}
    places = {"PROMETHEUS_MULTIPROC_DIR": "metrics", "VLLM_CACHE_ROOT": "c", "NEW_LIBRARYS_LOG": "/var/log/x"}
    assert contained_variables(kept | places, is_emulated=True) == kept


def _shard(tensor):
    header = json.dumps({tensor: {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


FILES = {name: _shard(name) for name in SHARDS} | {
    "config.json": json.dumps(SHAPES["qwen3-0.6b"]).encode(),
    "model.safetensors.index.json": json.dumps(
        {"metadata": {}, "weight_map": {name: name for name in SHARDS}}
    ).encode(),
}


class BusyHub(BaseHTTPRequestHandler):
    """It has the model at the new commit, and turns the first request for each shard away."""

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        name, status = self.path.partition("?")[0].rpartition("/")[2], 200
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": path, "size": len(FILES[path]), "oid": OLD} for path in FILES])
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "org/m", "sha": NEW, "siblings": [{"rfilename": path} for path in FILES]})
        else:
            body, status = FILES.get(name, b""), 200 if name in FILES else 404
        if name in SHARDS and self.command == "GET" and name not in self.server.turned_away:
            self.server.turned_away.add(name)
            body, status = b"", 429
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        headers = {"X-Repo-Commit": NEW, "ETag": f'"{sha1(body).hexdigest()}"', "Content-Length": str(len(body))}
        for header in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(rig):
    with ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.turned_away = set()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        rig.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        rig.environ |= {"HF_HUB_CACHE": str(rig.folder / "hub"), "HF_HOME": str(rig.folder / "hf")}
        rig.environ |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield server
        server.shutdown()


@pytest.mark.slow
def test_planning_leaves_nothing_in_the_hubs_cache(rig, hub):
    assert rig.safeserve("plan", "org/m", "--gpu", "H100").wait() == 0
    assert not list(rig.folder.glob("hub/*"))


@pytest.mark.slow
def test_a_rehearsal_outlasts_a_busy_hub_and_leaves_an_older_cached_commit_as_main(rig, hub):
    repository = rig.folder / "hub/models--org--m"
    (snapshot := repository / "snapshots" / OLD).mkdir(parents=True)
    for name, body in FILES.items():
        (snapshot / name).write_bytes(body)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    before = {path: path.stat().st_mtime_ns for path in repository.rglob("*")}
    run = rig.spawn(sys.executable, "-c", GATHER)
    assert run.wait() == 0, run.err
    assert hub.turned_away == set(SHARDS) and len(list(rig.folder.glob("own/**/*.safetensors"))) == len(SHARDS)
    assert {path: path.stat().st_mtime_ns for path in repository.rglob("*")} == before
