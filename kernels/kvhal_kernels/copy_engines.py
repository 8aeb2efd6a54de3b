"""Each vendor's batched copy between host and device, with a loop of plain copies where there is none."""

import ctypes
import logging
import sys
from array import array
from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import ClassVar, NamedTuple

from kvhal.hal import CopyPlan, Device, Direction, HalError, Stream, UnavailableError
from kvhal_kernels.c_plan import CPlan
from kvhal_kernels.library import load_library

log = logging.getLogger(__name__)

ABI_VERSION = 201
_INFERRED_KIND, _WITH_KIND, _WITH_ROOM_AND_KIND = range(3)
_KINDS = {Direction.TO_DEVICE: 1, Direction.TO_HOST: 2}
# Attributes that start with "read the source in stream order" and hint at nothing. CUDA's are 24 bytes.
# MUSA's size is not published, so there are zeros to spare.
_IN_STREAM_ORDER = (c_uint32 * 32)(1)
_USES_HOST_POINTERS = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM


class Copies(NamedTuple):
    """Addresses and sizes. A driver may take them in any order."""

    on_device: "array[int]"
    on_host: "array[int]"
    sizes: "array[int]"

    @classmethod
    def of(cls, rows: Iterable[tuple[int, int, int]]) -> "Copies":
        return cls(*(array("q", column) for column in zip(*rows, strict=True)))


_Call = tuple[c_void_p, c_void_p, c_void_p, c_size_t]
"""The targets, sources and sizes of one driver call, and their number."""


class CopyEngine:
    """A subclass names a vendor's calls, and says where they differ from CUDA's."""

    batch_name: ClassVar[str]
    most_entries: ClassVar[int]
    plain_name: ClassVar[str]
    plain_form: ClassVar[int]

    def __init__(self, device: Device) -> None:
        self.device = device
        self._library = load_library("copy_list", ABI_VERSION)
        self._library.kvhal_list_copies.restype = c_int64
        self._driver = device.driver()
        if (plain := self._driver.function(self.plain_name)) is None:
            raise UnavailableError(f"the driver has no {self.plain_name}; upgrade it")
        self._plain = plain
        self._batch = self._find_batch()
        self._has_batched = False
        self._why_plain = f"the driver has no {self.batch_name}"
        if self._batch is not None and (danger := self._danger_of_batches()):
            self._batch, self._why_plain = None, danger

    def describe(self) -> str:
        return self.batch_name if self._batch else f"a loop of {self.plain_name}, as {self._why_plain}"

    def list_copies(self, plan: CopyPlan) -> Copies:
        host = plan.host
        cuts = [host.address + cut for cut in self.device.host_cuts(host.address, host.size_bytes)]
        runs = len(plan.block_ids) * sum(pages.repeat for pages in plan.table.pages)
        copies = Copies(*(array("q", [0]) * (runs + len(cuts) * len(plan.slot_offsets)) for _ in range(3)))
        ends = array("q", [*cuts, sys.maxsize])
        count = self._library.kvhal_list_copies(byref(CPlan.of(plan)), *map(_pointer, (ends, *copies)))
        for column in copies:
            del column[count:]
        return copies

    def queue(self, copies: Copies, direction: Direction, stream: Stream) -> None:
        """Call it in work submitted to `stream`."""
        ends = (copies.on_host, copies.on_device)
        targets, sources = ends if direction is Direction.TO_HOST else reversed(ends)
        for first in range(0, len(copies.sizes), self.most_entries):
            entries = c_size_t(min(self.most_entries, len(copies.sizes) - first))
            columns = _pointer(targets, first), _pointer(sources, first), _pointer(copies.sizes, first)
            self._queue_some((*columns, entries), direction, stream)

    def _queue_some(self, call: _Call, direction: Direction, stream: Stream) -> None:
        refusal, handle = None, stream.native_handle()
        if (batch := self._batch) is not None and self._batches_on(handle):
            where_it_failed = byref(c_size_t())
            if not (status := batch(*self._arguments(call, direction), where_it_failed, c_void_p(handle))):
                self._has_batched = True
                return
            refusal = self._driver.failure(self.batch_name, status)
            # A runtime may have the call over a driver or chip that does not. Only the first use shows it.
            if self._has_batched:
                raise refusal
        how = (self._plain, self.plain_form, _KINDS[direction])
        if status := self._library.kvhal_copy_each(*how, *call, c_void_p(handle)):
            raise self._driver.failure(self.plain_name, status)
        if refusal is not None:
            self._batch, self._why_plain = None, str(refusal)
            log.info("%s copies by %s", self.device, self.describe())

    def _find_batch(self) -> Callable[..., int] | None:
        return self._driver.function(self.batch_name)

    def _danger_of_batches(self) -> str | None:
        """Why the batched copy must not even be tried here, as it might fail without saying so."""
        return None

    def _ask(self, name: str, *arguments: int) -> int | None:
        """The number that a function of the driver writes through its first argument. None if it cannot."""
        if (function := self._driver.function(name)) is None:
            return None
        if status := function(byref(answer := c_int()), *arguments):
            self._driver.failure(name, status)  # This clears it.
        return None if status else answer.value

    def _batches_on(self, handle: int) -> bool:
        return handle > 1  # The default and the legacy stream take no batch.

    def _arguments(self, call: _Call, direction: Direction) -> tuple[object, ...]:
        """Those of the batched copy, less the last two: where it failed, and the stream."""
        return (*call, _IN_STREAM_ORDER, byref(c_size_t(0)), c_size_t(1))


