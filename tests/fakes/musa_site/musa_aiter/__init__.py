"""A fake musa_aiter. It holds only what api.json lists, with exactly those parameters.

It takes only what the real one gives to its kernels, where that would fall back to a loop in Python.
"""

import json
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch_musa import hold_to

from tests.fakes.torch_device import operators


def native_lmcache_kv_transfer_abi_version():
    return operators.runtime.number(b"aiter_abi_version", 1)


def is_native_lmcache_kv_transfer_available():
    return bool(operators.runtime.number(b"aiter_compiled", 1))


def lmcache_mla_paged_to_buffer(kvcaches, memory_tensor, slot_mapping, block_size, head_size):
    def gather(layers, buffer, slots):
        for layer, rows in zip(layers, buffer[0], strict=True):
            rows.view(torch.int16)[:] = layer.view(-1, head_size).view(torch.int16)[slots]

    return _launch(gather, kvcaches, memory_tensor, slot_mapping, 0, block_size, head_size)


def lmcache_mla_buffer_to_paged(
    memory_tensor, kvcaches, slot_mapping, skip_prefix_n_tokens, block_size, head_size
):
    def scatter(layers, buffer, slots):
        for layer, rows in zip(layers, buffer[0, :, skip_prefix_n_tokens:], strict=True):
            layer.view(-1, head_size).view(torch.int16)[slots] = rows.view(torch.int16)

    return _launch(
        scatter, kvcaches, memory_tensor, slot_mapping, skip_prefix_n_tokens, block_size, head_size
    )


def _launch(kernel, layers, buffer, slots, skipped, block_size, head_size):
    data = [buffer, *layers]
    rules = {
        "the layers are a list": isinstance(layers, list),
        "layers are [NB, BS, HS]": {one.shape for one in layers} == {(len(layers[0]), block_size, head_size)},
        "the buffer is [1, NL, T, HS]": buffer.shape == (1, len(layers), skipped + len(slots), head_size),
        "data is floating point": buffer.dtype in (torch.float16, torch.bfloat16, torch.float32),
        "data has one dtype": len({one.dtype for one in data}) == 1,
        "slots are flat int64": (slots.dim(), slots.dtype) == (1, torch.int64),
        "all is contiguous": all(one.is_contiguous() for one in (slots, *data)),
        "all is on the device": all(one.device.type == "musa" for one in (slots, *data)),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"musa_aiter requires that {' and '.join(broken)}")
    if operators.runtime.number(b"aiter_declines", 0):
        return False
    operators.launch(kernel, layers, buffer, slots)
    return True


def _offer_only_what_is_listed():
    module = ModuleType(__name__)
    for name, listed in json.loads(Path(__file__).with_name("api.json").read_text()).items():
        hold_to(listed, offered := globals()[name], name)
        setattr(module, name, offered)
    sys.modules[__name__] = module


_offer_only_what_is_listed()
