"""Device memory, host memory and contiguous copies."""

import mmap

import torch

from kvhal.conformance.assertions import require, require_same
from kvhal.conformance.check import Context, check
from kvhal.hal import Feature, device_of

_SIZES = (1, 3, 63, 4096, 4097, (1 << 20) + 7)


@check()
def the_device_describes_itself(ctx: Context) -> None:
    device, info = ctx.device, ctx.device.info
    require(bool(info.name and info.identity), f"the name or the identity is empty in {info}")
    free, total = device.free_memory_bytes(), info.total_memory_bytes
    require(0 < free <= total, f"{free} of {total} bytes are said to be free")
    for feature in Feature:
        capability = device.capability(feature)
        require(capability.works or bool(capability.reason), f"{feature.value} is missing with no reason")


@check()
def allocations_are_flat_bytes_on_the_device(ctx: Context) -> None:
    for size in _SIZES:
        memory = ctx.device.allocate(size)
        form = (memory.dtype, tuple(memory.shape), memory.is_contiguous())
        require(form == (torch.uint8, (size,), True), f"{size} bytes were allocated as {form}")
        require(ctx.device.owns(memory), f"the device does not own its own allocation on {memory.device}")
        holder = device_of(memory).torch_device
        require(holder == ctx.device.torch_device, f"device_of places an allocation on {holder}")


@check(probed=True)
def bytes_make_the_round_trip(ctx: Context) -> None:
    contents = [ctx.random.randbytes(size) for size in _SIZES]
    memories = [ctx.memory(data) for data in contents]  # All at once, so that overlapping ones show.
    for memory, data in zip(memories, contents, strict=True):
        require_same("device memory", ctx.read(memory), data)


@check()
def unaligned_copies_touch_nothing_else(ctx: Context) -> None:
    size, stream = 10_000, ctx.stream()
    on_device, on_host = bytearray(ctx.random.randbytes(size)), bytearray(ctx.random.randbytes(size))
    memory, host = ctx.memory(bytes(on_device)), ctx.host(on_host)
    for length, at, to in ((0, 5, 5), (1, 1, 2), (15, 17, 64), (65, 128, 191), (4099, 4093, 701)):
        here, there = slice(at, at + length), slice(to, to + length)
        stream.copy(memory[there], host.tensor[here])
        on_device[there] = on_host[here]
        stream.copy(host.tensor[there], memory[here])
        on_host[there] = on_device[here]
    stream.synchronize(ctx.timeout_s)
    require_same("host memory", bytes(host.view), on_host)
    require_same("device memory", ctx.read(memory), on_device)


@check()
def copies_stay_on_the_device(ctx: Context) -> None:
    source, target = ctx.memory(data := ctx.random.randbytes(8192)), ctx.memory(bytes(8192))
    (stream := ctx.stream()).copy(target, source)
    stream.synchronize(ctx.timeout_s)
    require_same("the target", ctx.read(target), data)


@check()
def ordinary_host_tensors_can_be_copied(ctx: Context) -> None:
    data, landed = bytearray(ctx.random.randbytes(4100)), bytearray(4100)
    memory, stream = ctx.memory(bytes(4100)), ctx.stream()
    stream.copy(memory, torch.frombuffer(data, dtype=torch.int32))
    stream.copy(torch.frombuffer(landed, dtype=torch.bfloat16), memory)
    stream.synchronize(ctx.timeout_s)
    require_same("the host tensor", landed, data)


@check()
def host_memory_is_zeroed_and_page_aligned(ctx: Context) -> None:
    for size in _SIZES:
        with ctx.device.allocate_host(size) as host:
            require(host.address % mmap.PAGESIZE == 0, f"host memory starts at {host.address:#x}")
            require_same("new host memory", bytes(host.view), bytes(size))


@check(Feature.PINNED_HOST_MEMORY, probed=True)
def copies_cross_pinned_segments(ctx: Context) -> None:
    step = 4 * mmap.PAGESIZE
    size = 3 * step + 5
    source = ctx.host(data := ctx.random.randbytes(size), segment_bytes=step)
    target, memory, stream = ctx.blank_host(size, segment_bytes=step), ctx.memory(bytes(size)), ctx.stream()
    require(source.pinned and target.pinned, "the driver refused to pin host memory; the log has its reason")
    stream.copy(memory[1:], source.tensor[1:])
    stream.copy(target.tensor[:-1], memory[:-1])
    stream.synchronize(ctx.timeout_s)
    require_same("host memory", bytes(target.view), b"\0" + data[1:-1] + b"\0")


@check(Feature.PINNED_HOST_MEMORY)
def a_mapping_can_be_pinned_again(ctx: Context) -> None:
    mapping, stream = mmap.mmap(-1, 3 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), ctx.stream()
    for attempt in ("first", "second"):
        memory = ctx.memory(data := ctx.random.randbytes(len(mapping)))
        with ctx.device.register_host(mapping) as host:
            require(host.pinned, f"the driver refused to pin a mapping the {attempt} time")
            stream.copy(host.tensor, memory)
            stream.synchronize(ctx.timeout_s)
        require_same("the mapping", mapping[:], data)
