"""A TCP proxy on loopback that makes every reply later. It needs only the standard library.

    python delaying_proxy.py PORT SERVER_PORT DELAY_S

It holds back the requests, which are small, each by its own clock, so that pipelined ones overlap as they do
on a network. The replies pass through the kernel alone, at whatever speed both ends manage.
"""

import contextlib
import fcntl
import os
import select
import socket
import sys
import threading
import time
from collections import deque

HOST = "127.0.0.1"
PIECE_BYTES = 1 << 20


def serve(port: int, server_port: int, delay_s: float) -> None:
    with socket.create_server((HOST, port)) as listener:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, server_port, delay_s), daemon=True).start()


def _relay(client: socket.socket, server_port: int, delay_s: float) -> None:
    with client, socket.create_connection((HOST, server_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_pass_replies, args=(server, client), daemon=True)
        replies.start()
        with contextlib.suppress(OSError):
            _delay_requests(client, server, delay_s)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        replies.join()


def _delay_requests(client: socket.socket, server: socket.socket, delay_s: float) -> None:
    held = deque[tuple[float, bytes]]()
    buffer = memoryview(bytearray(PIECE_BYTES))
    while True:
        while held and held[0][0] <= time.monotonic():
            server.sendall(held.popleft()[1])
        wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
        if select.select([client], [], [], wait_s)[0]:
            if not (count := client.recv_into(buffer)):
                return
            held.append((time.monotonic() + delay_s, bytes(buffer[:count])))


def _pass_replies(server: socket.socket, client: socket.socket) -> None:
    pipe_out, pipe_in = os.pipe()
    with contextlib.suppress(PermissionError):  # A user's pipes have a limit.
        fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
    with contextlib.suppress(OSError):
        while count := os.splice(server.fileno(), pipe_in, PIECE_BYTES):
            while count:
                count -= os.splice(pipe_out, client.fileno(), count)
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(pipe_out)
    os.close(pipe_in)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
