# ruff: noqa: F811 - the fixtures are imported
import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from kvhal.admin.messages import Clear, Survey, Working
from kvhal.sidecar.connection import Connection
from kvhal.store.interface import Batch
from kvhal.tiers import ledger
from kvhal.tiers.disk import DiskTier
from tests.cli.upkeep import PROMPT, column, fill, hang, kvhal, on_a_terminal  # noqa: F401
from tests.engine.rig import RECORD_BYTES, WAIT_S, Layers, eventually, records_in, tokens_of
from tests.sidecar.conftest import cpu, folder, one_torch_thread, open_rig, open_sidecar  # noqa: F401


@pytest.fixture
def storage(folder, open_sidecar):
    return open_sidecar(disk_path=folder / "disk", timeout="60s").state.store


@pytest.fixture
def rig(cpu, folder, open_rig, storage):
    return open_rig(cpu, server=folder / "socket", timeout="60s")


@pytest.fixture
def clear(kvhal, folder):
    return lambda *words, code=0: kvhal(
        "clear", "--server", folder / "socket", "--yes", "--json", *words, code=code
    )


def assert_gone(rig, storage, folder):
    assert rig.cache.flush()
    assert rig.shard.lookup(PROMPT) == rig.restore(PROMPT).tokens == 0
    eventually(lambda: storage.pool.used_bytes == storage.pool.pinned_bytes == 0)
    assert records_in(folder / "disk") == []


def test_only_kvhals_records_go_from_every_folder(kvhal, folder, monkeypatch):
    disks = [folder / "a", folder / "b"]
    fill(disk_path=disks, prompt=tokens_of(1, 16))
    assert all(map(records_in, disks))
    bucket = records_in(disks[0])[0].parent
    others = [
        disks[0] / "notes.kv",
        bucket / "notes.kv",
        disks[0] / "kvhal-v2" / records_in(disks[0])[0].name,
    ]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    monkeypatch.setenv("KVHAL_DISK_PATH", f'["{disks[0]}", "{disks[1]}"]')
    report = kvhal("clear", "--yes", "--json")
    assert column(report, "deleted_records") == {"disk": 16}
    assert "no sidecar keeps its own memory tier" in report["not_reached"][0]
    assert sorted(folder.rglob("*.kv")) == sorted(others)
    with ledger.locked(disks[1] / "kvhal-v1/ledger", None) as usage:
        assert usage.total_bytes == 0
    assert column(kvhal("clear", "--yes", "--json"), "deleted_records") == {"disk": 0}


def test_a_flag_spares_what_the_settings_name(kvhal, folder, rig, monkeypatch):
    rig.store(PROMPT)
    fill(disk_path=folder / "other")
    monkeypatch.setenv("KVHAL_SERVER", str(folder / "socket"))
    kvhal("clear", "--disk-path", folder / "other", "--yes")
    assert records_in(folder / "other") == []
    assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}


@pytest.mark.parametrize(("answer", "code", "left"), [("YES\n", 0, 0), ("\n", 1, 4), ("\x04", 1, 4)])
def test_it_asks_first(folder, answer, code, left):
    fill(disk_path=folder)
    done = on_a_terminal(["clear", "--disk-path", folder], answer)
    assert (done.returncode, len(records_in(folder))) == (code, left), done.stderr
    assert ["disk", "4", str(folder)] in [line.split() for line in done.stderr.splitlines()]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --yes"),
        (["--yes", "--model", "mode"], "Those stored here include: 'model'"),
        (["--yes", "--model", ""], "--model is empty"),
        (["--yes", "--tier", "disk", "--tier", "Memory"], "Stop such engines before clearing"),
        (["--yes", "--tier", "remote"], "there is none here; use disk"),
    ],
)
def test_a_mistake_deletes_nothing(kvhal, folder, words, message):
    fill(disk_path=folder)
    assert message in kvhal("clear", "--disk-path", folder, *words, code=2)
    assert len(records_in(folder)) == 4


def test_by_model_takes_all_of_its_shards_and_groups_and_nothing_else(
    kvhal, clear, cpu, folder, open_rig, storage
):
    name, groups = "/models/" + "long/" * 30, (Layers(), Layers(window_tokens=8))
    doomed = [open_rig(cpu, *groups, model=name, shard=shard, server=folder / "socket") for shard in "01"]
    spared = open_rig(cpu, model=name + "2", server=folder / "socket")
    for rig in (*doomed, spared):
        rig.store(PROMPT)
    assert spared.cache.flush()
    assert column(clear("--model", name.rstrip("/")), "deleted_records") == {"memory": 16, "disk": 16}
    assert [rig.shard.lookup(PROMPT) for rig in doomed] == [0, 0]
    assert spared.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}
    (row,) = kvhal("status", "--server", folder / "socket", "--json")["namespaces"]
    assert row["records"] == {"memory": 4, "disk": 4}
    clear("--model", row["fingerprint"])
    assert_gone(spared, storage, folder)


