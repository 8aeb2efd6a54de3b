"""The Ascend backend's own parts, and the limits that the fake runtime enforces."""

import ctypes
import functools
import platform
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch_npu

from kvhal import Cache, Group
from kvhal.hal import (
    Capability,
    Copier,
    CopyPlan,
    DeviceError,
    Direction,
    Feature,
    State,
    UnavailableError,
    load_kernel,
)
from kvhal_backends import ascend
from kvhal_backends.library import Library
from tests.backends.paged import layers
from tests.engine.rig import round_trip
from tests.fakes import counted, library, switched
from tests.kernels.harness import plan_of

HOST, DEVICE = 0, 1
TO_HOST, ON_DEVICE = 2, 3
INVALID, UNSUPPORTED = 107000, 207000


def copy_async(target, source, size, kind, handle):
    size = c_size_t(size)
    return library().aclrtMemcpyAsync(c_void_p(target), size, c_void_p(source), size, kind, c_void_p(handle))


def test_it_describes_itself(device):
    assert device.info.name == "Ascend910B3 (A2)"
    assert device.info.identity == "11111111-1111-1111-1111-111111111111"
    assert (device.info.versions["cann"], device.info.versions["driver"]) == ("9.0.0", "26.0.0")
    assert device.capability(Feature.PINNED_HOST_MEMORY).works


@pytest.mark.parametrize("soc", ["Ascend910B", "Ascend910A", "Ascend310P3", "Ascend950PR_9599"])
def test_other_socs_are_refused_by_name(backend, soc):
    with switched(soc=soc), pytest.raises(UnavailableError, match=f"'{soc}' is not supported"):
        backend.count()


@pytest.mark.parametrize(
    "soc", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391", "Ascend910_9362"]
)
def test_every_a2_and_a3_is_taken(backend, soc):
    with switched(soc=soc):
        assert backend.count() == 2


def test_a_missing_driver_is_named(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(ascend, "Library", lambda name: Library(str(tmp_path / name)))
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    with pytest.raises(UnavailableError, match=r"there is no Ascend driver .*libascend_hal"):
        backend.count()


def test_a_tiled_tensor_is_refused_by_name(device):
    def tensor(form, shape=(4, 2, 32, 32)):
        return torch_npu.empty_with_format(
            shape, dtype=torch.float16, device=device.torch_device, acl_format=form
        )

    assert all(device.owns(tensor(2, (2,) * axes)) for axes in range(1, 7))
    torch.npu.config.allow_internal_format = True
    try:
        tiled = tensor(29)
    finally:
        torch.npu.config.allow_internal_format = False
    group, host, stream = Group([tiled], 32), device.allocate_host(tiled.nbytes), device.create_stream()
    with Cache(device, memory_size="1MiB") as cache:
        for use in (
            lambda: cache.attach([group], model="model"),
            lambda: Copier(device).copy(CopyPlan(Direction.TO_HOST, group.table, [0], host), stream),
            lambda: stream.copy(host.tensor, tiled),
            lambda: device.export_memory(tiled),
        ):
            with pytest.raises(UnavailableError, match="in the format FRACTAL_NZ"):
                use()


def read_directly_after_a_torch_copy(device, stream):
    memory, source, target = device.allocate(8), device.allocate_host(8), device.allocate_host(8)
    stream.copy(memory, source.tensor)
    stream.submit(stream.native_handle)
    stream.synchronize(30)
    source.view[:] = b"new data"

    def work():
        memory.copy_(source.tensor, non_blocking=True)
        assert copy_async(target.address, memory.data_ptr(), 8, TO_HOST, stream.native_handle()) == 0

    with switched(queue_lag_ms=300):
        stream.submit(work)
        stream.synchronize(30)
    return bytes(target.view)


def test_a_direct_call_comes_after_earlier_torch_operations(device):
    assert read_directly_after_a_torch_copy(device, device.create_stream()) == b"new data"


def test_caching_the_raw_stream_is_caught(device):
    stream = device.create_stream()
    stream.native_handle = functools.cache(stream.native_handle)
    assert read_directly_after_a_torch_copy(device, stream) == bytes(8)


def gather_after_a_torch_copy(device, stream):
    copier, plan = Copier(device, "dma"), plan_of(layers(1, 1, run_bytes=8), device)
    memory = plan.table.pages[0].memory
    source = device.allocate_host(memory.nbytes)
    for byte, lag_ms in ((1, 0), (2, 300)):
        source.tensor.fill_(byte)
        with switched(queue_lag_ms=lag_ms):
            stream.copy(memory, source.tensor)
            if not lag_ms:
                stream.synchronize(30)
            copier.copy(plan, stream).wait(30)
    return plan.host.view[0]


def test_the_dma_kernel_comes_after_earlier_torch_operations(device):
    assert gather_after_a_torch_copy(device, device.create_stream()) == 2


def test_a_dma_kernel_that_cached_the_raw_stream_would_be_caught(device):
    stream = device.create_stream()
    stream.native_handle = functools.cache(stream.native_handle)
    assert gather_after_a_torch_copy(device, stream) == 1


def test_with_no_compute_operators_the_engine_runs_on_dma(device, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "loaded_kernels", {})
    with switched(fail_aclnnIndexSelectGetWorkspaceSize=INVALID):
        assert round_trip(device, tmp_path) == {"dma"}
    assert load_kernel(device, "torch")[1].state is State.BROKEN


def test_a_shared_event_reaches_the_driver_before_its_record_returns(device):
    stream, event = device.create_stream(), device.create_event(shareable=True)
    memory, host = device.allocate(8), device.allocate_host(8)
    stream.native_handle()
    before = counted("aclrtRecordEvent")
    with switched(queue_lag_ms=100):
        stream.copy(memory, host.tensor)
        stream.record(event)
        assert counted("aclrtRecordEvent") >= before + 3  # The copy's, the event's own, and the shared one.
    event.wait(30)


def test_a_refusal_to_pin_leaves_no_error_behind(device):
    with switched(total_pin_bytes=0):
        assert not device.allocate_host(4096).pinned
    assert library().aclrtPeekAtLastError(0) == 0


def test_a_driver_without_the_newer_registration_gets_the_older(device):
    before = counted("aclrtHostRegister")
    with switched(fail_aclrtHostRegisterV2=UNSUPPORTED):
        host = device.allocate_host(4096)
    assert host.device_address == host.address
    assert counted("aclrtHostRegister") == before + 1


@pytest.fixture
def on_linux(backend, monkeypatch):
    def open_device(release):
        monkeypatch.setattr(platform, "release", lambda: release)
        return backend(1)

    return open_device


def locked_kib():
    return int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0])


