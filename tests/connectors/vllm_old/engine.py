"""A real engine of vLLM 0.9.2 to 0.22, for `Engine` to run in a process of its own."""

import itertools
import os
import time
from collections import Counter
from importlib import metadata
from typing import NamedTuple

from tests.connectors.vllm.server import connector
from tests.tiny_models import VOCABULARY

RELEASE = tuple(map(int, metadata.version("vllm").split(".")[:2]))
HOLDS_HITS = RELEASE < (0, 18)
BLOCKS = 96
ARGUMENTS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "block_size": 32,
    "num_gpu_blocks_override": BLOCKS,
    "enable_prefix_caching": True,
    "worker_extension_cls": f"{__name__}.Probe",
}


def with_tokenizer(folder):
    """0.9.2 loads one even for token ids."""
    import transformers
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="2").save_pretrained(folder)
    return folder


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


class Run(NamedTuple):
    answers: list[Answer]
    cached_tokens: list[int]
    counts: Counter
    """How kvhal's counters rose."""

    @property
    def restored(self):
        return {
            name.split(".")[1]: n for name, n in self.counts.items() if name.startswith("restored_tokens.")
        }


class Probe:
    """A worker extension."""

    def scribble_over_kv(self):
        for tensor in self.model_runner.kv_caches:
            tensor[:, :BLOCKS].fill_(0.7)

    def flush_kvhal(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group()._worker.cache.flush()


def engine_config(model, settings, **arguments):
    from vllm import EngineArgs, ModelRegistry
    from vllm.config import KVTransferConfig

    # Otherwise vLLM inspects the architecture in a new interpreter.
    name = arguments.pop("architecture", "LlamaForCausalLM")
    if hasattr(entry := ModelRegistry.models[name], "module_name"):
        ModelRegistry.register_model(name, entry.load_model_cls())
    transfer = KVTransferConfig(**connector(**settings))
    return EngineArgs(model, kv_transfer_config=transfer, **ARGUMENTS | arguments).create_engine_config()


class Stepper:
    def __init__(self, model, settings, **arguments):
        from vllm.v1.engine.llm_engine import LLMEngine

        config = engine_config(model, settings, **arguments)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._numbers = itertools.count()

    def run(self, *prompts, max_tokens=4, **wishes):
        from vllm import SamplingParams

        wishes = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True, **wishes)
        names, outputs, before = [str(next(self._numbers)) for _ in prompts], {}, self.counts()
        for name, prompt in zip(names, prompts, strict=True):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, wishes)
        preempted, deadline = set(), time.monotonic() + 120
        while self._engine.has_unfinished_requests():
            assert time.monotonic() < deadline, "a request is stuck"
            outputs |= {output.request_id: output for output in self._engine.step()}
            preempted |= {one.request_id for one in self._scheduler.waiting if one.status.name == "PREEMPTED"}
        answers = [outputs[name].outputs[0] for name in names]
        answers = [
            Answer(
                list(one.token_ids),
                [step[token].logprob for step, token in zip(one.logprobs, one.token_ids, strict=True)],
            )
            for one in answers
        ]
        counts = self.counts() - before + Counter(preempted=len(preempted))
        return Run(answers, [outputs[name].num_cached_tokens for name in names], counts)

    def counts(self):
        return Counter(self._scheduler.connector._scheduler.meter.totals())

    def wipe_device(self):
        assert self._scheduler.reset_prefix_cache()
        self._engine.collective_rpc("scribble_over_kv")

    def flush(self):
        return all(self._engine.collective_rpc("flush_kvhal"))

    def close(self):
        self._engine.engine_core.shutdown()
