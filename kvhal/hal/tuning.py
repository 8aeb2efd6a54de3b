"""Which kernel is fastest depends on the device and on the size of a contiguous run, so it is measured."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from kvhal.hal.device import Device, Stream
from kvhal.hal.host import HostMemory
from kvhal.hal.kernel import Kernel
from kvhal.hal.pages import Pages, PageTable
from kvhal.hal.plan import CopyPlan, Direction

log = logging.getLogger(__name__)

RUN_BYTES = (2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10)
_LAYERS, _LAYER_BYTES = 32, 1 << 20
_REPEATS = 3
_ENOUGH_S = 0.05
_TIMEOUT_S = 60.0
# Closer than this is noise, and the order of priority holds.
_TIE = 1.1

Timings = Mapping[tuple[Direction, int], Mapping[str, float]]
"""For a direction and a size of run, the seconds that each kernel took."""


def measure(device: Device, kernels: Sequence[Kernel]) -> Timings:
    """A kernel that refuses a plan, or fails, has no timing for it."""
    timings: dict[tuple[Direction, int], dict[str, float]] = {}
    memory, host = device.allocate(_LAYERS * _LAYER_BYTES), device.allocate_host(_LAYERS * _LAYER_BYTES)
    sound = list(kernels)
    with device.create_stream() as stream:
        stream.wait(device.current_stream().record())  # The memory may have been the model's until now.
        for run_bytes in RUN_BYTES:
            for plan in typical_plans(memory, host, run_bytes):
                taken = timings[plan.direction, run_bytes] = {}
                for kernel in [kernel for kernel in sound if kernel.refusal(plan) is None]:
                    try:
                        taken[kernel.name] = _seconds(kernel, plan, stream)
                    except Exception as error:  # noqa: BLE001 - the other kernels may still do
                        log.warning("The %s kernel failed while it was timed: %s", kernel.name, error)
                        sound.remove(kernel)
    names = {kernel.name for kernel in sound}
    return {case: {name: taken[name] for name in names & set(taken)} for case, taken in timings.items()}


def ranked(kernels: Sequence[Kernel], timings: Timings, plan: CopyPlan) -> list[Kernel]:
    """The fastest first, for runs nearest in size to the plan's mean. Ties keep their order."""
    mean_bytes = plan.table.block_bytes / sum(pages.repeat for pages in plan.table.pages)
    nearest = min(RUN_BYTES, key=lambda size: abs(math.log(size / mean_bytes)))
    taken = timings.get((plan.direction, nearest), {})
    tie = _TIE * min(taken.values(), default=0)
    return sorted(kernels, key=lambda kernel: max(tie, taken.get(kernel.name, math.inf)))


def typical_plans(memory: torch.Tensor, host: HostMemory, run_bytes: int) -> list[CopyPlan]:
    """A gather and a scatter of all of `memory`, as a model's layers. No run continues the one before it."""
    blocks = memory.nbytes // _LAYERS // run_bytes
    starts = range(0, memory.nbytes, blocks * run_bytes)
    table = PageTable(Pages(memory, start, blocks, run_bytes, run_bytes) for start in starts)
    return [CopyPlan(direction, table, range(blocks)[::-1], host) for direction in Direction]


def _seconds(kernel: Kernel, plan: CopyPlan, stream: Stream) -> float:
    return best_seconds(lambda: kernel.launch(plan, stream), stream, _TIMEOUT_S)


def best_seconds(queue: Callable[[], None], stream: Stream, timeout_s: float) -> float:
    """The shortest of two or three runs, on the host's clock, as queueing is part of a copy's cost."""
    times_s: list[float] = []
    # The first run also allocates, so there is always a second.
    while len(times_s) < 2 or (len(times_s) < _REPEATS and times_s[-1] < _ENOUGH_S):
        started = time.perf_counter()
        try:
            queue()
        finally:
            stream.synchronize(timeout_s)
        times_s.append(time.perf_counter() - started)
    return min(times_s)
