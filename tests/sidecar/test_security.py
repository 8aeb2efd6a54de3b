"""What the product listens on, and what it does with bytes that are not its own."""

import contextlib
import os
import pickle  # noqa: TID251 - to show that the product does not read one
import socket
import struct
import subprocess
import sys
import urllib.request
from unittest import mock

import pytest

from kvhal.sidecar import protocol as p
from kvhal.sidecar.http import StatusServer
from kvhal.sidecar.wire import encode
from tests.engine.rig import RECORD_BYTES, WAIT_S, eventually, records_in, tokens_of

PROMPT = tokens_of(1, 4)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_unless_asked_the_sidecar_opens_no_port(folder):
    command = ["unshare", "-rn", sys.executable, "-m", "kvhal", "serve", "--memory-size=1MiB"]
    with subprocess.Popen([*command, f"--server={folder}/socket"], stderr=subprocess.PIPE) as sidecar:
        try:
            assert any(b"Serving at" in line for line in sidecar.stderr)
            with pytest.raises(subprocess.TimeoutExpired):
                sidecar.wait(0.5)
            with open(f"/proc/{sidecar.pid}/net/sockstat") as sockets:
                counts = {line.split()[0]: line.split()[2] for line in sockets}
        finally:
            sidecar.kill()
    assert (counts["TCP:"], counts["UDP:"]) == ("0", "0")


class Marker:
    """Unpickled, it makes a folder."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def test_a_pickle_is_only_malformed_bytes_on_the_socket_and_in_a_tier(open_sidecar, open_rig, cpu, folder):
    data = pickle.dumps(Marker(marker := folder / "unpickled"))
    sidecar = open_sidecar(memory_size=f"{RECORD_BYTES}B", disk_path=folder)
    rig = open_rig(cpu, server=folder / "socket")
    for opening in (b"", encode(p.Hello(p.VERSION))):
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.connect(str(folder / "socket"))
            connection.sendall(opening + struct.pack("<I", len(data)) + data)
            assert b"malformed" in replies.read()
    rig.store(PROMPT)
    assert rig.cache.flush()
    for record in records_in(folder):
        record.write_bytes(data.ljust(RECORD_BYTES, b"\0"))
    assert rig.restore(PROMPT).failure == "corrupt"
    assert sidecar.state.store.figures()["corrupt_records.disk"]
    assert rig.store(tokens_of(2, 1)).tokens == rig.restore(tokens_of(2, 1)).tokens > 0
    assert not marker.exists()
    pickle.loads(data)
    assert marker.exists()


@pytest.fixture
def status_port(open_sidecar, folder):
    with contextlib.closing(StatusServer(open_sidecar(disk_path=folder), "127.0.0.1", 0)) as status:
        yield status.server_address[1]


def get(port, page):
    with _direct.open(f"http://127.0.0.1:{port}{page}", timeout=WAIT_S) as reply:
        return reply.read().decode()


def test_the_status_port_asks_no_name_server(open_sidecar):
    with mock.patch("socket.gethostbyaddr", side_effect=OSError) as look_up:
        StatusServer(open_sidecar(), "127.0.0.1", 0).close()
    assert not look_up.called


def test_the_status_port_answers_again_after_threads_could_not_start(status_port):
    with mock.patch("threading.Thread.start", side_effect=RuntimeError):
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", status_port), WAIT_S) as connection:
                assert connection.recv(1) == b""
    assert get(status_port, "/healthz") == "ok\n"


def test_the_status_port_shows_no_key_model_or_path(status_port, open_rig, cpu, folder):
    """It has no authentication, so it may show nothing that would need it."""
    rig = open_rig(cpu, server=folder / "socket", model="private-model", namespace="private-namespace")
    rig.store(PROMPT)
    assert rig.cache.flush()
    eventually(lambda: "stored_tokens" in get(status_port, "/status"))
    pages = "".join(get(status_port, page) for page in ("/healthz", "/metrics", "/status"))
    secrets = ["private", str(folder), *(record.stem[-16:] for record in records_in(folder))]
    assert len(secrets) == 6
    assert [secret for secret in secrets if secret in pages] == []


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x00\xff\x80\x04\r\n\r\n",
        b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n",
        b"GET /status HTTP/1.1\r\n" + b"Header: value\r\n" * 200 + b"\r\n",
        b"DELETE /status HTTP/1.1\r\n\r\n",
        b"GET /../socket.lock HTTP/1.1\r\n\r\n",
    ],
    ids=["binary", "long-path", "many-headers", "delete", "file"],
)
def test_the_status_port_rejects_malformed_requests_and_goes_on(status_port, request_bytes, capfd):
    with socket.create_connection(("127.0.0.1", status_port), WAIT_S) as connection:
        connection.sendall(request_bytes)
        with contextlib.suppress(ConnectionResetError):
            assert b" 200 " not in connection.recv(1 << 16)
    assert get(status_port, "/healthz") == "ok\n"
    assert "Traceback" not in capfd.readouterr().err
