"""Copies through device staging buffers: a kernel packs the pages, and the copy engine crosses the link."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, cycle, islice

import torch

from kvhal.hal import CopyPlan, Device, Direction, Evidence, Kernel, Stream
from kvhal_kernels.batches import Batch, Span, batches_of
from kvhal_kernels.copy_engines import Copies, CopyEngine
from kvhal_kernels.uploads import Uploads

# A stream that copies holds two buffers of this size in torch's allocator.
STAGING_BYTES = 16 << 20
# A plan is cut in about this many batches, so that packing overlaps copying, but none is cut smaller than
# keeps the link busy while the next is queued.
_BATCHES = 4
_LEAST_BATCH_BYTES = 4 << 20
# A simulated device is there to show a missing wait, so its small plans take both streams too.
_LEAST_SIMULATED_BATCH_BYTES = 64 << 10

Packer = Callable[[torch.Tensor], None]
"""Given a batch's buffer, it launches the move between that and the pages, on the current stream."""


class StagedKernel(Kernel):
    """Batches alternate between the caller's stream and a second one: one packs while the other copies."""

    def __init__(self, device: Device, engine: CopyEngine | None = None) -> None:
        """With an `engine`, all of a batch's spans go in one driver call."""
        super().__init__(device)
        self._engine = engine
        self._uploads = Uploads(device)
        self._second_streams: weakref.WeakKeyDictionary[Stream, Stream] = weakref.WeakKeyDictionary()
        simulated = device.evidence is Evidence.SIMULATED
        self.least_batch_bytes = _LEAST_SIMULATED_BATCH_BYTES if simulated else _LEAST_BATCH_BYTES

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        most_bytes = min(STAGING_BYTES, max(self.least_batch_bytes, plan.size_bytes // _BATCHES))
        cuts = self.device.host_cuts(plan.host.address, plan.host.size_bytes)
        batches = batches_of(plan, most_bytes)
        if len(leading := list(islice(batches, 2))) < 2:
            for batch in leading:
                self._queue(batch, cuts, stream)
            return
        if (second := self._second_streams.get(stream)) is None:
            second = self._second_streams[stream] = self.device.create_stream(high_priority=True)
        second.wait(stream.record())
        try:
            for batch, turn in zip(chain(leading, batches), cycle((stream, second))):
                self._queue(batch, cuts, turn)
        finally:
            stream.wait(second.record())

    @abstractmethod
    def _packer(self, batch: Batch) -> Packer:
        """The packer is kept until its launches end, and must hold whatever they read."""

    def _queue(self, batch: Batch, cuts: Sequence[int], stream: Stream) -> None:
        # One piece of work: after a failure, no launch may run without the upload that tells it where to.
        stream.submit(partial(self._copy, batch, self._packer(batch), list(batch.spans(cuts)), stream))

    def _copy(self, batch: Batch, pack: Packer, spans: Sequence[Span], stream: Stream) -> None:
        # Always one size, so that torch's allocator hands each stream the same buffer again, in stream order.
        size_bytes = max(STAGING_BYTES, batch.size_bytes)
        staging = torch.empty(size_bytes, dtype=torch.uint8, device=self.device.torch_device)
        staging = staging[: batch.size_bytes]
        if batch.plan.direction is Direction.TO_HOST:
            pack(staging)
            self._cross_link(batch.plan, staging, spans, stream)
        else:
            self._cross_link(batch.plan, staging, spans, stream)
            pack(staging)

    def _cross_link(
        self, plan: CopyPlan, staging: torch.Tensor, spans: Sequence[Span], stream: Stream
    ) -> None:
        if self._engine is not None and plan.host.pinned:
            on_device, on_host = staging.data_ptr(), plan.host.address
            copies = Copies.of((on_device + staged, on_host + host, size) for staged, host, size in spans)
            self._engine.queue(copies, plan.direction, stream)
            return
        for staged, host, size_bytes in spans:
            ends = (plan.host.tensor[host : host + size_bytes], staging[staged : staged + size_bytes])
            target, source = ends if plan.direction is Direction.TO_HOST else reversed(ends)
            target.copy_(source, non_blocking=True)
