need_system c++ g++
# NVIDIA's own wheel holds cuda.h, so the fake driver builds on a machine without the toolkit.
pip install --no-compile "$TORCH" 'nvidia-cuda-runtime==13.0.*' "${BASE_PACKAGES[@]}"
