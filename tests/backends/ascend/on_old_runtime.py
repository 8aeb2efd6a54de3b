"""CANN 8.2 on driver 25.2: only the older registration, no IPC calls, and UUIDs of zeros."""

import dataclasses

import pytest
import torch

from kvhal.hal import DeviceError, Feature, State
from tests.backends.on_any_device import round_trip
from tests.backends.paged import assert_copies_one_by_one


def test_memory_is_pinned_with_a_caveat(device):
    capability = device.capability(Feature.PINNED_HOST_MEMORY)
    assert capability.works
    assert "driver 25.5 and CANN 8.5" in capability.reason
    host = device.allocate_host(4096)
    assert host.device_address == host.address
    round_trip(device, host)


def test_dma_loops_where_there_is_no_batched_copy(device):
    assert_copies_one_by_one(device, "the driver has no aclrtMemcpyBatchAsync")


def test_an_older_driver_pins_nothing(backend):
    device = backend(0)
    device.info = dataclasses.replace(device.info, versions={"driver": "24.1.rc3"})
    capability = device.capability(Feature.PINNED_HOST_MEMORY)
    assert capability.state is State.ABSENT
    assert "driver 24.1.rc3 cannot register host memory; it comes with driver 25.0" in capability.reason
    round_trip(device, device.allocate_host(4096))


@pytest.mark.parametrize(
    ("feature", "version"), [(Feature.MEMORY_IPC, "2.8.0"), (Feature.EVENT_IPC, "2.10.0")]
)
def test_ipc_is_absent_with_what_brings_it(device, feature, version):
    capability = device.capability(feature)
    assert capability.state is State.ABSENT
    assert f"torch_npu {version}" in capability.reason


def test_devices_with_no_uuid_are_told_apart(backend):
    assert [backend.open(index).info.identity[-12:] for index in (0, 1)] == ["0000:c1:00.0", "0000:c2:00.0"]


def test_a_compute_operator_fails_and_gives_no_garbage(device):
    """Last in its process, as torch_npu may take no more work afterwards."""
    stream = device.create_stream()
    stream.submit(lambda: torch.ones(8, device=device.torch_device))
    with pytest.raises(DeviceError):
        stream.synchronize(30)
