import socket
import threading

import pytest

from kvhal.sidecar import private_process
from kvhal.sidecar.server import Sidecar
from tests.connectors.vllm.server import use_the_cpu
from tests.tiny_models import tiny_llama

use_the_cpu()  # Before vLLM is imported.


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """It gives the engine a configuration and an identity; the simulated workers never run it."""
    folder = tmp_path_factory.mktemp("model")
    tiny_llama(max_position_embeddings=65536).save_pretrained(folder)
    return folder


class SidecarInThreads:
    """The ranks' own sidecar, run in this process so that a test's patches reach its tiers."""

    returncode = None

    def __init__(self, listener, settings):
        self.sidecar = Sidecar(socket.socket(fileno=socket.dup(listener.fileno())), settings)
        self._ended = threading.Event()

    def close(self):
        self.sidecar.close()
        self._ended.set()

    def poll(self):
        return None

    def wait(self):
        self._ended.wait()


@pytest.fixture
def start_engine(model_folder, monkeypatch):
    from tests.connectors.vllm_simulation.engine import Engine

    monkeypatch.setattr(private_process, "start", lambda *given: 2 * (SidecarInThreads(*given),))
    engines = []

    def start(**options):
        engines.append(Engine(model_folder, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
