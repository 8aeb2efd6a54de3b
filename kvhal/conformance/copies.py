"""Kernels against a model of the slot layout, comparing the whole of device and host memory."""

import mmap
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvhal.conformance.assertions import Skip, require_same
from kvhal.conformance.check import Context, check, in_thread
from kvhal.hal import SKIP, CopyPlan, Direction, HostMemory, Pages, PageTable
from kvhal.hal.selftest import copy_by_definition

_MARGIN_BYTES = 256


class _Shape(NamedTuple):
    """One `Pages`, in a device allocation of its own."""

    offset: int
    block_stride: int
    run_bytes: int
    repeat: int = 1
    inner_stride: int = 0

    def end(self, blocks: int) -> int:
        last_run = (blocks - 1) * self.block_stride + (self.repeat - 1) * self.inner_stride
        return self.offset + last_run + self.run_bytes


@dataclass(frozen=True)
class _Trial:
    shapes: Sequence[_Shape]
    block_ids: Sequence[int]
    slots: Sequence[int] = (0,)
    """The place of each slot in the host memory, counted in slots."""
    host_offset: int = _MARGIN_BYTES
    slot_gap: int = 0
    directions: Sequence[Direction] = tuple(Direction)


def _dense(run_bytes: int, offset: int = 0) -> _Shape:
    return _Shape(offset, run_bytes, run_bytes)


_PLAIN = _Trial([_dense(4096), _dense(4096), _dense(1024)], [5, 0, 3, 6, 1, 2], slots=[1, 0])
# The commonest layout, and the only one that some kernels take.
_EQUAL = _Trial([_dense(3072)] * 3, [5, 0, 3, 6, 1, 2], slots=[1, 0])


@check(probed=True)
def dense_blocks(ctx: Context) -> None:
    _compare(ctx, [_PLAIN, _Trial([_dense(512)], [0]), _Trial([_dense(2048)], range(2, 10), slots=[0, 1])])


@check(probed=True)
def strided_blocks(ctx: Context) -> None:
    padded, runs_inside, blocks_inside = (64, 1280, 1024), (0, 2048, 512, 3, 640), (0, 256, 256, 2, 4096)
    shapes = [_Shape(*shape) for shape in (padded, runs_inside, blocks_inside)]
    _compare(ctx, [_Trial(some, [4, 5, 1, 7], slots=[2, 0]) for some in (*zip(shapes), shapes)])


@check()
def pages_that_share_one_allocation(ctx: Context) -> None:
    keys, values = _Shape(0, 2304, 1024), _Shape(1152, 2304, 1024)
    _compare(ctx, [_Trial([values, keys], [2, 3, 0, 5], slots=[0, 1])], one_allocation=True)


@check()
def odd_sizes_and_alignments(ctx: Context) -> None:
    sizes = (1, 2, 3, 4, 8, 15, 16, 17, 33, 63, 64, 65, 127, 129, 255, 1000, 4095, 4097, 16_400, 66_001)
    trials = [_Trial([_dense(size)], [2, 0, 1]) for size in sizes]
    for on_device, on_host in ((1, 0), (0, 1), (7, 7), (2, 4), (8, 16), (16, 32), (63, 33)):
        trials.append(_Trial([_dense(4096, on_device)], [2, 0], host_offset=_MARGIN_BYTES + on_host))
    _compare(ctx, trials)


@check()
def skipped_blocks_are_left_alone(ctx: Context) -> None:
    lists = ([SKIP, 3, 4, SKIP, 0, 1], [2, SKIP, 3, 0, 1, SKIP], [SKIP, SKIP, SKIP, 1, 2, 0], [SKIP] * 6)
    layouts = ([_dense(1024), _dense(256)], _EQUAL.shapes)
    _compare(ctx, [_Trial(shapes, ids, slots=[0, 1]) for shapes in layouts for ids in lists])


@check()
def a_source_may_be_read_twice(ctx: Context) -> None:
    one_block = _Trial([_dense(1024)], [1, 1, 0, 1], slots=[0, 1], directions=[Direction.TO_HOST])
    one_slot = _Trial([_dense(1024)], [3, 1, 0, 2], slots=[0, 0], directions=[Direction.TO_DEVICE])
    _compare(ctx, [one_block, one_slot])


@check()
def more_runs_than_one_driver_batch(ctx: Context) -> None:
    _compare(ctx, [_Trial([_Shape(0, 80, 16, 2, 32)], ctx.random.sample(range(2200), 2200), slots=[1, 0])])


@check()
def megabytes_at_once(ctx: Context) -> None:
    shapes = [_dense((256 << 10) + 64)] * 2
    _compare(ctx, [_Trial(shapes, ctx.random.sample(range(20), 18), slots=[2, 0, 1])], busy=True)


@check()
def random_plans(ctx: Context) -> None:
    _compare(ctx, [_random_trial(ctx.random) for _ in range(12)])


