import json
import subprocess
import sys
import tempfile

from tests.stores.servers import in_own_network

LOOPBACK = "0100007F"


def test_it_connects_only_to_the_configured_store_and_listens_only_on_loopback():
    with tempfile.TemporaryDirectory(prefix="kvhal-") as folder:
        command = in_own_network([sys.executable, "-m", "tests.chaos.closed_network", folder])
        seen = json.loads(subprocess.check_output(command))
    assert seen["store"]["keys"] >= 8
    assert seen["traffic"] == {"connections": seen["store"]["connections"], "datagrams": 0, "unroutable": 0}
    # The store's own port, and then the status port that the sidecar was asked for.
    assert (seen["alone"], seen["with_sidecar"]) == ([LOOPBACK], [LOOPBACK] * 2)
    # The counters do count: this is the test's own request for /healthz, and a datagram to itself.
    assert seen["own_traffic"] == {"connections": 1, "datagrams": 1, "unroutable": 0}
