"""`kvhal status` and `kvhal clear` on a real Valkey."""
# ruff: noqa: F811 - the fixtures are imported

import pytest

from tests.cli.upkeep import PROMPT, column, fill, kvhal  # noqa: F401
from tests.engine.rig import RECORD_BYTES, records_in
from tests.service.conftest import folder, open_sidecar  # noqa: F401
from tests.stores.servers import Valkey

PASSWORD = "never-shown"


@pytest.fixture
def store(enter):
    return enter(Valkey(password=PASSWORD))


def test_it_is_listed_and_only_kvhals_keys_are_cleared(kvhal, store, monkeypatch):
    others = [b"kvhal-v1:notes", b"session"]
    for name in others:
        store.call("SET", name, "mine")
    for model in ("first", "second"):
        fill(remote_url=store.url, model=model)
    monkeypatch.setenv("KVHAL_REMOTE_URL", store.url)
    before = sorted(store.call("KEYS", "*"))
    report = kvhal("status", "--json")
    assert column(report, "used_bytes") == {"valkey": 8 * RECORD_BYTES}
    assert {row["model"]: row["records"]["valkey"] for row in report["namespaces"]} == {
        "first": 4,
        "second": 4,
    }
    assert PASSWORD not in kvhal("status") + str(report)
    assert sorted(store.call("KEYS", "*")) == before
    assert column(kvhal("clear", "--model", "first", "--yes", "--json"), "deleted_records") == {"valkey": 4}
    assert [row["model"] for row in kvhal("status", "--json")["namespaces"]] == ["second"]
    kvhal("clear", "--yes")
    assert sorted(store.call("KEYS", "*")) == others


def test_a_sidecar_clears_all_three_tiers(kvhal, store, cpu, folder, open_sidecar, open_rig):
    open_sidecar(disk_path=folder, remote_url=store.url)
    rig, place = open_rig(cpu, server=folder / "socket"), ("--server", folder / "socket", "--json")
    rig.store(PROMPT)
    kvhal("clear", *place, "--yes", "--tier", "memory", "--tier", "disk")
    assert column(kvhal("status", *place), "records") == {"memory": 0, "disk": 0, "valkey": 4}
    assert rig.restore(PROMPT).tokens_by_tier == {"valkey": len(PROMPT)}
    assert rig.cache.flush()
    assert column(kvhal("clear", *place, "--yes"), "deleted_records") == {"memory": 4, "disk": 4, "valkey": 4}
    assert rig.restore(PROMPT).tokens == 0
    assert rig.cache.flush()
    assert (store.call("DBSIZE"), records_in(folder)) == (0, [])


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_store_that_is_down_is_a_failure_and_the_disk_is_still_cleared(kvhal, store, folder, fault):
    fill(disk_path=folder, remote_url=store.url)
    getattr(store, fault)()
    places = ("--disk-path", folder, "--remote-url", store.url, "--timeout", "1s", "--json")
    report = kvhal("clear", *places, "--yes", code=1)
    assert column(report, "deleted_records") == {"disk": 4, "valkey": 0}
    assert [name for name, problem in column(report, "problem").items() if problem] == ["valkey"]
    assert PASSWORD not in str(report)


def test_a_user_who_may_not_delete_is_told(kvhal, store):
    fill(remote_url=store.url)
    store.call("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@all", "-@write")
    url = store.url.replace(f":{PASSWORD}@", "reader:secret@")
    assert column(kvhal("status", "--remote-url", url, "--json"), "records") == {"valkey": 4}
    assert "permission" in kvhal("clear", "--remote-url", url, "--yes", code=1)
    assert store.call("DBSIZE") == 8
