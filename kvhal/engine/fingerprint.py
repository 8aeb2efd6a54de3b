"""Identifies weights by their content, from samples of every tensor: the same on every host, and quick.

Sampling misses a change that leaves all of a tensor's samples as they were, such as an edit to a few rows.
Training, merging and quantising change every sample.
"""

import hashlib
import json
import operator
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from kvhal.errors import SetupError
from kvhal.format.keys import canonical

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_SAMPLE_BYTES = 4096
_SAMPLES_PER_TENSOR = 3
# In a format with no table of tensors to read, samples are spread over the file.
_BLIND_STEP_BYTES = 1 << 20
_LONGEST_HEADER_BYTES = 100 << 20
_READ_THREADS = 16


def fingerprint(weights: str | os.PathLike[str] | Mapping[str, torch.Tensor]) -> str:
    """Of a weight file, a folder of them, or named tensors. Paths and file names play no part."""
    if isinstance(weights, Mapping):
        parts = [_tensor_digest(name, tensor) for name, tensor in weights.items()]
    else:
        try:
            with ThreadPoolExecutor(_READ_THREADS) as pool:
                parts = [
                    part for found in pool.map(_file_digests, weight_files(Path(weights))) for part in found
                ]
        except OSError as error:
            raise SetupError(f"cannot read the weights at {weights}: {error}") from None
    if not parts:
        raise SetupError(
            f"there are no weights in {weights}; give tensors, or {', '.join(WEIGHT_SUFFIXES)} files"
        )
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for file in path.iterdir() if not file.name.startswith((".", *_NOT_WEIGHTS)))
    return sorted(file for file in files if file.suffix in WEIGHT_SUFFIXES)


def _sample_starts(size_bytes: int, samples: int) -> Iterable[int]:
    """From the first byte to the last."""
    if size_bytes <= samples * _SAMPLE_BYTES:
        return range(0, size_bytes, _SAMPLE_BYTES)
    return ((size_bytes - _SAMPLE_BYTES) * step // (samples - 1) for step in range(samples))


def _tensor_digest(name: str, tensor: torch.Tensor) -> bytes:
    if not isinstance(tensor, torch.Tensor):
        raise SetupError(f"the weight {name} is a {type(tensor).__name__}; give only tensors")
    state = hashlib.sha256(canonical([name, str(tensor.dtype), list(tensor.shape)]))
    if tensor.is_meta:
        raise SetupError(f"the tensor {name} has no data in memory; fingerprint the model's folder instead")
    # A lone element counts as contiguous whatever its stride, but cannot be seen as bytes with that stride.
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if samples := [data[at : at + _SAMPLE_BYTES] for at in _sample_starts(data.numel(), _SAMPLES_PER_TENSOR)]:
        copy = bytearray(sum(len(sample) for sample in samples))
        torch.frombuffer(copy, dtype=torch.uint8).copy_(torch.cat(samples))
        state.update(copy)
    return state.digest()


def _file_digests(path: Path) -> list[bytes]:
    with open(path, "rb", buffering=0) as file:
        descriptor, size_bytes = file.fileno(), os.fstat(file.fileno()).st_size
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        if path.suffix == ".safetensors":
            regions = list(_safetensors_regions(path, descriptor, size_bytes))
        else:
            regions = [([size_bytes], 0, size_bytes, max(size_bytes // _BLIND_STEP_BYTES, 1024))]
        digests = []
        for description, start, length, samples in regions:
            state = hashlib.sha256(canonical(description))
            for at in _sample_starts(length, samples):
                state.update(os.pread(descriptor, min(_SAMPLE_BYTES, length - at), start + at))
            digests.append(state.digest())
        return digests


def _safetensors_regions(
    path: Path, descriptor: int, size_bytes: int
) -> Iterator[tuple[list[object], int, int, int]]:
    try:
        (header_bytes,) = struct.unpack("<Q", os.pread(descriptor, 8, 0))
        if header_bytes > _LONGEST_HEADER_BYTES:
            raise ValueError(f"its header claims {header_bytes} bytes")
        for name, tensor in json.loads(os.pread(descriptor, header_bytes, 8)).items():
            if name != "__metadata__":
                start, end = map(operator.index, tensor["data_offsets"])
                if not 0 <= start <= end <= size_bytes - 8 - header_bytes:
                    raise ValueError(f"the tensor {name} lies outside it")
                yield (
                    [name, tensor["dtype"], tensor["shape"]],
                    8 + header_bytes + start,
                    end - start,
                    _SAMPLES_PER_TENSOR,
                )
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(f"{path} is not a safetensors file ({error}); download it again") from None
