"""vLLM's engine on vLLM-Ascend, for `Engine` to run in a process of its own.

Configuration, patches, model, cache allocation, scheduler and connector hooks are real. The forward pass is
not: a block's bytes follow from the tokens up to its end, and each step first checks the blocks it needs.
"""

import itertools
import os
import time
import zlib
from collections import Counter
from pathlib import Path

from tests.connectors.vllm_ascend import no_npu  # isort: skip

import torch
from vllm import LLMEngine, SamplingParams

from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models.engine import engine_config

ARGUMENTS = {
    "load_format": "dummy",
    "async_scheduling": False,
    "max_model_len": 4096,
    "max_num_batched_tokens": 1024,
}


class WrongBytesError(AssertionError):
    pass


class Stepper:
    def __init__(self, model, settings, **arguments):
        os.chdir(Path(model).parent)  # vLLM-Ascend writes a folder there.
        with no_npu.InHostMemory():
            worker_class = f"{__package__}.worker.Worker"
            self._config = engine_config(
                model, connector(**settings), worker_cls=worker_class, **ARGUMENTS | arguments
            )
            self._engine = LLMEngine.from_vllm_config(self._config, disable_log_stats=True)
        core = self._engine.engine_core.engine_core
        self._scheduler, self._worker = core.scheduler, core.model_executor.driver_worker.worker
        self._worker.forward, self._numbers = self._forward, itertools.count()

    def describe(self):
        half = self._scheduler.connector._scheduler
        return {
            "platform": self._config.device_config.device_type,
            "chunk_tokens": half._settings.chunk_tokens,
            "dtypes": {str(tensor.dtype) for _, _, tensor in self._tensors()},
            "groups": len(self._scheduler.kv_cache_config.kv_cache_groups),
            "policy": self._config.kv_transfer_config.kv_load_failure_policy,
        }

    def run(self, prompt):
        """Returns the tokens that were not computed, and how kvhal's counters rose."""
        before, deadline, self._first_computed = self._counts(), time.monotonic() + 120, None
        wishes = SamplingParams(max_tokens=2, ignore_eos=True, detokenize=False)
        with no_npu.InHostMemory():
            self._engine.add_request(str(next(self._numbers)), {"prompt_token_ids": prompt}, wishes)
            while self._engine.has_unfinished_requests():
                assert time.monotonic() < deadline, "the request is stuck"
                outputs = self._engine.step()
        assert outputs[0].outputs[0].finish_reason == "length"
        return self._first_computed, self._counts() - before

    def wipe_device(self):
        assert self._engine.reset_prefix_cache()
        for _, _, tensor in self._tensors():
            tensor.view(torch.uint8).fill_(0x3F)

    def wipe_memory(self):
        cache = self._worker_half().cache
        assert cache.flush()
        assert cache.executor.store.clear_memory(lambda _: True)
        self.run([3])  # So that the scheduler hears of it.

    def skip_copies(self):
        """A defect, which the forward pass must notice."""
        from kvhal.engine.transfer import Transfer

        Transfer._launch = lambda transfer, _, lease: transfer._in_flight.append((lease, []))

    def close(self):
        self._scheduler.connector.shutdown()
        self._worker_half().close()

    def _worker_half(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group()._worker

    def _counts(self):
        return Counter(self._scheduler.connector._scheduler.meter.totals())

    def _tensors(self):
        """Those of the model's own layers, with a block at each first index, and a group and a name."""
        layers, planned = (
            self._config.compilation_config.static_forward_context,
            self._scheduler.kv_cache_config,
        )
        for group, members in enumerate(planned.kv_cache_groups):
            for name in members.layer_names:
                cache = layers[name].kv_cache
                for part, tensor in enumerate([cache] if torch.is_tensor(cache) else cache):
                    yield group, f"{name} {part}", tensor.unflatten(0, (planned.num_blocks, -1))

    def _forward(self, step):
        ((name, tokens),) = step.num_scheduled_tokens.items()
        request, manager = self._scheduler.requests[name], self._scheduler.kv_cache_manager
        start, end = request.num_computed_tokens - tokens, request.num_computed_tokens
        self._first_computed = start if self._first_computed is None else self._first_computed
        tables = manager.get_block_ids(name)
        for group, label, tensor in self._tensors():
            own = manager.coordinator.single_type_managers[group]
            size, blocks = own.block_size, tensor.view(torch.uint8)
            if "Mamba" in type(own).__name__:  # The last block has the state after the last token.
                needed, written = [start] * (start > 0), [end]
            else:
                needed = range((own.get_num_skipped_tokens(start) // size + 1) * size, start + 1, size)
                written = range((start // size + 1) * size, end + 1, size)
            for position in [*needed, *written]:
                noise = torch.Generator().manual_seed(
                    zlib.crc32(f"{label} {request.all_token_ids[:position]}".encode())
                )
                block = blocks[tables[group][(position - 1) // size]]
                expected = torch.randint(256, block.shape, dtype=torch.uint8, generator=noise)
                if position > start:
                    block.copy_(expected)
                elif not torch.equal(block, expected):
                    raise WrongBytesError(f"wrong bytes before token {position} in {label}")
        return [[5] if end >= request.num_tokens else []]