class _CudaEngine(CopyEngine):
    batch_name = "cuMemcpyBatchAsync"
    most_entries = sys.maxsize
    plain_name = "cuMemcpyAsync"
    plain_form = _INFERRED_KIND

    def _find_batch(self) -> Callable[..., int] | None:
        # CUDA 13 changed its arguments. Asked for by version, it is the same on every driver that has it.
        find, found = self._driver.function("cuGetProcAddress_v2"), c_void_p()
        if find is None or find(self.batch_name.encode(), byref(found), 12080, c_uint64(0), None):
            return None
        return ctypes.CFUNCTYPE(c_int)(found.value) if found.value else None

    def _danger_of_batches(self) -> str | None:
        # The batched copy gives host addresses to the device untranslated, and the fault ends the context.
        handle = self._ask("cuDeviceGet", self.device.index)
        if handle is None or not self._ask("cuDeviceGetAttribute", _USES_HOST_POINTERS, handle):
            return "the device sees pinned memory at other addresses than the host, as under WSL2"
        return None


class _MusaEngine(CopyEngine):
    batch_name = "musaMemcpyBatchAsync"
    most_entries = 1024
    plain_name = "musaMemcpyAsync"
    plain_form = _WITH_KIND

    def _danger_of_batches(self) -> str | None:
        for part in ("Runtime", "Driver"):
            number = self._ask(f"musa{part}GetVersion") or 0
            # MUSA 5.1 is 5010 or 50100, as releases count in two ways.
            if (number // 10 if number >= 10_000 else number) < 5010:
                return f"the {part.lower()} is older than MUSA 5.1, which brought {self.batch_name}"
        return None


class _AscendEngine(CopyEngine):
    batch_name = "aclrtMemcpyBatchAsync"
    most_entries = 4096
    plain_name = "aclrtMemcpyAsync"
    plain_form = _WITH_ROOM_AND_KIND

    def _batches_on(self, handle: int) -> bool:
        return True

    def _arguments(self, call: _Call, direction: Direction) -> tuple[object, ...]:
        host, device = (0, 0), (self.device.index, 1)  # Each place is an id and a type; the target is first.
        places = (c_uint32 * 8)(*(host + device if direction is Direction.TO_HOST else device + host))
        targets, sources, sizes, entries = call
        return (targets, sizes, sources, sizes, entries, places, byref(c_size_t(0)), c_size_t(1))


ENGINES: dict[str, type[CopyEngine]] = {"cuda": _CudaEngine, "musa": _MusaEngine, "ascend": _AscendEngine}


def optional_engine(device: Device) -> CopyEngine | None:
    """For a kernel that can do without one. The dma kernel's state says why there is none."""
    try:
        return ENGINES[device.platform](device) if device.platform in ENGINES else None
    except HalError:
        return None


def _pointer(column: "array[int]", first: int = 0) -> c_void_p:
    return c_void_p(column.buffer_info()[0] + first * column.itemsize)
