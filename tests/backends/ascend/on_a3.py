import pytest

from kvhal.hal import DeviceError
from kvhal_backends import numa
from tests.engine.rig import round_trip
from tests.fakes import counted, switched


def test_it_is_an_a3_with_no_near_node(backend, monkeypatch):
    monkeypatch.setattr(numa, "node_of", lambda address: 0)
    info = backend(0).info
    assert (info.name, info.numa_node) == ("Ascend910_9382 (A3)", None)


def test_memory_is_shared_as_expandable_segments(device):
    before = counted("aclrtMemExportToShareableHandle")
    device.export_memory(device.allocate(64 << 20))
    assert counted("aclrtMemExportToShareableHandle") > before


def test_the_engine_round_trips(device, tmp_path):
    assert round_trip(device, tmp_path) == {"dma"}


def test_a_fault_in_the_plug_ins_queue_thread_ends_a_wait(device):
    """Last in its process, as torch_npu takes no more work afterwards."""
    memory, host, stream = device.allocate(64), device.allocate_host(64), device.create_stream()
    with switched(queue_lag_ms=100, fail_aclrtMemcpyAsync=507899):
        stream.copy(memory, host.tensor)
        with pytest.raises(DeviceError):
            stream.synchronize(30)
    stream.copy(memory, host.tensor)
    event = stream.record()
    for call in (lambda: event.wait(30), event.done):
        with pytest.raises(DeviceError, match="dropped after an earlier fault"):
            call()
