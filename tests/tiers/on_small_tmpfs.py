"""Run in a private mount namespace, with a case's name and an empty folder as the arguments."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvhal.tiers import Recency
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.striped import StripedTier
from tests.tiers.prompts import CHUNKS, RECORD, assert_keeps_the_newest, held, keys_of, save, uses_of
from tests.tiers.test_disk import assert_ledger_is_exact

SIZE_BYTES = 1 << 30


def mount(folder, options):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    return DiskTier(folder, SIZE_BYTES)


def out_of_blocks(folder):
    tier = mount(folder, "size=8m")
    assert_keeps_the_newest([tier], range(40), newest=14)
    assert_ledger_is_exact(folder)


def out_of_inodes(folder):
    assert_keeps_the_newest([mount(folder, "size=64m,nr_inodes=330")], range(60), newest=8)


def striped_over_one_file_system(folder):
    mount(folder, "size=8m")
    tier = StripedTier([DiskTier(folder / name, SIZE_BYTES) for name in "ab"])
    assert_keeps_the_newest([tier], range(40), newest=8)


def striped_over_unequal_file_systems(folder):
    tier = StripedTier([mount(folder / "a", "size=3m"), mount(folder / "b", "size=64m")])
    assert [save(tier, prompt) for prompt in range(40)] == [CHUNKS] * 40
    assert held(tier, range(34, 40)) == [CHUNKS] * 6
    assert sum(held(tier, range(6))) < 6 * CHUNKS


def several_writers(folder):
    mount(folder, "size=8m")
    tiers = [DiskTier(folder, SIZE_BYTES) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        for turn in range(15):
            assert list(threads.map(save, tiers, [(turn, index) for index in range(3)])) == [CHUNKS] * 3
    assert held(tiers[0], [(14, index) for index in range(3)]) == [CHUNKS] * 3
    assert_ledger_is_exact(folder)


def a_prompt_or_a_record_larger_than_the_disk(folder):
    tier = mount(folder, "size=8m")
    taken = save(tier, "long", chunks=200)
    assert 100 < taken < 200
    with pytest.raises(OSError, match="No space"):
        DiskTier(folder, SIZE_BYTES).write(bytes(48), memoryview(bytes(9 << 20)), Recency(time.time_ns(), 0))
    assert tier.contains(keys_of("long", 200)) == [True] * taken + [False] * (200 - taken)


def another_program_takes_all_that_is_freed(folder):
    """A write gives up after a few evictions, and its error makes the guard rest the tier."""
    tier = mount(folder, "size=8m")
    assert [save(tier, prompt) for prompt in range(10)] == [CHUNKS] * 10
    with open(folder / "ballast", "wb", buffering=0) as ballast:

        def fill(*_):
            with contextlib.suppress(OSError):
                ballast.write(bytes(8 << 20))

        fill()
        tier.on_removed = fill
        for key, recency in uses_of("refused", 3):
            with pytest.raises(OSError, match="No space"):
                tier.write(key, RECORD, recency)
    assert held(tier, range(2, 10)) == [CHUNKS] * 8
    (folder / "ballast").unlink()
    tier.on_removed = None
    assert save(tier, "later") == CHUNKS


def room_that_is_freed_is_used(folder):
    tier = mount(folder, "size=8m")
    (folder / "ballast").write_bytes(bytes(6 << 20))
    assert_keeps_the_newest([tier], range(10))
    (folder / "ballast").unlink()
    assert_keeps_the_newest([tier], range(10, 40), newest=14)


CASES = [
    out_of_blocks,
    out_of_inodes,
    striped_over_one_file_system,
    striped_over_unequal_file_systems,
    several_writers,
    a_prompt_or_a_record_larger_than_the_disk,
    another_program_takes_all_that_is_freed,
    room_that_is_freed_is_used,
]

if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
