import fcntl
import json
import socket
import time

import pytest
import trustme

from .rigs.harness import free_port, wait_for


@pytest.fixture
def requests(rig):
    """The paths of the POST requests that the stand-in has had."""
    journal = rig.folder / "requests"
    journal.touch()
    rig.world(behaviour={"requests": str(journal)})
    return lambda: [json.loads(line)["path"] for line in journal.read_text().splitlines()]


def assert_smoke_passed(run):
    assert "did not take the test request" not in run.ready().said


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_the_smoke_request_carries_the_key(rig, requests, source):
    (rig.folder / "c.yaml").write_text("api-key: hush-hush\n")
    words = {"flag": ["--api-key", "hush-hush"], "file": ["--config", "c.yaml"], "variable": []}[source]
    assert_smoke_passed(rig.serve(rig.model(), *words, env={"VLLM_API_KEY": "hush-hush"} if not words else {}))
    assert requests() == ["/v1/completions"] and rig.complete() == 401
    assert ("hush-hush" in rig.launches[0]["argv"]) == (source == "flag")


def test_tls_with_a_certificate_for_another_name(rig, requests):
    trustme.CA().issue_cert("example.test").private_key_and_cert_chain_pem.write_to_path(rig.folder / "tls.pem")
    assert_smoke_passed(rig.serve(rig.model(), "--ssl-keyfile", "tls.pem", "--ssl-certfile", "tls.pem"))
    assert requests() == ["/v1/completions"]


def test_a_unix_socket_is_cleared_between_attempts(rig):
    rig.world(gib=20)
    assert_smoke_passed(rig.safeserve(rig.model(), "--uds", "api.sock"))
    assert len(rig.launches) == 2


def test_the_socket_of_a_server_that_is_still_loading_is_left_alone(rig):
    with socket.socket(socket.AF_UNIX) as loading:
        loading.bind(str(path := rig.folder / "api.sock"))
        inode = path.stat().st_ino
        assert rig.safeserve(rig.model(), "--uds", path).wait() == 3
        assert rig.safeserve(rig.model(), "--uds", path, "--safe-no-preflight").wait() == 1
        assert path.stat().st_ino == inode


@pytest.mark.slow
@pytest.mark.parametrize("seen_through", ["the lock's holder", "the shared cache"])
def test_waiting_for_a_download_is_a_stall_only_once_that_stops(rig, seen_through):
    model, lock = rig.model(), rig.folder / "model.lock"
    blobs = rig.folder / "huggingface/hub/models--org--name/blobs"
    blobs.mkdir(parents=True)
    waits = {"waits_for_lock": str(lock)} if seen_through == "the lock's holder" else {"stalls": True}
    rig.world(behaviour=waits | {"model_folder": str(model)})
    folder = blobs if "stalls" in waits else rig.folder
    places = {"XDG_CACHE_HOME": str(rig.folder), "HF_HOME": "", "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": ""}
    with lock.open("w") as held, (folder / "weights.incomplete").open("wb", 0) as download:
        fcntl.flock(held, fcntl.LOCK_EX)
        run = rig.serve("org/name", "--safe-stall-timeout", "2", env=places)
        wait_for(lambda: rig.launches)
        for _ in range(40):
            download.write(b"x" * 1000)
            time.sleep(0.1)
        assert run.process.poll() is None and "stalled" not in run.said
        assert run.wait() == 5


def test_ipv6(rig, requests):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert_smoke_passed(rig.safeserve(rig.model(), "--host", "::1", "--port", rig.port))
    assert requests() == ["/v1/completions"]


def test_a_pooling_model_is_asked_for_an_embedding(rig, requests):
    assert_smoke_passed(rig.serve(rig.model(), "--runner", "pooling"))
    assert requests()[-1] == "/v1/embeddings"


def test_a_proxy_in_the_environment_is_not_used(rig, requests):
    dead = f"http://127.0.0.1:{free_port()}"
    assert_smoke_passed(rig.serve(rig.model(), env={"http_proxy": dead, "ALL_PROXY": dead, "no_proxy": ""}))
    assert requests() == ["/v1/completions"]


def test_verify_none_sends_no_request(rig, requests):
    rig.serve(rig.model(), "--safe-verify", "none").ready()
    assert requests() == []


def test_a_rejected_smoke_request_leaves_the_server_up(rig):
    rig.world(behaviour={"rejects_requests": True})
    run = rig.serve(rig.model()).ready()
    assert "did not take the test request (HTTP 400" in run.said and rig.context() == 40960


def test_an_oom_on_the_smoke_request_is_a_failed_start(rig):
    rig.world(serving_factor=10000)
    run = rig.serve(rig.model(), "--safe-attempts", "1")
    assert run.wait() == 4 and "while serving" in run.said and not list(rig.store.glob("*.yaml"))


def test_an_older_server_on_a_shared_port_is_not_taken_for_ours(rig):
    rig.world(version="0.11.0", gib=48)
    rig.until_healthy(rig.spawn(rig.vllm, "serve", rig.model(), *rig.address))
    rig.world(version="0.11.0", behaviour={"stalls": True})
    run = rig.serve(rig.model()).until("Loading model")
    time.sleep(1)
    assert "will share its requests" in run.said and "is serving" not in run.said


@pytest.mark.parametrize("mode", ["--headless", "--grpc"])
def test_servers_without_http_are_ready_without_it(rig, requests, mode):
    assert rig.serve(rig.model(), mode).ready().stop() == 0 and requests() == []
