"""Quantized copies, from a hub on loopback that answers as huggingface_hub's source expects."""

import json
import threading
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from .rigs.models import AWQ, SHAPES
from .rigs.nvml import StubGpu

GIB = 2**30
MODEL, GOOD = "org/Big-32B", "org/Big-32B-AWQ"
PAGE = 2


def repository(gib=18, files=None, listed=None, **config):
    index = {
        "metadata": {"total_size": int(gib * GIB)},
        "weight_map": {str(at): f"{at}.safetensors" for at in range(9)},
    }
    documents = {"config.json": SHAPES["qwen3-32b-awq"] | config, "model.safetensors.index.json": index}
    return {"files": documents | {"0.safetensors": ""} | (files or {}), "listed": listed or {}}


def commit_of(name):
    return sha1(name.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """It pays no heed to the author that a search names."""

    def log_message(self, *args):
        pass

    def reply(self, status, document, **headers):
        body = json.dumps(document).encode()
        self.send_response(status)
        for name, value in (headers | {"ETag": f'"{sha1(body).hexdigest()}"', "Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def search(self, query):
        self.server.searches.append(query)
        if self.server.trouble == "silence":
            return time.sleep(30)
        if self.server.trouble == "always busy" or (self.server.trouble == "busy" and len(self.server.searches) <= 3):
            return self.reply(429, {})
        start, copies = int(query.get("cursor", [0])[0]), [name for name in self.server.models if name != MODEL]
        assert start or query["filter"] == [f"base_model:quantized:{MODEL}"]
        page = [
            {"id": name, "sha": commit_of(name), "gated": False, "downloads": 10**7}
            | {"siblings": [{"rfilename": file} for file in self.server.models[name]["files"]]}
            | self.server.models[name]["listed"]
            for name in copies[start : start + PAGE]
        ]
        link = f'<http://127.0.0.1:{self.server.server_port}/api/models?cursor={start + PAGE}>; rel="next"'
        return self.reply(200, page, **({"Link": link} if start + PAGE < len(copies) else {}))

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/api/models":
            return self.search(parse_qs(url.query))
        name, _, rest = url.path[1:].partition("/resolve/")
        content = self.server.models.get(name, {"files": {}})["files"].get(rest.partition("/")[2])
        error = {"X_Error_Code": "EntryNotFound"} if content is None else {}
        return self.reply(404 if error else 200, content, X_Repo_Commit=commit_of(name), **error)

    do_HEAD = do_GET


@pytest.fixture
def hub(rig):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.searches, server.trouble, server.block_on_close = [], None, False
        server.models = {MODEL: repository(61, {"model.py": "the owner's"}, quantization_config=None)}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        rig.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        rig.environ |= {"HF_HUB_CACHE": str(rig.folder / "hf/hub"), "HF_HOME": str(rig.folder / "hf")}
        rig.environ |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield server
        server.shutdown()


def plan(rig, *words, gpu="RTX 5000 Ada"):
    return rig.call("plan", MODEL, *words, "--gpu", gpu, "--json").json()


def test_the_owners_copy_is_named_with_its_commit_and_never_launched(rig, hub):
    hub.models |= {
        "RedHatAI/Big-32B-quantized.w4a16": repository(),
        GOOD: repository(files={"model.py": "the owner's"}),
    }
    rig.gpus(StubGpu(24))
    run = rig.serve(MODEL, "--revision", "old", "--load-format", "dummy")  # Or this disk would need 61 GiB free.
    assert run.wait() == 3 and not rig.launches and not list(rig.folder.glob("hf/hub/*"))
    line = run.said.splitlines()[-1].split()
    assert line[:2] == ["safeserve", GOOD] and line[line.index("--revision") + 1] == commit_of(GOOD)
    assert "old" not in line


UNTRUSTED = {
    "stranger/Big-32B-AWQ": repository(),
    "org-fans/Big-32B-AWQ": repository(),
    "nvidia/Big-32B-Reasoning-AWQ": repository(),  # a fine-tune
    "nvidia/Big-32B-int4": repository(num_hidden_layers=60),
    "nvidia/Big-32B-4bit": repository(quantization_config=None),
    "nvidia/Big-32B-w4a16": repository(quantization_config=AWQ | {"quant_method": "bitsandbytes"}),
    "org/Big-32B-int4": repository(files={"extra.py": "new"}),
    "org/Big-32B-4bit": repository(files={"model.py": "changed"}),
    "org/Big-32B-w4a16": repository(auto_map={"AutoModel": "stranger/code--model.Model"}),
    "RedHatAI/Big-32B-AWQ": repository(listed={"gated": "manual"}),
    "RedHatAI/Big-32B-int4": repository(listed={"siblings": [{"rfilename": "pytorch_model.bin"}]}),
    "RedHatAI/Big-32B-4bit": repository(listed={"sha": "main; touch owned"}),
    "RedHatAI/Big-32B-w4a16": repository(gib=31),
    "RedHatAI/Big-32B-AWQ\n$(touch owned)": repository(),
}


def test_no_untrusted_copy_is_offered_and_a_good_one_is_found_pages_behind_them(rig, hub):
    hub.models |= UNTRUSTED
    found = plan(rig)
    assert found["next"][1] == MODEL and all(one["argv"][2] == MODEL for one in found["alternatives"])
    hub.models["RedHatAI/Big-32B-quantized.w4a16"] = repository()
    assert plan(rig)["next"][1] == "RedHatAI/Big-32B-quantized.w4a16"


def test_the_copy_with_the_most_bits_that_fits_and_loads_is_taken(rig, hub):
    hub.models |= {GOOD: repository(), "org/Big-32B-FP8": repository(32, quantization_config={"quant_method": "fp8"})}
    assert plan(rig, gpu="L40S")["next"][1] == "org/Big-32B-FP8"
    assert GOOD not in json.dumps(plan(rig, "--vllm-version", "0.19.0", gpu="V100"))  # AWQ needs Turing.


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "named"), [("busy", GOOD), ("always busy", MODEL), ("silence", MODEL)])
def test_a_hub_in_trouble_costs_at_most_the_copy(rig, hub, trouble, named):
    hub.models[GOOD], hub.trouble = repository(), trouble
    assert plan(rig)["next"][1] == named and hub.searches


def test_the_hub_is_not_searched_for_a_model_that_fits(rig, hub):
    assert plan(rig, gpu="H100")["verdict"] != "does_not_fit" and not hub.searches
