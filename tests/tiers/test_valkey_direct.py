"""The direct reader, against a server that is scripted byte by byte."""

import contextlib
import socket
import threading
import time

import pytest

from kvhal.tiers import RemoteUrl
from kvhal.tiers.connections import SocketPool
from kvhal.tiers.valkey_direct import DirectReader

NAMES = [b"head", b"head:0", b"head:1"]
HIT = b"*3\r\n$1\r\n7\r\n$4\r\n\r\n$-\r\n$3\r\nefg\r\n"
REQUEST = b"*4\r\n$4\r\nMGET\r\n$4\r\nhead\r\n$6\r\nhead:0\r\n$6\r\nhead:1\r\n"


class Server:
    """It gives each request the next reply, in pieces, and then says no more. None hangs up."""

    def __init__(self, *replies, piece=1000):
        self._replies, self._piece, self.requests = list(replies), piece, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while self._replies:
            with contextlib.suppress(OSError), self.listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.requests.append([])
                while request := connection.recv(4096):
                    self.requests[-1].append(request)
                    if (reply := self._replies.pop(0)) is None:
                        break
                    for start in range(0, len(reply), self._piece):
                        connection.sendall(reply[start : start + self._piece])
                        time.sleep(0.001)


@contextlib.contextmanager
def reading(server, url="valkey://host", timeout_s=60):
    def read():
        into = memoryview(bytearray(7))
        return reader.read(server.listener.getsockname(), NAMES, b"7", [into[:4], into[4:]]) and bytes(into)

    with server.listener, contextlib.closing(SocketPool(timeout_s, 60)) as sockets:
        reader = DirectReader(RemoteUrl(url), sockets)
        yield read


@pytest.mark.parametrize("piece", [1, 2, 7, 1000])
def test_hits_share_a_connection_that_logs_in_once_however_they_are_cut(piece):
    server = Server(b"+OK\r\n" * 2 + HIT, HIT, piece=piece)
    with reading(server, "valkey://me:secret@host/3") as read:
        assert [read(), read()] == [b"\r\n$-efg"] * 2
    login = b"*3\r\n$4\r\nAUTH\r\n$2\r\nme\r\n$6\r\nsecret\r\n*2\r\n$6\r\nSELECT\r\n$1\r\n3\r\n"
    assert server.requests == [[login + REQUEST, REQUEST]]


@pytest.mark.parametrize(
    "reply",
    [
        b"*3\r\n$-1\r\n$-1\r\n$-1\r\n",
        HIT.replace(b"$3\r\nefg", b"$-1"),
        HIT.replace(b"$3\r\nefg", b"$2\r\nef"),
        HIT.replace(b"$3\r\nefg", b"$30\r\n" + bytes(30)),
        HIT.replace(b"7", b"8"),
        b"-MOVED 1 elsewhere:1\r\n",
    ],
)
def test_any_other_reply_ends_the_read_at_once_and_its_connection(reply):
    with reading(server := Server(reply, HIT)) as read:
        assert [read(), read()] == [False, b"\r\n$-efg"]
    assert server.requests == [[REQUEST], [REQUEST]]


@pytest.mark.parametrize(("reply", "error"), [(HIT[:-4], TimeoutError), (None, ConnectionError)])
def test_a_connection_that_failed_is_not_used_again(reply, error):
    with reading(server := Server(reply, HIT), timeout_s=1) as read:
        with pytest.raises(error):
            read()
        assert read() == b"\r\n$-efg"
    assert len(server.requests) == 2
