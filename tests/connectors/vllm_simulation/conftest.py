import pytest

from tests.connectors.vllm_simulation.engine import Engine
from tests.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """It gives the engine a configuration and an identity; the simulated workers never run it."""
    folder = tmp_path_factory.mktemp("model")
    tiny_llama(max_position_embeddings=65536).save_pretrained(folder)
    return folder


@pytest.fixture
def start_engine(model_folder):
    engines = []

    def start(**options):
        engines.append(Engine(model_folder, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
