"""The musa_aiter adapter, the variable that turns it on, and the strictness of the fake."""

import dataclasses
import sys

import musa_aiter
import pytest
import torch

from kvhal.hal import Copier, DeviceError, State, UnavailableError, load_kernel
from kvhal_kernels.musa_aiter_adapter import VARIABLE
from tests.backends.paged import calls_for, layers
from tests.engine.rig import CHUNK, Layers, Rig, tokens_of
from tests.fakes import switched
from tests.kernels.harness import plan_of
from tests.kernels.model import Part

MLA = layers(3, 4, run_bytes=16 * 1152)
PADDED = dataclasses.replace(layers(1, 4), parts=[Part(0, 8, 64, 32)])


@pytest.fixture
def untried(device, monkeypatch):
    monkeypatch.setattr(device, "loaded_kernels", {})
    return device


def choice(device, case, transfer="auto"):
    return type(Copier(device, transfer).kernel_for(plan_of(case, device))).__name__


def test_with_1_auto_takes_it_for_every_plan_in_its_form(device):
    assert (choice(device, MLA), choice(device, PADDED)) == ("MusaAiterKernel", "DmaKernel")
    with pytest.raises(UnavailableError, match="takes only its MLA form"):
        choice(device, PADDED, "native")


@pytest.mark.parametrize("value", ["0", None])
def test_otherwise_it_is_not_imported_and_native_is_the_batched_copy(untried, monkeypatch, value):
    monkeypatch.delitem(sys.modules, "musa_aiter")
    monkeypatch.setenv(VARIABLE, value) if value else monkeypatch.delenv(VARIABLE)
    assert (choice(untried, MLA), choice(untried, MLA, "native")) == ("DmaKernel", "NativeDmaKernel")
    assert f"musa_aiter is used only with {VARIABLE}=1" in load_kernel(untried, "native")[1].reason
    assert "musa_aiter" not in sys.modules


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: patch.setenv(VARIABLE, "yes"), "is 'yes'; set it to 0 or 1"),
        (lambda patch: patch.setitem(sys.modules, "musa_aiter", None), "musa_aiter does not load"),
        (lambda patch: patch.delattr(musa_aiter, "lmcache_mla_buffer_to_paged"), "has no lmcache_mla_buffer"),
        (lambda patch: patch.setenv("FAKE_aiter_abi_version", "2"), "has ABI version 2"),
        (lambda patch: patch.setenv("FAKE_aiter_compiled", "0"), "lacks its compiled library"),
        (
            lambda patch: patch.setattr(musa_aiter, "lmcache_mla_paged_to_buffer", lambda *_: True),
            "wrong bytes",
        ),
    ],
)
def test_asked_for_and_unusable_it_is_broken_and_auto_warns(untried, monkeypatch, caplog, spoil, reason):
    spoil(monkeypatch)
    assert choice(untried, MLA) == "DmaKernel"
    assert load_kernel(untried, "native")[1].state is State.BROKEN
    assert reason in caplog.text


def test_a_declined_copy_is_an_error(device):
    copier = Copier(device, "native")
    with switched(aiter_declines=1), pytest.raises(DeviceError, match="musa_aiter declined"):
        copier.copy(plan_of(MLA, device), device.create_stream()).wait(30)


@pytest.mark.parametrize("to_host", [True, False])
def test_it_is_called_once_for_each_slot(device, to_host):
    copier = Copier(device, "native")
    assert calls_for(copier, layers(1, 1, to_host=to_host)) == (1, 2)
    assert calls_for(copier, layers(40, 24, slots=4, to_host=to_host)) == (4, 2)


def test_the_engine_round_trips_on_it(device, tmp_path):
    prompt = tokens_of(1, 6)
    for tier in ("memory", "disk"):
        with Rig(device, Layers(order=(0, 1, 2, 3)), disk_path=tmp_path) as rig:
            if tier == "memory":
                assert rig.store(prompt).kernel == "native"
            restored = rig.restore(prompt)
        assert (restored.kernel, restored.tokens_by_tier) == ("native", {tier: 6 * CHUNK})


def test_the_fake_rejects_what_the_vendor_does_not_list_or_take(device):
    layer = device.allocate(64).view(torch.float16).view(2, 1, 16)
    buffer, slots = torch.empty_like(layer)[None].transpose(1, 2), torch.tensor([0, 1]).to(layer.device)
    gather = musa_aiter.lmcache_mla_paged_to_buffer
    assert gather([layer], buffer, slots, 1, 16)
    assert len([name for name in dir(musa_aiter) if not name.startswith("__")]) == 4
    with pytest.raises(TypeError, match="stream"):
        gather([layer], buffer, slots, 1, 16, stream=0)
    for wrong in ((buffer[0], slots), (buffer, slots.cpu()), (buffer.view(torch.int16), slots)):
        with pytest.raises(ValueError, match="musa_aiter requires"):
            gather([layer], *wrong, 1, 16)
    torch.musa.synchronize()
