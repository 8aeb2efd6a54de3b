"""Sparse attention's kernel contract: sign codes for blocks of vectors, and how they are written and scored.

A block is kept as its mean and, for each vector, the signs and the mean size of its difference from that.
A query is rounded to four bit planes, so its product with a vector's signs is four Hamming distances.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvhal.hal.capability import Evidence
from kvhal.hal.device import Device
from kvhal.hal.kernel import BaseKernel

WORD_BITS = 32
PLANES = 4
MIDDLE = (2**PLANES - 1) / 2
"""A query's element is `step * (level - MIDDLE)`."""
BLOCK_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Codes:
    """One row for each block. All three tensors are contiguous."""

    signs: torch.Tensor
    """int32 [rows, words, vectors]. Bit `b` of word `w` says that element `32 * w + b` is above the mean."""
    scales: torch.Tensor
    """bfloat16 [rows, vectors]."""
    means: torch.Tensor
    """bfloat16 [rows, bits]."""

    @classmethod
    def blank(cls, rows: int, vectors: int, bits: int, device: torch.device) -> "Codes":
        if vectors not in BLOCK_SIZES or bits < 1 or bits % WORD_BITS:
            raise ValueError(
                f"a block of {vectors} vectors of {bits} elements has no codes; it needs one of "
                f"{BLOCK_SIZES} vectors, and a multiple of {WORD_BITS} elements"
            )
        return cls(
            torch.zeros(rows, bits // WORD_BITS, vectors, dtype=torch.int32, device=device),
            torch.zeros(rows, vectors, dtype=torch.bfloat16, device=device),
            torch.zeros(rows, bits, dtype=torch.bfloat16, device=device),
        )

    @staticmethod
    def row_bytes(vectors: int, bits: int) -> int:
        return vectors * bits // 8 + 2 * vectors + 2 * bits


class Queries(NamedTuple):
    values: torch.Tensor
    """float32 [groups, queries, bits]."""
    planes: torch.Tensor
    """int32 [groups, queries, words, PLANES]: each bit of the levels, lowest first, packed like signs."""
    steps: torch.Tensor
    """float32 [groups, queries]."""


class HashKernel(BaseKernel):
    """A kernel whose work is ordered like the calling thread's own torch operations.

    Its hooks get contiguous tensors, none of them empty, and must not follow a row number out of range.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._bit_values = (1 << torch.arange(WORD_BITS)).int().to(device.torch_device)
        self._plane_numbers = torch.arange(PLANES, dtype=torch.int32)[:, None].to(device.torch_device)

    @property
    def evidence(self) -> Evidence:
        """A backend's tests run no hash kernel, so its level does not carry over."""
        return self.levels.get(self.device.platform, Evidence.NAMES_ONLY)

    def encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None:
        """Write float32 `blocks` [n, vectors, bits] to the int32 `rows` [n], skipping any out of range."""
        shape = (len(rows), codes.scales.shape[1], codes.means.shape[1])
        _require(blocks, "blocks", torch.float32, shape, codes)
        _require(rows, "rows", torch.int32, shape[:1], codes)
        if len(rows):
            self._encode(blocks.contiguous(), rows.contiguous(), codes)

    def score(self, queries: torch.Tensor, rows: torch.Tensor, codes: Codes) -> torch.Tensor:
        """Estimates each query's largest product with a vector of each of its group's blocks.

        float32 `queries` [groups, queries, bits] and int32 `rows` [groups, n] give float32 [groups, queries,
        n]. A row that is out of range scores minus infinity.
        """
        _require(queries, "queries", torch.float32, (None, None, codes.means.shape[1]), codes)
        _require(rows, "rows", torch.int32, (len(queries), None), codes)
        scores = queries.new_empty(*queries.shape[:2], rows.shape[1])
        if scores.numel():
            self._score(self._rounded(queries.contiguous()), rows.contiguous(), codes, scores)
        return scores

    @abstractmethod
    def _encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None: ...

    @abstractmethod
    def _score(self, queries: Queries, rows: torch.Tensor, codes: Codes, scores: torch.Tensor) -> None:
        """`values . mean + step * max(scale * (MIDDLE * bits - distance))` over a block's vectors.

        The distance sums each plane's Hamming distance from the signs, times 2 to the plane's number.
        """

    def _pack(self, bits: torch.Tensor) -> torch.Tensor:
        """[..., 32] of 0 and 1 to int32 [...]."""
        return (bits * self._bit_values).sum(-1, dtype=torch.int32)

    def _rounded(self, values: torch.Tensor) -> Queries:
        steps = values.abs().amax(-1, keepdim=True).clamp_(min=1e-20).div_(MIDDLE)
        levels = (values / steps).add_(MIDDLE + 0.5).int().view(*values.shape[:2], -1, 1, WORD_BITS)
        return Queries(values, self._pack(levels >> self._plane_numbers & 1), steps.squeeze(-1))


def _require(
    tensor: torch.Tensor, what: str, dtype: torch.dtype, shape: tuple[int | None, ...], codes: Codes
) -> None:
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype != dtype or tensor.device != codes.signs.device:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{what} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; give {dtype} [{sizes}] on "
            f"{codes.signs.device}"
        )
