"""The recipes of docs/jobs.md, with the official vLLM."""

import re
import sys

import pytest

from .rigs import official
from .rigs.harness import ROOT

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PAGE = (ROOT / "docs/jobs.md").read_text()


def recipe(language, containing):
    (text,) = [text for text in re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) if containing in text]
    return text


def test_after_a_recovery_the_openai_client_gets_a_real_answer_on_the_cpu_and_vllms_benchmark_runs(real):
    real.environ |= official.plain_cpu() | {"PATH": f"{official.environment()}/bin:{real.environ['PATH']}"}
    (real.folder / "evaluate.py").write_text(recipe("python", "OpenAI()"))
    bench = re.search(r"sh -c '(.*)'", recipe("sh", "bench serve"), re.DOTALL)[1]
    bench += " --num-prompts 3 --random-input-len 32 --random-output-len 4"
    words = [official.SMALL_MODEL, "--enforce-eager", "--kv-cache-memory-bytes", "100M"]
    job = real.safeserve("run", *words, "--", "sh", "-c", f"{sys.executable} evaluate.py && {bench}")
    assert job.wait() == 0 and real.stages == ["kv_too_small"], job.err[-3000:]
    assert re.match(r"France: .*Paris", job.out) and re.search(r"Successful requests: +3\b", job.out)


def test_llm_starts_from_an_exported_profile_where_its_defaults_fail(real):
    real.emulate("L4", gib=5)
    model, script = real.small_model(), real.folder / "offline.py"
    script.write_text(recipe("python", "LLM(**"))

    def offline(kwargs):
        (real.folder / "qwen.json").write_text(kwargs)
        return real.spawn(official.program("python"), script, merged=True)

    defaults = offline(f'{{"model": "{model}", "enforce_eager": true}}')
    assert defaults.wait() == 1 and "To serve at least one request" in defaults.err
    real.foresee()
    saved = real.safeserve("run", model, "--enforce-eager", "--enable-log-requests", "--", "true")
    assert saved.wait() == 0
    export = real.safeserve("profile", "export", saved.profile_path, "--format", "kwargs")
    assert export.json()["max_model_len"] < 40960 and "--enable-log-requests" in export.err
    run = offline(export.out)
    assert run.wait() == 0 and "generated 16 tokens" in run.err, run.err[-3000:]