def test_by_tier_says_what_stays_and_the_cache_works_on(clear, rig, storage, folder):
    rig.store(PROMPT)
    report = clear("--tier", "memory")
    assert column(report, "deleted_records") == {"memory": 4}
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}
    report = clear("--tier", "disk")
    assert (column(report, "deleted_records"), records_in(folder / "disk")) == ({"disk": 4}, [])
    assert report["not_reached"][0].startswith("The memory tier keeps 4 records")
    assert rig.restore(PROMPT).tokens_by_tier == {"memory": len(PROMPT)}
    clear()
    assert_gone(rig, storage, folder)
    for name in range(2, 3 + (1 << 20) // RECORD_BYTES // 16):  # Until it evicts.
        assert rig.store(tokens_of(name, 16)).failure is None
    assert storage.pool.evictions
    assert rig.restore(tokens_of(name, 16)).tokens_by_tier == {"memory": 256}


def test_queued_writes_do_not_outlive_a_clear(clear, rig, storage, folder, hang):
    entered, over = hang("write_many")
    rig.store(PROMPT)
    assert entered.wait(WAIT_S)
    with ThreadPoolExecutor(1) as thread:
        clearing = thread.submit(clear)
        eventually(lambda: rig.shard.lookup(PROMPT) == 0)
        over.set()
        assert column(clearing.result(), "deleted_records") == {"memory": 4, "disk": 1}
    assert_gone(rig, storage, folder)


def test_clearing_memory_lets_queued_writes_reach_the_disk(clear, rig, storage, hang):
    entered, over = hang("write_many")
    rig.store(PROMPT)
    assert entered.wait(WAIT_S)
    (queue,) = storage.queues
    with ThreadPoolExecutor(1) as thread, mock.patch.object(queue, "flush", wraps=queue.flush) as flush:
        clearing = thread.submit(clear, "--tier", "memory")
        eventually(lambda: flush.called or clearing.done())
        over.set()
        clearing.result()
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_store_under_way_leaves_nothing_behind(clear, rig, storage, folder):
    batch = Batch(rig.shard.spaces, rig.shard._hashes(PROMPT), [(0, chunk) for chunk in range(4)])
    lease = next(storage.write(batch, bool))
    assert len(lease.offsets) == 4
    clear()
    assert storage.pool.used_bytes == 4 * RECORD_BYTES, "slots that are being filled are not reused"
    lease.commit()
    assert_gone(rig, storage, folder)


def test_a_read_under_way_does_not_refill_memory(clear, rig, storage, folder, monkeypatch, python_reads):
    rig.store(PROMPT)
    clear("--tier", "memory")
    read, reads, over = DiskTier.read, [], threading.Event()

    def late(*given):
        reads.append(size_bytes := read(*given))
        over.wait(WAIT_S)
        return size_bytes

    monkeypatch.setattr(DiskTier, "read", late)
    restoring = rig.shard.restore(PROMPT, rig.allocate(PROMPT))
    eventually(lambda: reads == [RECORD_BYTES] * 4)
    clear()
    over.set()
    assert restoring.result(WAIT_S).tokens == 0
    assert_gone(rig, storage, folder)


def test_a_tier_that_is_not_cleared_yet_does_not_refill_memory(clear, rig, storage, folder, hang):
    rig.store(PROMPT)
    assert rig.cache.flush()
    entered, over = hang("clear")
    with ThreadPoolExecutor(1) as thread:
        clearing = thread.submit(clear)
        assert entered.wait(WAIT_S)
        restored = rig.restore(PROMPT).tokens
        over.set()
        clearing.result()
    assert restored == 0
    assert_gone(rig, storage, folder)


def test_a_command_that_goes_ends_its_survey_but_not_its_clear(open_sidecar, folder, hang):
    fill(disk_path=folder)
    sidecar, (entered, over) = open_sidecar(disk_path=folder, timeout="3600s"), hang("head")
    for request in (Clear(["disk"]), Survey()):
        with contextlib.closing(Connection(str(folder / "socket"), WAIT_S)) as connection:
            connection.ask(request, Working)
    assert entered.wait(WAIT_S)
    eventually(lambda: sidecar.connections == 1)
    over.set()
    eventually(lambda: sidecar.connections == 0)
    assert records_in(folder) == []


def test_clears_during_traffic_never_change_a_byte(clear, rig, storage, folder):
    stop, hits = threading.Event(), []

    def traffic():
        while not stop.is_set():
            rig.store(PROMPT)
            hits.append(rig.restore(PROMPT).tokens)  # The rig compares all of the device's memory.

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(traffic)
        try:
            for words in [(), ("--tier", "memory"), ("--tier", "disk")] * 4:
                clear(*words)
                hits.clear()
                eventually(lambda: len(PROMPT) in hits or running.done())
        finally:
            stop.set()
        running.result()
    clear()
    assert_gone(rig, storage, folder)


def test_a_tier_that_refuses_is_a_failure_and_the_rest_are_cleared(clear, rig, folder, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    rig.store(PROMPT)
    assert rig.cache.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse)
        patch.setattr("kvhal.native.load_optional", lambda *_: None)
        problems = column(clear(code=1), "problem")
    assert (problems["memory"], "Read-only file system" in problems["disk"]) == (None, True)
    assert rig.restore(PROMPT).tokens_by_tier == {"disk": len(PROMPT)}


def test_a_folder_whose_lock_is_never_released_is_a_failure(kvhal, folder):
    fill(disk_path=folder)
    with ledger.locked(folder / "kvhal-v1/ledger", None):
        text = kvhal("clear", "--disk-path", folder, "--yes", "--timeout", "500ms", code=1)
    assert "NOT cleared" in text
    assert "made no progress" in text
    # The work that was left behind must end before the folder goes.
    eventually(lambda: not any(thread.name == "kvhal-admin-tier" for thread in threading.enumerate()))


def test_a_mistyped_folder_or_an_absent_sidecar_is_a_failure(kvhal, folder, monkeypatch):
    assert "there is no folder" in kvhal("clear", "--disk-path", folder / "typo", "--yes", code=1)
    assert list(folder.iterdir()) == []
    fill(disk_path=folder)
    monkeypatch.setenv("KVHAL_SERVER", str(folder / "socket"))
    monkeypatch.setenv("KVHAL_DISK_PATH", str(folder))
    report = kvhal("clear", "--yes", "--json", code=1)
    assert "no sidecar listens" in column(report, "problem")["sidecar"]
    assert column(report, "deleted_records") == {"sidecar": None, "disk": 4}
