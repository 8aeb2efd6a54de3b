"""Inside MultiConnector, behind a connector whose synchronous load fails once a step has computed from it."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from kvhal import SetupError
from tests.connectors.vllm_simulation.engine import CHUNK
from tests.tiny_models import random_prompt

PROMPT = random_prompt(0, 2 * CHUNK + 5)


class FailedBlocks(KVConnectorMetadata):
    def __init__(self, blocks):
        self.blocks = blocks


class FailingConnector(KVConnectorBase_V1):
    """Promises the first block of the first request, once, and never delivers."""

    promised, blocks = False, ()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (0 if self.promised else 16), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.promised, self.blocks = True, blocks.get_block_ids()[0][:1]

    def build_connector_meta(self, scheduler_output):
        blocks, self.blocks = self.blocks, ()
        return FailedBlocks(blocks)

    def get_block_ids_with_load_errors(self):
        return set(self._connector_metadata.blocks)

    def start_load_kv(self, forward_context, **kwargs): ...
    def wait_for_layer_load(self, layer_name): ...
    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs): ...
    def wait_for_save(self): ...


def multi(**options):
    other = {"kv_connector": "FailingConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    settings = {"memory_size": "1MiB", "chunk_tokens": CHUNK}
    ours = {"kv_connector": "KVHalConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    return KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": [other, ours]},
        **options,
    )


def test_nothing_computed_from_a_failed_load_is_saved(start_engine):
    engine = start_engine(transfer_config=multi(kv_load_failure_policy="recompute"), asynchronous=False)
    engine.serve(PROMPT)
    assert engine.counts["steps on a failed load"] == len(engine.ranks)
    engine.forget_device_cache()
    assert engine.serve(PROMPT) == {"memory": 2 * CHUNK}


def test_a_policy_that_would_fail_requests_is_refused_with_what_to_set(start_engine):
    with pytest.raises(SetupError, match='"kv_load_failure_policy": "recompute"'):
        start_engine(transfer_config=multi())
