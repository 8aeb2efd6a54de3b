"""The simulation, on groups that only the newest vLLM has."""

from tests.connectors.vllm_simulation.conftest import model_folder, start_engine  # noqa: F401
