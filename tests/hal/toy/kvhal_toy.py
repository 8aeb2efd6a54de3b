"""A whole backend and a kernel, in a package of their own. The device is host memory and worker threads."""

import ctypes
import weakref
from concurrent import futures

import torch

from kvhal import hal

MEMORY_BYTES = 1 << 30
STORAGES = weakref.WeakSet()


class ToyEvent(hal.Event):
    record = None  # The latest: a future whose result is the error of the work before it, if any.

    def done(self):
        return self._wait(0)

    def _wait(self, timeout_s):
        if (record := self.record) is None:
            return True
        if not futures.wait([record], timeout_s).done:
            return False
        if (error := record.result()) is not None:
            raise hal.DeviceError(f"work on {self.device} failed: {error}") from error
        return True


class ToyStream(hal.Stream):
    def __init__(self, device):
        super().__init__(device)
        self._worker = futures.ThreadPoolExecutor(max_workers=1)
        self._errors = []

    def _submit(self, work):
        self._worker.submit(self._attempt, work)

    def _record(self, event):
        event.record = self._worker.submit(self._take_error)

    def _wait(self, event):
        if (record := event.record) is not None:  # This record, not whichever is the latest later on.
            self._worker.submit(lambda: self._errors.append(record.result()))

    def _attempt(self, work):
        try:
            with torch.inference_mode():
                work()
        except Exception as error:  # noqa: BLE001 - it surfaces on the next event
            self._errors.append(error)

    def _take_error(self):
        errors, self._errors = self._errors, []
        return next(filter(None, errors), None)


class ToyDevice(hal.Device):
    platform = "toy"
    torch_type = "cpu"
    evidence = hal.Evidence.SIMULATED
    detected = False

    def __init__(self, index):
        super().__init__(index, hal.DeviceInfo("Toy 1", f"toy-{index}", MEMORY_BYTES))
        self._current = ToyStream(self)

    @classmethod
    def count(cls):
        return 1

    @classmethod
    def _create(cls, index):
        return cls(index)

    # Its tensors look like the CPU's, so it must tell them apart. A device with its own torch type need not.
    @classmethod
    def claim(cls, tensor):
        return cls.open() if tensor.untyped_storage() in STORAGES else None

    def owns(self, tensor):
        return tensor.untyped_storage() in STORAGES

    def capability(self, feature):
        return hal.Capability(hal.State.ABSENT, "the toy has only what every device must have")

    def free_memory_bytes(self):
        return MEMORY_BYTES - sum(storage.nbytes() for storage in list(STORAGES))

    def create_stream(self, *, high_priority=False):
        return ToyStream(self)

    def current_stream(self):
        return self._current

    def _allocate(self, size_bytes, shareable):
        if size_bytes > (free := self.free_memory_bytes()):
            raise hal.OutOfMemoryError(f"cannot allocate {size_bytes} bytes on {self}: {free} are free")
        memory = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        STORAGES.add(memory.untyped_storage())
        return memory

    def _create_event(self, timing, shareable):
        return ToyEvent(self)


class MemmoveKernel(hal.Kernel):
    name = "memmove"
    priority = 200

    @classmethod
    def serves(cls, device):
        return device.platform == "toy"

    def refusal(self, plan):
        return (
            "it takes one run for each block" if any(part.repeat > 1 for part in plan.table.pages) else None
        )

    def launch(self, plan, stream):
        stream.submit(lambda: self._copy(plan))  # The closure keeps the plan, and so its memory, alive.

    def _copy(self, plan):
        for position, block in enumerate(plan.block_ids):
            if block == hal.SKIP:
                continue
            slot, place = divmod(position, plan.blocks_per_slot)
            for pages, start in zip(plan.table.pages, plan.table.starts, strict=True):
                paged = pages.address + block * pages.block_stride
                packed = plan.host.address + plan.slot_offsets[slot]
                packed += plan.blocks_per_slot * start + place * pages.block_bytes
                target, source = (
                    (packed, paged) if plan.direction is hal.Direction.TO_HOST else (paged, packed)
                )
                ctypes.memmove(target, source, pages.run_bytes)
