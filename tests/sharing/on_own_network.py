"""Run by test_remote.py in a network namespace, as Mooncake's clients listen on every interface."""

from tests.sharing.pair import pair, require_hit, stored_by
from tests.stores.servers import Mooncake


def test_engines_share_through_mooncake(llama, tmp_path):
    with Mooncake() as store, pair(tmp_path, llama, remote_url=store.url, memory_size="16MiB") as engines:
        for writer, reader in (engines, engines[::-1]):
            require_hit(reader, *stored_by(writer), "mooncake")
