"""Where failures surface, and what still works after them."""

from kvhal.conformance.check import check, raises, require_same
from kvhal.conformance.rig import Rig
from kvhal.hal import DeviceError, OutOfMemoryError

_BYTES = 65_537
_CAUSE = "a failure on purpose"


def _fail() -> None:
    raise RuntimeError(_CAUSE)


@check()
def a_failure_surfaces_on_the_next_event_only(rig: Rig) -> None:
    stream, bystander = rig.stream(), rig.stream()
    before = stream.record()
    stream.submit(_fail)
    failed = stream.record()
    for _ in range(2):
        with raises(DeviceError, "a wait for failed work", naming=_CAUSE):
            failed.wait(rig.timeout_s)
        with raises(DeviceError, "done() on failed work", naming=_CAUSE):
            failed.done()
    before.wait(rig.timeout_s)
    bystander.synchronize(rig.timeout_s)


@check()
def nothing_still_runs_when_a_failure_surfaces(rig: Rig) -> None:
    memory, landed = rig.memory(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    rig.occupy(stream := rig.stream())
    stream.copy(landed.tensor, memory)
    stream.submit(_fail)
    with raises(DeviceError, "a wait for failed work"):
        stream.synchronize(rig.timeout_s)
    require_same("a copy queued before a reported failure", bytes(landed.view), data)


@check()
def a_failure_reaches_a_waiting_stream(rig: Rig) -> None:
    stream, waiter = rig.stream(), rig.stream()
    stream.submit(_fail)
    waiter.wait(stream.record())
    with raises(DeviceError, "a stream that waited for failed work", naming=_CAUSE):
        waiter.synchronize(rig.timeout_s)


@check()
def a_stream_and_its_event_recover(rig: Rig) -> None:
    memory, landed = rig.memory(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    (stream := rig.stream()).submit(_fail)
    event = stream.record()
    with raises(DeviceError, "a wait for failed work"):
        event.wait(rig.timeout_s)
    stream.copy(landed.tensor, memory)
    stream.record(event).wait(rig.timeout_s)
    require_same("a copy after a failure", bytes(landed.view), data)


@check()
def running_out_of_memory_is_survived(rig: Rig) -> None:
    with raises(OutOfMemoryError, "allocating four times the device's memory"):
        rig.device.allocate(4 * rig.device.info.total_memory_bytes)
    require_same("memory allocated afterwards", rig.read(rig.memory(b"still here")), b"still here")


@check()
def a_closed_stream_takes_no_work(rig: Rig) -> None:
    stream = rig.device.create_stream()
    stream.close()
    stream.close()
    with raises(ValueError, "submitting to a closed stream"):
        stream.submit(_fail)
