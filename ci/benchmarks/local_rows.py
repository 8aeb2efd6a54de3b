"""The rows that need no vLLM server. `python -m benchmarks.local_rows [PART ...]` prints them alone."""

import sys

from benchmarks import local_rows_kernels, local_rows_scale, local_rows_tiers
from benchmarks.row import Row
from kvhal.bench.kernels import torch_threads

PARTS = {
    "kernels": local_rows_kernels.on_the_cpu,
    "accelerator": local_rows_kernels.on_an_accelerator,
    "disk": local_rows_tiers.disk,
    "valkey": local_rows_tiers.valkey,
    "mooncake": local_rows_tiers.mooncake,
    "keys": local_rows_scale.keys,
    "long-prompt": local_rows_scale.long_prompt,
    "full-memory": local_rows_scale.full_memory,
    "full-disk": local_rows_scale.full_disk,
}


def rows(*parts: str) -> list[Row]:
    with torch_threads(1):
        return [row for part in parts or PARTS for row in PARTS[part]()]


if __name__ == "__main__":
    for row in rows(*sys.argv[1:]):
        print(f"{row.measure}: {row.result} (target: {row.target}; met: {row.met})")
        for name, spread in row.figures.items():
            print(f"    {name}: {spread:.3g} {row.unit}")
