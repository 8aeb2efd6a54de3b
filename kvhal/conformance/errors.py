"""Where failures surface, and what still works after them."""

from kvhal.conformance.assertions import raises, require_same
from kvhal.conformance.check import Context, check
from kvhal.hal import DeviceError, OutOfMemoryError

_BYTES = 65_537
_CAUSE = "a failure on purpose"


def _fail() -> None:
    raise RuntimeError(_CAUSE)


@check()
def a_failure_surfaces_on_the_next_event_only(ctx: Context) -> None:
    stream, bystander = ctx.stream(), ctx.stream()
    before = stream.record()
    stream.submit(_fail)
    failed = stream.record()
    for _ in range(2):
        with raises(DeviceError, "a wait for failed work", naming=_CAUSE):
            failed.wait(ctx.timeout_s)
        with raises(DeviceError, "done() on failed work", naming=_CAUSE):
            failed.done()
    before.wait(ctx.timeout_s)
    bystander.synchronize(ctx.timeout_s)


@check()
def nothing_still_runs_when_a_failure_surfaces(ctx: Context) -> None:
    memory, landed = ctx.memory(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    ctx.occupy(stream := ctx.stream())
    stream.copy(landed.tensor, memory)
    stream.submit(_fail)
    with raises(DeviceError, "a wait for failed work"):
        stream.synchronize(ctx.timeout_s)
    require_same("a copy queued before a reported failure", bytes(landed.view), data)


@check()
def a_failure_reaches_a_waiting_stream(ctx: Context) -> None:
    stream, waiter = ctx.stream(), ctx.stream()
    stream.submit(_fail)
    waiter.wait(stream.record())
    with raises(DeviceError, "a stream that waited for failed work", naming=_CAUSE):
        waiter.synchronize(ctx.timeout_s)


@check()
def a_stream_and_its_event_recover(ctx: Context) -> None:
    memory, landed = ctx.memory(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    (stream := ctx.stream()).submit(_fail)
    event = stream.record()
    with raises(DeviceError, "a wait for failed work"):
        event.wait(ctx.timeout_s)
    stream.copy(landed.tensor, memory)
    stream.record(event).wait(ctx.timeout_s)
    require_same("a copy after a failure", bytes(landed.view), data)


@check()
def running_out_of_memory_is_survived(ctx: Context) -> None:
    with raises(OutOfMemoryError, "allocating four times the device's memory"):
        ctx.device.allocate(4 * ctx.device.info.total_memory_bytes)
    require_same("memory allocated afterwards", ctx.read(ctx.memory(b"still here")), b"still here")


@check()
def a_closed_stream_takes_no_work(ctx: Context) -> None:
    stream = ctx.device.create_stream()
    stream.close()
    stream.close()
    with raises(ValueError, "submitting to a closed stream"):
        stream.submit(_fail)
