"""A model's KV pages on a device, and host slots for a shuffled half of them."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import xxhash

from kvhal.errors import SetupError
from kvhal.hal import CopyPlan, Device, Direction, Evidence, Pages, PageTable, Stream

BLOCK_TOKENS = 16
CHUNK_BLOCKS = 256 // BLOCK_TOKENS
TIMEOUT_S = 120.0
_PIECE_BYTES = 4 << 20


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


def require_measurable(device: Device, size_bytes: int) -> None:
    if device.evidence is Evidence.SIMULATED:
        raise SetupError(f"{device} is simulated, so its speed would mean nothing; choose a real platform")
    if not device.info.physical:
        raise SetupError(f"no hardware was seen behind {device}, so it has no speed; run this on a real one")
    if size_bytes < (least := max(layout.chunk_bytes for layout in LAYOUTS)):
        raise SetupError(f"a size of {size_bytes} bytes holds no whole chunk; give at least {least >> 20}MiB")
    needed_bytes = (3 if device.info.shares_host_memory else 2) * size_bytes
    if needed_bytes > (free_bytes := device.free_memory_bytes()):
        raise SetupError(
            f"that size needs {needed_bytes} bytes and {device} has {free_bytes}; give a smaller one"
        )


class PagedKv:
    """Cache tensors, and the `ids` of a shuffled half of their blocks: as many chunks as fit `size_bytes`."""

    def __init__(self, device: Device, layout: Layout, size_bytes: int) -> None:
        self.chunks = size_bytes // layout.chunk_bytes
        self.size_bytes = self.chunks * layout.chunk_bytes
        self.pool = device.allocate(2 * self.size_bytes)
        blocks = 2 * self.chunks * CHUNK_BLOCKS
        shapes = [(planes, blocks, BLOCK_TOKENS * size) for planes, size in layout.tensors]
        parts = self.pool.split_with_sizes(
            [planes * blocks * run_bytes for planes, blocks, run_bytes in shapes]
        )
        self.tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.ids = random.Random(0).sample(range(blocks), blocks // 2)

    def fill(self, stream: Stream) -> None:
        """Put noise in the blocks of `ids`, and zeros in the others."""
        for tensor, packed in zip(self.tensors, self._packed(), strict=True):
            planes, blocks, run_bytes = tensor.shape
            paged = torch.zeros(planes, blocks, run_bytes // 8, dtype=torch.int64)
            paged[:, self.ids] = packed.view(len(self.ids), planes, -1).transpose(0, 1)
            stream.copy(tensor, paged.view(torch.uint8))
            stream.synchronize(TIMEOUT_S)

    def clear(self, stream: Stream) -> None:
        zeros = torch.zeros(_PIECE_BYTES, dtype=torch.uint8)
        for piece in torch.split(self.pool, _PIECE_BYTES):
            stream.copy(piece, zeros[: len(piece)])
        stream.synchronize(TIMEOUT_S)

    def digest(self, stream: Stream) -> bytes:
        """A hash of the whole pool, so that a stray write shows too."""
        state, staging = xxhash.xxh3_128(), memoryview(bytearray(_PIECE_BYTES))
        for piece in torch.split(self.pool, _PIECE_BYTES):
            stream.copy(torch.frombuffer(staging, dtype=torch.uint8)[: len(piece)], piece)
            stream.synchronize(TIMEOUT_S)
            state.update(staging[: len(piece)])
        return state.digest()

    def _packed(self) -> Iterator[torch.Tensor]:
        """For each cache tensor, the noise in the blocks of `ids`: a row of 64-bit words for each chunk."""
        generator = torch.Generator().manual_seed(0)
        most_bytes = max(tensor.numel() for tensor in self.tensors) // 2
        noise = torch.empty(most_bytes // 8, dtype=torch.int64).random_(generator=generator)
        for number, tensor in enumerate(self.tensors):
            yield (noise[: tensor.numel() // 16] + number).view(self.chunks, -1)


class Workload(PagedKv):
    """Cache tensors with a host slot for each chunk. Close `host` after use."""

    def __init__(self, device: Device, layout: Layout, size_bytes: int) -> None:
        super().__init__(device, layout, size_bytes)
        self.host = device.allocate_host(self.size_bytes)
        table = PageTable(pages for tensor in self.tensors for pages in Pages.of(tensor, block_axis=1))
        slots = range(0, self.size_bytes, layout.chunk_bytes)
        self.plans = {way: CopyPlan(way, table, self.ids, self.host, slots) for way in Direction}

    def copies_correctly(self, copy: Callable[[], None], direction: Direction, stream: Stream) -> bool:
        """Fill the source, clear the target, copy, and compare every byte of both."""
        self.fill(stream)
        filled = self.digest(stream)
        self.host.tensor.zero_()
        if direction is Direction.TO_DEVICE:
            self.clear(stream)
            for slots, packed in self._slot_contents():
                slots.copy_(packed)
        copy()
        return self.digest(stream) == filled and all(torch.equal(*pair) for pair in self._slot_contents())

    def _slot_contents(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each cache tensor's part of the slots, and what that holds after either copy."""
        sizes = [CHUNK_BLOCKS * tensor[:, 0].numel() // 8 for tensor in self.tensors]
        parts = self.host.tensor.view(torch.int64).view(self.chunks, -1).split_with_sizes(sizes, dim=1)
        return zip(parts, self._packed(), strict=True)
