"""The keys under which the vLLM connector stores one prompt, with vLLM's scheduler over simulated ranks."""

import copy
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from tests.connectors.vllm_simulation.engine import CHUNK, HYBRID, RECURRENT, Engine
from tests.released.pins import pin_machine, pin_model_config
from tests.released.snapshots import INPUTS, keys_in

PROMPT = list(range(3, 2 * CHUNK + 8))


def with_lora(config):
    config.lora_config = LoRAConfig(lora_dtype=torch.bfloat16)


def with_draft_model(config):
    draft = config.speculative_config.draft_model_config = copy.copy(config.model_config)
    draft.model = str(INPUTS / "draft")


def with_backend(config):
    layer = SimpleNamespace(get_attn_backend=lambda: CPUAttentionBackend)
    config.compilation_config.static_forward_context["group0.layers.0.attn"] = layer


def loading(load_format):
    return lambda config: setattr(config.load_config, "load_format", load_format)


def adapter(**fields):
    return {"lora_request": LoRARequest("any name", 1, str(INPUTS / "adapter"), **fields)}


# For each case: the engine's options, the request's, and the variables.
CASES = {
    "plain": ({}, {}, {}),
    "salt": ({}, {"salt": "a tenant"}, {}),
    "namespace": ({"namespace": "prod-a"}, {}, {}),
    "adapter": ({"adjust": with_lora}, adapter(), {}),
    "adapter loaded in place": ({"adjust": with_lora}, adapter(load_inplace=True), {}),
    "embeddings": ({}, {"prompt_embeds": torch.arange(len(PROMPT) * 16.0).view(-1, 16)}, {}),
    "two shards": ({"ranks": 2}, {}, {}),
    "two replicas": ({"ranks": 2, "replicas": 2}, {}, {}),
    "sliding window": ({"groups": HYBRID}, {}, {}),
    "recurrent state": ({"groups": RECURRENT, "step_tokens": 16}, {}, {}),
    "ngram drafts": ({"drafts": 2, "asynchronous": False}, {}, {}),
    "draft model": ({"drafts": 2, "asynchronous": False, "adjust": with_draft_model}, {}, {}),
    "attention backend": ({"adjust": with_backend}, {}, {}),
    "dummy weights": ({"adjust": loading("dummy")}, {}, {}),
    "streamed weights": ({"adjust": loading("tensorizer"), "namespace": "release 7"}, {}, {}),
    "layout variable": ({}, {}, {"VLLM_KV_CACHE_LAYOUT": "HND"}),
}


def case_facts(case, folder):
    options, request, variables = CASES[case]
    with pytest.MonkeyPatch.context() as patch:

        def adjust(config):
            """vLLM has read the real machine by now."""
            config.cache_config.mamba_ssm_cache_dtype = "auto"  # With AVX512-BF16 it has made this float32.
            options.get("adjust", lambda _: None)(config)
            pin_machine(patch)
            pin_model_config(patch)
            for name, value in variables.items():
                patch.setenv(name, value)

        engine = Engine(INPUTS / "model", **{"ranks": 1, **options, "adjust": adjust}, disk_path=str(folder))
        try:
            engine.serve(PROMPT, **request)
        finally:
            engine.close()
    assert keys_in(folder), f"the case {case} stored nothing"
    return [f"{case}: {key}" for key in keys_in(folder)]


def facts(folder):
    return [line for case in CASES for line in case_facts(case, folder / case)]
