import os

import pytest

from tests.connectors.vllm.server import VARIABLES, use_the_cpu

os.environ.update(VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
use_the_cpu()


def pytest_configure(config):
    config.addinivalue_line("markers", "main: runs on every tested vLLM release")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (engine := getattr(item, "funcargs", {}).get("engine")):
        report.sections.append(("The engine's log", engine.log()[-6000:]))
    return report


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.connectors.vllm_models import models

    return models.llama(tmp_path_factory.mktemp("llama"))
