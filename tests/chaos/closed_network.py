"""Run in a network namespace of its own: uses the product, and prints what the kernel saw of its traffic.

The kernel's counters see native clients too. The argument is a folder.
"""

import contextlib
import json
import socket
import sys
from pathlib import Path

from kvhal.cli import main
from kvhal.hal import open_device
from tests.engine.rig import Rig, tokens_of
from tests.sidecar.sidecar import SidecarProcess
from tests.stores.servers import Valkey

_LISTEN = "0A"


def traffic():
    """With no route out, whatever is not for loopback fails, and is counted."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counts = {
        names[0] + name: int(value)
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names[1:], values[1:], strict=True)
    }
    counts |= {name: int(value) for name, value in map(str.split, _lines("snmp6"))}
    return {
        "connections": counts["Tcp:ActiveOpens"],
        "datagrams": counts["Udp:OutDatagrams"] + counts.get("Udp6OutDatagrams", 0),
        "unroutable": counts["Ip:OutNoRoutes"] + counts.get("Ip6OutNoRoutes", 0),
    }


def listeners():
    """Their hosts, in the kernel's hex."""
    tcp = [row for name in ("tcp", "tcp6") for row in map(str.split, _lines(name)[1:]) if row[3] == _LISTEN]
    udp = [row for name in ("udp", "udp6") for row in map(str.split, _lines(name)[1:])]
    return sorted(row[1].partition(":")[0] for row in tcp + udp)


def _lines(name):
    file = Path("/proc/net", name)
    return file.read_text().splitlines() if file.exists() else []


def use(name, **settings):
    """Returns the listeners meanwhile."""
    with Rig(open_device("cpu"), **settings) as rig:
        prompt = tokens_of(name, 4)
        assert rig.store(prompt).tokens == rig.shard.lookup(prompt) == rig.restore(prompt).tokens == 64
        assert rig.cache.flush()
        return listeners()


def watch(folder, store):
    def received():
        return int(store.call("INFO", "stats").split(b"total_connections_received:")[1].split()[0])

    tiers = {"disk_path": folder / "disk", "remote_url": store.url}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in tiers.items()]
    received_before, before = received(), traffic()
    seen = {"alone": use(1, **tiers)}
    with SidecarProcess(folder, "--memory-size=1MiB", *flags) as sidecar:
        seen["with_sidecar"] = use(2, server=sidecar.socket)
        with contextlib.redirect_stdout(sys.stderr):
            assert main(["status", f"--server={sidecar.socket}"]) == 0
        seen["traffic"] = {name: count - before[name] for name, count in traffic().items()}
        seen["store"] = {"connections": received() - received_before - 1, "keys": store.call("DBSIZE")}
        before = traffic()
        sidecar.get("/healthz")
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 0))
        own.sendto(b"", own.getsockname())
    seen["own_traffic"] = {name: count - before[name] for name, count in traffic().items()}
    return seen


if __name__ == "__main__":
    with Valkey() as valkey:
        print(json.dumps(watch(Path(sys.argv[1]), valkey)))
