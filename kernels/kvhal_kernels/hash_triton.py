"""Launches hash_triton_program.py, on any accelerator whose vendor has a Triton."""

import importlib
from collections.abc import Mapping
from typing import ClassVar

import torch

from kvhal.hal import Device, Evidence
from kvhal.hal.sparse_kernel import Codes, HashKernel, Queries
from kvhal_kernels.triton_kernel import TritonKernel, triton_version

VECTORS_PER_PROGRAM = 512


class TritonHashKernel(HashKernel):
    name = "triton"
    priority = 40
    levels: ClassVar[Mapping[str, Evidence]] = {**TritonKernel.levels, "sim": Evidence.SIMULATED}

    def __init__(self, device: Device) -> None:
        self._version = triton_version(device)
        self._programs = importlib.import_module("kvhal_kernels.hash_triton_program")
        super().__init__(device)

    @classmethod
    def serves(cls, device: Device) -> bool:
        return TritonKernel.serves(device)

    def describe(self) -> str:
        return f"Triton {self._version}"

    def _encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None:
        row_count, words, vectors = codes.signs.shape
        launch = self._programs.encode_blocks[(len(rows),)]
        launch(blocks, rows, *_tensors(codes), row_count, WORDS=words, VECTORS=vectors)

    def _score(self, queries: Queries, rows: torch.Tensor, codes: Codes, scores: torch.Tensor) -> None:
        (row_count, words, vectors), (groups, per_group, count) = codes.signs.shape, scores.shape
        blocks = VECTORS_PER_PROGRAM // vectors
        launch = self._programs.score_blocks[groups * per_group, -(-count // blocks)]
        counts = row_count, count, per_group
        launch(*queries, rows, *_tensors(codes), scores, *counts, WORDS=words, VECTORS=vectors, BLOCKS=blocks)


def _tensors(codes: Codes) -> tuple[torch.Tensor, ...]:
    return codes.signs, codes.scales.view(torch.int16), codes.means.view(torch.int16)
