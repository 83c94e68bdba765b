import json

import pytest

from safeserve.engine.command import Command
from safeserve.engine.release import Feature, Release
from safeserve.engine.vllm_settings import AUTO, VllmSettings, flag_changes, read_settings
from safeserve.errors import UsageError
from safeserve.preflight.config_file import parse_config, read_config_text
from safeserve.safe_options import read_safe_options


def command(line, version="0.35.0", config=None):
    return Command.parse(line.split() if isinstance(line, str) else line, Release.parse(version), config)


def remedied(original, **changes):
    asked = read_settings(original, {})
    return original.changed(flag_changes(original, asked, VllmSettings(**vars(asked) | changes)))


@pytest.mark.parametrize(
    ("words", "setting", "value"),
    [
        ("--max-model-len=32k", "max_model_len", 32000),
        ("--max_model_len 32K", "max_model_len", 32768),
        ("--max-model-l 25.6k", "max_model_len", 25600),
        ("--max-model-len -1", "max_model_len", AUTO),
        ("--max-model-len 1 --max-model-len 2", "max_model_len", 2),
        ("--kv-cache-memory=2G", "kv_cache_bytes", 2 * 2**30),
        ("--device-memory-utilization 0.5", "utilization", 0.5),
        ("-tp=4", "tensor_parallel", 4),
        ("--enforce-eager --no-enforce-eager", "eager", False),
        ("-cc.cudagraph_mode=piecewise", "graph_mode", "PIECEWISE"),
        ("--cudagraph-capture-sizes 1 2 64", "max_capture_size", 64),
        ("--limit-mm-per-prompt.image 4", "media_limit", 4),
    ],
)
def test_every_spelling_is_read(words, setting, value):
    assert getattr(read_settings(command(f"m {words}"), {}), setting) == value


@pytest.mark.parametrize(
    ("line", "config", "model"),
    [
        ("-tp 2 --enforce-eager m", None, "m"),
        ("--port 1 --model=m", None, "m"),
        ("--config c.yaml", {"model": "m"}, "m"),
        ("typed --config c.yaml", {"model": "m"}, "typed"),
        ("--never-heard-of it", None, None),
    ],
)
def test_the_model_is_found_wherever_it_is_named(line, config, model):
    assert command(line, config=config).model == model


def test_unknown_flags_survive_a_remedy_untouched():
    words = ["m", "--brand_new=a b", "--other", "x", "-7", "--max-model-len", "9", "--new.key", "-v"]
    assert remedied(command(words), max_model_len=5).words == [*words[:5], *words[7:], "--max-model-len", "5"]


def test_a_list_does_not_swallow_the_model_when_its_neighbour_goes():
    assert remedied(command("--api-key k --max-model-len 9 m"), max_model_len=5).model == "m"


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ('m -cc {"custom_ops":["all"]}', None),
        ("m -cc.custom_ops+ all", None),
        ("m --config c.yaml", {"compilation_config": {"custom_ops": ["all"]}}),
        ("m --config c.yaml", {"compilation-config.custom_ops+": "all"}),
        ("m --config c.yaml -cc.custom_ops+=all", {"compilation-config": {"replaced_by_vllm": 1}}),
    ],
)
def test_a_remedy_merges_into_the_effective_compilation_config(line, config):
    result = remedied(command(line, "0.30.0", config), max_capture_size=64).mapping("compilation-config")
    assert result == {"custom_ops": ["all"], "max_cudagraph_capture_size": 64}


@pytest.mark.parametrize(
    ("version", "typed", "expected"),
    [
        ("0.8.5", "", '--compilation-config {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}'),
        ("0.11.0", "-O3", '--compilation-config {"level": 3, "cudagraph_capture_sizes": [1, 2, 4, 8, 16]}'),
        ("0.11.0", "--cuda-graph-sizes 256", "--cuda-graph-sizes 16"),
        ("0.15.1", "-O3", '-O3 --compilation-config {"max_cudagraph_capture_size": 16}'),
        ("0.35.0", "--cudagraph-capture-sizes 4 32 64", "--cudagraph-capture-sizes 4 16"),
        ("0.35.0", '-cc {"max_cudagraph_capture_size":99}', '--compilation-config {"max_cudagraph_capture_size": 16}'),
    ],
)
def test_capture_sizes_are_spelled_for_the_release_and_never_mixed(version, typed, expected):
    assert " ".join(remedied(command(f"m {typed}", version), max_capture_size=16).words[1:]) == expected


