import os
import sys
from pathlib import Path

import pytest

from tests.connectors.vllm.server import VARIABLES

os.environ.update(VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_USE_V1="1", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="all|all")
if (tcmalloc := Path(sys.prefix, "lib", "libtcmalloc_minimal.so")).exists():  # 0.18 asks for both.
    # Given the name libiomp5.so, vLLM would choose barriers on which conda-forge's OpenMP crashes.
    openmp = tcmalloc.with_name("libiomp.so")
    os.environ.update(LD_PRELOAD=f"{tcmalloc}:{openmp}", VLLM_CPU_OMP_THREADS_BIND="nobind")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.connectors.vllm_models import models
    from tests.connectors.vllm_old.engine import with_tokenizer

    return with_tokenizer(models.llama(tmp_path_factory.mktemp("llama")))
