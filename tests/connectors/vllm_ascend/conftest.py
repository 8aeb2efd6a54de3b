import multiprocessing
import os
from pathlib import Path

import pytest

from tests.connectors.vllm.server import VARIABLES
from tests.connectors.vllm_models import engine  # noqa: F401 - its choice of modules to load is replaced below

os.environ.update(VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
os.environ["PYTHONPATH"] = str(Path(__file__).parents[3])
multiprocessing.set_forkserver_preload([f"{__package__}.engine"])


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """vLLM-Ascend writes its settings and logs there."""
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))
