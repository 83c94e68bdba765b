"""`status`, `report` and the logs that are kept."""

import json
import os
import re
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.profiles.store import Store
from safeserve.report.archive import HISTORIES, LOGS, MOST_OF_A_KIND, Archive
from safeserve.report.attempt_log import AttemptLog
from safeserve.report.events import read_event
from safeserve.report.history import History
from safeserve.report.request_text import without_request_text

from .rigs.harness import ROOT, Rig, wait_for
from .rigs.standin.narration import api, engine, traceback

KEY, PRIVATE = "key-hunter2-hunter2", "Ada Private owes 500"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \w+"


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    """A server that has run out of memory while serving, and is back."""
    rig = Rig(tmp_path_factory.mktemp("incident"))
    rig.world(serving_factor=12, behaviour={"echoes_prompts": True})
    rig.environ["HF_TOKEN"] = "token-hunter3-hunter3"
    run = rig.serve(rig.model(), "--api-key", KEY).ready()
    rig.complete(f"{PRIVATE}\n```\nValueError: {PRIVATE}", KEY)
    rig.complete([7] * 4000, KEY)
    run.ready(2)
    yield rig
    rig.close()


def test_a_restart_gives_the_time_and_the_downtime(incident):
    said = incident.runs[0].said
    assert re.search(rf"went down at {TIME}, after \d+ s of serving", said)
    assert re.search(rf"is back at {TIME}, after \d+ s of downtime", said)


def test_status_tells_the_story(incident):
    status = incident.call("status", "--json").json()
    (server,) = status["servers"]
    assert (server["state"], server["pid"], server["degraded"]) == ("serving", incident.runs[0].process.pid, True)
    assert (server["launches"], server["restarts"], server["failures"]) == (2, 1, {"serving": 1})
    assert server["served"]["max_num_batched_tokens"] < server["requested"]["max_num_batched_tokens"]
    assert server["downtime_seconds"] > 0
    story = [event["event"] for event in status["history"] if event["event"] != "warning"]
    assert story == ["started", "attempt", "ready", "diagnosis", "remedy", "attempt", "ready"]
    text = incident.call("status").out
    assert re.search(r"--max-num-batched-tokens +2,?048 +[\d,]+\n", text) and KEY not in text + json.dumps(status)
    assert re.search(rf"{TIME}  DOWN .* ran out of memory while serving(.*\n)+.* after \d+ s of downtime", text)


def test_the_incidents_log_holds_our_decisions_and_still_diagnoses(incident):
    (log,) = incident.store.glob("logs-*/*.incident.log")
    assert re.search(
        r"OutOfMemoryError(.*\n)+\[safeserve\] \S+ +--max-num-batched-tokens 2048 -> (.*\n)+.*is back", log.read_text()
    )
    assert str(log) in incident.runs[0].said and incident.call("diagnose", log, "--json").json()["stage"] == "serving"


def test_a_report_has_the_evidence_and_neither_secrets_nor_requests(incident):
    assert incident.call("report", "--output", "report.md", env={"VLLM_API_KEY": KEY}).code == 0
    text = (incident.folder / "report.md").read_text()
    assert PRIVATE in next(incident.store.glob("logs-*/*.incident.log")).read_text()
    assert [word for word in ("Ada", "hunter2", "hunter3") if word in text] == []
    wanted = [
        "vLLM 0.35.0",
        "VLLM_API_KEY=***",
        "Model loading took",
        "in run_busy_loop",
        "Tried to allocate",
        "2048 ->",
    ]
    assert [words for words in wanted if words not in text] == []


def test_a_report_replaces_only_an_earlier_one(rig):
    (rig.folder / "notes.md").write_text("mine")
    assert [rig.call("report", "-o", name).code for name in ("r.md", "r.md", "notes.md", "no/r.md")] == [0, 0, 2, 2]
    assert (rig.folder / "notes.md").read_text() == "mine" and rig.call("report").out.startswith("# safeserve report")


def test_an_error_that_quotes_a_request_stays_out_of_the_report(rig):
    run = rig.serve(rig.model()).ready()
    rig.complete(crash=f"ValueError: bad schema: {PRIVATE}")
    assert run.wait() == 1 and PRIVATE in rig.call("status").out
    report = rig.call("report").out
    assert "Ada" not in report and "ValueError [...]" in report and "gave up, with exit code 1" in report


