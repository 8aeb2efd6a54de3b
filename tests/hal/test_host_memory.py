import mmap
import os
import resource

import pytest
import torch

from kvhal.hal import OutOfMemoryError

MIB, PAGE = 1 << 20, mmap.PAGESIZE


def test_memory_is_pinned_whole_and_unpinned_once(sim):
    with sim.allocate_host(PAGE + 1) as host:
        assert sim.pinned == {host.address: 2 * PAGE}
        assert (host.pinned, host.size_bytes, host.device_address) == (True, PAGE + 1, host.address)
    host.close()
    assert (sim.pinned, host.closed) == ({}, True)


def test_dropped_memory_is_unpinned(sim):
    sim.allocate_host(PAGE)
    assert sim.pinned == {}


def test_segments_are_halved_until_the_driver_takes_them(sim, caplog):
    sim.faults.largest_pin_bytes = 3 * MIB
    host = sim.allocate_host(7 * MIB)
    assert [part.size_bytes // MIB for part in host.segments] == [2, 2, 2, 1]
    assert sim.host_cuts(host.address + MIB, 5 * MIB) == [MIB, 3 * MIB]
    assert caplog.messages == []


def test_no_copy_crosses_a_segment(sim, monkeypatch):
    host, sizes, copy = sim.allocate_host(3 * PAGE, segment_bytes=PAGE), [], torch.Tensor.copy_
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda to, of, **how: (sizes.append(to.nbytes), copy(to, of, **how))
    )
    (stream := sim.create_stream()).copy(sim.allocate(2 * PAGE), host.tensor[10 : 10 + 2 * PAGE])
    stream.synchronize(60)
    assert sizes == [PAGE - 10, PAGE, 10]


def test_segments_that_a_kernel_sees_apart_have_no_one_address(sim, monkeypatch):
    pin = sim._pin
    monkeypatch.setattr(sim, "_pin", lambda address, size: 2 * pin(address, size))
    assert sim.allocate_host(2 * PAGE, segment_bytes=PAGE).device_address is None


@pytest.mark.parametrize(
    ("limit", "remedy"), [(MIB, "ulimit -l"), (resource.RLIM_INFINITY, "the driver's cap")]
)
def test_a_refusal_leaves_usable_pageable_memory_and_one_warning(sim, caplog, monkeypatch, limit, remedy):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    sim.faults.total_pin_bytes = 3 * MIB
    host = sim.allocate_host(8 * MIB)
    assert (host.pinned, host.device_address, sim.pinned) == (False, None, {})
    [message] = caplog.messages
    for part in (f"only {3 * MIB} of {8 * MIB} bytes", "injected fault", "pageable", remedy):
        assert part in message
    (stream := sim.create_stream()).copy(host.tensor[:2], sim.allocate(2))
    stream.synchronize(60)
    assert bytes(host.view[:3]) == b"\xa5\xa5\0"


def test_a_mapping_cannot_be_closed_under_its_tensor(cpu):
    mapping = mmap.mmap(-1, PAGE)
    tensor = cpu.register_host(mapping).tensor
    with pytest.raises(BufferError):
        mapping.close()
    del tensor
    mapping.close()


@pytest.mark.parametrize("size", [0, -1, 1.5, "1", 1 << 63])
def test_a_bad_size_is_refused(device, size):
    for allocate in (device.allocate, device.allocate_host):
        with pytest.raises(ValueError, match="positive whole number of bytes"):
            allocate(size)


def test_other_bad_requests_are_refused(device):
    with pytest.raises(ValueError, match="read-only"):
        device.register_host(mmap.mmap(-1, PAGE, access=mmap.ACCESS_READ))
    for segment_bytes in (0, PAGE + 1):
        with pytest.raises(ValueError, match=f"multiple of {PAGE}"):
            device.allocate_host(PAGE, segment_bytes=segment_bytes)
    with pytest.raises(OutOfMemoryError, match="cannot map"):
        device.allocate_host(1 << 60)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("name", "inherited"), [("sim", 0), ("cpu", 7)])
def test_a_forked_child_shares_no_pinned_page(request, name, inherited):
    host = request.getfixturevalue(name).allocate_host(1)
    host.view[0] = 7
    if (child := os.fork()) == 0:
        os._exit(host.view[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == inherited
    assert (host.view[0], host.pinned) == (7, not inherited)
