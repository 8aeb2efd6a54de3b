"""The hash kernels as Triton's compiler takes them."""

import inspect

from triton.compiler import ASTSource

from kvhal_kernels import hash_triton_program as programs
from kvhal_kernels.hash_triton import VECTORS_PER_PROGRAM

TYPES = dict.fromkeys(("blocks", "values", "steps", "scores"), "*fp32")
TYPES |= dict.fromkeys(("rows", "signs", "planes"), "*i32") | dict.fromkeys(("scales", "means"), "*i16")
TYPES |= dict.fromkeys(("row_count", "count", "per_group"), "i32")
SIZES = {"WORDS": 4, "VECTORS": 16, "BLOCKS": VECTORS_PER_PROGRAM // 16}
PROGRAMS = ("encode_blocks", "score_blocks")


def hash_source(name):
    program = getattr(programs, name)
    constants = {argument: SIZES[argument] for argument in program.arg_names if argument in SIZES}
    signature = {argument: TYPES[argument] for argument in program.arg_names if argument not in SIZES}
    if "constexprs" in inspect.signature(ASTSource).parameters:  # After Triton 3.2.
        signature |= dict.fromkeys(constants, "constexpr")
    return ASTSource(program, signature, constants)