def test_a_start_that_failed_is_reported_by_its_frames_and_its_kind_of_error(rig):
    rig.world(behaviour={"fails_with": traceback("load_model", "KeyError: 'the ``` weights'")})
    assert rig.serve(rig.model()).wait() == 1
    report = rig.call("report").out
    assert re.search(r"attempt-1.log\n(.*\n)+.*in load_model\n(.*\n)*.*KeyError \[\.\.\.\]\n", report)
    assert "weights'" not in report


def test_a_report_shows_the_values_only_of_known_variables_and_keeps_text_as_text(rig):
    variables = {"VLLM_ARGS": "--api-key hush-hush", "VLLM_LOGGING_LEVEL": "```"}
    rig.serve(rig.model(), env=variables).ready().stop()
    report = rig.call("report", env=variables).out
    assert "hush" not in report + rig.call("status", "--json").out
    assert report.count("VLLM_ARGS=***") == report.count("VLLM_LOGGING_LEVEL=```") == 2 and "\n````\n" in report


SHAPES = [
    "{}",
    api("Received request a: prompt: '{}'"),
    api("Generated response a: output: '{}'"),
    api('127.0.0.1:1 - "GET /v1/x?q={} HTTP/1.1" 404'),
    engine("RuntimeError: {}"),
    engine("torch.OutOfMemoryError: CUDA out of memory. {}"),
    engine('  File "/a/b.py", line 1, in f {}'),
    engine("Engine 000: Avg prompt throughput: 1.0 tokens/s, {}"),
    engine("Dumping scheduler output for model execution: stop=['{}'], max_tokens=16"),
    api("RuntimeError: CUDA error: {}"),
    "{} " + engine("ValueError"),
    engine("Capturing {} CUDA graph"),
    engine("Available KV cache memory: 1.00 GiB {}"),
    '  File "/home/Ada/app.py", line 1, in main',
    '  File "/home/Ada/lib/python3.11/site-packages/vllm/v1/core.py", line 1, in step',
    api('  File "/usr/lib/python3.11/site-packages/acme/Ada.py", line 1, in Ada'),
    "acme.billing.AdaNotFoundError: {}",
    "AdaError",
    '{{"message": "KeyError: {}", "levelname": "ERROR"}}',
]


@given(st.lists(st.sampled_from(SHAPES), min_size=1), st.booleans())
def test_no_shape_of_line_carries_a_request_into_a_report(shapes, logs_progress):
    start = [api("vLLM server version 0.35.0"), engine("Model loading took 15.27 GiB")] if logs_progress else []
    kept = list(without_request_text("\n".join([*start, *(shape.format(PRIVATE) for shape in shapes)])))
    assert set(start) <= set(kept) and "Ada" not in "".join(kept)


@pytest.mark.parametrize("module", ["vllm/models/transformers/base.py", "python3.12/threading.py"])
def test_a_librarys_frame_stays_without_the_place_where_it_is_installed(module):
    place = "/opt/vllm/.venv/lib/" + "python3.12/site-packages/" * module.startswith("vllm")
    (kept,) = without_request_text(f'  File "{place}{module}", line 7, in run')
    assert kept.strip() == f'File " [...] {module}", line 7, in run'


