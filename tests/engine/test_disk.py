"""The disk tier as the engine uses it. tests/tiers has it under several processes."""

import ctypes
import os
import resource

import pytest

from kvhal.tiers import disk
from tests.engine.rig import CHUNK, RECORD_BYTES, Layers, Rig, eventually, records_in, tokens_of
from tests.tiers.folders import run_with_own_mounts, used_bytes

PROMPT = tokens_of(1, 5)
LARGE = Layers(token_bytes=1500)  # Records of 100 KiB: ten fill the smallest disk_size.


def flip(at):
    return lambda data, _other: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "one byte of the magic": flip(0),
    "one byte of the checksum": flip(20),
    "one byte of the key": flip(50),
    "one byte of the header's padding": flip(4000),
    "one byte of the payload": flip(5000),
    "the last byte": flip(RECORD_BYTES - 1),
    "short": lambda data, _other: data[:-1],
    "long": lambda data, _other: data + b"\0",
    "empty": lambda *_: b"",
    "another key's record": lambda _data, other: other,
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_a_counted_miss_then_dropped_and_stored_afresh(cpu, open_rig, tmp_path, damage):
    with Rig(cpu, disk_path=tmp_path) as rig:
        rig.store(PROMPT)
    file = rig.record_of(tmp_path, PROMPT, 2)
    whole = file.read_bytes()
    rig = open_rig(cpu, disk_path=tmp_path)
    assert rig.shard.lookup(PROMPT) == len(PROMPT)
    if change := DAMAGE[damage]:
        file.write_bytes(change(whole, rig.record_of(tmp_path, PROMPT, 3).read_bytes()))
    else:
        file.unlink()
    result, failure = rig.restore(PROMPT), "corrupt" if change else "missing"
    assert (result.tokens, result.failure, result.failed_at) == (2 * CHUNK, failure, 2 * CHUNK)
    rig.assert_idle()
    assert (rig.count(f"failed_restores.{failure}"), rig.count("corrupt_records.disk")) == (1, bool(change))
    assert not file.exists()
    assert rig.shard.lookup(PROMPT) == 2 * CHUNK
    rig.store(PROMPT)
    rig.assert_idle()
    assert file.read_bytes() == whole


def test_a_write_cut_short_is_never_visible(cpu, open_rig, tmp_path, monkeypatch, quick_retries):
    def fill_half(_tier, drafts):
        os.write(drafts[0].descriptor, ctypes.string_at(drafts[0].bytes, drafts[0].size // 2))
        raise OSError("cut short")

    rig = open_rig(cpu, disk_path=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(disk.DiskTier, "_fill", fill_half)
        rig.store(PROMPT)
        rig.assert_idle()
    assert (list(tmp_path.glob("*/*/*")), rig.count("unwritten_records.disk")) == ([], 5)
    assert open_rig(cpu, disk_path=tmp_path).shard.lookup(PROMPT) == 0
    eventually(lambda: rig.store(PROMPT) and rig.cache.flush() and len(records_in(tmp_path)) == 5)
    assert open_rig(cpu, disk_path=tmp_path).restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_prompt_stored_in_steps_loses_its_end_before_its_start(cpu, open_rig, tmp_path):
    settings = {"blocks": 48, "disk_path": tmp_path, "disk_size": "2MiB"}
    rig, reader = open_rig(cpu, LARGE, **settings), open_rig(cpu, LARGE, **settings)
    prompt = tokens_of(1, 10)
    for chunks in (3, 6, 10):
        rig.store(prompt[: chunks * CHUNK])
    for name in range(2, 10):
        rig.assert_idle()
        assert reader.shard.lookup(prompt) == (12 - name) * CHUNK
        rig.store(tokens_of(name, 1))


def test_a_prompt_larger_than_the_disk_keeps_its_start(cpu, open_rig, tmp_path):
    prompt = tokens_of(1, 14)
    with Rig(cpu, LARGE, blocks=56, disk_path=tmp_path, disk_size="2MiB") as rig:
        rig.store(prompt)
    assert rig.count("unwritten_records.disk") == 4
    assert open_rig(cpu, LARGE, blocks=56, disk_path=tmp_path).restore(prompt).tokens == 10 * CHUNK


def test_a_hit_in_memory_counts_as_a_use_on_disk(cpu, open_rig, tmp_path):
    older, newer = tokens_of(1, 5), tokens_of(2, 5)
    with Rig(cpu, LARGE, blocks=20, disk_path=tmp_path, disk_size="2MiB") as rig:
        rig.store(older)
        rig.store(newer)
        assert rig.restore(older).tokens_by_tier == {"memory": len(older)}
        rig.store(tokens_of(3, 5))
    reader = open_rig(cpu, LARGE, blocks=20, disk_path=tmp_path).shard
    assert (reader.lookup(older), reader.lookup(newer)) == (len(older), 0)


def test_three_times_the_limit_over_restarts_stays_within_it(cpu, tmp_path):
    for name in range(12):
        with Rig(cpu, LARGE, blocks=24, disk_path=tmp_path, disk_size="2MiB") as rig:
            if name:
                assert rig.restore(tokens_of(name - 1, 6)).tokens_by_tier == {"disk": 6 * CHUNK}
            rig.store(tokens_of(name, 6))
        assert (len(records_in(tmp_path)), rig.count("unwritten_records.disk")) == (10 if name else 6, 0)
        assert used_bytes(tmp_path) <= 2 << 20


def test_a_lowered_limit_takes_effect_with_no_write(cpu, open_rig, tmp_path):
    with Rig(cpu, LARGE, blocks=32, disk_path=tmp_path) as rig:
        for name in range(4):
            rig.store(tokens_of(name, 8))
    assert len(records_in(tmp_path)) == 32
    rig = open_rig(cpu, LARGE, blocks=32, disk_path=tmp_path, disk_size="2MiB")
    eventually(lambda: len(records_in(tmp_path)) <= 10)
    assert used_bytes(tmp_path) <= 2 << 20
    assert [rig.shard.lookup(tokens_of(name, 8)) // CHUNK for name in range(4)] == [0, 0, 2, 8]


def test_the_folder_may_be_removed_under_a_live_cache(cpu, open_rig, tmp_path):
    folder = tmp_path / "cache"
    rig = open_rig(cpu, disk_path=folder, memory_size=f"{RECORD_BYTES}B")
    rig.store(PROMPT)
    rig.assert_idle()
    folder.rename(tmp_path / "gone")
    assert (rig.shard.lookup(PROMPT), rig.restore(PROMPT).failure) == (0, "missing")
    rig.store(PROMPT)
    rig.assert_idle()
    assert open_rig(cpu, disk_path=folder).restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_file_size_limit_stops_saves_but_not_serving(cpu, open_rig, tmp_path):
    rig, limits = open_rig(cpu, disk_path=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (RECORD_BYTES - 1, limits[1]))
    try:
        rig.store(PROMPT)
        rig.assert_idle()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (rig.count("unwritten_records.disk"), rig.count("tier_healthy.disk")) == (5, 0)
    assert list(tmp_path.glob("*/*/*")) == []
    assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}


def test_a_really_full_or_read_only_disk_stops_saves_but_not_serving(tmp_path):
    run_with_own_mounts("tests.engine.on_own_tmpfs", tmp_path)