@pytest.mark.parametrize("release", ["4.19.90-52.22.v2207.ky10.aarch64", "5.10.0-60.18.0.50.oe2203.aarch64"])
def test_on_an_old_linux_memory_is_locked_while_it_is_registered(on_linux, release):
    device, before = on_linux(release), locked_kib()
    assert "ulimit -l" in device.capability(Feature.PINNED_HOST_MEMORY).reason
    with switched(swapping_linux=1), device.allocate_host(16384, segment_bytes=8192) as host:
        assert (host.pinned, locked_kib()) == (True, before + 16)
    assert locked_kib() == before
    with switched(mappings_full=1):
        assert (device.allocate_host(4096).pinned, locked_kib()) == (False, before)


def test_memory_that_cannot_be_locked_there_is_not_registered(on_linux, monkeypatch, caplog):
    monkeypatch.setattr(ascend, "_libc", lambda: SimpleNamespace(mlock=lambda *_: -1))
    before = counted("aclrtHostRegisterV2")
    assert not on_linux("5.10.0").allocate_host(4096).pinned
    assert counted("aclrtHostRegisterV2") == before
    assert "mlock failed" in caplog.text


def test_on_a_newer_linux_nothing_is_locked(on_linux):
    device = on_linux("5.15.0-91-generic")
    assert device.capability(Feature.PINNED_HOST_MEMORY) == Capability(State.WORKS)
    with switched(swapping_linux=1):
        assert not device.allocate_host(4096).pinned


def test_memory_that_the_driver_will_not_map_is_still_pinned(on_linux):
    with switched(mappings_full=1):
        host = on_linux("6.6.0").allocate_host(4096)
    assert (host.pinned, host.device_address) == (True, None)


def test_a_fault_on_the_device_is_the_hals_error(device):
    event = device.create_stream().record()
    with switched(fail_aclrtQueryEventStatus=507035), pytest.raises(DeviceError, match="507035"):
        event.wait(30)


def test_the_fake_holds_copies_to_the_vendors_limits(device):
    stream, memory = device.create_stream(), device.allocate(8192)
    host, at = device.allocate_host(8192, segment_bytes=4096), memory.data_ptr()
    host.view[:] = data = bytes(range(256)) * 32
    stream.copy(memory, host.tensor)

    def batch(offsets, size=1, places=(0, HOST, 1, DEVICE)):
        def array(values):
            return (c_uint64 * len(offsets))(*values)

        sizes, first, failed = array([size] * len(offsets)), c_size_t(0), c_size_t()
        lists = (
            array(host.address + one for one in offsets),
            sizes,
            array(at + 1 + one for one in offsets),
            sizes,
        )
        attributes = ((c_uint32 * 8)(*places), ctypes.byref(first), c_size_t(1))
        handle = c_void_p(stream.native_handle())
        return library().aclrtMemcpyBatchAsync(
            *lists, c_size_t(len(offsets)), *attributes, ctypes.byref(failed), handle
        )

    with device.current():
        assert batch([4095], size=2) == INVALID
        assert batch([0], places=(HOST, 0, DEVICE, 0)) == INVALID
        assert copy_async(at + 1024, at + 32, 64, ON_DEVICE, stream.native_handle()) == INVALID
        tasks = counted("copy_tasks")
        assert batch(range(4096)) == 0
        assert counted("copy_tasks") == tasks + 4096
        library().aclrtGetLastError(0)
    stream.synchronize(30)
    assert bytes(host.view) == data[1:4097] + data[4096:]
