"""The C gather and scatter of csrc/host_copy.c, for devices whose memory the CPU addresses."""

import ctypes
import itertools
import weakref
from ctypes import c_char_p, c_int, c_int64, c_void_p

import torch

from kvhal.hal import CopyPlan, Device, Direction, Kernel, PageTable, Stream
from kvhal_kernels.library import load_library

ABI_VERSION = 1
PORTABLE_PATH = 0
# A smaller copy fits a core's own cache, where ordinary stores leave it for its next reader.
STREAMING_BYTES = 256 << 10
# Starting a thread costs about as much as copying half a MiB.
BYTES_PER_THREAD = 4 << 20
# A few cores fill the memory bus, and the rest belong to the model.
MOST_THREADS = 8


class _Pages(ctypes.Structure):
    _fields_ = (
        ("base", c_void_p),
        *((name, c_int64) for name in ("block_stride", "run_bytes", "repeat", "inner_stride", "start")),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        ("pages", ctypes.POINTER(_Pages)),
        *((name, c_void_p) for name in ("block_ids", "slot_offsets", "host")),
        *((name, c_int64) for name in ("page_count", "slot_count", "blocks_per_slot", "to_host")),
    )


class NativeKernel(Kernel):
    name = "native"
    priority = 100

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        library = load_library("host_copy", ABI_VERSION)
        library.kvhal_path_name.argtypes, library.kvhal_path_name.restype = [c_int], c_char_p
        library.kvhal_copy.argtypes = [ctypes.POINTER(_Plan), c_int, c_int]
        self._copy = library.kvhal_copy
        names = itertools.takewhile(bool, map(library.kvhal_path_name, itertools.count()))
        self.paths: list[str] = [name.decode() for name in names]
        """The ways of copying that this processor runs, the fastest last."""
        self._tables: weakref.WeakKeyDictionary[PageTable, ctypes.Array[_Pages]] = weakref.WeakKeyDictionary()

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.torch_type == "cpu"

    def describe(self) -> str:
        return self.paths[-1]

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        path = len(self.paths) - 1 if plan.size_bytes >= STREAMING_BYTES else PORTABLE_PATH
        threads = max(1, min(torch.get_num_threads(), plan.size_bytes // BYTES_PER_THREAD, MOST_THREADS))
        stream.submit(lambda: self.copy_now(plan, path, threads))

    def copy_now(self, plan: CopyPlan, path: int, threads: int) -> int:
        """Copy by `paths[path]` on the calling thread and its helpers. Returns how many threads that made."""
        pages = self._pages_of(plan.table)
        c_plan = _Plan(
            pages=pages,
            block_ids=plan.block_ids.buffer_info()[0],
            slot_offsets=plan.slot_offsets.buffer_info()[0],
            host=plan.host.address,
            page_count=len(pages),
            slot_count=len(plan.slot_offsets),
            blocks_per_slot=plan.blocks_per_slot,
            to_host=plan.direction is Direction.TO_HOST,
        )
        return int(self._copy(c_plan, path, threads))

    def _pages_of(self, table: PageTable) -> "ctypes.Array[_Pages]":
        if (pages := self._tables.get(table)) is None:
            rows = (
                _Pages(part.address, part.block_stride, part.run_bytes, part.repeat, part.inner_stride, start)
                for part, start in zip(table.pages, table.starts, strict=True)
            )
            pages = self._tables[table] = (_Pages * len(table.pages))(*rows)
        return pages
