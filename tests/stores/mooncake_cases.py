"""test_mooncake.py runs these in a network namespace."""

import json
import mmap
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import torch

import kvhal
from kvhal import Cache, SetupError
from kvhal.native import address_of
from kvhal.tiers.contract import check_tier
from kvhal.tiers.mooncake import name_of
from kvhal.tiers.tier import AbandonedReadError
from tests.engine.rig import CHUNK, eventually, tokens_of
from tests.stores.scenarios import (
    LARGE,
    LARGE_LAYERS,
    PROMPT,
    assert_recovers,
    assert_refused_at_once,
    key_of,
    open_tier,
    serve_without,
    share_a_prompt,
)
from tests.stores.servers import HOST, Mooncake, MooncakeMaster, free_port, require_own_network
from tests.tiers.prompts import CHUNKS, RECORD, held, save

TIMEOUT = "2s"  # The client keeps the first that a process gives it.
SLOT_BYTES = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def own_network():
    require_own_network()


@pytest.fixture(scope="module")
def shared_store():
    with Mooncake() as store:
        yield store


@pytest.fixture(scope="module")
def shared_user(shared_store):
    with closing(User(shared_store.url)) as user:
        user.tier.prepare()
        yield user


@pytest.fixture
def user(shared_user):
    shared_user.tier.clear(None)
    shared_user.calls.clear()
    return shared_user


@pytest.fixture
def store(shared_store, user):
    return shared_store


class Spy:
    """Notes the calls that reach the real client."""

    def __init__(self, client, calls):
        self._client, self._calls = client, calls

    def __getattr__(self, name):
        return lambda *given: self._calls.append((name, *given)) or getattr(self._client, name)(*given)


class User:
    """A tier with a pool of eight slots."""

    def __init__(self, url):
        self.tier, self.calls = open_tier(url, TIMEOUT), []
        self.pool = memoryview(mmap.mmap(-1, 8 * SLOT_BYTES))
        self.slots = [self.pool[start : start + SLOT_BYTES] for start in range(0, len(self.pool), SLOT_BYTES)]
        client = self.tier._mooncake.MooncakeDistributedStore
        self.tier._mooncake = type(
            "Module", (), {"MooncakeDistributedStore": lambda: Spy(client(), self.calls)}
        )
        self.tier.use_pool(self.pool)
        self.close = self.tier.close

    def put(self):
        """The key and the content, or None if the store declines."""
        key, self.slots[0][:] = secrets.token_bytes(48), secrets.token_bytes(SLOT_BYTES)
        return (key, bytes(self.slots[0])) if self.tier.write(key, self.slots[0], None) else None

    def arguments_of(self, name):
        return [call[1:] for call in self.calls if call[0] == name]


def test_the_contract(store):
    check_tier(lambda: open_tier(store.url, TIMEOUT))


def test_one_cache_hits_what_another_stored_with_settings_from_a_file(cpu, store, tmp_path, monkeypatch):
    content = {"local_hostname": HOST, "metadata_server": "P2PHANDSHAKE", "global_segment_size": 0}
    content |= {"master_server_address": f"{HOST}:{store.master.port}", "local_buffer_size": "1mb"}
    (tmp_path / "mooncake.json").write_text(json.dumps(content))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    share_a_prompt(cpu, "mooncake://", "mooncake")


def test_a_writer_lends_memory_and_registers_its_pool_once_and_a_looker_does_neither(enter):
    master = enter(MooncakeMaster())
    url = f"mooncake://{HOST}:{master.port}?global_segment_size=32mb&local_buffer_size=4096"
    writer, looker = (enter(closing(User(url))) for _ in range(2))
    writer.tier.prepare()
    key, content = writer.put()
    assert (writer.tier.read(key, writer.slots[7]), writer.slots[7]) == (SLOT_BYTES, content)
    assert looker.tier.contains([key]) == [True]
    address = f"{HOST}:{master.port}"
    assert writer.arguments_of("setup") == [(HOST, "P2PHANDSHAKE", 32 << 20, 4096, "tcp", "", address)]
    assert looker.arguments_of("setup")[0][2:4] == (0, 0)
    assert writer.arguments_of("register_buffer") == [(address_of(writer.pool), len(writer.pool))]


def test_memory_outside_the_pool_is_registered_for_the_call(user):
    (key, content), into = user.put(), memoryview(bytearray(SLOT_BYTES))
    assert (user.tier.read(key, into), into) == (SLOT_BYTES, content)
    assert [call[0] for call in user.calls[2:]] == ["register_buffer", "batch_get_into", "unregister_buffer"]


def test_concurrent_reads_share_a_call_that_never_repeats_a_key(user):
    records = [user.put() for _ in range(3)]
    asked = [*records, records[0], records[0]]
    with ThreadPoolExecutor(len(asked)) as threads:
        with user.tier._reading:  # As if a call were under way.
            sizes = threads.map(user.tier.read, [key for key, _ in asked], user.slots[1:])
            eventually(lambda: len(user.tier._waiting) == len(asked))
        assert list(sizes) == [SLOT_BYTES] * len(asked)
    assert all(bytes(slot) == content for slot, (_, content) in zip(user.slots[1:], asked, strict=False))
    assert [len(call[0]) for call in user.arguments_of("batch_get_into")] == [3, 1, 1]


