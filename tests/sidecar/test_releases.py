"""An engine and a sidecar of different releases: everything misses, and the log says which to upgrade.

The first release's messages are written out here as it sent them.
"""

import contextlib
import socket
import struct
import threading
import time

import msgspec
import pytest

from kvhal.cli import main
from kvhal.sidecar import protocol as p
from kvhal.sidecar.client import PING_S
from tests.engine.rig import WAIT_S, eventually, tokens_of

PROMPT = tokens_of(1, 4)
FIRST_HELLO = {"type": "Hello", "version": 1, "engine": "process 7 on cpu:0", "wants_pool": True}
FIRST_REFUSAL = {
    "type": "Refusal",
    "reason": "the client speaks version 2 and the sidecar 1; install the same release of kvhal for both",
}
LATER_REFUSAL = {"type": "Refusal", "reason": "", "version": p.VERSION + 1, "new_field": []}


def send(connection, fields):
    body = msgspec.msgpack.encode(fields)
    connection.sendall(struct.pack("<I", len(body)) + body)


def receive(connection):
    (length,) = struct.unpack("<I", connection.recv(4, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(connection.recv(length, socket.MSG_WAITALL))


@contextlib.contextmanager
def refusing_sidecar(path, refusal):
    """Gives the greetings that it has heard."""
    greetings = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    greetings.append(receive(connection))
                    send(connection, refusal)

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield greetings
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("mode", ["worker", "server"])
@pytest.mark.parametrize(("refusal", "older"), [(FIRST_REFUSAL, "sidecar"), (LATER_REFUSAL, "client")])
def test_an_engine_misses_until_a_sidecar_of_its_release_comes(
    open_sidecar, open_rig, cpu, folder, caplog, capsys, mode, refusal, older
):
    with refusing_sidecar(folder / "socket", refusal) as greetings:
        rig = open_rig(cpu, server=folder / "socket", transfer_mode=mode)
        assert rig.store(PROMPT).failure == rig.restore(PROMPT).failure == "tier_error"
        assert rig.shard.lookup(PROMPT) == rig.count("tier_healthy.sidecar") == 0
        time.sleep(3 * PING_S)
        assert caplog.text.count(f"upgrade kvhal for the {older}") == len(greetings) == 1
        assert {name: type(greetings[0][name]) for name in FIRST_HELLO} == {
            name: type(value) for name, value in FIRST_HELLO.items()
        }, "the first release must be able to read it"
        assert main(["status", "--server", str(folder / "socket")]) == 1
        assert f"upgrade kvhal for the {older}" in capsys.readouterr().out
    open_sidecar()
    eventually(lambda: rig.store(PROMPT).failure is None)
    assert rig.restore(PROMPT).tokens == len(PROMPT)


@pytest.mark.parametrize(
    ("hello", "older"),
    [(FIRST_HELLO, "client"), ({"type": "Hello", "version": p.VERSION + 1, "new_field": []}, "sidecar")],
)
def test_a_sidecar_gives_another_releases_engine_only_the_remedy(open_sidecar, folder, hello, older):
    sidecar = open_sidecar()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(WAIT_S)
        connection.connect(str(folder / "socket"))
        send(connection, hello)
        reply = receive(connection)
        assert (reply["type"], connection.recv(1)) == ("Refusal", b"")
    assert f"upgrade kvhal for the {older}" in reply["reason"]
    assert not sidecar.state.engines
