"""A torch_musa with no IPC, on a runtime with no PCI address and no device address of host memory."""

import pytest

from kvhal.hal import Feature, State
from tests.backends.on_any_device import round_trip
from tests.backends.paged import assert_copies_one_by_one


@pytest.mark.parametrize("feature", [Feature.MEMORY_IPC, Feature.EVENT_IPC])
def test_ipc_is_absent_with_the_version_that_has_it(device, feature):
    capability = device.capability(feature)
    assert capability.state is State.ABSENT
    assert "torch_musa 2.7.1" in capability.reason


def test_copies_work(device):
    host = device.allocate_host(4096)
    assert host.pinned
    assert host.device_address is None
    round_trip(device, host)


def test_dma_loops_where_there_is_no_batched_copy(device):
    assert_copies_one_by_one(device, "the driver has no musaMemcpyBatchAsync")


def test_identity_does_not_depend_on_what_is_visible(backend, device, monkeypatch):
    assert device.info.identity != backend.open(0).info.identity
    monkeypatch.setenv(backend.visible_variable, "1")
    assert backend(0).info.identity == device.info.identity
