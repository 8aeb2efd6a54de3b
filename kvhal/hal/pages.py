"""Device memory seen as numbered blocks of opaque bytes."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Pages:
    """Run `r` of block `b` is the `run_bytes` at `offset + b * block_stride + r * inner_stride` of `memory`.

    All figures are bytes. No two runs overlap.
    """

    memory: torch.Tensor
    """One-dimensional, contiguous uint8."""
    offset: int
    blocks: int
    block_stride: int
    run_bytes: int
    repeat: int = 1
    inner_stride: int = 0

    def __post_init__(self) -> None:
        memory = self.memory
        if memory.dtype != torch.uint8 or memory.dim() != 1 or not memory.is_contiguous():
            raise ValueError(
                f"memory is {memory.dtype} of shape {tuple(memory.shape)}; give flat bytes, or use Pages.of"
            )
        counts, strides = (self.blocks, self.run_bytes, self.repeat), (self.block_stride, self.inner_stride)
        distances = (self.offset, *strides)
        if not all(isinstance(figure, int) and figure < 1 << 63 for figure in (*counts, *distances)):
            raise ValueError(f"{self}: give whole numbers of at most 64 bits")
        if min(counts) < 1 or min(distances) < 0:
            raise ValueError(f"{self}: counts must be positive, and the offset and strides not negative")
        axes = [(self.block_stride, self.blocks), (self.inner_stride, self.repeat), (1, self.run_bytes)]
        if (span := _span(axes)) is None:
            raise ValueError(f"{self}: runs overlap; make each stride at least as long as what it steps over")
        if self.offset + span > memory.numel():
            raise ValueError(
                f"{self} ends at byte {self.offset + span} of a memory of {memory.numel()} bytes"
            )

    def __repr__(self) -> str:
        return (
            f"Pages(offset={self.offset}, blocks={self.blocks}, block_stride={self.block_stride}, "
            f"run_bytes={self.run_bytes}, repeat={self.repeat}, inner_stride={self.inner_stride})"
        )

    @property
    def address(self) -> int:
        """The present address of block 0's first byte, in the device's address space."""
        return self.memory.data_ptr() + self.offset

    @property
    def block_bytes(self) -> int:
        return self.run_bytes * self.repeat

    @classmethod
    def of(cls, tensor: torch.Tensor, block_axis: int = 0) -> list["Pages"]:
        """Reduce a strided tensor to pages. A block's bytes keep the order they have in memory.

        Usually that is one `Pages`; a block that needs more than two levels of strides gives several.
        """
        shape = f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        if not 0 <= block_axis < tensor.dim() or not tensor.numel():
            raise ValueError(f"{shape} has no blocks on axis {block_axis}")
        width = tensor.element_size()
        axes = [(stride * width, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
        if _span([*axes, (1, width)]) is None:
            raise ValueError(f"{shape} holds some bytes twice, so it cannot be copied into; use its base")
        block_stride, blocks = axes.pop(block_axis)
        levels = [(1, width)]
        for stride, size in sorted(axis for axis in axes if axis[1] > 1):
            inner_stride, inner_size = levels[-1]
            if stride == inner_stride * inner_size:
                levels[-1] = (inner_stride, inner_size * size)
            else:
                levels.append((stride, size))
        (_, run_bytes), (inner_stride, repeat), *outer = levels if len(levels) > 1 else [*levels, (0, 1)]
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        start = int(tensor.storage_offset()) * width
        steps = product(*(range(0, stride * size, stride) for stride, size in reversed(outer)))
        return [
            cls(memory, start + sum(step), blocks, block_stride, run_bytes, repeat, inner_stride)
            for step in steps
        ]


class PageTable:
    """All the pages that one block id names: build it once and use it for every plan.

    Pages that continue each other within a block are joined, so that kernels see long runs; a slot's
    layout follows the joined pages. Their memory may move between copies, as by `share_memory_()`.
    """

    def __init__(self, pages: Iterable[Pages]) -> None:
        joined: list[Pages] = []
        for part in pages:
            if not isinstance(part, Pages):
                raise ValueError(
                    f"a page table cannot hold a {type(part).__name__}; chain the lists of Pages.of"
                )
            if joined and _continues(joined[-1], part):
                joined[-1] = replace(joined[-1], run_bytes=joined[-1].run_bytes + part.run_bytes)
            else:
                joined.append(part)
        if not joined:
            raise ValueError("a page table needs at least one Pages")
        if len(devices := {str(part.memory.device) for part in joined}) > 1:
            raise ValueError(f"the pages are on {sorted(devices)}; make one table for each device")
        self.pages = tuple(joined)
        self.blocks = min(part.blocks for part in joined)
        *starts, self.block_bytes = accumulate((part.block_bytes for part in joined), initial=0)
        self.starts = tuple(starts)
        """For each `Pages`, the bytes that those before it hold of one block."""
        self._cache: dict[Hashable, tuple[list[int], Any]] = {}

    def cached(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(table, *arguments)`, kept until the memory moves. Kernels keep addresses only this way."""
        key, addresses = (build, arguments), [part.memory.data_ptr() for part in self.pages]
        if (entry := self._cache.get(key)) is None or entry[0] != addresses:
            entry = self._cache[key] = addresses, build(self, *arguments)
        built: T = entry[1]
        return built


def _continues(first: Pages, second: Pages) -> bool:
    return (
        first.memory.data_ptr() == second.memory.data_ptr()
        and first.memory.numel() == second.memory.numel()
        and first.repeat == second.repeat == 1
        and (first.blocks, first.block_stride) == (second.blocks, second.block_stride)
        and first.offset + first.run_bytes == second.offset
        and first.run_bytes + second.run_bytes <= first.block_stride
    )


def _span(axes: Iterable[tuple[int, int]]) -> int | None:
    """The bytes from first to last of nested (stride, size) axes; None if an axis steps inside a smaller."""
    span = 1
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride < span:
            return None
        span += stride * (size - 1)
    return span
