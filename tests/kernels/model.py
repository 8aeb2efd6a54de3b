"""Random copies, and what they must leave in memory, in plain Python: no torch and no kvhal."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from hypothesis import strategies as st

SKIP = -1


class Part(NamedTuple):
    """The arguments of one `Pages`, after its memory."""

    offset: int
    blocks: int
    block_stride: int
    run_bytes: int
    repeat: int = 1
    inner_stride: int = 0


@dataclass
class Case:
    to_host: bool
    parts: list[Part]
    block_ids: list[int]
    slot_offsets: list[int]
    device_bytes: int
    host_bytes: int

    def before(self):
        """The whole of device and host memory."""
        noise = random.Random(0).randbytes
        return noise(self.device_bytes), noise(self.host_bytes)

    def after(self):
        device, host = map(bytearray, self.before())
        count = len(self.block_ids) // len(self.slot_offsets)
        for number, cursor in enumerate(self.slot_offsets):
            for part in self.parts:
                for block in self.block_ids[number * count : (number + 1) * count]:
                    for run in range(part.repeat):
                        start = part.offset + block * part.block_stride + run * part.inner_stride
                        paged, packed = (
                            slice(start, start + part.run_bytes),
                            slice(cursor, cursor + part.run_bytes),
                        )
                        cursor += part.run_bytes
                        if block != SKIP and self.to_host:
                            host[packed] = device[paged]
                        elif block != SKIP:
                            device[paged] = host[packed]
        return bytes(device), bytes(host)


def assert_same_memory(found, expected):
    """Names the first wrong byte: pytest's own comparison of long bytes takes minutes."""
    for name, got, wanted in zip(("device", "host"), found, expected, strict=True):
        if got != wanted:
            first = next(at for at, (a, b) in enumerate(zip(got, wanted, strict=True)) if a != b)
            raise AssertionError(f"{name} memory differs from byte {first}")


@st.composite
def cases(draw):
    """Mostly of one alignment, which any one figure may break."""
    alignment = draw(st.sampled_from([1, 2, 4, 8, 16, 64]))

    def aligned(sizes):
        unit = alignment if draw(st.integers(0, 15)) < 15 else 1
        return -(-draw(sizes) // unit) * unit

    gaps = st.just(0) | st.integers(0, 130)
    # Around the sizes at which the C kernel changes its way: a line, a streamed run and a piece.
    runs = st.integers(1, 130) | st.integers(250, 1500) | st.integers(32700, 32900)
    blocks, parts, end = draw(st.integers(1, 10)), [], 0
    for _ in range(draw(st.integers(1, 4))):
        offset, run_bytes, repeat = end + aligned(gaps), aligned(runs), draw(st.integers(1, 3))
        stride = run_bytes + aligned(gaps)
        nesting = draw(st.sampled_from(["runs in blocks", "blocks in runs", "two halves"]))
        if nesting == "runs in blocks":
            block_stride = repeat * stride + aligned(gaps)
            parts.append(Part(offset, blocks, block_stride, run_bytes, repeat, stride))
            end = offset + blocks * block_stride
        elif nesting == "blocks in runs":
            inner_stride = blocks * stride + aligned(gaps)
            parts.append(Part(offset, blocks, stride, run_bytes, repeat, inner_stride))
            end = offset + repeat * inner_stride
        else:
            # Apart by a gap, so that a table does not join them and they stay two parts of a slot.
            second = offset + stride + alignment
            parts += [Part(start, blocks, 2 * (stride + alignment), run_bytes) for start in (offset, second)]
            end = offset + blocks * 2 * (stride + alignment)

    to_host, slots, count = draw(st.booleans()), draw(st.integers(1, 3)), draw(st.integers(1, 5))
    if to_host:
        ids = draw(st.lists(st.integers(SKIP, blocks - 1), min_size=slots * count, max_size=slots * count))
    else:
        skips = [SKIP] * max(slots * count - blocks, draw(st.integers(0, 2)))
        ids = draw(st.permutations([*range(blocks), *skips]))[: slots * count]

    slot_bytes = count * sum(part.run_bytes * part.repeat for part in parts)
    overlapping = not to_host and draw(st.booleans())  # Slots that are only read may overlap.
    offsets = [aligned(gaps)]
    for _ in range(slots - 1):
        offsets.append(offsets[-1] + (0 if overlapping else slot_bytes) + aligned(gaps))
    host_bytes = offsets[-1] + slot_bytes + draw(gaps)
    return Case(to_host, parts, ids, draw(st.permutations(offsets)), end + draw(gaps), host_bytes)


def large_case(to_host, run_bytes=70_001):
    """About 130 runs, so by default 9 MB: enough for two threads. Nothing in it is aligned."""
    blocks, stride = 30, run_bytes + 5
    parts = [
        Part(3, blocks, stride, run_bytes, 3, blocks * stride),
        Part(3 + 3 * blocks * stride, blocks, 2 * stride, 2 * run_bytes),
    ]
    ids = random.Random(0).sample([*range(blocks), SKIP, SKIP], 28)
    slot_bytes = 7 * 5 * run_bytes
    offsets = [1 + number * (slot_bytes + 9) for number in (2, 0, 3, 1)]
    return Case(to_host, parts, ids, offsets, 5 * blocks * stride + 64, 4 * slot_bytes + 64)
