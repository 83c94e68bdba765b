import os
import shutil

import pytest
from hypothesis import HealthCheck, Phase, settings

from .rigs import nvml
from .rigs.harness import Rig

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and "RIG_VLLM_ENV" not in os.environ:
        pytest.skip("needs the official vLLM: run scripts/test")
