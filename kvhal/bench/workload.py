"""A model's KV pages on a device, and host slots for a shuffled half of them."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from kvhal.hal import CopyPlan, Device, Direction, Pages, PageTable, Stream

BLOCK_TOKENS = 16
CHUNK_BLOCKS = 256 // BLOCK_TOKENS
TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Layout:
    name: str
    about: str
    tensors: tuple[tuple[int, int], ...]
    """For each cache tensor: its planes (2 for keys and values), and a token's bytes in one plane."""

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_BLOCKS * BLOCK_TOKENS * sum(planes * size for planes, size in self.tensors)


LAYOUTS = (
    Layout("llama", "32 layers x 2 x 8 heads x 128, bf16", ((2, 8 * 128 * 2),) * 32),
    Layout("mla", "61 layers x 576, bf16", ((1, 576 * 2),) * 61),
    Layout("mla-fp8", "61 layers x (656 B + 132 B)", ((1, 656), (1, 132)) * 61),
)


class Workload:
    """As many whole chunks as fit `size_bytes`. Close `host` after use."""

    def __init__(self, device: Device, layout: Layout, size_bytes: int) -> None:
        self._chunks = size_bytes // layout.chunk_bytes
        self.size_bytes = self._chunks * layout.chunk_bytes
        self.pool = device.allocate(2 * self.size_bytes)
        self.host = device.allocate_host(self.size_bytes)
        blocks = 2 * self._chunks * CHUNK_BLOCKS
        shapes = [(planes, blocks, BLOCK_TOKENS * size) for planes, size in layout.tensors]
        parts = self.pool.split_with_sizes(
            [planes * blocks * run_bytes for planes, blocks, run_bytes in shapes]
        )
        self._tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._ids = random.Random(0).sample(range(blocks), blocks // 2)
        table = PageTable(pages for tensor in self._tensors for pages in Pages.of(tensor, block_axis=1))
        slots = range(0, self.size_bytes, layout.chunk_bytes)
        self.plans = {way: CopyPlan(way, table, self._ids, self.host, slots) for way in Direction}

    def copies_rightly(self, copy: Callable[[], None], direction: Direction, stream: Stream) -> bool:
        """Fill the source, clear the target, copy, and compare every byte of both."""
        for tensor, paged, slots, packed in self._images():
            if direction is Direction.TO_HOST:
                slots.zero_()
            else:
                slots.copy_(packed)
                paged.zero_()
            stream.copy(tensor, paged)
            stream.synchronize(TIMEOUT_S)
        copy()
        for tensor, paged, slots, packed in self._images():
            found = torch.empty_like(paged)
            stream.copy(found, tensor)
            stream.synchronize(TIMEOUT_S)
            if not (_same(found, paged) and _same(slots, packed)):
                return False
        return True

    def _images(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each cache tensor and its part of the slots, each followed by what it holds after either copy."""
        sizes = [CHUNK_BLOCKS * tensor[:, 0].numel() for tensor in self._tensors]
        parts = self.host.tensor.view(self._chunks, -1).split_with_sizes(sizes, dim=1)
        generator = torch.Generator().manual_seed(0)
        noise = torch.empty(self._chunks * max(sizes) // 8, dtype=torch.int64).random_(generator=generator)
        for number, (tensor, slots) in enumerate(zip(self._tensors, parts, strict=True)):
            packed = noise[: slots.numel() // 8] + number
            planes, blocks, run_bytes = tensor.shape
            paged = torch.zeros(planes, blocks, run_bytes // 8, dtype=torch.int64)
            paged[:, self._ids] = packed.view(len(self._ids), planes, -1).transpose(0, 1)
            yield tensor, paged.view(torch.uint8), slots, packed.view(torch.uint8).view(slots.shape)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.view(torch.int64), second.view(torch.int64))
