"""Sign codes in torch's own operators, which have no bit count: the signs are unpacked and multiplied."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from kvhal.hal import Device, Evidence
from kvhal.hal.sparse_kernel import MIDDLE, WORD_BITS, Codes, HashKernel, Queries

# The signs that are unpacked at once.
_MOST_BITS = 1 << 23


class TorchHashKernel(HashKernel):
    name = "torch"
    levels: ClassVar[Mapping[str, Evidence]] = {"cpu": Evidence.HARDWARE, "sim": Evidence.SIMULATED}

    @classmethod
    def serves(cls, device: Device) -> bool:
        """Only the platforms with a sparse adapter: its operators have never been tried elsewhere."""
        return device.torch_type in ("cpu", "cuda")

    def _encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None:
        inside = (rows >= 0) & (rows < len(codes.signs))
        blocks, rows = blocks[inside], rows[inside].long()
        means = blocks.mean(1)
        differences = blocks - means[:, None]
        codes.signs[rows] = self._pack(torch.unflatten(differences > 0, -1, (-1, WORD_BITS))).transpose(1, 2)
        codes.scales[rows] = differences.abs().mean(-1).bfloat16()
        codes.means[rows] = means.bfloat16()

    def _score(self, queries: Queries, rows: torch.Tensor, codes: Codes, scores: torch.Tensor) -> None:
        levels = (self._unpack(queries.planes) << self._plane_numbers).sum(-2).flatten(2)
        rounded = (levels - MIDDLE) * queries.steps[..., None]
        inside = rows.clamp(0, len(codes.signs) - 1)
        at_once = max(1, _MOST_BITS // (len(rows) * codes.signs[0].numel() * WORD_BITS))
        for start in range(0, rows.shape[1], at_once):
            some = inside[:, start : start + at_once].long()
            signs = self._unpack(codes.signs[some].transpose(2, 3)).flatten(3).float().mul_(2).sub_(1)
            products = torch.einsum("gqb,gnvb->gqnv", rounded, signs) * codes.scales[some][:, None]
            centres = queries.values @ codes.means[some].float().transpose(1, 2)
            scores[..., start : start + at_once] = centres + products.amax(-1)
        scores.masked_fill_((inside != rows)[:, None], -torch.inf)

    def _unpack(self, words: torch.Tensor) -> torch.Tensor:
        return (words[..., None] & self._bit_values != 0).int()
