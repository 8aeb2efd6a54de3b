"""The C hash kernel, cross-compiled for aarch64 and run under qemu-user, against plain arithmetic."""

import random
import struct
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parent.parent / "kernels" / "kvhal_kernels" / "csrc"
ROWS, WORDS, VECTORS, BITS, STEP = 3, 3, 32, 96, 0.25


def packed(bits, word):
    return sum(bit << at for at, bit in enumerate(bits[32 * word : 32 * word + 32]))


def test_it_encodes_and_scores(tmp_path):
    flags = ["-std=c11", "-O3", "-static", "-Wall", "-Wextra", "-Werror", "-I", SOURCES]
    program = tmp_path / "driver"
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-o", program, HERE / "hash_driver.c"], check=True)
    noise = random.Random(0)
    blocks = [[noise.choices(range(-3, 8), k=BITS) for _ in range(VECTORS)] for _ in range(ROWS)]
    levels = noise.choices(range(16), k=BITS)
    query = [STEP * (level - 7.5) for level in levels]
    floats = [*(value for block in blocks for vector in block for value in vector), *query, STEP]
    planes = [packed([level >> plane & 1 for level in levels], w) for w in range(WORDS) for plane in range(4)]
    request = struct.pack(f"<{len(floats)}f{len(planes)}I", *floats, *planes)
    reply = subprocess.check_output(["qemu-aarch64", program], input=request)

    signs, scores = [], []
    for block in blocks:
        mean = [sum(column) / VECTORS for column in zip(*block, strict=True)]
        differences = [[a - b for a, b in zip(vector, mean, strict=True)] for vector in block]
        signs += [packed([d > 0 for d in vector], word) for word in range(WORDS) for vector in differences]
        products = (
            sum(map(abs, vector)) / BITS * sum(q if d > 0 else -q for q, d in zip(query, vector, strict=True))
            for vector in differences
        )
        scores.append(sum(q * m for q, m in zip(query, mean, strict=True)) + max(products))
    found = struct.unpack(f"<{len(signs)}I{ROWS}f", reply)
    assert list(found[:-ROWS]) == signs
    assert found[-ROWS:] == pytest.approx(scores, abs=0.3)  # Scales are rounded to bfloat16.