def test_a_secret_in_the_file_stays_in_the_file():
    changed = remedied(command("--config c.yaml", config={"model": "m", "api-key": "hush"}), eager=True)
    assert changed.words == ["--config", "c.yaml", "--enforce-eager"]


def test_what_vllm_ignores_is_ignored_and_named():
    assert "`--config FILE`" in next(command("m --config=c.yaml").ignored())
    in_file = command("m --config c.yaml", config={"enable_prefix_caching": False})
    assert in_file.switch("enable-prefix-caching") is None
    assert "`no-enable-prefix-caching: true`" in next(in_file.ignored())


@pytest.mark.parametrize("words", ["--max-model-len 1.5K", "--gpu-memory-utilization 90", "--max-num-seqs 1k", "-tp x"])
def test_a_bad_value_is_refused_unless_a_newer_vllm_might_take_it(words):
    with pytest.raises(UsageError, match=words.split()[1]):
        read_settings(command(f"m {words}"), {})
    assert read_settings(command(f"m {words}", "0.99.0"), {}) == VllmSettings()


@pytest.mark.parametrize("version", ["0.35.0rc1", "0.36.1.dev3+gabc", "0.1.dev99+gabc", "nonsense", None])
def test_odd_versions_count_as_the_newest(version):
    assert Release.parse(version).has(Feature.EXTENSIBLE_CACHE)


def read_file(tmp_path, data, name="c.yaml"):
    (tmp_path / name).write_bytes(data)
    return parse_config(read_config_text(str(tmp_path / name)), name)


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path):
    config = read_file(tmp_path, b"\xef\xbb\xbfmax_model_len: '4096'\r\ngpu-memory-utilization: \"0.5\"\r\n")
    assert read_settings(command("m", config=config), {}) == VllmSettings(utilization=0.5, max_model_len=4096)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"port: 1\napi-key: hush: x\n", "c.yaml, line 2"),
        (b"", "empty"),
        (b"- a\n", "flag-name: value"),
        (b"port: 1\n# caf\xe9\n", "line 2: this is not UTF-8"),
        ("port: 1".encode("utf-16"), "UTF-16"),
        (b"a: " + b"[" * 5000, "nested more than 32"),
        (b"a: &a [*a]", "100,000 values"),
        (ALIASES.encode(), "100,000 values"),
        (b"#" * 2**21, "larger than"),
    ],
    ids=range(9),
)
def test_a_broken_file_gets_its_cause(tmp_path, data, message):
    with pytest.raises(UsageError, match=message) as error:
        read_file(tmp_path, data)
    assert "hush" not in str(error.value)


def test_options_come_from_flags_before_variables(monkeypatch):
    monkeypatch.setenv("SAFESERVE_MIN_LEN", "8K")
    monkeypatch.setenv("SAFESERVE_ATTEMPTS", "2")
    monkeypatch.setenv("SAFESERVE_LOCK", "tp,--max_model_len")
    safe_options, rest = read_safe_options(
        ["m", "--safe-attempts=4", "--safetensors-load-strategy", "lazy", "--safe-fresh"]
    )
    assert (safe_options.min_len, safe_options.attempts, safe_options.fresh) == (8192, 4, True)
    assert safe_options.lock == {"tensor-parallel-size", "max-model-len"}
    assert rest == ["m", "--safetensors-load-strategy", "lazy"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--safe-att 3", "did you mean --safe-attempts"),
        ("--safe-attempts 0", "greater than or equal to 1"),
        ("--safe-attempts --port 1", "needs a value"),
        ("--safe-lock max-modle-len", "did you mean --max-model-len"),
        ("--safe-allow fp8", "not one of .*kv-fp8"),
        ("--safe-stall-timeout nan", "finite"),
    ],
)
def test_a_mistyped_option_is_explained(words, message):
    with pytest.raises(UsageError, match=message):
        read_safe_options(words.split())


def test_media_limits_keep_their_other_keys():
    typed = command(["m", "--limit-mm-per-prompt", json.dumps({"image": {"count": 9, "width": 512}, "video": 0})])
    limits = remedied(typed, media_limit=1).mapping("limit-mm-per-prompt")
    assert limits == {"image": {"count": 1, "width": 512}, "video": 0, "audio": 1}
