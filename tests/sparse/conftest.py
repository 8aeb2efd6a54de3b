from tests.connectors.vllm_models.conftest import llama  # noqa: F401 - it also sets vLLM's variables
