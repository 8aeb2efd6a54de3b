"""The staged path of the torch kernel, on the simulated device."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvhal.hal import Copier, DeviceError, open_device
from kvhal_backends.sim import SimDevice, SimStream
from kvhal_kernels import staging
from kvhal_kernels.batches import batches_of
from kvhal_kernels.reference import TorchKernel
from tests.engine.rig import round_trip
from tests.kernels.harness import check, plan_of
from tests.kernels.model import cases, large_case


@given(case=cases(), most_bytes=st.sampled_from([1, 300, 4000, 70_000]))
def test_random_copies_through_small_buffers(case, most_bytes):
    device = SimDevice()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "STAGING_BYTES", most_bytes)
        check(case, device, TorchKernel(device).launch)


@given(case=cases(), most_bytes=st.integers(1, 100_000), cuts=st.sets(st.integers(1, 100_000)))
def test_batches_are_bounded_and_their_spans_keep_off_the_cuts(case, most_bytes, cuts):
    plan = plan_of(case, open_device("cpu"))
    batches = list(batches_of(plan, most_bytes))
    bound = max(most_bytes, *(pages.block_bytes for pages in plan.table.pages))
    assert all(batch.size_bytes <= bound for batch in batches)
    spans = [span for batch in batches for span in batch.spans(sorted(cuts))]
    assert sum(span.size_bytes for span in spans) == plan.size_bytes
    assert not [span for span in spans for cut in cuts if span.host < cut < span.host + span.size_bytes]


def right_bytes(seed, to_host):
    device = SimDevice(seed=seed)
    try:
        check(large_case(to_host, run_bytes=2000), device, TorchKernel(device).launch)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("missing", [None, "the second stream's wait", "the first stream's wait"])
def test_each_of_the_two_waits_is_needed(monkeypatch, missing, to_host):
    real, names = SimStream._wait, itertools.cycle(["the second stream's wait", "the first stream's wait"])
    monkeypatch.setattr(SimStream, "_wait", lambda *both: next(names) == missing or real(*both))
    assert all(right_bytes(seed, to_host) for seed in range(8)) is (missing is None)


def test_the_engines_round_trip_needs_the_second_stream(monkeypatch, tmp_path):
    def forget_the_second_stream(stream, event):
        if event.mark is None or event.mark.stream not in kernel._second_streams.values():
            real(stream, event)

    device, real = SimDevice(), SimStream._wait
    kernel = Copier(device).kernel_for(plan_of(large_case(True, 8), device))
    monkeypatch.setattr(SimStream, "_wait", forget_the_second_stream)
    with pytest.raises(AssertionError, match="the bytes are wrong"):
        round_trip(device, tmp_path)


@pytest.mark.parametrize("failing", range(3))
def test_a_failure_on_either_stream_is_reported_once_both_are_idle(monkeypatch, failing):
    device = SimDevice()
    copier, plan = Copier(device), plan_of(large_case(False, run_bytes=2000), device)
    kernel, numbers, stream = copier.kernel_for(plan), itertools.count(), device.create_stream()
    real = kernel._packer
    monkeypatch.setattr(
        kernel, "_packer", lambda batch: (lambda _: 1 / 0) if next(numbers) == failing else real(batch)
    )
    with pytest.raises(DeviceError, match="division by zero"):
        copier.copy(plan, stream).wait(60)
    assert (len(stream.steps), len(kernel._second_streams[stream].steps)) == (0, 0)
    copier.copy(plan, stream).wait(60)


def test_work_that_failed_before_a_copy_still_fails_it():
    device = SimDevice()
    copier, plan = Copier(device), plan_of(large_case(True, run_bytes=2000), device)
    (stream := device.create_stream()).submit(lambda: 1 / 0)
    with pytest.raises(DeviceError, match="division by zero"):
        copier.copy(plan, stream).wait(60)
