"""The sign codes in Triton. Importing it imports Triton.

It keeps to what Triton 3.2 and the vendors' forks have: bits are counted with shifts and masks, and
bfloat16 is handled as 16-bit integers.
"""

import triton
import triton.language as tl


@triton.jit
def _widen(halves):  # type: ignore[no-untyped-def]
    return (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _narrow(values):  # type: ignore[no-untyped-def]
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16)


@triton.jit
def _count_bits(words):  # type: ignore[no-untyped-def]
    words = (words & 0x55555555) + (words >> 1 & 0x55555555)
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    words = (words + (words >> 4)) & 0x0F0F0F0F
    words += words >> 8
    return (words + (words >> 16)) & 63


@triton.jit(do_not_specialize=["row_count"])  # type: ignore[untyped-decorator]
def encode_blocks(  # type: ignore[no-untyped-def]
    blocks, rows, signs, scales, means, row_count, WORDS: tl.constexpr, VECTORS: tl.constexpr
):
    """One program for each block."""
    block = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + block).to(tl.int64)
    if (row >= 0) & (row < row_count):
        vector, bit = tl.arange(0, VECTORS), tl.arange(0, 32)
        sizes = tl.zeros([VECTORS], tl.float32)
        for word in range(WORDS):
            start = blocks + (block * VECTORS * WORDS + word) * 32
            values = tl.load(start + vector[:, None] * (WORDS * 32) + bit[None, :])
            mean = tl.sum(values, 0) / VECTORS
            differences = values - mean[None, :]
            sizes += tl.sum(tl.abs(differences), 1)
            packed = tl.xor_sum((differences > 0).to(tl.int32) << bit[None, :], 1)
            tl.store(signs + (row * WORDS + word) * VECTORS + vector, packed)
            tl.store(means + (row * WORDS + word) * 32 + bit, _narrow(mean))
        tl.store(scales + row * VECTORS + vector, _narrow(sizes / (WORDS * 32)))


@triton.jit(do_not_specialize=["row_count", "count", "per_group"])  # type: ignore[untyped-decorator]
def score_blocks(  # type: ignore[no-untyped-def]
    values,
    planes,
    steps,
    rows,
    signs,
    scales,
    means,
    scores,
    row_count,
    count,
    per_group,
    WORDS: tl.constexpr,
    VECTORS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """One program for each query and each BLOCKS blocks."""
    query = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    row = tl.load(rows + query // per_group * count + at, mask=at < count, other=-1)
    inside = (row >= 0) & (row < row_count)
    row = tl.where(inside, row, 0).to(tl.int64)[:, None]
    vector, bit = tl.arange(0, VECTORS)[None, :], tl.arange(0, 32)[None, :]
    distances = tl.zeros([BLOCKS, VECTORS], tl.int32)
    centres = tl.zeros([BLOCKS, 32], tl.float32)
    for word in range(WORDS):
        mean = _widen(tl.load(means + (row * WORDS + word) * 32 + bit))
        centres += mean * tl.load(values + (query * WORDS + word) * 32 + bit)
        packed = tl.load(signs + (row * WORDS + word) * VECTORS + vector)
        for plane in tl.static_range(4):
            distances += _count_bits(packed ^ tl.load(planes + (query * WORDS + word) * 4 + plane)) << plane
    products = _widen(tl.load(scales + row * VECTORS + vector)) * (
        7.5 * 32 * WORDS - distances.to(tl.float32)
    )
    score = tl.sum(centres, 1) + tl.load(steps + query) * tl.max(products, 1)
    tl.store(scores + query * count + at, tl.where(inside, score, float("-inf")), mask=at < count)
