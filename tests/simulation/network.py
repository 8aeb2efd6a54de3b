"""Unix stream sockets and file descriptors, as Linux has them, for simulated processes."""

import errno
import itertools
import socket
import struct
from collections import deque
from os import geteuid

from tests.simulation.scheduler import Signal


class Endpoint:
    """The kernel's side of a socket. It closes with its last descriptor, counting those in transit."""

    def __init__(self, scheduler):
        self.changed = Signal(scheduler)
        self.peer = None
        self.data = bytearray()
        self.passed = deque()
        """The files that came with `data` or, for a listener, the connections that wait."""
        self.deaf = False
        """Whether nothing more can arrive."""
        self.references = 0

    def stop_reading(self):
        self.deaf = True
        self.changed.wake_all()

    def cut(self):
        self.stop_reading()
        if self.peer is not None:
            self.peer.stop_reading()

    def drop(self):
        self.references -= 1
        if not self.references:
            self.cut()
            while self.passed:
                self.passed.pop().drop()


class Network:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.descriptors = {}
        """For each open descriptor, its process and its file."""
        self.connections = []
        """One end of each connection to a listener."""
        self._listeners = {}
        self._numbers = itertools.count(1 << 20)

    def open(self, file):
        file.references += 1
        self.descriptors[number := next(self._numbers)] = (self.scheduler.current.process, file)
        return number

    def file(self, number):
        if number not in self.descriptors:
            raise OSError(errno.EBADF, "Bad file descriptor")
        return self.descriptors[number][1]

    def close(self, number):
        self.file(number).drop()
        del self.descriptors[number]

    def close_all(self, process):
        for number in [number for number, (owner, _) in self.descriptors.items() if owner is process]:
            self.close(number)

    def socket(self, family=socket.AF_UNIX, *, fileno=None):
        return Socket(self, fileno or self.open(Endpoint(self.scheduler)))

    def socketpair(self):
        one, other = self.socket(), self.socket()
        one.endpoint.peer, other.endpoint.peer = other.endpoint, one.endpoint
        return one, other

    def listen(self, address):
        listener = self.socket()
        self._listeners[address] = listener.endpoint
        return listener

    def connect(self, endpoint, address):
        if (listener := self._listeners.get(address)) is None or listener.deaf:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        endpoint.peer = accepted = Endpoint(self.scheduler)
        accepted.peer, accepted.references = endpoint, 1
        listener.passed.append(accepted)
        listener.changed.wake_all()
        self.connections = [*(other for other in self.connections if not other.deaf), accepted]

    def stat(self, address):
        raise FileNotFoundError(errno.ENOENT, "A simulated socket has no file", address)

    def take_passed(self, endpoint):
        number = self.open(file := endpoint.passed.popleft())
        file.drop()
        return number

    def recv_fds(self, connection, size_bytes, most):
        data, endpoint = connection.recv(size_bytes), connection.endpoint
        return data, [self.take_passed(endpoint) for _ in range(min(most, len(endpoint.passed)))], 0, None


class Socket:
    def __init__(self, network, number):
        self._network, self._switch = network, network.scheduler.switch
        self._number, self._timeout_s = number, None

    def __hash__(self):
        """Not its address, which would give a set of sockets another order in each run."""
        return self._number

    def __enter__(self):
        return self

    @property
    def endpoint(self):
        return self._network.file(self._number)

    def fileno(self):
        return self._number if self._number in self._network.descriptors else -1

    def settimeout(self, timeout_s):
        self._network.file(self._number)
        self._timeout_s = timeout_s

    def setblocking(self, blocks):
        self.settimeout(None if blocks else 0)

    def getsockopt(self, *_):
        return struct.pack("iII", 1, geteuid(), 0)

    def connect(self, address):
        self._switch()
        self._network.connect(self.endpoint, address)

    def accept(self):
        self._switch()
        endpoint = self.endpoint
        endpoint.changed.wait_for(lambda: endpoint.passed or endpoint.deaf)
        if not endpoint.passed:
            raise OSError(errno.EINVAL, "Invalid argument")
        return Socket(self._network, self._network.take_passed(endpoint)), ""

    def send(self, data, flags=0):
        return self.sendmsg([data], [], flags)

    def sendmsg(self, buffers, rights, flags):
        """Now and then it takes only a part, so that a fault can strike in the middle of a message."""
        self._switch()
        if (peer := self.endpoint.peer).deaf:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        data, random = b"".join(buffers), self._network.scheduler.random
        if random.random() < 0.05:
            data = data[: random.randint(1, len(data))]
        for *_, numbers in rights:
            for file in map(self._network.file, numbers):
                file.references += 1
                peer.passed.append(file)
        peer.data += data
        peer.changed.wake_all()
        return len(data)

    def recv(self, size_bytes):
        endpoint = self.endpoint
        if not self.await_input(self._timeout_s):
            raise BlockingIOError if self._timeout_s == 0 else TimeoutError("timed out")
        data = bytes(endpoint.data[:size_bytes])
        del endpoint.data[:size_bytes]
        return data

    def await_input(self, timeout_s):
        endpoint = self.endpoint
        return bool(endpoint.changed.wait_for(lambda: endpoint.data or endpoint.deaf, timeout_s))

    def shutdown(self, how):
        self._switch()
        {socket.SHUT_RD: self.endpoint.stop_reading, socket.SHUT_RDWR: self.endpoint.cut}[how]()

    def close(self, *_):
        self._switch()
        if self.fileno() != -1:
            self._network.close(self._number)

    __exit__ = close


class Poll:
    """`select.poll`, for one socket."""

    def register(self, connection, events):
        if connection.fileno() == -1:
            raise ValueError("file descriptor cannot be a negative integer (-1)")
        self._connection = connection

    def poll(self, timeout_ms):
        return [(self._connection.fileno(), 1)] * self._connection.await_input(timeout_ms / 1000)
