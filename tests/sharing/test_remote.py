import subprocess
import sys
from pathlib import Path

from tests.connectors.vllm_models.engine import new_prompt
from tests.sharing.pair import HIT, await_sharing, pair, require_cold_answer, require_hit, stored_by
from tests.stores.servers import Valkey, ValkeyCluster, in_own_network

PASSWORD = "never-in-a-log"


def test_a_consumer_decodes_what_a_producer_prefilled(llama, tmp_path):
    roles = ("kv_producer", "kv_consumer")
    with (
        Valkey(password=PASSWORD) as store,
        pair(tmp_path, llama, roles, remote_url=store.url, memory_size="16MiB") as (producer, consumer),
    ):
        prompt, own = stored_by(producer)
        require_hit(consumer, prompt, own, "valkey")
        keys = store.call("DBSIZE")
        assert consumer.run(new_prompt(HIT + 9)).counts["stored_tokens"] == 0
        assert consumer.flush()
        assert store.call("DBSIZE") == keys
        producer.wipe_device()
        assert producer.run(prompt).cached_tokens == 0
        for log in (producer.log(), consumer.log()):
            assert (f"valkey://***@127.0.0.1:{store.port}" in log, PASSWORD in log) == (True, False)


def test_engines_share_through_valkey_and_outlive_it(llama, tmp_path):
    with Valkey() as store, pair(tmp_path, llama, remote_url=store.url, memory_size="16MiB") as engines:
        first, second = engines
        require_hit(second, *stored_by(first), "valkey")
        store.kill()
        require_cold_answer(second, first)
        store.start()
        await_sharing(first, second, "valkey")
        await_sharing(second, first, "valkey")
        require_hit(first, *stored_by(second), "valkey")


def test_engines_share_through_a_cluster(llama, tmp_path):
    with (
        ValkeyCluster() as store,
        pair(tmp_path, llama, remote_url=store.url, memory_size="16MiB") as engines,
    ):
        first, second = engines
        for _ in range(30):
            require_hit(second, *stored_by(first), "valkey")
            if all(node.call("DBSIZE") for node in store.nodes):
                return
        raise AssertionError("some node never got a record")


def test_engines_share_through_mooncake():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_own_network.py")]
    ended = subprocess.run(in_own_network(command), capture_output=True, text=True)
    assert (ended.returncode, "1 passed" in ended.stdout) == (0, True), ended.stdout + ended.stderr
