"""Checks of a hash kernel. Unlike the others they use torch's operators on the device, as its callers do."""

from kvhal.conformance.check import Context, check
from kvhal.hal.sparse_selftest import self_test


@check(probed=True)
def grouped_queries(ctx: Context) -> None:
    self_test(ctx.kernel, vectors=32, bits=128, queries=4, seed=ctx.random.getrandbits(32))


@check()
def one_word_and_one_query(ctx: Context) -> None:
    self_test(ctx.kernel, vectors=16, bits=32, queries=1, seed=ctx.random.getrandbits(32))


@check()
def long_blocks_of_an_odd_number_of_words(ctx: Context) -> None:
    self_test(ctx.kernel, vectors=256, bits=96, queries=2, seed=ctx.random.getrandbits(32))


@check()
def latent_vectors(ctx: Context) -> None:
    self_test(ctx.kernel, vectors=16, bits=576, queries=2, seed=ctx.random.getrandbits(32))
