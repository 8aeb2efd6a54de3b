import os

# The worker then runs in the engine's process, which spares each server one import of vLLM.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
