"""The sign codes of csrc/host_hash.c, on the calling thread."""

import ctypes
from collections.abc import Mapping
from ctypes import c_int, c_int64, c_void_p
from typing import ClassVar

import torch

from kvhal.hal import Device, Evidence
from kvhal.hal.sparse_kernel import Codes, HashKernel, Queries
from kvhal_kernels.library import load_library, path_names

ABI_VERSION = 1


class NativeHashKernel(HashKernel):
    name = "native"
    priority = 100
    levels: ClassVar[Mapping[str, Evidence]] = {"cpu": Evidence.HARDWARE}

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._library = library = load_library("host_hash", ABI_VERSION)
        library.kvhal_encode.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_void_p]
        library.kvhal_score.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int]
        self.paths = path_names(library)
        """The ways of counting bits that this processor runs. The last is used."""

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.cpu_addressable

    def describe(self) -> str:
        return self.paths[-1]

    def _encode(self, blocks: torch.Tensor, rows: torch.Tensor, codes: Codes) -> None:
        mean = blocks.new_empty(blocks.shape[-1])
        self._library.kvhal_encode(
            _codes(codes), blocks.data_ptr(), rows.data_ptr(), len(rows), mean.data_ptr()
        )

    def _score(self, queries: Queries, rows: torch.Tensor, codes: Codes, scores: torch.Tensor) -> None:
        asked, path = _struct(queries, queries.steps.shape), len(self.paths) - 1
        self._library.kvhal_score(
            _codes(codes), asked, rows.data_ptr(), rows.shape[1], scores.data_ptr(), path
        )


def _codes(codes: Codes) -> ctypes.Array[c_int64]:
    return _struct((codes.signs, codes.scales, codes.means), codes.signs.shape)


def _struct(tensors: tuple[torch.Tensor, ...], sizes: tuple[int, ...]) -> ctypes.Array[c_int64]:
    """Both of the library's structures are pointers and then sizes, of 64 bits each."""
    return (c_int64 * (len(tensors) + len(sizes)))(*(tensor.data_ptr() for tensor in tensors), *sizes)
