"""Takes a launch's indices to the device through pinned memory: a copy from pageable memory would block."""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch

from kvhal.hal import Device, HostMemory

_LEAST_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 64


class _Chunk:
    def __init__(self, host: HostMemory) -> None:
        self.host = host
        self.used_bytes = 0


class Uploads:
    """Pinning is slow and may wait for the device, so chunks are filled in turn and used again."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._filling: _Chunk | None = None
        self._idle: defaultdict[int, list[HostMemory]] = defaultdict(list)

    def prepare(self, values: torch.Tensor) -> Callable[[], torch.Tensor]:
        """The result queues a copy of contiguous `values` on the current stream. Keep it until that ends."""
        device = self._device
        if device.torch_type == "cpu":
            return lambda: values
        size_bytes = values.nbytes
        chunk, start = self._reserve(size_bytes)
        # Not by torch: it would refuse to write here a chunk that was made in inference mode.
        ctypes.memmove(chunk.host.address + start, values.data_ptr(), size_bytes)
        dtype, cuts = values.dtype, device.host_cuts(chunk.host.address + start, size_bytes)

        def upload() -> torch.Tensor:
            target = torch.empty(size_bytes, dtype=torch.uint8, device=device.torch_device)
            for first, end in pairwise([0, *cuts, size_bytes]):
                target[first:end].copy_(chunk.host.tensor[start + first : start + end], non_blocking=True)
            return target.view(dtype)

        return upload

    def _reserve(self, size_bytes: int) -> tuple[_Chunk, int]:
        with self._lock:
            chunk = self._filling
            if chunk is None or chunk.used_bytes + size_bytes > chunk.host.size_bytes:
                chunk_bytes = max(_LEAST_CHUNK_BYTES, 1 << (size_bytes - 1).bit_length())
                idle = self._idle[chunk_bytes]
                chunk = self._filling = _Chunk(
                    idle.pop() if idle else self._device.allocate_host(chunk_bytes)
                )
                weakref.finalize(chunk, idle.append, chunk.host)
            start = chunk.used_bytes
            chunk.used_bytes += -(-size_bytes // _ALIGNMENT) * _ALIGNMENT
            return chunk, start
