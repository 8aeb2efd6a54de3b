"""Native reads from Valkey, against a server that is scripted byte by byte."""

import contextlib
import socket
import threading
import time

import pytest

from kvhal.format import record
from kvhal.tiers import RemoteUrl
from kvhal.tiers.connections import SocketPool
from kvhal.tiers.read_queue import TIMED_OUT, UNSURE, VERIFIED, library
from kvhal.tiers.valkey_direct import encode, open_read_queue
from tests.engine.rig import eventually

RECORD = bytearray(b"\r\n$-efg" * 7)  # It looks like the protocol, and ends in parts of 40 bytes and of 9.
record.write_checksum(memoryview(RECORD))
LAST_PART = b"$9\r\n" + RECORD[40:]
HIT = b"*3\r\n$2\r\n49\r\n$40\r\n%b\r\n%b\r\n" % (RECORD[:40], LAST_PART)
REQUEST = b"*4\r\n$4\r\nMGET\r\n$4\r\nhead\r\n$6\r\nhead:0\r\n$6\r\nhead:1\r\n"


class Server:
    """It gives each request the next reply, in pieces, and then says no more. None hangs up."""

    def __init__(self, *replies, piece=1000):
        self._replies, self._piece, self.requests = list(replies), piece, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.connection = None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while self._replies:
            with contextlib.suppress(OSError), self.listener.accept()[0] as self.connection:
                self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.requests.append([])
                self._converse()

    def _converse(self):
        request = b""
        while part := self.connection.recv(4096):
            if (request := request + part).endswith(REQUEST):
                self.requests[-1].append(request)
                if (reply := self._replies.pop(0)) is None:
                    return
                for start in range(0, len(reply), self._piece):
                    self.connection.sendall(reply[start : start + self._piece])
                    time.sleep(0.001)
                request = b""


@contextlib.contextmanager
def reading(server, url="valkey://host", timeout_s=60):
    def read(count=1):
        """Each record's bytes if it is verified, and else its outcome."""
        memory, outcomes = memoryview(bytearray(count * len(RECORD))), {}
        request = encode([b"MGET", b"head", b"head:0", b"head:1"])
        for number in range(count):
            assert queue.submit(number, memory, number * len(RECORD), len(RECORD), request)
        queue.wake()
        for number in range(count):
            queue.await_end(number, 60)
            outcomes.update(queue.collect())
        return [
            bytes(memory[number * len(RECORD) :][: len(RECORD)])
            if outcomes[number] == VERIFIED
            else outcomes[number]
            for number in range(count)
        ]

    sockets = SocketPool(timeout_s, 60)
    queue = open_read_queue(RemoteUrl(url), server.listener.getsockname(), sockets, 40, library(), bool)
    queue._most_threads = 1
    with server.listener, contextlib.closing(queue):
        yield read


@pytest.mark.parametrize("piece", [1, 2, 7, 1000])
def test_hits_share_a_connection_that_logs_in_once_however_they_are_cut(piece):
    server = Server(b"+OK\r\n" * 2 + HIT, HIT, piece=piece)
    with reading(server, "valkey://me:secret@host/3") as read:
        assert read() + read() == [RECORD] * 2
    login = b"*3\r\n$4\r\nAUTH\r\n$2\r\nme\r\n$6\r\nsecret\r\n*2\r\n$6\r\nSELECT\r\n$1\r\n3\r\n"
    assert server.requests == [[login + REQUEST, REQUEST]]


def test_many_records_take_one_round_trip_and_damage_to_one_spares_the_others():
    with reading(server := Server(HIT + HIT.replace(LAST_PART, LAST_PART.upper()) + HIT)) as read:
        assert read(3) == [RECORD, UNSURE, RECORD]
    assert server.requests == [[REQUEST * 3]]


@pytest.mark.parametrize(
    "reply",
    [
        b"*3\r\n$-1\r\n$-1\r\n$-1\r\n",
        HIT.replace(LAST_PART, b"$-1"),
        HIT.replace(LAST_PART, b"$2\r\nef"),
        HIT.replace(LAST_PART, b"$90\r\n" + bytes(90)),
        HIT.replace(b"\n49\r", b"\n48\r"),
        b"-MOVED 1 elsewhere:1\r\n",
    ],
)
def test_any_other_reply_ends_the_read_at_once_and_its_connection(reply):
    with reading(server := Server(reply, HIT)) as read:
        assert read() + read() == [UNSURE, RECORD]
    assert server.requests == [[REQUEST], [REQUEST]]


@pytest.mark.parametrize(("reply", "outcome"), [(HIT[:-4], TIMED_OUT), (None, UNSURE)])
def test_a_connection_that_failed_is_not_used_again(reply, outcome):
    with reading(server := Server(reply, HIT), timeout_s=1) as read:
        assert read() + read() == [outcome, RECORD]
    assert len(server.requests) == 2


def test_an_idle_connection_that_the_server_has_closed_costs_no_read():
    with reading(server := Server(HIT, HIT)) as read:
        assert read() == [RECORD]
        server.connection.shutdown(socket.SHUT_RDWR)
        assert read() == [RECORD]
    assert server.requests == [[REQUEST], [REQUEST]]


def test_after_one_timeout_no_read_waits_on_another_idle_connection():
    memory, listener = memoryview(bytearray(2 * len(RECORD))), socket.create_server(("127.0.0.1", 0))
    queue = open_read_queue(
        RemoteUrl("valkey://host"), listener.getsockname(), SocketPool(1, 60), 40, library(), bool
    )
    queue._most_threads, asked = 2, []

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=note_requests, args=[listener.accept()[0]], daemon=True).start()

    def note_requests(connection):
        with connection, contextlib.suppress(OSError):
            while connection.recv(4096):
                asked.append(connection)

    def ask(number):
        """Returns the connection that the read came on."""
        before = len(asked)
        assert queue.submit(number, memory, number % 2 * len(RECORD), len(RECORD), REQUEST)
        queue.wake()
        eventually(lambda: len(asked) > before)
        return asked[-1]

    def outcome(number):
        queue.await_end(number, 60)
        return dict(queue.collect())[number]

    threading.Thread(target=accept, daemon=True).start()
    with listener, contextlib.closing(queue):
        old = [ask(0), ask(1)]
        for number, connection in enumerate(old):
            connection.sendall(HIT)
            assert outcome(number) == VERIFIED
        assert (ask(2) in old, outcome(2)) == (True, TIMED_OUT)
        for number in range(3, 13):
            connection = ask(number)
            assert connection not in old
            connection.sendall(HIT)
            assert outcome(number) == VERIFIED
