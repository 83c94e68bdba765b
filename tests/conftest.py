import json
import shutil

import pytest
from hypothesis import HealthCheck, Phase, settings

from safeserve.cli.main import main

from .rigs import nvml, official
from .rigs.harness import Rig
from .rigs.scenario_report import ScenarioReport

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml")) if shutil.which("cc") else None


@pytest.fixture
def rig(tmp_path, nvml_library):
    rig = Rig(tmp_path, nvml_library)
    if not nvml_library:
        rig.gpus = lambda *gpus: pytest.skip("the stub NVML needs a C compiler")
    yield rig
    rig.close()


@pytest.fixture
def diagnose(tmp_path, capsys):
    def run(log, as_json=True):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else "\n".join(log).encode())
        assert main(["diagnose", str(tmp_path / "log"), *["--json"] * as_json]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if as_json else output

    return run


@pytest.fixture(scope="module")
def release(request):
    """The version of the official vLLM under test."""
    return getattr(request, "param", official.RELEASES[0])


@pytest.fixture
def real(tmp_path, release):
    from .rigs.official_rig import OfficialRig  # Its OpenAI client is slow to import.

    rig = OfficialRig(tmp_path, release)
    yield rig
    try:
        assert not rig.stop_all()
    finally:
        rig.close()


def pytest_addoption(parser):
    parser.addoption("--official", action="store_true", help="run the official vLLM too, with loopback as the network")
    parser.addoption("--releases", action="store_true", help="with --official: run the older releases too")
    parser.addoption("--families", action="store_true", help="with --official: start each model family too")
    parser.addoption("--gpu", action="store_true", help="with --official: run the scenarios on this machine's GPU too")
    parser.addoption("--scenario-report", metavar="FILE", help="write the outcomes there, as Markdown")


def pytest_configure(config):
    if path := config.getoption("--scenario-report"):
        config.pluginmanager.register(ScenarioReport(path))
    # This comes before xdist starts its workers, which inherit the namespace.
    if config.getoption("--official") and not official.go_offline(official.MODEL_FILES):
        config.issue_config_time_warning(pytest.PytestWarning(official.NO_NAMESPACE), stacklevel=1)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("releases") and metafunc.config.getoption("--releases"):
        metafunc.parametrize("release", official.RELEASES, indirect=True, scope="module")


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not item.config.getoption("--official"):
        pytest.skip("needs the official vLLM: run scripts/test")
    if item.get_closest_marker("families") and not item.config.getoption("--families"):
        pytest.skip("takes long: run scripts/test --families")
