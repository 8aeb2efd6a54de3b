"""What the kernels do on every accelerator: the engine's round trip, and how many calls a plan takes."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings

from kvhal.hal import Copier, DeviceError, load_kernel
from kvhal_kernels import uploads
from kvhal_kernels.dma import DmaKernel
from kvhal_kernels.reference import TorchKernel
from tests.backends.on_any_device import in_new_thread
from tests.backends.paged import assert_copies_one_by_one, calls_for, layers
from tests.engine.rig import round_trip
from tests.fakes import counted, switched
from tests.kernels.harness import check, plan_of
from tests.kernels.model import SKIP, cases

BATCH = {
    "cuda": ("cuMemcpyBatchAsync", math.inf, 801),
    "musa": ("musaMemcpyBatchAsync", 1024, 801),
    "ascend": ("aclrtMemcpyBatchAsync", 4096, 207000),
}


def test_the_engine_round_trips_on_each_kernel(device, tmp_path):
    on_aiter = device.platform == "musa"  # It takes the larger of the model's two groups, and no other.
    assert round_trip(device, tmp_path / "auto") == {"native" if on_aiter else "dma"}
    for name in ("torch", "dma") if on_aiter else ("torch", "dma", "native"):
        assert round_trip(device, tmp_path / name, transfer=name) == {name}


@pytest.mark.parametrize("name", ["torch", "dma", "native"])
@settings(max_examples=15)
@given(case=cases())
def test_random_copies(device, name, case):
    kernel, _ = load_kernel(device, name)
    if kernel.refusal(plan_of(case, device)) is None:
        check(case, device, kernel.launch)


@pytest.mark.parametrize("to_host", [True, False])
def test_torch_launches_for_each_layer_and_copies_for_each_slot(device, to_host):
    copier, upload = Copier(device, "torch"), 1
    for blocks in (1, 96):
        assert calls_for(copier, layers(5, blocks, to_host=to_host)) == (5, upload + 1)
    assert calls_for(copier, layers(20, 96, slots=4, to_host=to_host)) == (2 * 20, upload + 4)


@pytest.mark.parametrize("to_host", [True, False])
def test_dma_is_one_call_up_to_the_vendors_limit(device, to_host):
    copier, (_, limit, _) = Copier(device, "dma"), BATCH[device.platform]
    for count, blocks in ((1, 1), (32, 32), (64, 64), (41, 100)):
        calls = max(1, math.ceil(count * blocks / limit))
        assert calls_for(copier, layers(count, blocks, to_host=to_host)) == (0, calls)


@pytest.mark.parametrize(
    ("ids", "entries"),
    [([0, 1, 2, 3], 1), ([0, 1, 3, 4], 2), ([3, 2, 1, 0], 4), ([0, 1, SKIP, 2], 2), ([SKIP] * 4, 0)],
)
def test_dma_merges_the_runs_that_follow_each_other_on_both_sides(device, ids, entries):
    copier, before = Copier(device, "dma"), counted("copy_entries")
    check(dataclasses.replace(layers(3, 4), block_ids=ids), device, copier.copy)
    assert counted("copy_entries") - before == 3 * entries + 2


def test_dma_merges_nothing_across_two_pages(device):
    """They follow each other here, but might be two allocations."""
    copier, before = Copier(device, "dma"), counted("copy_entries")
    check(dataclasses.replace(layers(3, 1), block_ids=[0, 1], host_bytes=384), device, copier.copy)
    assert counted("copy_entries") - before == 3 + 2


def test_dma_loops_where_the_first_batch_is_refused_and_does_not_ask_again(device):
    name, _, unsupported = BATCH[device.platform]
    before = counted(name)
    with switched(**{f"fail_{name}": unsupported}):
        assert_copies_one_by_one(device, f"{name} returned {unsupported}")
    assert counted(name) == before + 1
    check(layers(2, 2), device, Copier(device, "torch").copy)  # The refusal left no error behind.


def test_a_batch_that_fails_later_is_an_error_and_batching_goes_on(device):
    copier, name = Copier(device, "dma"), BATCH[device.platform][0]
    with switched(**{f"fail_{name}": 2}), pytest.raises(DeviceError, match=f"{name} returned 2"):
        copier.copy(plan_of(layers(2, 2), device), device.create_stream()).wait(30)
    assert calls_for(copier, layers(2, 2)) == (0, 1)


def test_a_failure_of_both_calls_is_an_error_and_not_taken_for_a_lack_of_batching(device):
    kernel, name = DmaKernel(device), BATCH[device.platform][0]
    plain, stream = name.replace("Batch", ""), device.create_stream()
    with switched(**{f"fail_{name}": 2, f"fail_{plain}": 2}):
        kernel.launch(plan_of(layers(2, 2), device), stream)
    with pytest.raises(DeviceError, match=f"{plain} returned 2"):
        stream.synchronize(30)
    assert kernel.describe() == name


@pytest.mark.parametrize("name", ["torch", "dma"])
def test_a_copy_may_be_queued_on_the_compute_stream(device, name):
    def on_the_compute_stream(plan, stream):
        (compute := device.current_stream()).wait(stream.record())
        stream.wait(Copier(device, name).copy(plan, compute))

    check(layers(2, 2), device, on_the_compute_stream)


def test_a_kernel_first_used_in_inference_mode_works_in_another_thread(device):
    with torch.inference_mode():
        check(layers(2, 2), device, (kernel := TorchKernel(device)).launch)
    in_new_thread(lambda: check(layers(2, 2), device, kernel.launch))


def test_indices_stay_until_they_are_read_and_their_memory_is_used_again(device, monkeypatch):
    monkeypatch.setattr(uploads, "_LEAST_CHUNK_BYTES", 4096)
    uploader, stream, landed = uploads.Uploads(device), device.create_stream(), device.allocate_host(8 * 2048)
    allocated, allocate = [], device.allocate_host
    monkeypatch.setattr(device, "allocate_host", lambda size: allocated.append(size) or allocate(size))
    rows = landed.tensor.view(torch.int64).view(8, 256)
    for turn in range(3):
        with switched(hold=1):
            for number, row in enumerate(rows):
                upload = uploader.prepare(torch.full((256,), 8 * turn + number))
                stream.submit(lambda row=row, upload=upload: row.copy_(upload(), non_blocking=True))
        stream.synchronize(30)
        assert rows[:, -1].tolist() == list(range(8 * turn, 8 * turn + 8))
    assert len(allocated) <= 5
