"""Who may connect, what is refused, and the status port."""

import contextlib
import os
import socket
import stat
import struct
import urllib.error
import urllib.request
from unittest import mock

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvhal import SetupError
from kvhal.cli import main
from kvhal.format.space import KeySpace
from kvhal.sidecar import protocol as p
from kvhal.sidecar.client import SidecarClient
from kvhal.sidecar.connection import Connection
from kvhal.sidecar.http import StatusServer
from kvhal.sidecar.wire import LARGEST_MESSAGE_BYTES, ProtocolError, Wire, encode
from kvhal.stats import Stats
from kvhal.store.interface import MOST_RECORDS, Batch
from tests.engine.rig import WAIT_S, eventually, tokens_of

PROMPT = tokens_of(1, 4)
HELLO = p.Hello(p.VERSION)
SPACE = KeySpace(bytes(16), b"{}", 16, 4, None, 64)


def opening(records=((0, 0),), spaces=1, chunks=2, space=SPACE):
    return p.Open(
        Batch([space] * spaces, [chunk.to_bytes(32, "big") for chunk in range(chunks)], records), True
    )


def connect(folder):
    return Connection(str(folder / "socket"), WAIT_S)


def test_only_the_owner_or_the_named_group_can_open_the_socket(open_sidecar, folder):
    open_sidecar().close()
    for group, mode in ((None, 0o600), (str(os.getgid()), 0o660)):
        with contextlib.closing(open_sidecar(group)):
            assert stat.S_IMODE((folder / "socket").stat().st_mode) == mode
    with pytest.raises(SetupError, match="for group 'no-such-group'"):
        open_sidecar("no-such-group")


def test_it_takes_neither_a_living_sidecars_socket_nor_another_file(open_sidecar, folder):
    with contextlib.closing(open_sidecar()):
        with pytest.raises(SetupError, match="a sidecar already serves"):
            open_sidecar()
        connect(folder).close()
    (folder / "socket").write_text("mine")
    with pytest.raises(SetupError, match="is not a socket"):
        open_sidecar()
    assert (folder / "socket").read_text() == "mine"


@pytest.mark.parametrize(
    ("requests", "reason"),
    [
        ([p.Hello(p.VERSION + 1)], "upgrade kvhal for the sidecar"),
        ([p.Flush()], "opens with one Hello"),
        ([HELLO, HELLO], "out of turn"),
        ([struct.pack("<I", LARGEST_MESSAGE_BYTES + 1)], "over the limit"),
        ([HELLO, struct.pack("<I", 3) + b"\x80\x04."], "malformed"),
        ([HELLO, p.Next()], "out of turn"),
        ([HELLO, opening([(0, 2)])], "not valid here"),
        ([HELLO, opening([(1, 0)])], "not valid here"),
        ([HELLO, opening(), p.Commit(1)], "not valid here"),
        ([HELLO, opening(), p.Release(0), p.Release(0)], "not valid here"),
        ([HELLO, opening(), opening()], "not allowed at this point"),
        ([HELLO, opening(), p.Next()], "not allowed at this point"),  # It would get round the client's quota.
        ([HELLO, opening([(0, -1)])], "malformed"),
        ([HELLO, opening(spaces=0)], "malformed"),
        ([HELLO, opening(chunks=MOST_RECORDS + 1)], "raise chunk_tokens"),
        ([HELLO, opening(spaces=513, chunks=256)], "raise chunk_tokens"),
        ([HELLO, p.Locate([bytes(48)] * (p.MOST_KEYS + 1))], "malformed"),
        ([HELLO, p.Ping({str(name): 1 for name in range(257)})], "malformed"),
        ([HELLO, p.Run(0, b"")], "not valid here"),
    ],
)
def test_a_bad_request_is_refused_and_service_goes_on(open_sidecar, open_rig, cpu, folder, requests, reason):
    sidecar, rig = open_sidecar(), open_rig(cpu, server=folder / "socket")
    rig.store(PROMPT)
    lifeline, theirs = socket.socketpair()
    with socket.socket(socket.AF_UNIX) as connection, lifeline, theirs:
        connection.connect(str(folder / "socket"))
        first, *rest = (one if isinstance(one, bytes) else encode(one) for one in requests)
        socket.send_fds(connection, [first], [theirs.fileno()])
        if rest:
            connection.sendall(b"".join(rest))
        wire = Wire(connection, msgspec.msgpack.Decoder(p.Reply))
        while not isinstance(reply := wire.receive(WAIT_S), p.Refusal):
            pass
        assert reason in reply.reason
    eventually(lambda: sidecar.state.store.pool.pinned_bytes == 0)
    assert rig.restore(PROMPT).tokens == len(PROMPT)


