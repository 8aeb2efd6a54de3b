"""Completion, re-recording, time-outs and timing."""

import time

from kvhal.conformance.assertions import raises, require, require_same
from kvhal.conformance.check import Context, check, in_thread
from kvhal.hal import Event, Feature, HostMemory, Stream, WaitTimeoutError

_BYTES = 65_537


@check()
def an_event_never_recorded_is_complete(ctx: Context) -> None:
    event, stream = ctx.device.create_event(), ctx.stream()
    require(event.done(), "an event that was never recorded is not done")
    event.wait(0)
    stream.wait(event)
    stream.synchronize(ctx.timeout_s)


@check(probed=True)
def a_wait_returns_after_the_work(ctx: Context) -> None:
    event, landed, data = _slow_copy(ctx, ctx.stream())
    in_thread(lambda: event.wait(ctx.timeout_s)).result(2 * ctx.timeout_s)
    require_same("a copy that a wait took for complete", bytes(landed.view), data)
    require(event.done(), "an event is not done after a wait for it returned")


@check()
def polling_turns_true_after_the_work(ctx: Context) -> None:
    event, landed, data = _slow_copy(ctx, ctx.stream())
    deadline = time.monotonic() + ctx.timeout_s
    while not event.done():
        require(time.monotonic() < deadline, f"an event was not done after {ctx.timeout_s:g} s of polling")
        time.sleep(0.001)
    require_same("a copy that done() took for complete", bytes(landed.view), data)


@check()
def a_new_record_replaces_the_last(ctx: Context) -> None:
    event = ctx.stream().record()
    event.wait(ctx.timeout_s)
    _, landed, data = _slow_copy(ctx, ctx.stream(), event)
    event.wait(ctx.timeout_s)
    require_same("a copy before an event's second record", bytes(landed.view), data)


@check()
def a_stream_wait_keeps_the_record_it_saw(ctx: Context) -> None:
    memory, seen, reader = ctx.memory(bytes(_BYTES)), ctx.blank_host(_BYTES), ctx.stream()
    writer, idle, source = ctx.stream(), ctx.stream(), ctx.host(data := ctx.random.randbytes(_BYTES))
    ctx.occupy(writer, 0.1)
    writer.copy(memory, source.tensor)
    ctx.occupy(reader, 0.01)  # The reader comes to its wait only after the second record.
    reader.wait(event := writer.record())
    idle.record(event)
    reader.copy(seen.tensor, memory)
    reader.synchronize(ctx.timeout_s)
    require_same("what a stream read after its event was recorded anew", bytes(seen.view), data)


@check()
def a_wait_times_out_and_cancels_nothing(ctx: Context) -> None:
    memory = ctx.memory(data := ctx.random.randbytes(_BYTES))
    for timeout_s in (0, 0.002):
        landed = ctx.blank_host(_BYTES)
        for stream in ctx.busy_streams(f"a wait of {timeout_s} s for longer work never timed out"):
            stream.copy(landed.tensor, memory)
            event, started = stream.record(), time.monotonic()
            try:
                event.wait(timeout_s)
            except WaitTimeoutError:
                require(time.monotonic() - started >= timeout_s, f"a wait of {timeout_s} s gave up early")
                break
        event.wait(ctx.timeout_s)
        require_same("a copy that outlasted a wait", bytes(landed.view), data)


@check(Feature.EVENT_TIMING, probed=True)
def timed_events_measure_seconds(ctx: Context) -> None:
    start, end = ctx.device.create_event(timing=True), ctx.device.create_event(timing=True)
    stream = ctx.stream()
    with raises(ValueError, "timing events that were never recorded"):
        end.seconds_since(start)
    began, pause_s = time.perf_counter(), 0.02
    stream.record(start).wait(ctx.timeout_s)
    time.sleep(pause_s)
    stream.record(end).wait(ctx.timeout_s)
    at_most_s, measured_s = time.perf_counter() - began, end.seconds_since(start)
    require(
        pause_s / 2 <= measured_s <= at_most_s * 2,
        f"events {pause_s} to {at_most_s:.3f} s apart were timed at {measured_s:g} s",
    )


def _slow_copy(ctx: Context, stream: Stream, event: Event | None = None) -> tuple[Event, HostMemory, bytes]:
    memory, landed = ctx.memory(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    ctx.occupy(stream)
    stream.copy(landed.tensor, memory)
    return stream.record(event), landed, data