@pytest.fixture
def answer(user, monkeypatch):
    """Has a call of the client give a code that this store cannot be made to give."""

    def set_code(call, code):
        with user.tier.connection() as client:
            monkeypatch.setitem(vars(client), call, lambda *_: [code])

    return set_code


def test_a_read_that_outlasts_its_lease_is_a_miss(user, answer):
    key, _ = user.put()
    answer("batch_get_into", -707)
    assert user.tier.read(key, user.slots[1]) is None


def test_a_tenant_at_its_quota_is_a_full_store(user, answer):
    answer("batch_put_from", -1700)
    assert user.put() is None


def test_a_transfer_that_the_client_gave_up_on_abandons_its_buffer(user, answer, monkeypatch):
    key, _ = user.put()
    answer("batch_get_into", -800)
    assert user.tier.read(key, user.slots[1]) is None
    monkeypatch.setattr("kvhal.tiers.mooncake._GIVES_UP_S", 0)
    with pytest.raises(AbandonedReadError):
        user.tier.read(key, user.slots[1])


def test_look_ups_go_in_calls_of_512_keys(user):
    keys = [secrets.token_bytes(48) for _ in range(4096)] + [user.put()[0]]
    assert user.tier.contains(keys) == [False] * 4096 + [True]
    assert [len(call[0]) for call in user.arguments_of("batch_is_exist")] == [512] * 8 + [1]


def test_a_damaged_record_is_replaced_though_it_is_leased_and_puts_keep_old_values(
    cpu, store, user, open_rig
):
    writer, reader = (open_rig(cpu, LARGE_LAYERS, remote_url=store.url, **LARGE) for _ in range(2))
    key = key_of(writer, PROMPT, 2)
    assert user.tier.write(key, memoryview(bytearray(writer.shard.spaces[0].record_bytes)), None)
    writer.store(PROMPT)
    writer.assert_idle()
    result = reader.restore(PROMPT)
    assert (result.tokens, result.failure) == (2 * CHUNK, "corrupt")
    reader.assert_idle()
    assert user.tier.contains([key]) == [False]
    writer.store(PROMPT)
    writer.assert_idle()
    result = reader.restore(PROMPT)
    assert (result.tokens, result.tokens_by_tier["mooncake"] >= CHUNK) == (len(PROMPT), True)


def test_clearing_spares_others_objects(user):
    keys, client = [user.put()[0] for _ in range(3)], user.tier._client._client
    others = ["other", "kvhal-v1-notes", f"x{name_of(keys[0])}"]
    assert client.batch_put_from(others, [address_of(user.pool)] * 3, [10] * 3) == [0] * 3
    assert user.tier.clear(None) == 3
    assert (user.tier.contains(keys), client.batch_is_exist(others)) == ([False] * 3, [1] * 3)


def test_tensors(cpu, store):
    tensor = torch.rand(3, 500_000)
    with kvhal.TensorStore(cpu, remote_url=store.url) as tensors:
        for value in (tensor[0], tensor):
            tensors.put("name", value)
            assert torch.equal(tensors.get("name"), value)


def test_a_store_held_full_by_look_ups_drops_saves_then_takes_them_for_ever(enter, caplog):
    user = enter(closing(User(enter(Mooncake(32 << 20, default_kv_lease_ttl=1500)).url)))
    keys, done = [], threading.Event()

    def hold():
        while not done.wait(0.02):
            user.tier.contains(keys[:])

    with ThreadPoolExecutor(1) as threads:
        threads.submit(hold)
        try:
            while record := user.put():
                keys.append(record[0])
                assert len(keys) < 1000
            assert "is full" in caplog.text
            assert any(user.tier.read(key, user.slots[1]) for key in keys)
        finally:
            done.set()
    for _ in range(64):
        eventually(user.put)
    assert not user.tier.write(bytes(48), memoryview(mmap.mmap(-1, 33 << 20)), None)


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_lost_members_records_are_misses_and_are_not_written_late(enter, caplog, fault):
    store = enter(Mooncake(32 << 20, client_ttl=600))
    user = enter(closing(User(store.url)))
    key, content = user.put()
    getattr(store.owner, fault)()
    assert user.tier.contains([key]) == [True]
    assert user.tier.read(key, user.slots[1]) is None
    assert "count as misses" in caplog.text
    with pytest.raises(ConnectionError, match="did not take the transfer"):
        user.put()
    if fault == "stop":
        store.owner.resume()
        eventually(lambda: user.tier.read(key, user.slots[2]))
        assert (bytes(user.slots[1]), bytes(user.slots[2])) == (bytes(SLOT_BYTES), content)


