need_system cc gcc libc6-dev
pip install --no-compile "$TORCH" "${BASE_PACKAGES[@]}"
# shellcheck source=/dev/null
source ci/envs/stores-common.sh
