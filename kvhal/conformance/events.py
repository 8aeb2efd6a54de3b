"""Completion, re-recording, time-outs and timing."""

import time

from kvhal.conformance.check import check, raises, require, require_same
from kvhal.conformance.rig import Rig, in_thread
from kvhal.hal import Event, Feature, HostMemory, Stream, WaitTimeoutError

_BYTES = 65_537


@check()
def an_event_never_recorded_is_complete(rig: Rig) -> None:
    event, stream = rig.device.create_event(), rig.stream()
    require(event.done(), "an event that was never recorded is not done")
    event.wait(0)
    stream.wait(event)
    stream.synchronize(rig.timeout_s)


@check(probed=True)
def a_wait_returns_after_the_work(rig: Rig) -> None:
    event, landed, data = _slow_copy(rig, rig.stream())
    in_thread(lambda: event.wait(rig.timeout_s)).result(2 * rig.timeout_s)
    require_same("a copy that a wait took for complete", bytes(landed.view), data)
    require(event.done(), "an event is not done after a wait for it returned")


@check()
def polling_turns_true_after_the_work(rig: Rig) -> None:
    event, landed, data = _slow_copy(rig, rig.stream())
    deadline = time.monotonic() + rig.timeout_s
    while not event.done():
        require(time.monotonic() < deadline, f"an event was not done after {rig.timeout_s:g} s of polling")
        time.sleep(0.001)
    require_same("a copy that done() took for complete", bytes(landed.view), data)


@check()
def a_new_record_replaces_the_last(rig: Rig) -> None:
    event = rig.stream().record()
    event.wait(rig.timeout_s)
    _, landed, data = _slow_copy(rig, rig.stream(), event)
    event.wait(rig.timeout_s)
    require_same("a copy before an event's second record", bytes(landed.view), data)


@check()
def a_stream_wait_keeps_the_record_it_saw(rig: Rig) -> None:
    memory, seen, reader = rig.memory(bytes(_BYTES)), rig.blank_host(_BYTES), rig.stream()
    writer, idle, source = rig.stream(), rig.stream(), rig.host(data := rig.random.randbytes(_BYTES))
    rig.occupy(writer, 0.1)
    writer.copy(memory, source.tensor)
    rig.occupy(reader, 0.01)  # The reader comes to its wait only after the second record.
    reader.wait(event := writer.record())
    idle.record(event)
    reader.copy(seen.tensor, memory)
    reader.synchronize(rig.timeout_s)
    require_same("what a stream read after its event was recorded anew", bytes(seen.view), data)


@check()
def a_wait_times_out_and_cancels_nothing(rig: Rig) -> None:
    memory = rig.memory(data := rig.random.randbytes(_BYTES))
    for timeout_s in (0, 0.002):
        landed = rig.blank_host(_BYTES)
        for stream in rig.busy_streams(f"a wait of {timeout_s} s for longer work never timed out"):
            stream.copy(landed.tensor, memory)
            event, started = stream.record(), time.monotonic()
            try:
                event.wait(timeout_s)
            except WaitTimeoutError:
                require(time.monotonic() - started >= timeout_s, f"a wait of {timeout_s} s gave up early")
                break
        event.wait(rig.timeout_s)
        require_same("a copy that outlasted a wait", bytes(landed.view), data)


@check(Feature.EVENT_TIMING, probed=True)
def timed_events_measure_seconds(rig: Rig) -> None:
    start, end, stream = (
        rig.device.create_event(timing=True),
        rig.device.create_event(timing=True),
        rig.stream(),
    )
    with raises(ValueError, "timing events that were never recorded"):
        end.seconds_since(start)
    began, pause_s = time.perf_counter(), 0.02
    stream.record(start).wait(rig.timeout_s)
    time.sleep(pause_s)
    stream.record(end).wait(rig.timeout_s)
    at_most_s, measured_s = time.perf_counter() - began, end.seconds_since(start)
    require(
        pause_s / 2 <= measured_s <= at_most_s * 2,
        f"events {pause_s} to {at_most_s:.3f} s apart were timed at {measured_s:g} s",
    )


def _slow_copy(rig: Rig, stream: Stream, event: Event | None = None) -> tuple[Event, HostMemory, bytes]:
    memory, landed = rig.memory(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    rig.occupy(stream)
    stream.copy(landed.tensor, memory)
    return stream.record(event), landed, data
