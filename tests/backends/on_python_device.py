"""For the fakes whose torch device is written in Python: its operators, and the faults that it can inject."""

import pytest
import torch

from kvhal.hal import DeviceError, Feature, Pages, State, UnavailableError
from tests.fakes import switched


def test_a_staged_gather_and_scatter_run_late_and_in_order(device):
    host, stream = device.allocate_host(640), device.create_stream()
    host.tensor[:] = torch.arange(640) % 251
    image, landed = host.tensor.clone(), device.allocate_host(640)
    cache = device.allocate(640).view(torch.int16).view(10, 32)
    (pages,) = Pages.of(cache)
    ids, places = (torch.tensor(some).to(device.torch_device) for some in ([7, 2], [0, 9]))

    def work():
        pages.memory.copy_(host.tensor, non_blocking=True)
        blocks = pages.memory.as_strided((10, 48), (64, 1), 8).view(torch.int64)
        staging = torch.index_select(blocks, 0, ids, out=torch.empty_like(blocks[:2]))
        blocks.index_copy_(0, places, staging.index_select(0, torch.zeros_like(ids)))
        landed.tensor.copy_(pages.memory, non_blocking=True)

    with switched(hold=1):
        stream.submit(work)
        assert not landed.tensor.any()
    stream.synchronize(30)
    image.view(10, 64)[[0, 9], 8:56] = image.view(10, 64)[7, 8:56].clone()
    assert torch.equal(landed.tensor, image)


def test_the_fake_refuses_what_hardware_would(device):
    memory, host = device.allocate(8192), device.allocate_host(8192, segment_bytes=4096)
    with pytest.raises(RuntimeError, match="same device"):
        memory.index_select(0, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="invalid argument"):
        memory.copy_(host.tensor)


def test_a_lost_device_is_the_hals_error(device):
    event = device.create_stream().record()
    with switched(fail_event_query=700, fail_mem_get_info=700):
        for call in (event.done, event.wait, device.free_memory_bytes):
            with pytest.raises(DeviceError, match="error 700"):
                call()


def test_a_refused_record_fails_only_once_the_stream_is_idle(device):
    stream, memory, host = device.create_stream(), device.allocate(64), device.allocate_host(64)
    with switched(hold=1):
        stream.copy(memory, host.tensor)
        with switched(fail_event_record=2):
            event = stream.record()
        assert not event.done()
    with pytest.raises(DeviceError, match="error 2 in event_record"):
        event.wait(30)


def test_unified_memory_is_the_hosts(backend):
    with switched(integrated=1, memory_bytes=1 << 50):
        unified = backend(0)
        assert unified.info.shares_host_memory
        assert 0 < unified.free_memory_bytes() < 1 << 45


def test_event_ipc_that_the_driver_refuses_is_absent(backend):
    with switched(fail_event_ipc_handle=801):
        capability = backend(0).capability(Feature.EVENT_IPC)
    assert capability.state is State.ABSENT
    assert "801" in capability.reason


def test_hidden_and_missing_devices_are_told_apart(backend, monkeypatch):
    with switched(cards=0), pytest.raises(UnavailableError, match="the driver reports no device"):
        backend.count()
    monkeypatch.setenv(backend.visible_variable, "")
    with pytest.raises(UnavailableError, match=f"{backend.visible_variable}='' leaves no device visible"):
        backend.count()
