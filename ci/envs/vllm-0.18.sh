# shellcheck source=/dev/null
source ci/envs/vllm-common.sh
use_conda_torch 2.10 gperftools
install_vllm_cpu 0.18.0
ln -s libiomp5.so "$VIRTUAL_ENV/lib/libiomp.so" # See tests/connectors/vllm_old/conftest.py.
