"""Times every working kernel beside one contiguous copy of as many bytes between the same memories."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from msgspec import Struct

from kvhal.bench.timing import Spread, time_interleaved
from kvhal.bench.workload import LAYOUTS, TIMEOUT_S, Layout, Workload, require_measurable
from kvhal.hal import (
    Copier,
    CopyPlan,
    Device,
    DeviceError,
    Direction,
    Evidence,
    Stream,
    UnavailableError,
    kernel_names,
    load_kernel,
)


class Result(Struct):
    layout: str
    direction: Direction
    method: str
    size_bytes: int
    gb_per_s: Spread
    ratio: Spread
    """Its speed over that of the contiguous copy in the same round."""


class Report(Struct):
    platform: str
    device: str
    evidence: Evidence
    versions: dict[str, str]
    threads: int
    rounds: int
    kernels: dict[str, str]
    """Each kernel's state, with its variant or the reason."""
    results: list[Result] = []
    refusals: list[str] = []
    failures: list[str] = []
    """A kernel that failed or gave wrong bytes has no result for that copy."""


def measure_kernels(device: Device, *, size_bytes: int, threads: int, rounds: int) -> Report:
    require_measurable(device, size_bytes)
    states = {name: load_kernel(device, name)[1] for name in kernel_names()}
    copiers = {name: Copier(device, name) for name, state in states.items() if state.works}
    report = Report(
        platform=device.platform,
        device=device.info.name,
        evidence=device.evidence,
        versions=dict(device.info.versions),
        threads=threads,
        rounds=rounds,
        kernels={name: ": ".join(filter(None, (s.state.value, s.reason))) for name, s in states.items()},
    )
    with torch_threads(threads), ExitStack() as stack:
        count = threads if device.torch_type == "cpu" else 1
        streams = [stack.enter_context(device.create_stream()) for _ in range(count)]
        for layout in LAYOUTS:
            _measure_layout(layout, size_bytes, copiers, streams, report)
    return report


def _measure_layout(
    layout: Layout, size_bytes: int, copiers: dict[str, Copier], streams: list[Stream], report: Report
) -> None:
    workload = Workload(streams[0].device, layout, size_bytes)
    for direction, plan in workload.plans.items():
        limit_name, limit = contiguous_copy(workload, direction, streams)
        methods = {limit_name: limit}
        for name, copier in copiers.items():
            copy = partial(copy_and_wait, copier, plan, streams[0])
            case = f"{name}, {layout.name} {direction.value}"
            try:
                if workload.copies_correctly(copy, direction, streams[0]):
                    methods[name] = copy
                else:
                    report.failures.append(f"{case}: wrong bytes")
            except UnavailableError as refusal:
                report.refusals.append(f"{case}: {refusal}")
            except DeviceError as error:
                report.failures.append(f"{case}: {error}")
        seconds = time_interleaved(methods, report.rounds)
        for name, times in seconds.items():
            speeds = Spread.of_gb_per_s(plan.size_bytes, times)
            ratios = Spread.of_speedup(seconds[limit_name], times)
            report.results.append(Result(layout.name, direction, name, plan.size_bytes, speeds, ratios))
    workload.host.close()


def copy_and_wait(copier: Copier, plan: CopyPlan, stream: Stream) -> None:
    copier.copy(plan, stream).wait(TIMEOUT_S)


def contiguous_copy(
    workload: Workload, direction: Direction, streams: list[Stream]
) -> tuple[str, Callable[[], None]]:
    """The contiguous copy, shared among the streams, and its name."""
    # Both ends start a page: a few lines apart, memcpy can be four times slower and flatter the kernels.
    start = -workload.pool.data_ptr() % mmap.PAGESIZE
    ends = (workload.host.tensor, workload.pool[start : start + workload.size_bytes])
    target, source = ends if direction is Direction.TO_HOST else reversed(ends)
    parts = list(
        zip(streams, target.tensor_split(len(streams)), source.tensor_split(len(streams)), strict=True)
    )
    on_cpu = streams[0].device.torch_type == "cpu"

    def copy() -> None:
        for stream, into, out_of in parts:
            if on_cpu:  # torch's own copy is slower than the C library's, and would flatter the kernels.
                stream.submit(partial(ctypes.memmove, into.data_ptr(), out_of.data_ptr(), into.nbytes))
            else:
                stream.copy(into, out_of)
        for stream in streams:
            stream.synchronize(TIMEOUT_S)

    return "memcpy" if on_cpu else "pinned copy" if workload.host.pinned else "pageable copy", copy


@contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
