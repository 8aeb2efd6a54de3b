"""MLA has no CPU kernel in these releases. So vLLM's own scheduler drives both halves, block for block."""

import copy
import logging

import pytest
import torch
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as interface
from vllm.v1 import outputs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvhal.connectors import vllm as package
from kvhal.hal.errors import DeviceError
from tests.connectors.vllm_ascend import models
from tests.connectors.vllm_models.records import records_of
from tests.connectors.vllm_old.engine import BLOCKS, HOLDS_HITS, RELEASE, engine_config, with_tokenizer
from tests.tiny_models import random_prompt

BLOCK, WIDTH = 32, 576


class Rig:
    """A token's KV is its id plus its layer's number. Each step first checks what it would read."""

    def __init__(self, folder):
        model = with_tokenizer(models.save(folder / "model", models.DEEPSEEK_V3))
        settings = {"memory_size": "16MiB", "disk_path": str(folder / "disk")}
        options = {
            "architecture": "DeepseekV3ForCausalLM",
            "load_format": "dummy",
            "enable_prefix_caching": False,
        }
        config = engine_config(model, settings, **options)
        assert config.model_config.use_mla
        config.cache_config.num_gpu_blocks = BLOCKS
        self.layers = {
            f"model.layers.{at}.attn": torch.zeros(BLOCKS, BLOCK, WIDTH, dtype=torch.bfloat16)
            for at in range(2)
        }
        fields = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": WIDTH, "dtype": torch.bfloat16}
        spec = (
            interface.MLAAttentionSpec(**fields)
            if RELEASE >= (0, 11)
            else interface.FullAttentionSpec(**fields, use_mla=True)
        )
        planned = interface.KVCacheConfig(BLOCKS, [], [interface.KVCacheGroupSpec(list(self.layers), spec)])
        package.register()
        with set_current_vllm_config(config):
            self.worker = package.KVHalConnector(
                config, KVConnectorRole.WORKER, *[planned] * (not HOLDS_HITS)
            )
        self.worker.register_kv_caches(self.layers)
        self.scheduler = Scheduler(
            config, planned, StructuredOutputManager(config), *[BLOCK] * (not HOLDS_HITS)
        )

    def serve(self, name, prompt, media=False):
        """Returns the tokens that were not computed."""
        fields = {"request_id": name, "prompt_token_ids": prompt, "pooling_params": None}
        fields |= {"eos_token_id": None} if HOLDS_HITS else {}
        if RELEASE < (0, 11):
            fields |= dict.fromkeys(["multi_modal_inputs", "multi_modal_hashes", "multi_modal_placeholders"])
        request = Request(**fields, sampling_params=SamplingParams(max_tokens=1))
        if media:
            request.has_encoder_inputs = True
            self.scheduler._try_schedule_encoder_inputs = lambda _, done, new, budget: ([], new, budget)
        self.scheduler.add_request(request)
        for _ in range(10_000):
            step = self.scheduler.schedule()
            self.scheduler.update_from_output(step, self._execute(step))
            if step.scheduled_new_reqs:
                return step.scheduled_new_reqs[0].num_computed_tokens
        raise AssertionError("the request is stuck")

    def close(self):
        self.scheduler.connector.shutdown()
        self.worker.shutdown()

    def _execute(self, step):
        worker, output = self.worker, copy.copy(outputs.EMPTY_MODEL_RUNNER_OUTPUT)
        worker.bind_connector_metadata(step.kv_connector_metadata)
        worker.start_load_kv(None)
        for new in step.scheduled_new_reqs:
            positions, tokens = torch.arange(len(new.prompt_token_ids)), torch.tensor(new.prompt_token_ids)
            slots = torch.tensor(new.block_ids[0])[positions // BLOCK] * BLOCK + positions % BLOCK
            for number, layer in enumerate(self.layers.values()):
                rows, done = layer.view(torch.int16).view(-1, WIDTH), new.num_computed_tokens
                expected = (tokens[:, None] + number + torch.arange(WIDTH)).to(torch.int16)
                assert torch.equal(rows[slots[:done]], expected[:done])
                rows[slots[done:]] = expected[done:]
            output.req_ids, output.req_id_to_index, output.sampled_token_ids = (
                [new.req_id],
                {new.req_id: 0},
                [[5]],
            )
        worker.wait_for_save()
        if not HOLDS_HITS:
            output.kv_connector_output = outputs.KVConnectorOutput(
                *worker.get_finished(set()),
                invalid_block_ids=worker.get_block_ids_with_load_errors(),
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
        return output


@pytest.mark.parametrize(("corrupt", "restored"), [(False, 768), (True, 512)])
def test_a_later_engine_restores_every_block(tmp_path, corrupt, restored):
    prompt, first = random_prompt(1, 800), Rig(tmp_path)
    assert first.serve("first", prompt) == 0
    first.close()
    if corrupt:
        records_of(tmp_path / "disk", prompt, 256)[-1].flip_a_bit()
    second = Rig(tmp_path)
    assert second.serve("second", prompt) == restored
    second.close()


if HOLDS_HITS:

    def test_a_request_with_media_bypasses_the_cache(tmp_path):
        prompt, rig = random_prompt(1, 800), Rig(tmp_path)
        hits = [rig.serve(str(at), prompt, media) for at, media in enumerate([True, False, False, True])]
        assert hits == [0, 0, 768, 0]
        rig.close()

    def test_a_failed_copy_stops_the_engine_before_it_computes(tmp_path, monkeypatch):
        prompt, rig = random_prompt(1, 800), Rig(tmp_path)
        rig.serve("first", prompt)

        def fail(event, _):
            event.wait()
            raise DeviceError("the copy failed")

        monkeypatch.setattr("kvhal.engine.transfer.await_event", fail)
        with pytest.raises(RuntimeError, match="its KV did not reach the device"):
            rig.serve("second", prompt)
        rig.close()

    def test_a_release_that_reports_no_reset_is_named(tmp_path, caplog, monkeypatch):
        monkeypatch.setattr(logging.getLogger("kvhal"), "propagate", True)
        Rig(tmp_path).close()
        assert "does not tell kvhal of a cache reset" in caplog.text
