import pytest

from tests.released import stored, valkey
from tests.released.snapshots import RELEASES
from tests.stores.servers import Valkey


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_what_a_release_stored_hits(release):
    with Valkey() as server:
        valkey.load(release, server)
        stored.assert_restores("valkey", large=True, remote_url=server.url)
