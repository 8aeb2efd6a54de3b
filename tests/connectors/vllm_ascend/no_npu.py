"""Importing this lets the real vLLM-Ascend load with no NPU. Only the vendor's runtime is replaced.

Its modules become mocks, and what vLLM-Ascend allocates on `npu` lands in host memory.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers.modeling_utils  # noqa: F401 - it would take the mocks for real packages
from torch.overrides import TorchFunctionMode

RUNTIME = {"torch_npu", "acl", "torchair", "npugraph_ex", "fla_npu", "mooncake", "cann_ops_transformer"}
UNUSED = {"scipy", "pandas", "torchvision", "torchaudio"}


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self._packages or name == "vllm_ascend.vllm_ascend_C":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="2.13.0")

    def exec_module(self, module):
        pass


class InHostMemory(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def on_host(value):
            named = str(value) if isinstance(value, str | torch.device) else ""
            return "cpu" if named.partition(":")[0] == "npu" else value

        kwargs = {name: on_host(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*(args if function is torch.device else map(on_host, args)), **kwargs)


sys.path.append(str(Path(sys.prefix, "ascend")))
sys.meta_path.insert(0, Mocks(RUNTIME | {name for name in UNUSED if not importlib.util.find_spec(name)}))
sys.modules["vllm.cumem_allocator"] = None  # Ascend hosts have a build of vLLM with no CUDA parts.
torch.utils.rename_privateuse1_backend("npu")
torch.version.cann = None
torch.npu = sys.modules["torch.npu"] = sys.modules["torch_npu.npu"] = npu = __import__("torch_npu").npu
npu.get_soc_version.return_value = 220  # An A2.
npu.is_available.return_value = npu.is_current_stream_capturing.return_value = False
npu.current_device.return_value, npu.device_count.return_value = 0, 1
npu.mem_get_info.return_value = (32 << 30, 64 << 30)
npu.stream = lambda _: contextlib.nullcontext()
npu.Stream, npu.Event, npu.NPUGraph = (type(name, (MagicMock,), {}) for name in ("Stream", "Event", "Graph"))
torch.Tensor.npu = lambda tensor, *_, **__: tensor
__import__("torch_npu").npu_format_cast = lambda tensor, *_, **__: tensor
torch.distributed.is_hccl_available = lambda: False
for name in (
    "empty_cache",
    "synchronize",
    "reset_peak_memory_stats",
    "max_memory_allocated",
    "memory_reserved",
):
    setattr(torch.accelerator, name, lambda *_: 0)


def _load_vllm_ascend():
    """As a worker does. Here, once, it spares each forked engine the imports."""
    from vllm.plugins import load_general_plugins
    from vllm.triton_utils import triton
    from vllm.utils.math_utils import next_power_of_2

    triton.next_power_of_2 = next_power_of_2  # With no device, vLLM puts an empty module in Triton's place.
    load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")
    importlib.import_module("vllm_ascend.utils").adapt_patch()


_load_vllm_ascend()
