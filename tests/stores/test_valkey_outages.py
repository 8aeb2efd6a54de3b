import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from kvhal.tiers import RemoteUrl
from kvhal.tiers.valkey import ValkeyTier
from tests.engine.rig import eventually
from tests.stores.scenarios import assert_refused_at_once
from tests.stores.servers import HOST, Valkey, ValkeyCluster, free_port
from tests.tiers.prompts import CHUNKS, RECORD, held, save, uses_of


@pytest.fixture
def open_tier(enter):
    return lambda url: enter(closing(ValkeyTier(RemoteUrl(url), 20)))


def works(tier, prompt):
    with suppress(ConnectionError):
        return save(tier, prompt) == CHUNKS and held(tier, [prompt]) == [CHUNKS]


@pytest.mark.parametrize("used", [True, False], ids=["killed", "never started"])
@pytest.mark.parametrize("kind", ["one server", "TLS", "a cluster", "a cluster's node"])
def test_a_closed_port_fails_every_call_silently_until_it_opens(enter, open_tier, capfd, caplog, kind, used):
    store = enter(ValkeyCluster() if "cluster" in kind else Valkey(tls=kind == "TLS"))
    node, tier = store.nodes[0] if "node" in kind else store, open_tier(store.url)
    if used:
        assert works(tier, "before")
    node.kill()
    assert_refused_at_once(tier)
    assert (capfd.readouterr().err, caplog.text) == ("", "")
    node.start()
    eventually(lambda: works(tier, "after"))


def test_a_cluster_is_used_again_once_a_replica_has_replaced_the_only_seed(enter, open_tier):
    cluster = enter(ValkeyCluster(cluster_node_timeout=1000))
    seed, replica = cluster.nodes[0], enter(Valkey(cluster_enabled="yes", cluster_port=free_port()))
    replica.call("CLUSTER", "MEET", HOST, seed.port, seed.call("CONFIG", "GET", "cluster-port")[1])
    name = seed.call("CLUSTER", "MYID")
    eventually(lambda: name in replica.call("CLUSTER", "NODES"))
    replica.call("CLUSTER", "REPLICATE", name)
    replica_name = replica.call("CLUSTER", "MYID")
    eventually(lambda: all(replica_name in node.call("CLUSTER", "NODES") for node in cluster.nodes))
    tier = open_tier(f"valkey+cluster://{HOST}:{seed.port}")
    assert works(tier, "before")
    seed.kill()
    replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
    eventually(lambda: works(tier, "after"))


def test_checking_the_port_opens_no_connection_for_each_call(enter, open_tier):
    server = enter(Valkey())
    tier = open_tier(server.url)
    assert works(tier, 0)
    server.call("CONFIG", "RESETSTAT")
    assert works(tier, 1)
    assert b"total_connections_received:1\r" in server.call("INFO", "stats")
    server.call("CLIENT", "KILL", "TYPE", "normal")  # As a server's idle time-out does.
    eventually(lambda: works(tier, 2))


def test_a_look_up_does_not_queue_behind_a_write(enter, open_tier):
    server = enter(Valkey())
    tier, threads = open_tier(server.url), enter(ThreadPoolExecutor(1))
    assert works(tier, "before")
    server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    ((key, recency),) = uses_of("held up", 1)
    writing = threads.submit(tier.write, key, RECORD, recency)
    eventually(lambda: b"blocked_clients:1" in server.call("INFO", "clients"))
    assert held(tier, ["before"]) == [CHUNKS]
    server.call("CLIENT", "UNPAUSE")
    assert writing.result()


def test_a_failed_read_leaves_the_library_no_hold_on_the_buffer(enter, open_tier):
    """The collector would crash the process on a memoryview that is still exported, in the error's frames."""
    server, buffer = enter(Valkey()), bytearray(4096)
    tier = open_tier(server.url)
    assert works(tier, "before")
    server.call("ACL", "SETUSER", "default", "-mget")
    with pytest.raises(ConnectionError, match=r"(?i)permission") as kept:
        tier.read(bytes(48), memoryview(buffer))
    views = [view for view in gc.get_objects() if type(view) is memoryview and _is_of(view, buffer)]
    for view in views:
        view.release()
    assert views
    assert kept.value.__traceback__ is not None


def _is_of(view, buffer):
    with suppress(ValueError):  # It is released.
        return view.obj is buffer
    return False
