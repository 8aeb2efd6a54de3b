"""The MUSA backend's own parts, and the strictness of the fake."""

import ctypes

import pytest
import torch
import torch_musa

from kvhal.hal import UnavailableError
from kvhal_kernels.dma import DmaKernel
from tests.backends.paged import assert_copies_one_by_one
from tests.fakes import library, switched


def test_it_describes_itself(device):
    assert device.info.identity.endswith("/0000:C2:00.0")
    assert (device.info.versions["torch_musa"], device.info.versions["musa"]) == ("2.7.1", "40300")


@pytest.mark.parametrize("part", ["driver", "runtime"])
@pytest.mark.parametrize(("older", "newer"), [(40300, 50100), (5000, 5010)])
def test_the_batched_copy_needs_both_parts_of_musa_5_1(device, part, older, newer):
    with switched(**{f"{part}_version": older}):
        assert_copies_one_by_one(device, f"the {part} is older than MUSA 5.1")
    with switched(**{f"{part}_version": newer}):
        assert DmaKernel(device).describe() == "musaMemcpyBatchAsync"


def test_a_missing_driver_is_named(backend):
    with switched(driver_version=0), pytest.raises(UnavailableError, match="no MUSA driver answers"):
        backend.count()


def test_a_refusal_to_pin_does_not_fail_the_next_launch(device):
    memory = device.allocate(8)
    assert library().musaHostUnregister(ctypes.c_void_p(4096))
    with pytest.raises(RuntimeError, match="left behind"):
        memory.zero_()
    with switched(total_pin_bytes=0):
        assert not device.allocate_host(4096).pinned
    assert memory.fill_(3).cpu().tolist() == [3] * 8


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.musa.init(),
        lambda: torch.musa.cudart(),
        lambda: torch.musa.get_device_properties(),
        lambda: torch.musa.get_device_properties(0).uuid,
        lambda: torch.musa.Stream().cuda_stream,
        lambda: torch.musa.Stream(flags=1),
        lambda: torch.musa.Event(external=True),
    ],
)
def test_the_fake_rejects_what_the_vendor_does_not_list(call):
    with pytest.raises((AttributeError, TypeError)):
        call()


def test_the_fake_cannot_drift_from_the_list():
    with pytest.raises(TypeError, match="takes"):
        torch_musa.hold_to(["device"], lambda device=None: None, "get_device_properties")
    with pytest.raises(TypeError, match=r"has no \['extra'\]"):
        torch_musa.hold_to({}, type("Stream", (), {"extra": 1}), "Stream")
