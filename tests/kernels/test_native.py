"""How the native kernel runs: its instruction set, calls, threads and the GIL."""

import ctypes
import gc
import os
import platform
import sys
import threading
import weakref
from pathlib import Path

import pytest

from kvhal.hal import open_device
from kvhal.hal.selftest import self_test
from kvhal_kernels import c_plan
from kvhal_kernels.native import NativeKernel
from tests.kernels.harness import check, plan_of
from tests.kernels.model import Case, Part, large_case


@pytest.fixture
def kernel():
    return NativeKernel(open_device("cpu"))


@pytest.fixture
def calls(kernel, monkeypatch):
    """For each call into C: the path, the threads allowed, and the threads that ran."""
    made, real = [], kernel.copy_now

    def copy(plan, path, threads):
        made.append((kernel.paths[path], threads, real(plan, path, threads)))
        return made[-1][-1]

    monkeypatch.setattr(kernel, "copy_now", copy)
    return made


def test_it_offers_the_instruction_sets_of_this_processor(kernel):
    flags = Path("/proc/cpuinfo").read_text().split() if platform.machine() == "x86_64" else []
    assert kernel.paths == ["portable", *(name for name in ("sse2", "avx2", "avx512f") if name in flags)]
    assert kernel.describe() == kernel.paths[-1]


def test_a_small_copy_uses_ordinary_stores_and_one_thread(kernel, calls, torch_threads):
    torch_threads(2)
    check(large_case(True, run_bytes=300), kernel.device, kernel.launch)
    assert calls == [("portable", 1, 1)]


@pytest.mark.parametrize(("allowed", "asked"), [(1, 1), (2, 2), (16, 2)])
def test_a_large_copy_is_one_call_on_the_threads_that_pay(kernel, calls, torch_threads, allowed, asked):
    torch_threads(allowed)
    check(large_case(True), kernel.device, kernel.launch)
    assert calls == [(kernel.paths[-1], asked, min(asked, len(os.sched_getaffinity(0))))]


def test_a_stream_of_high_priority_takes_more_threads_than_torch(kernel, calls, torch_threads):
    torch_threads(1)
    check(large_case(False), kernel.device, kernel.launch, high_priority=True)
    assert calls == [(kernel.paths[-1], 2, min(2, len(os.sched_getaffinity(0))))]


def test_threads_keep_to_the_affinity(kernel, calls, torch_threads):
    def launch(plan, stream):
        stream.submit(lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
        kernel.launch(plan, stream)

    torch_threads(2)
    check(large_case(False), kernel.device, launch)
    assert calls == [(kernel.paths[-1], 2, 1)]


def test_a_thread_that_cannot_start_leaves_its_share_to_the_caller(kernel, calls, torch_threads):
    libc, usual, impossible = ctypes.CDLL(None), (ctypes.c_long * 16)(), (ctypes.c_long * 16)()
    assert libc.pthread_getattr_default_np(usual) == libc.pthread_attr_init(impossible) == 0
    assert libc.pthread_attr_setstacksize(impossible, ctypes.c_size_t(1 << 60)) == 0

    def launch(plan, stream):
        stream.synchronize(60)
        assert libc.pthread_setattr_default_np(impossible) == 0
        try:
            kernel.launch(plan, stream)
            stream.synchronize(60)
        finally:
            libc.pthread_setattr_default_np(usual)

    torch_threads(2)
    check(large_case(True), kernel.device, launch)
    assert calls == [(kernel.paths[-1], 2, 1)]


def test_the_gil_is_released_during_a_copy(kernel):
    plan, ready, copying, seen = plan_of(large_case(True), kernel.device), threading.Event(), [], []
    watcher = threading.Thread(target=lambda: (ready.wait(), seen.append(bool(copying))))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here on, the watcher runs only if this thread lets go of the GIL.
    try:
        watcher.start()
        copying.append(True)
        ready.set()
        for _ in range(2000):
            if not seen:
                kernel.copy_now(plan, 0, 1)
        copying.clear()
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert seen == [True]


def test_python_work_does_not_grow_with_layers_or_blocks(kernel):
    def lines_run(layers, blocks):
        parts = [Part(layer * blocks * 8, blocks, 8, 8) for layer in range(layers)]
        size = layers * blocks * 8
        plan = plan_of(Case(True, parts, list(range(blocks)), [0], size, size), kernel.device)
        stream, events, tracer = kernel.device.current_stream(), [], sys.gettrace()
        kernel.launch(plan, stream)

        def trace(frame, event, argument):
            if frame.f_globals["__name__"].startswith("kvhal_kernels"):
                events.append(event)
            return trace

        sys.settrace(trace)
        kernel.launch(plan, stream)
        sys.settrace(tracer)
        return events.count("line")

    assert lines_run(60, 50) == lines_run(2, 2) > 0


def test_it_does_not_keep_a_table_alive(kernel):
    plan = plan_of(large_case(True, run_bytes=8), kernel.device)
    kernel.launch(plan, kernel.device.current_stream())
    table = weakref.ref(plan.table)
    assert [build for build, _ in table()._cache] == [c_plan._c_pages]
    del plan
    gc.collect()
    assert table() is None


def test_queued_work_keeps_its_plan_alive():
    kernel = NativeKernel(open_device("sim"))
    plan, stream = plan_of(large_case(True, run_bytes=8), kernel.device), kernel.device.create_stream()
    kernel.launch(plan, stream)
    queued = weakref.ref(plan)
    del plan
    gc.collect()
    assert queued() is not None
    stream.synchronize(60)


def test_the_self_test_reaches_the_widest_path(kernel, calls):
    self_test(kernel)
    assert {path for path, *_ in calls} == {"portable", kernel.paths[-1]}
