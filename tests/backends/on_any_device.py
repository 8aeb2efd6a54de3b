"""What every accelerator backend does, shown with the fakes' switches."""

import ctypes
import gc
import mmap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvhal.hal import DeviceError, OutOfMemoryError, WaitTimeoutError, open_device
from kvhal_backends import numa
from tests.fakes import counted, switched

MIB = 1 << 20


def fail():
    raise RuntimeError("on purpose")


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def round_trip(device, host):
    data = bytes(range(256)) * (host.size_bytes // 256)
    host.view[:] = data
    memory, stream = device.allocate(host.size_bytes), device.create_stream()
    stream.copy(memory, host.tensor)
    stream.synchronize(30)
    host.view[:] = bytes(len(data))
    stream.copy(host.tensor, memory)
    stream.synchronize(30)
    assert bytes(host.view) == data


def test_it_is_detected_and_claims_no_hardware(backend, device):
    assert open_device() is backend.open(0)
    assert backend.count() == 2
    assert device.info.identity != backend.open(0).info.identity
    assert not device.info.physical
    assert not device.info.shares_host_memory


def test_memory_is_accounted_and_runs_out_with_the_hals_error(device):
    free = device.free_memory_bytes()
    memory = device.allocate(3 << 30)
    assert free - device.free_memory_bytes() >= memory.nbytes
    with pytest.raises(OutOfMemoryError, match=f"could not allocate {6 << 30} bytes"):
        device.allocate(6 << 30)
    stream = device.create_stream()
    stream.submit(lambda: memory.new_empty(6 << 30))
    with pytest.raises(OutOfMemoryError):
        stream.synchronize(30)


def test_work_is_called_under_its_stream_and_device_from_any_thread(device):
    stream, seen = device.create_stream(), []

    def look():
        seen.append((device.api.current_device(), device.api.current_stream().stream_id))

    in_new_thread(lambda: stream.submit(look))
    look()
    stream.submit(look)
    look()
    assert seen[0] == seen[2] == (1, stream.native.stream_id)
    assert seen[1] == seen[3] != seen[0]


def test_open_streams_are_not_the_same_vendor_stream(device):
    kept = device.create_stream()
    for _ in range(40):
        with device.create_stream() as other:
            assert other.native_handle() != kept.native_handle()


def test_a_new_stream_is_not_the_one_that_another_thread_computes_on(device):
    with device.current(), device.api.stream(compute := device.api.Stream(device.index)):
        device.current_stream()

    def create_more_than_torch_has():
        for _ in range(40):
            with device.create_stream() as stream:
                assert stream.native.stream_id != compute.stream_id

    in_new_thread(create_more_than_torch_has)


def test_work_lives_until_it_ends_even_if_its_stream_is_dropped(device):
    memory, host = device.allocate(4096), device.allocate_host(4096)
    source = host.tensor[:]
    alive = weakref.ref(source)
    with switched(hold=1):
        stream = device.create_stream()
        stream.submit(partial(memory.copy_, source, non_blocking=True))
        native = stream.native
        del source, stream
        gc.collect()
        device.allocate(1)
        assert alive() is not None
    with device.current():
        native.synchronize()
    device.create_stream().synchronize(30)
    assert alive() is None


def test_a_failure_is_not_reported_while_earlier_work_may_run(device):
    stream, waiter = device.create_stream(), device.create_stream()
    memory, host = device.allocate(4096), device.allocate_host(4096)
    with switched(hold=1):
        stream.copy(memory, host.tensor)
        stream.submit(fail)
        waiter.wait(failed := stream.record())
        events = (failed, waiter.record())
        for event in events:
            assert not event.done()
            with pytest.raises(WaitTimeoutError):
                event.wait(0.06)
    for event in events:
        with pytest.raises(DeviceError, match="on purpose"):
            event.wait(30)


def test_the_current_stream_keeps_a_failure_for_its_next_event(device):
    device.current_stream().submit(fail)
    with pytest.raises(DeviceError, match="on purpose"):
        device.current_stream().synchronize(30)


def test_a_wait_with_no_time_out_lets_other_threads_run(device):
    hold = switched(hold=1)
    hold.__enter__()
    event = device.create_stream().record()
    threading.Timer(0.05, hold.__exit__, (None, None, None)).start()
    event.wait()
    assert event.done()


def test_pinned_copies_do_not_block_the_caller(device):
    memory, host, stream = device.allocate(MIB), device.allocate_host(MIB), device.create_stream()
    before = counted("blocking_waits")
    stream.copy(memory, host.tensor)
    stream.synchronize(30)
    assert counted("blocking_waits") == before


def test_any_thread_pins_in_segments_and_unpins(device):
    gc.collect()
    before = counted("pinned_bytes")
    with switched(largest_pin_bytes=MIB):
        host = in_new_thread(lambda: device.allocate_host(3 * MIB))
    assert [segment.size_bytes for segment in host.segments] == [MIB] * 3
    assert host.device_address == host.address
    round_trip(device, host)
    in_new_thread(host.close)
    assert counted("pinned_bytes") == before


def test_a_refusal_leaves_pageable_memory_and_says_why(device, caplog):
    with switched(total_pin_bytes=0):
        host = device.allocate_host(2 * MIB)
    assert not host.pinned
    assert "stays pageable" in caplog.text
    assert "HostRegister" in caplog.text
    round_trip(device, host)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    for bus, node in (("c1", -1), ("c2", 0)):
        (tmp_path / f"0000:{bus}:00.0").mkdir()
        (tmp_path / f"0000:{bus}:00.0" / "numa_node").write_text(f"{node}\n")


def policy_at(address):
    """The mode and node mask from get_mempolicy, or None where Linux or the container does not allow it."""
    mode, mask, of_address = ctypes.c_int(), (ctypes.c_uint64 * 16)(), 2
    number = {"x86_64": 239, "aarch64": 236}[numa.platform.machine()]
    arguments = (number, ctypes.addressof(mode), ctypes.addressof(mask), 1024, address, of_address)
    return None if ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, arguments)) else (mode.value, mask[0])


def test_host_memory_prefers_the_devices_node(backend, sysfs, caplog):
    assert backend(0).info.numa_node is None
    near = backend(1)
    assert near.info.numa_node == 0
    host = near.allocate_host(MIB)
    preferred_node_0 = (1, 0b1)
    assert policy_at(host.address) == (None if "not placed" in caplog.text else preferred_node_0)


def test_a_node_that_cannot_be_had_is_only_a_warning(caplog):
    numa.prefer(mmap.mmap(-1, MIB), 1000)
    assert "not placed on NUMA node 1000" in caplog.text
