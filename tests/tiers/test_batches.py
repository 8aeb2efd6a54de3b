"""Operations on many files, in C and in Python, and the disk tier's writes of many records."""

import contextlib
import errno
import fcntl
import os
import time

import pytest

from kvhal import native
from kvhal.tiers import Recency, file_batch
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.file_batch import File, apply, check, find
from tests.tiers.test_disk import CAPACITY, assert_ledger_is_exact, files
from tests.tiers.writer import LIMIT_BYTES, RECORD_BYTES, key_of


@pytest.fixture(autouse=True, params=["native", "python"])
def implementation(request, monkeypatch):
    assert native.load_optional("file_batch", file_batch.ABI_VERSION)
    if request.param == "python":
        monkeypatch.setattr(native, "load_optional", lambda *_: None)


@pytest.fixture
def tier(tmp_path):
    with contextlib.closing(DiskTier(tmp_path, LIMIT_BYTES)) as tier:
        yield tier


def errors(batch):
    return [file.error for file in batch]


def prompt(name, chunks):
    stamp_ns, record = time.time_ns(), memoryview(bytearray(RECORD_BYTES))
    return [(key_of((name, chunk)), record, Recency(stamp_ns, chunk)) for chunk in range(chunks)]


def test_a_files_life(tmp_path):
    folder, contents = os.fsencode(tmp_path), memoryview(bytearray(b"contents"))
    (tmp_path / "taken").write_bytes(b"other")
    names = [(b"/\xff.draft", b"/new"), (b"/absent/draft", b"/never"), (b"/late.draft", b"/taken")]
    drafts = [File(folder + a, folder + b, native.address_of(contents), 8, 10**18 + 7) for a, b in names]
    drafts = apply(file_batch.create, drafts)
    assert errors(drafts) == [0, errno.ENOENT, 0]
    del drafts[1]
    assert errors(apply(file_batch.create, drafts)) == [errno.EEXIST] * 2
    with open(drafts[0].path, "rb") as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert not os.get_inheritable(drafts[0].descriptor)
    assert errors(apply(file_batch.publish, apply(file_batch.fill, drafts))) == [0, errno.EEXIST]
    assert errors(apply(file_batch.close, drafts)) == [0, 0]
    assert errors(apply(file_batch.unlink, drafts)) == [errno.ENOENT, 0]
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "new": b"contents",
        "taken": b"other",
    }
    new, gone = find([folder + b"/new", folder + b"/never"])
    assert (new.size, new.time_ns, gone) == (8, 10**18 + 7, None)
    check(apply(file_batch.set_time, [File(new.path, time_ns=5)]))
    assert (tmp_path / "new").stat().st_mtime_ns == 5
    with pytest.raises(NotADirectoryError, match="new/below"):
        find([folder + b"/new/below"])


def test_batches_keep_the_newest_prompts_and_an_exact_ledger(tier, tmp_path):
    prompts = [prompt(name, 10) for name in range(CAPACITY // 5)]
    for writes in prompts:
        assert tier.write_many(writes[:3]) + tier.write_many(writes) == [True] * 13
    held = [sum(tier.contains([key for key, _, _ in writes])) for writes in reversed(prompts)]
    assert held[: CAPACITY // 10 + 2] == [10] * (CAPACITY // 10) + [CAPACITY % 10, 0]
    assert_ledger_is_exact(tmp_path)


def test_a_batch_that_does_not_fit_keeps_its_start(tier, tmp_path):
    assert all(tier.write_many(prompt("older", 20)))
    writes, wanted = prompt("long", CAPACITY + 5), [True] * CAPACITY + [False] * 5
    assert tier.write_many(writes) == tier.contains([key for key, _, _ in writes]) == wanted
    assert_ledger_is_exact(tmp_path)


def test_a_batch_that_cannot_be_begun_leaves_no_draft_and_no_open_file(tier, tmp_path):
    writes = prompt("name", 8)
    assert tier.write_many(writes[:1]) == [True]
    (tmp_path / f"kvhal-v1/{writes[5][0][-1]:02x}").symlink_to("nowhere")
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(FileExistsError):
        tier.write_many(writes)
    assert (len(files(tmp_path)), os.listdir("/proc/self/fd")) == (1, descriptors)
    assert_ledger_is_exact(tmp_path)


def test_a_batch_does_not_evict_its_own_record_that_was_there_already(tier):
    oldest = prompt("long", 1)
    assert all(tier.write_many(oldest) + tier.write_many(prompt("other", CAPACITY - 1)))
    writes = prompt("long", 2)
    assert tier.write_many(writes) == tier.contains([key for key, _, _ in writes]) == [True, True]