@check()
def slots_cross_pinned_segments(ctx: Context) -> None:
    trial = _Trial([_dense(3 * mmap.PAGESIZE), _Shape(0, 4096, 1536, 2, 2048)], [3, 1, 2, 0], slots=[0, 1])
    _compare(ctx, [trial, _EQUAL], segment_bytes=2 * mmap.PAGESIZE)


@check()
def pageable_host_memory(ctx: Context) -> None:
    _compare(ctx, [_PLAIN, _EQUAL], pageable=True)


@check()
def a_launch_keeps_its_place_in_the_stream(ctx: Context) -> None:
    _compare(ctx, [_PLAIN, _EQUAL], busy=True)


@check()
def threads_launch_at_once(ctx: Context) -> None:
    trials = [[_PLAIN, _Trial([_dense(512 << number)], [number, 3, 4])] for number in range(3)]
    for thread in [in_thread(partial(_compare, ctx, some, busy=True)) for some in trials]:
        thread.result(2 * ctx.timeout_s)


def _random_trial(chance: random.Random) -> _Trial:
    unit, blocks, slots = chance.choice((1, 2, 16, 64)), 12, chance.randint(1, 3)
    shapes = []
    for _ in range(chance.randint(1, 3)):
        offset, gap, repeat = unit * chance.randrange(9), unit * chance.randrange(3), chance.randint(1, 3)
        step = (run := unit * chance.randint(1, 70)) + gap
        block_stride, inner_stride = chance.choice(((step * repeat, step), (step, step * (blocks + 1))))
        shapes.append(_Shape(offset, block_stride, run, repeat, inner_stride))
    ids = chance.sample([*range(blocks), SKIP, SKIP], slots * chance.randint(1, 4))
    return _Trial(shapes, ids, chance.sample(range(4), slots), unit * chance.randrange(9), unit)


def _compare(
    ctx: Context,
    trials: Iterable[_Trial],
    *,
    busy: bool = False,
    one_allocation: bool = False,
    pageable: bool = False,
    segment_bytes: int | None = None,
) -> None:
    """A kernel may refuse plans. The check is skipped only if it refuses them all."""
    stream, refusal, launched = ctx.stream(), None, False
    for trial, direction in [(one, way) for one in trials for way in one.directions]:
        blocks = max(0, *trial.block_ids) + 2  # The last is never copied.
        size = _MARGIN_BYTES + max(shape.end(blocks) for shape in trial.shapes)
        memory_numbers = [0 if one_allocation else number for number in range(len(trial.shapes))]
        memories = [ctx.device.allocate(size) for _ in set(memory_numbers)]
        images = [ctx.host(ctx.random.randbytes(size)) for _ in memories]

        per_slot = len(trial.block_ids) // len(trial.slots)
        pitch = per_slot * sum(shape.run_bytes * shape.repeat for shape in trial.shapes) + trial.slot_gap
        slots = [trial.host_offset + place * pitch for place in trial.slots]
        data = ctx.random.randbytes(max(slots) + pitch + _MARGIN_BYTES)
        host = _pageable(data) if pageable else ctx.host(data, segment_bytes=segment_bytes)

        parts = [
            Pages(memories[number], shape.offset, blocks, *shape[1:])
            for number, shape in zip(memory_numbers, trial.shapes, strict=True)
        ]
        plan = CopyPlan(direction, PageTable(parts), trial.block_ids, host, slots)
        if (refusal := ctx.kernel.refusal(plan)) is not None:
            continue
        on_host, on_device = bytearray(data), [bytearray(image.view) for image in images]
        views = (memoryview(on_device[number]) for number in memory_numbers)
        copy_by_definition(plan, memoryview(on_host), list(zip(parts, views, strict=True)))

        if busy:
            for memory in memories:  # A recycled allocation may hold the right bytes already.
                ctx.write(memory, bytes(size))
            ctx.occupy(stream)
        for memory, image in zip(memories, images, strict=True):
            stream.copy(memory, image.tensor)
        ctx.kernel.launch(plan, stream)
        del plan, parts  # Whatever the copy needs, the kernel must keep alive.
        for memory, image in zip(memories, images, strict=True):
            stream.copy(image.tensor, memory)
        stream.synchronize(ctx.timeout_s)

        what = f"after a {direction.value} of {len(trial.block_ids)} blocks of {list(trial.shapes)}"
        require_same(f"host memory {what}", bytes(host.view), on_host)
        for image, expected in zip(images, on_device, strict=True):
            require_same(f"device memory {what}", bytes(image.view), expected)
        launched = True
    if not launched:
        raise Skip(f"the kernel refuses these plans: {refusal}")


def _pageable(data: bytes) -> HostMemory:
    """What `allocate_host` gives when the driver refuses to pin."""
    mapping = mmap.mmap(-1, len(data))
    mapping[:] = data
    return HostMemory(mapping, (), lambda _segments: None)
