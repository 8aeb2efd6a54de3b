"""Gives a CPU build of torch a CUDA device, by filling in the native half of `torch.cuda`.

The Python half is torch's own, so its names and signatures are the real ones. `NATIVE` is what stands in for
`torch._C`; a test holds it to torch's stubs.
"""

import importlib
from types import SimpleNamespace

import torch

from tests.fakes.torch_device import native, operators
from tests.fakes.torch_device.native import runtime


class StreamBase(native.StreamBase):
    @property
    def cuda_stream(self):
        return 0 if self.stream_id == runtime.default_stream(self.device_index) else self.stream_id


class EventBase(native.EventBase):
    @property
    def cuda_event(self):
        return self._handle


def _device_count():
    """The runtime sees no device over a driver that does not start, or is of an older major version."""
    usable = runtime.number(b"driver_version", 13000) >= 13000 and not runtime.number(b"fail_cuInit", 0)
    return runtime.device_count() if usable else 0


NATIVE = {
    "_has_cuda": True,
    "_CudaStreamBase": StreamBase,
    "_CudaEventBase": EventBase,
    "_cuda_init": lambda: None,
    "_cuda_getDeviceCount": _device_count,
    "_cuda_getDevice": lambda: native.index_of(),
    "_cuda_setDevice": lambda device: native.exchange_device(device),
    "_cuda_getCurrentStream": lambda device: (native.current_stream_id(device), device, 1),
    "_cuda_getDefaultStream": lambda device: (runtime.default_stream(device), device, 1),
    "_cuda_setStream": lambda stream_id, device_index, device_type: native.set_stream(
        stream_id, device_index
    ),
    "_cuda_synchronize": lambda: runtime.synchronize_all(),
    "_cuda_getAllocatorBackend": lambda: (
        "cudaMallocAsync" if runtime.number(b"async_allocator", 0) else "native"
    ),
}


def install():
    if torch.version.cuda is not None:
        raise RuntimeError(f"the fake CUDA device needs a CPU build of torch, not {torch.__version__}")
    torch.version.cuda = "13.0"
    for name, value in NATIVE.items():
        setattr(torch._C, name, value)
    # What torch.cuda took from torch._C when it was imported.
    streams = importlib.reload(torch.cuda.streams)
    vars(torch.cuda).update(
        Stream=streams.Stream,
        Event=streams.Event,
        _exchange_device=native.exchange_device,
        _maybe_exchange_device=native.exchange_device,
        _get_device_properties=lambda index: SimpleNamespace(**native.properties(index)),
        _cudart=SimpleNamespace(cudaMemGetInfo=native.memory_info),
        _device_count_nvml=lambda: -1,
        _queued_calls=[],
    )
    operators.install("cuda", "CUDA")
