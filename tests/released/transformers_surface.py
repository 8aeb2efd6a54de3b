"""The keys under which `PromptCache` stores one prompt, and the JSON of `kvhal demo`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvhal.connectors.transformers import PromptCache
from tests.released.models import save_model
from tests.released.pins import pin_machine, pin_model_config
from tests.released.processes import variables
from tests.released.shapes import command_facts
from tests.released.snapshots import INPUTS, keys_in

# For each case: the model's options, the settings and the salt.
CASES = {
    "plain": ({}, {}, ""),
    "salt": ({}, {}, "a tenant"),
    "namespace": ({}, {"namespace": "prod-a"}, ""),
    "bfloat16": ({"dtype": torch.bfloat16}, {}, ""),
    "eager attention": ({"attn_implementation": "eager"}, {}, ""),
}


def key_facts(folder):
    for case, (options, settings, salt) in CASES.items():
        options = {"dtype": torch.float32, "attn_implementation": "sdpa", **options}
        model = AutoModelForCausalLM.from_pretrained(INPUTS / "model", **options)
        with pytest.MonkeyPatch.context() as patch:
            pin_machine(patch)
            pin_model_config(patch)
            cache = PromptCache(model, memory_size="4MiB", disk_path=folder / case, **settings)
        with cache:
            cache.generate(torch.arange(520).remainder(500)[None], salt=salt, max_new_tokens=1)
        yield from (f"keys, {case}: {key}" for key in keys_in(folder / case))


def demo_facts(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", variables()["PYTHONPATH"])
        patch.setenv("KVHAL_MEMORY_SIZE", "8MiB")
        flags = ["--engine", "transformers", "--tokens", "300"]
        return command_facts("demo", "--model", save_model(folder / "model"), *flags)


def facts(folder):
    return [*key_facts(folder), *demo_facts(folder)]
