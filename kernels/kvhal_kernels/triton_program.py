"""The Triton gather and scatter over a pointer table of pieces.py. Importing it imports Triton.

It keeps to what Triton 3.2 and the vendors' forks have. Its loop is a `while`, as some interpreters cannot
run a `for` whose bound is known only at run time.
"""

import triton
import triton.language as tl

_COUNTS = ["base", "pieces", "blocks", "blocks_per_slot", "to_host"]


# With nothing specialised on a value, all compiling is done by the self-test and none while serving.
@triton.jit(do_not_specialize=_COUNTS)  # type: ignore[untyped-decorator]
def copy_pieces(  # type: ignore[no-untyped-def]
    words, base, pieces, blocks, blocks_per_slot, to_host, PIECE_BYTES: tl.constexpr, ALIGNED: tl.constexpr
):
    ids = words + 6 * pieces
    slots = ids + blocks
    item = tl.program_id(0).to(tl.int64)
    while item < pieces.to(tl.int64) * blocks:
        position = item // pieces
        piece = words + 6 * (item % pieces)
        block = tl.load(ids + position)
        paged = tl.load(piece) + block * tl.load(piece + 1)
        packed = base + tl.load(slots + position // blocks_per_slot) + blocks_per_slot * tl.load(piece + 2)
        packed += position % blocks_per_slot * tl.load(piece + 3) + tl.load(piece + 4)
        size = tl.where(block < 0, 0, tl.load(piece + 5)).to(tl.int32)
        source = tl.where(to_host != 0, paged, packed)
        target = tl.where(to_host != 0, packed, paged)
        if ALIGNED:
            # Without these promises each access is 4 bytes wide, not 16.
            out_of = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
            into = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
            at = tl.arange(0, PIECE_BYTES // 4)
            inside = at < size // 16 * 4
        else:
            out_of = source.to(tl.pointer_type(tl.int8))
            into = target.to(tl.pointer_type(tl.int8))
            at = tl.arange(0, PIECE_BYTES)
            inside = at < size
        tl.store(into + at, tl.load(out_of + at, mask=inside), mask=inside)
        item += tl.num_programs(0)
