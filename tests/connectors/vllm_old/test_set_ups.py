"""What an old release cannot do safely is refused by name."""

from functools import reduce
from types import SimpleNamespace

import pytest
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvhal.connectors.vllm import KVHalConnector, legacy_views
from kvhal.errors import SetupError
from tests.connectors.vllm_old.engine import HOLDS_HITS, RELEASE, engine_config


def build(config, role=KVConnectorRole.SCHEDULER):
    planned = [legacy_views.plan(config, {})] * (not HOLDS_HITS)
    return KVHalConnector(config, role, *planned)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("cache_config.sliding_window", 512, "only models with full attention or MLA"),
        ("model_config.attention_chunk_size", 512, "only models with full attention or MLA"),
        ("model_config.hf_text_config.layer_types", ["sliding_attention"], "only models with full attention"),
        ("speculative_config", SimpleNamespace(method="eagle"), "a draft model's KV; leave out"),
        ("kv_events_config", SimpleNamespace(enable_kv_cache_events=True), "leave out --kv-events-config"),
        ("model_config.enable_sleep_mode", True, "leave out --enable-sleep-mode"),
        ("kv_transfer_config.kv_connector_extra_config", {"sparse": True}, "too old for it"),
    ],
)
def test_a_set_up_is_refused(llama, path, value, words):
    config = engine_config(llama, {})
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, config), name, value)
    with pytest.raises(SetupError, match=rf"vLLM 0\.{RELEASE[1]}\.\S+ .*{words}"):
        build(config)


if HOLDS_HITS:

    def test_a_sidecar_may_not_copy(llama):
        config = engine_config(llama, {"server": "/run/none.sock", "transfer_mode": "server"})
        with pytest.raises(SetupError, match="set transfer_mode to worker"):
            build(config)

    def test_a_model_with_an_indexer_is_refused(llama):
        config = engine_config(llama, {})
        config.model_config.hf_text_config.index_topk = 2048
        with pytest.raises(SetupError, match=r"indexer cache to a connector; use vLLM 0\.18"):
            build(config)

    def test_another_connector_may_not_run_beside(llama):
        config, outer = engine_config(llama, {}), engine_config(llama, {})
        outer.kv_transfer_config.kv_connector = "MultiConnector"
        with set_current_vllm_config(outer), pytest.raises(SetupError, match="use KVHalConnector alone"):
            build(config, KVConnectorRole.WORKER)

    def test_a_rank_on_another_host_is_refused(llama):
        with pytest.raises(SetupError, match=r"rank 0 cannot be reached .* on one host"):
            build(engine_config(llama, {}))
