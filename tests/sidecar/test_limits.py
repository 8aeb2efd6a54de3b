"""An engine that passes a limit gets a refusal or a miss, and goes on hitting."""

import pytest
import torch

from kvhal import Group, SetupError
from kvhal.engine import exports
from kvhal.sidecar import protocol as p
from kvhal.sidecar import session, wire
from kvhal.sidecar.connection import Connection
from tests.engine.rig import WAIT_S, Layers, Rig, eventually, tokens_of

PROMPT = tokens_of(1, 4)


@pytest.fixture
def sidecar(open_sidecar):
    return open_sidecar(memory_size="4MiB")


@pytest.fixture(params=["worker", "server"])
def mode(request):
    return request.param


@pytest.fixture
def rig(sidecar, open_rig, cpu, folder, mode):
    """Afterwards it still hits, on its first lasting connection."""
    rig = open_rig(cpu, server=folder / "socket", transfer_mode=mode, blocks=1024)
    assert rig.store(PROMPT).tokens == len(PROMPT)
    instance = rig.cache.executor.store.instance
    yield rig
    assert rig.shard.lookup(PROMPT) == rig.restore(PROMPT).tokens == len(PROMPT)
    assert rig.cache.executor.store.instance is instance
    eventually(lambda: sidecar.state.store.pool.pinned_bytes == 0)


def test_more_keys_than_a_message_holds_are_asked_in_several(rig):
    key = rig.shard.spaces[0].key(rig.shard._hashes(PROMPT)[0])
    found = rig.cache.executor.store.locate([bytes(len(key))] * 2 * p.MOST_KEYS + [key])
    assert found == [None] * 2 * p.MOST_KEYS + ["memory"]


def test_a_prompt_with_too_many_records_misses_and_the_log_has_the_remedy(rig, monkeypatch, caplog):
    monkeypatch.setattr(session, "MOST_RECORDS", 4)
    assert rig.store(tokens_of(2, 5)).failure == rig.restore(tokens_of(2, 5)).failure == "tier_error"
    assert "raise chunk_tokens. Serving goes on" in caplog.text


def test_a_transfer_too_large_for_a_message_misses(rig, monkeypatch, caplog):
    monkeypatch.setattr(wire, "LARGEST_MESSAGE_BYTES", 4096)
    assert rig.store(tokens_of(2, 200)).failure == rig.restore(tokens_of(2, 200)).failure == "tier_error"
    assert "over the limit of 4096" in caplog.text
    assert "Traceback" not in caplog.text


def test_very_many_groups_work(rig, cpu):
    wide, prompt = Rig(cpu, *[Layers(count=1)] * 257, blocks=4, cache=rig.cache), tokens_of(2, 1)
    assert wide.store(prompt).tokens == wide.restore(prompt).tokens == len(prompt)


def test_an_engine_that_gets_no_further_connection_misses_meanwhile(rig, sidecar, monkeypatch, caplog):
    with monkeypatch.context() as patch, rig.cache.executor.store.connection():
        patch.setattr(p, "MOST_CONNECTIONS", 2)
        assert (rig.shard.lookup(PROMPT), rig.restore(PROMPT).failure) == (0, "tier_error")
        assert rig.store(tokens_of(2, 1)).failure == "tier_error"
    assert caplog.text.count("limit of 2 connections") == 1


@pytest.mark.parametrize("mode", ["server"])
def test_one_shard_too_many_is_refused(rig):
    def attach(name):
        return rig.cache.attach(Group([torch.zeros(4, 4, 8)], 4), model=str(name))

    for name in range(1, p.MOST_SHARES):
        attach(name)
    with pytest.raises(SetupError, match=f"at most {p.MOST_SHARES} shards"):
        attach("one more")
    assert rig.count("tier_healthy.sidecar") == 1


@pytest.mark.parametrize("mode", ["server"])
def test_the_sidecar_bounds_shares_too_and_a_repeated_one_counts_once(rig, cpu, folder, monkeypatch):
    monkeypatch.setattr(p, "MOST_SHARES", 2)
    body = exports.export(cpu, rig.shard._attachment)
    connection = Connection(str(folder / "socket"), WAIT_S, p.Hello(p.VERSION, "secret", "an engine"))
    replies = [connection.ask(p.Share(number, body), p.Message) for number in (1, 2, 2, 3)]
    connection.close()
    assert replies == [p.Done()] * 3 + [p.Failed("it opens no more memory")]


@pytest.mark.parametrize("mode", ["server"])
def test_a_shard_too_large_to_share_misses(rig, cpu, monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_MESSAGE_BYTES", 4096)
    deep = Rig(cpu, Layers(count=100), blocks=16, cache=rig.cache)
    assert deep.store(PROMPT).failure == "tier_error"
    assert rig.count("tier_healthy.sidecar") == 0
    assert rig.restore(PROMPT).tokens == len(PROMPT)
