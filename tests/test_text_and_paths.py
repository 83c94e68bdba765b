"""Users' text and paths survive in what safeserve writes, and no file ends in a traceback."""

import json
import os
import subprocess
from contextlib import suppress

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from safeserve.cli.main import main
from safeserve.engine import shell
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.errors import UsageError
from safeserve.preflight.config_file import parse_config
from safeserve.profiles.document import Needs, local_paths, render

from .rigs.harness import ROOT

TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1)


def through_a_profile(*words):
    text = render(Command.parse(words, Release()), Needs(), "", {})
    assert text.isascii()
    return Command.parse([], Release(), parse_config(text, "p.yaml"))


@given(TEXT)
@example("- a rule {{ x }}\n" * 100)
@example("a\tb\r\n\u2028 # é 模型 \udcff")
def test_any_text_survives_a_profile(text):
    assert through_a_profile("m", f"--response-role={text}").values("response-role") == (text,)


@given(st.lists(TEXT, min_size=1, max_size=20))
@example(["{% if x %}\n\t'\\n'{% endif %}\n", "\xa0\x1b1", "\udcff"])
def test_bash_reads_a_printed_command_as_the_same_words(words):
    line = shell.join(["printf", r"%s\0", *words])
    printed = subprocess.run(["bash", "-c", line], capture_output=True).stdout
    assert line.isprintable() and printed.split(b"\0")[:-1] == list(map(os.fsencode, words))


@pytest.mark.parametrize(
    ("flag", "value", "is_local"),
    [
        ("chat-template", "PATH", True),
        ("tool-parser-plugin", "PATH", True),
        ("lora-modules", "name=PATH", True),
        ("lora-modules", '{"name": "vllm", "path": "PATH"}', True),
        ("speculative-config", '{"model": "PATH", "method": "eagle"}', True),
        ("default-mm-loras", '{"audio": "PATH"}', True),
        ("kv-transfer-config", '{"extra": {"shared_storage_path": "PATH"}}', True),
        ("flag-from-2030-file", "PATH", True),
        ("generation-config", "PATH", False),
        ("served-model-name", "PATH", False),
        ("tokenizer", "org/PATH", False),
    ],
)
def test_local_paths_become_absolute_and_are_mounted(tmp_path, monkeypatch, flag, value, is_local):
    (tmp_path / "vllm").mkdir()
    monkeypatch.chdir(tmp_path)
    saved = through_a_profile("m", f"--{flag}", value.replace("PATH", "vllm"))
    path = str(tmp_path / "vllm") if is_local else "vllm"
    assert saved.text(flag) == value.replace("PATH", path) and local_paths(saved) == [path] * is_local


def test_a_name_survives_an_ascii_locale(rig):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run = rig.serve(rig.model(), "--served-model-name", "modèle", env=ascii_only).ready()
    assert run.profile["served-model-name"] == "modèle" and "'modèle'" in run.said


def test_a_log_pasted_from_a_web_page_reads_the_same(tmp_path, capsys):
    log = "ValueError: No available memory for the cache blocks."
    (tmp_path / "log").write_text(log.replace(" ", "\xa0").replace("memory", "mem\u200bory"), encoding="utf-8")
    assert main(["diagnose", str(tmp_path / "log")]) == 0 and capsys.readouterr().out.startswith("kv_none")


YAML_PIECES = [
    *(
        "a: ",
        "hf-overrides: ",
        "model: ",
        "\n",
        "  ",
        "- ",
        "? ",
        "{",
        "}",
        "[",
        "]",
        ", ",
        ": ",
        "x",
        "&a ",
        "*a",
        "<<: ",
    ),
    *("!!bool ", "!!int ", "!!float ", "!!timestamp ", "!!binary ", "!!set ", "2024-01-01", '"\\0"', '"\\ud800"', '""'),
]


@given(st.lists(st.sampled_from(YAML_PIECES), max_size=8).map("".join))
@example("{2024-01-01: x}")
@example("!!bool x")
@example("!!timestamp x")
@example('!!int ""')
@example("0x" + "f" * 5000)
def test_a_config_file_is_read_or_refused(value):
    with suppress(UsageError):
        config = parse_config(f"hf-overrides: {value}", "c.yaml")
        assert yaml.safe_load(render(Command.parse(["m"], Release(), config), Needs(), "", {}))["model"] == "m"


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@given(st.data(), st.sampled_from([None, "", "\ud800", -1, 10**400, float("nan"), [], {}, True]))
def test_a_record_with_any_one_bad_value_is_shown_or_refused(tmp_path, capsys, data, bad):
    fixture = ROOT / "tests/fixtures/format-1/pinned.yaml"
    record = json.loads(fixture.with_suffix(".record.json").read_text())
    spots = list(places(record))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    node[key] = bad
    (tmp_path / "p.yaml").write_text(fixture.read_text())
    (tmp_path / "p.record.json").write_text(json.dumps(record))
    for action in ("show", "export"):
        code = main(["profile", action, str(tmp_path / "p.yaml")])
        assert code == 0 or (code == 2 and "p.record.json" in capsys.readouterr().err)