def test_a_read_cut_off_in_the_middle_writes_nothing_once_it_has_returned(enter):
    """Its slot is by then another record's, already verified."""
    store, key, size_bytes = enter(Mooncake(128 << 20, client_ttl=600)), bytes(48), 96 << 20
    tier, threads = enter(closing(open_tier(store.url, TIMEOUT))), enter(ThreadPoolExecutor(1))
    assert tier.write(key, memoryview(bytearray(b"x") * size_bytes), None)
    for _ in range(20):
        into = mmap.mmap(-1, size_bytes)
        read = threads.submit(tier.read, key, memoryview(into))
        while not (into[0] or read.done()):
            time.sleep(0.001)
        store.owner.stop()
        cut_off, as_left = read.result() is None, into[:]
        store.owner.resume()
        if cut_off and as_left[0]:
            break
    else:
        pytest.fail("no read was caught in the middle")
    eventually(lambda: tier.read(key, memoryview(mmap.mmap(-1, size_bytes))))
    assert as_left.count(b"x") == into[:].count(b"x") < size_bytes


def test_serving_goes_on_through_every_fault_and_hits_resume(cpu, enter, open_rig):
    store = enter(Mooncake(64 << 20, client_ttl=3))
    store.master.kill()
    rigs = [open_rig(cpu, remote_url=store.url, timeout=TIMEOUT) for _ in range(2)]
    serve_without("mooncake", rigs[0])
    store.master.start()
    assert_recovers("mooncake", *rigs)
    for node, fault, remedy in [
        (store.master, "kill", "start"),
        (store.master, "stop", "resume"),
        (store.owner, "kill", "start"),
    ]:
        print(type(node).__name__, fault)
        getattr(node, fault)()
        if node is store.master:
            serve_without("mooncake", rigs[0])
        else:
            assert rigs[0].store(tokens_of(9, 2)).tokens == 2 * CHUNK
        getattr(node, remedy)()
        assert_recovers("mooncake", *rigs)


def test_a_full_store_keeps_the_newest_prompts(enter):
    tier = enter(closing(open_tier(enter(Mooncake(32 << 20)).url, TIMEOUT)))
    assert [save(tier, prompt) for prompt in range(180)] == [CHUNKS] * 180
    assert held(tier, [0, 1, 177, 178, 179]) == [0, 0, CHUNKS, CHUNKS, CHUNKS]


def test_an_object_that_another_has_only_begun_is_not_reported_as_written(enter):
    store, key = enter(Mooncake(32 << 20, client_ttl=600)), bytes(48)
    stuck, tier = (enter(closing(User(store.url))) for _ in range(2))
    assert stuck.put()
    assert tier.put()
    store.owner.stop()
    writing = enter(ThreadPoolExecutor(1)).submit(stuck.tier.write, key, stuck.slots[0], None)
    eventually(lambda: tier.tier._client._client.get_size(name_of(key)) == -703)
    with suppress(ConnectionError):  # Its own put fails, if the other's has given up by then.
        assert not tier.tier.write(key, RECORD, None)
    store.owner.resume()
    writing.exception()


def test_a_killed_master_fails_every_call_without_the_client(enter):
    store = enter(Mooncake(32 << 20))
    user = enter(closing(User(store.url)))
    assert user.put()
    store.master.kill()
    user.calls.clear()
    assert_refused_at_once(user.tier)
    assert user.calls == []


LEAVER = """
import contextlib, sys, threading
from kvhal.tiers.mooncake import MooncakeTier, RemoteUrl
tier, busy = MooncakeTier(RemoteUrl(sys.argv[1]), 10), threading.Event()
def ask():
    with contextlib.suppress(ConnectionError):
        while tier.contains([bytes(48)]):
            busy.set()
threading.Thread(target=ask, daemon=True).start()
assert busy.wait(60)
"""


def test_a_process_that_ends_during_a_call_ends_cleanly(store):
    assert subprocess.run([sys.executable, "-c", LEAVER, store.url]).returncode == 0


def test_a_failed_look_up_is_not_a_hit(store, user):
    store.master.stop()
    try:
        with pytest.raises(ConnectionError, match="did not answer"):
            user.tier.contains([bytes(48)])
    finally:
        store.master.resume()
    eventually(lambda: user.put())


@pytest.mark.parametrize("absent", ["a killed master", "a stopped master", "the metadata server"])
def test_joining_which_would_halt_the_process_waits_for_servers_that_run(enter, absent):
    master = enter(MooncakeMaster())
    url = f"mooncake://{HOST}:{master.port}"
    if absent == "the metadata server":
        url += f"?metadata_server=http://user:s3cr3t%40{HOST}:{free_port()}/metadata"
    else:
        (master.kill if absent == "a killed master" else master.stop)()
    user = enter(closing(User(url)))
    with pytest.raises(ConnectionError, match=f"{absent.split()[-1]} at .* does not answer") as raised:
        user.tier.prepare()
    assert user.calls == []
    assert "s3cr3t" not in str(raised.value)


def test_the_protocol_is_passed_through_and_one_that_the_client_lacks_is_refused(cpu, store):
    with pytest.raises(SetupError, match="could not join over 'pigeon'"):
        Cache(cpu, memory_size="1MiB", remote_url=f"{store.url}?protocol=pigeon", timeout="60s")
