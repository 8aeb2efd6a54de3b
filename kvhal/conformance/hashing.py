"""Checks of a hash kernel. Unlike the others they use torch's operators on the device, as its callers do."""

from kvhal.conformance.check import check
from kvhal.conformance.rig import Rig
from kvhal.hal.sparse_selftest import self_test


@check(probed=True)
def grouped_queries(rig: Rig) -> None:
    self_test(rig.kernel, vectors=32, bits=128, queries=4, seed=rig.random.getrandbits(32))


@check()
def one_word_and_one_query(rig: Rig) -> None:
    self_test(rig.kernel, vectors=16, bits=32, queries=1, seed=rig.random.getrandbits(32))


@check()
def long_blocks_of_an_odd_number_of_words(rig: Rig) -> None:
    self_test(rig.kernel, vectors=256, bits=96, queries=2, seed=rig.random.getrandbits(32))


@check()
def latent_vectors(rig: Rig) -> None:
    self_test(rig.kernel, vectors=16, bits=576, queries=2, seed=rig.random.getrandbits(32))
