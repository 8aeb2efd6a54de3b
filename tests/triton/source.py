"""The kernel as Triton's compiler takes it, with the types that a launch gives its arguments."""

import inspect

from triton.compiler import ASTSource

from kvhal_kernels.triton_kernel import PIECE_BYTES
from kvhal_kernels.triton_program import copy_pieces


def source(aligned, piece_bytes=PIECE_BYTES):
    constants = {"PIECE_BYTES": piece_bytes, "ALIGNED": aligned}
    counts = dict.fromkeys(("pieces", "blocks", "blocks_per_slot", "to_host"), "i32")
    signature = {"words": "*i64", "base": "i64", **counts}
    assert [*signature, *constants] == copy_pieces.arg_names
    if "constexprs" in inspect.signature(ASTSource).parameters:  # After Triton 3.2.
        signature |= dict.fromkeys(constants, "constexpr")
    return ASTSource(copy_pieces, signature, constants)
