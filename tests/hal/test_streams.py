"""What the HAL checks above every backend."""

import sys

import pytest
import torch

from kvhal.hal import DeviceError, UnavailableError


@pytest.mark.parametrize(
    ("target", "source", "message"),
    [
        (torch.zeros(4), torch.zeros(5), "16 bytes and the source 20"),
        (torch.zeros(8)[::2], torch.zeros(4), "the target has strides"),
        (torch.zeros(4), torch.zeros(4, device="meta"), "the source is on meta"),
    ],
)
def test_a_bad_copy_is_refused_at_once(device, target, source, message):
    with pytest.raises(ValueError, match=message):
        device.create_stream().copy(target, source)


@pytest.mark.parametrize(
    "source", [torch.tensor(3.0), torch.full((9,), 3.0)[::9], torch.full((1, 1), 3.0, requires_grad=True)]
)
def test_any_contiguous_tensor_can_be_copied(device, source):
    with torch.inference_mode():
        target = torch.zeros(1)
    (stream := device.create_stream()).copy(target, source)
    stream.synchronize(60)
    assert target.item() == 3


def test_memory_is_on_the_device_whatever_torchs_default(device):
    with torch.device("meta"):
        assert device.allocate(8).device.type == device.allocate_host(8).tensor.device.type == "cpu"


def test_a_failure_on_the_current_stream_is_not_lost_between_calls(device):
    device.current_stream().submit(lambda: 1 / 0)
    device.current_stream().close()
    with pytest.raises(DeviceError, match="division by zero") as caught:
        device.current_stream().synchronize(60)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_work_that_exits_fails_like_any_other(device):
    (stream := device.create_stream()).submit(sys.exit)
    with pytest.raises(DeviceError, match="SystemExit"):
        stream.synchronize(60)
    stream.synchronize(float("inf"))


@pytest.mark.parametrize("timeout_s", [-1, float("nan")])
def test_a_bad_time_out_is_refused(device, timeout_s):
    with pytest.raises(ValueError, match="timeout_s is"):
        device.create_event().wait(timeout_s)


def test_events_belong_to_one_device(cpu, sim):
    for use in (sim.create_stream().wait, sim.create_stream().record):
        with pytest.raises(ValueError, match="the event is on cpu:0 and the stream on sim:0"):
            use(cpu.create_event())
    with pytest.raises(ValueError, match="time one device"):
        sim.create_event(timing=True).seconds_since(cpu.create_event(timing=True))


def test_only_complete_timed_events_are_compared(sim):
    stream = sim.create_stream()
    with pytest.raises(ValueError, match="timing=True"):
        stream.record().seconds_since(stream.record())
    start, end = (stream.record(sim.create_event(timing=True)) for _ in range(2))
    with pytest.raises(ValueError, match="has not completed"):
        end.seconds_since(start)
    with pytest.raises(ValueError, match="both timed and shareable"):
        sim.create_event(timing=True, shareable=True)


def test_an_absent_feature_raises_with_its_reason(sim):
    for use in (lambda: sim.create_event(shareable=True), lambda: sim.allocate(1, shareable=True)):
        with pytest.raises(UnavailableError, match=r"sim:0 has no \w+_ipc: a simulated device lives in one"):
            use()
