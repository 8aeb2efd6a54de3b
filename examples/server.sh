#!/usr/bin/env bash
# A vLLM server whose cache is in a sidecar, both on loopback. Try it with examples/client.py; Ctrl-C ends both.
#
#   examples/server.sh MODEL [any other flag of vllm serve]
#
# KVHAL_ variables reach both: KVHAL_DISK_PATH adds a disk tier. STATUS_PORT is for the sidecar's /metrics.
set -euo pipefail
model=${1:?name the model to serve}
folder=$(mktemp -d)
trap 'jobs -rp | xargs -r kill; wait; rm -r "$folder"' EXIT

export KVHAL_SERVER=$folder/socket KVHAL_MEMORY_SIZE=${KVHAL_MEMORY_SIZE:-1GiB}
kvhal serve --http-port "${STATUS_PORT:-9410}" &
# vLLM's own prefix cache is off only so that every hit is kvhal's. In real use leave it on.
vllm serve "$model" --host 127.0.0.1 --no-enable-prefix-caching --enable-prompt-tokens-details \
  --kv-transfer-config '{"kv_connector": "KVHalConnector", "kv_role": "kv_both"}' "${@:2}" &
wait $!