def test_the_engines_own_account_of_a_fault_stays():
    errors = ["RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "RuntimeError: NCCL error: unhandled cuda error"]
    bars = [f"Capturing CUDA graphs (FULL): {percent}%|#|" for percent in (0, 50, 100)]
    dump = f"Dumping scheduler output for model execution: (prompt_token_ids_len=3897,stop=['{PRIVATE}'])"
    log = [*bars, api("Starting vLLM server on a socket"), *map(engine, [dump, *errors])]
    kept = list(without_request_text("\n".join(log)))
    assert len(kept) == 5 and kept[-2:] == log[-2:] and "[...] prompt_token_ids_len=3897" in kept[-3]


@pytest.mark.slow
def test_a_killed_server_is_not_running_and_its_outage_ends_in_the_next_run(rig):
    rig.world(behaviour={"launches": {"2": {"stalls": True}}})
    words = [rig.model(), "--max-model-len", "4096"]
    run = rig.serve(*words).ready()
    rig.complete(crash="torch.OutOfMemoryError: CUDA out of memory.")
    wait_for(lambda: len(rig.launches) == 2)
    assert rig.call("status", "--json").json()["servers"][0]["state"] == "restarting"
    run.process.kill()
    wait_for(lambda: not rig.survivors)
    status = rig.call("status", "--json").json()
    assert status["servers"] == [] and status["history"][-1]["event"] == "vanished"
    again = rig.serve(*words, "--safe-metrics", "m.prom").ready()
    assert "of downtime" in again.said and "safeserve_restarts_total 1" in (rig.folder / "m.prom").read_text()
    assert re.search(r"it was killed(.*\n)+.*is serving again, after \d+ s of downtime", rig.call("status").out)
    assert again.stop() == 0 and "downtime" not in rig.serve(*words).ready().said


def test_an_empty_store_is_no_error(rig):
    assert rig.call("status", "--json").json() == {"schema": 1, "servers": [], "history": []}
    assert "No server is running" in rig.call("status").out and not rig.store.exists()


def released_event(kind, **changes):
    (path,) = ROOT.glob("tests/fixtures/format-1/incident/history-*/*.jsonl")
    line = next(line for line in map(json.loads, path.read_text().splitlines()) if line["event"] == kind)
    return read_event(line | changes | {"time": datetime.now(timezone.utc)})


def test_a_later_releases_events_and_keys_are_kept(rig):
    history = History(Archive(Store(str(rig.store), pytest.fail), HISTORIES, "a"))
    history.hear(released_event("started", rack=7))
    history.hear(read_event({"event": "moved", "time": datetime.now(timezone.utc), "to": ["b"]}))
    status = rig.call("status", "--json")
    started, moved = status.json()["history"]
    assert (started["rack"], moved["event"], moved["to"], status.err) == (7, "moved", ["b"], "")
    history.close()


def failed_run(store, model, while_serving=False):
    log = AttemptLog(Archive(store, LOGS, model))
    history = History(Archive(store, HISTORIES, model))
    history.hear(released_event("started", model=model))
    log.begin(1)
    path = log.save("text\n", is_incident=while_serving)
    history.hear(released_event("diagnosis", served_seconds=5 if while_serving else None))
    return history, path


def test_failed_starts_push_out_neither_an_incident_nor_a_running_server(rig):
    store = Store(str(rig.store), pytest.fail)
    (ended, incident_log), (running, _) = failed_run(store, "a", while_serving=True), failed_run(store, "a")
    ended.close()
    for model in ["a", "b"] * (MOST_OF_A_KIND + 2):
        failed_run(store, model)[0].close()
    assert incident_log.exists() and len(list(incident_log.parent.glob("*.log"))) == 2 * MOST_OF_A_KIND + 1
    assert len(rig.call("status", "--json").json()["servers"]) == 1 and "DOWN after 5 s" in rig.call("status").out
    old = (datetime.now(timezone.utc) - timedelta(days=91)).timestamp()
    for path in rig.store.glob("*/*"):
        os.utime(path, (old, old))
    failed_run(store, "c")[0].close()
    assert sorted(path.name.split("-")[2] for path in rig.store.glob("*/*")) == ["a", "c", "c"]
    running.close()


def test_a_history_with_any_one_bad_value_is_shown_or_warned_of(incident, rig):
    (source,) = incident.store.glob("history-*/*.jsonl")
    (path := rig.store / source.relative_to(incident.store)).parent.mkdir(parents=True)
    events = [json.loads(line) for line in source.read_text().splitlines()][:-2]
    for event in events:
        for key in list(event):
            for bad in (None, [{}], {"max_concurrency": 10**400, "kv_cache_bytes": 10**400}, "0001-01-01T00:00+14:00"):
                path.write_text("".join(json.dumps(e | ({key: bad} if e is event else {})) + "\n" for e in events))
                assert rig.call("status").code == 0
    path.write_bytes(source.read_bytes().replace(b"\n", b"\r\n\xff\n", 1)[:-5])
    shown = rig.call("status")
    assert "is damaged" in shown.said and "DOWN" in shown.out
    path.unlink()
    os.mkfifo(path)
    assert "not a plain file" in rig.call("status").said