def test_connections_past_the_limit_are_refused_until_one_ends(open_sidecar, folder, monkeypatch):
    monkeypatch.setattr(p, "MOST_CONNECTIONS", 2)
    sidecar = open_sidecar()
    connections = [connect(folder) for _ in range(2)]
    with pytest.raises(ProtocolError, match="limit of 2 connections"):
        connect(folder)
    for connection in connections:
        connection.close()
    eventually(lambda: sidecar.connections == 0)
    connect(folder).close()


def test_a_sidecar_that_cannot_start_a_thread_says_so_and_goes_on(open_sidecar, folder):
    open_sidecar()
    at_its_limit = mock.patch("threading.Thread.start", side_effect=RuntimeError)
    with at_its_limit, pytest.raises(ProtocolError, match=r"cannot start the thread.*raise ulimit -u"):
        connect(folder)
    connect(folder).close()


def test_a_client_that_cannot_start_its_thread_leaves_no_connection(open_sidecar, folder):
    sidecar = open_sidecar()
    at_its_limit = mock.patch("kvhal.sidecar.client.start_thread", side_effect=SetupError("no thread"))
    # The error's traceback keeps the client alive, so the garbage collector cannot close for it.
    with at_its_limit, pytest.raises(SetupError) as refusal:
        SidecarClient(str(folder / "socket"), WAIT_S, Stats(), "an engine")
    eventually(lambda: sidecar.connections == 0)
    assert "no thread" in str(refusal.value)


def test_the_status_port_reports_and_changes_nothing(open_sidecar, open_rig, cpu, folder):
    sidecar, rig = open_sidecar(), open_rig(cpu, server=folder / "socket")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.closing(StatusServer(sidecar, "127.0.0.1", 0)) as status:
        port = status.server_address[1]

        def get(page, data=None):
            with direct.open(f"http://127.0.0.1:{port}{page}", data, WAIT_S) as reply:
                return reply.read().decode()

        def metrics():
            families = text_string_to_metric_families(get("/metrics"))
            return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

        rig.store(PROMPT)
        rig.restore(PROMPT)
        eventually(lambda: metrics().get(("kvhal_restored_tokens_total", "memory")) == len(PROMPT))
        assert (metrics()["kvhal_engines",], metrics()["kvhal_pool_bytes",]) == (1, 1 << 20)
        assert get("/healthz") == "ok\n"
        assert f"process {os.getpid()} on cpu:0" in get("/status")
        for page, data, code in (("/clear", None, 404), ("/status", b"{}", 501)):
            with pytest.raises(urllib.error.HTTPError, match=str(code)):
                get(page, data)
        with pytest.raises(SetupError, match="change --http-port"):
            StatusServer(sidecar, "127.0.0.1", port)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --server"),
        (["--server", "/" + "x" * 108], "give a shorter one"),
        (["--server", "/proc/kvhal/socket"], "no socket can be made"),
        (["--server", "socket", "--memory-size", "8"], "no unit"),
    ],
)
def test_the_command_names_what_is_wrong(capsys, monkeypatch, flags, message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", *flags]) == 2
    assert message in capsys.readouterr().err
