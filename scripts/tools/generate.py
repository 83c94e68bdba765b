"""The files that are generated from the code. A test keeps the committed ones current."""

import json
import re

from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card
from safeserve.diagnosis.sites import SITES
from safeserve.diagnosis.stages import WHAT_HAPPENED, Diagnosis, Stage
from safeserve.engine.vllm_settings import label_of
from safeserve.profiles.record import Record
from safeserve.remedies.choose import choose
from safeserve.remedies.cures import CURES
from safeserve.remedies.setting_table import PERMISSIONS, ROWS
from safeserve.remedies.types import Attempt
from safeserve.safe_options import describe_options
from tests.rigs.harness import ROOT
from tests.rigs.runnable_models import CONFIGS
from tests.rigs.scenes import COMPILED, GIB, IDLE, MIB, scene, short_cache


def table(heading, rows):
    escaped = ([cell.replace("|", "\\|") for cell in row] for row in [heading, ["---"] * len(heading), *rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


H100 = Card("H100", 80 * GIB, 80 * GIB, dedicated=True)
# What happened, in words; the model, its GPU, the release and the flags; and the failure as a log would show it.
DECISIONS = [
    (
        "Prompt logprobs lack 200 MiB while serving",
        ("qwen3-8b", IDLE, "0.36.0", "--max-model-len 8192 --kv-cache-memory-bytes 7000000000"),
        Diagnosis(Stage.SERVING, {"tried_bytes": 300 * MIB, "free_bytes": 100 * MIB}, site="prompt logprobs"),
    ),
    (
        "The sampler fails in the profile run",
        ("qwen3-8b", IDLE, "0.35.0", "--max-model-len 8192 --max-num-seqs 2048 --max-num-batched-tokens 8192"),
        Diagnosis(Stage.PROFILE, {"tried_bytes": 4.6 * GIB, "free_bytes": 2 * GIB}, site="sampler"),
    ),
    (
        "The experts' scratch space fails while serving",
        ("qwen3-30b-moe", H100, "0.30.0", "--max-num-batched-tokens 32768 --gpu-memory-utilization 0.97"),
        Diagnosis(Stage.SERVING, {"tried_bytes": 2 * GIB, "free_bytes": GIB}, site="experts", signs=COMPILED),
    ),
    (
        "On vLLM 0.30 a first start compiles, and its cache is 0.3 GiB short",
        ("qwen3-8b", IDLE, "0.30.0", "--max-model-len 40960 --gpu-memory-utilization 0.92"),
        Diagnosis(Stage.KV_TOO_SMALL, short_cache(40960, 5.3), signs=COMPILED),
    ),
]


def worked_decisions():
    for words, (model, card, release, flags), failure in DECISIONS:
        _, setup, asked = scene(flags, release, card, CONFIGS[model])
        served = setup.limits(asked).length if failure.stage is Stage.SERVING else None
        remedy = choose(setup, asked, Policy(), [Attempt(asked, failure, card, served_length=served)])
        changes = "<br>".join(f"`{change.flag}` {change.old} -> {change.new}" for change in remedy.changes)
        yield f"{words}: {model}, {card.total_bytes // GIB} GiB, `{flags}`", changes or "None", remedy.why


def sites():
    for site in SITES.values():
        flags = dict.fromkeys(f"`{cause.flag}`" for cause in site.scales_with if cause.flag)
        if site.frames or flags:
            yield site.what[0].upper() + site.what[1:], ", ".join(flags) or "Nothing: it needs headroom"


def sections():
    stages = [(f"`{stage.value}`", WHAT_HAPPENED[stage]) for stage in Stage]
    costs = {name: row.cost_when_raised or row.cost.format(new="N", slower="") for name, row in ROWS.items()}
    cures = [(cure.when, f"`{label_of(cure.setting)}`", costs[cure.setting]) for cure in CURES]
    options = [(f"`{spelling}`", default, meaning) for spelling, default, meaning in describe_options()]
    return {
        "docs/stages.md": {
            "stages": table(["Stage", "vLLM..."], stages),
            "sites": table(["What did not fit", "It grows with"], sites()),
            "decisions": table(["What happened", "The change", "The reason given"], worked_decisions()),
            "cures": table(["When", "Setting", "Cost"], cures),
        },
        "docs/options.md": {
            "options": table(["Option", "Default", "Meaning"], options),
            "permissions": table(
                ["Name", "Lets a remedy"], [(f"`{name}`", text) for name, text in PERMISSIONS.items()]
            ),
        },
    }


def _plain(node):
    """Without the redundant keywords that only some versions of pydantic write."""
    if not isinstance(node, dict):
        return node
    redundant = (
        {"enum"} if "const" in node else {"additionalProperties"} if node.get("additionalProperties") is True else ()
    )
    return {key: _plain(value) for key, value in node.items() if key not in redundant}


def current_files():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Record.model_json_schema(by_alias=True)}
    files = {"profiles/record.schema.json": json.dumps(_plain(schema), indent=2) + "\n"}
    for path, parts in sections().items():
        text = (ROOT / path).read_text()
        for name, content in parts.items():
            pattern = rf"(?<=<!-- generated: {name} -->\n).*?(?=<!-- end -->)"
            text, found = re.subn(pattern, lambda _, new=content: f"{new}\n", text, count=1, flags=re.DOTALL)
            assert found == 1, f"{path} has lost its {name} section"
        files[path] = text
    return files


if __name__ == "__main__":
    for path, text in current_files().items():
        (ROOT / path).write_text(text)
