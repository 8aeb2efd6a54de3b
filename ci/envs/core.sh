need_system cc gcc libc6-dev
need_system git git
pip install --no-compile "$TORCH" "${BASE_PACKAGES[@]}" 'transformers>=5' build \
  'ruff==0.17.*' 'mypy==2.5.*' import-linter types-PyYAML
