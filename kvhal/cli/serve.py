"""`kvhal serve`: one cache for all the engines on this host."""

import argparse
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator

from kvhal.config.peers import lmcache_server, ports
from kvhal.config.settings import resolve
from kvhal.errors import SetupError
from kvhal.logs import show_logs

log = logging.getLogger(__name__)

_SETTINGS = {
    "server": "the Unix socket to listen at",
    "memory_size": "the pool, such as 8GiB",
    "disk_path": "a folder for the disk tier",
    "disk_size": "its limit",
    "remote_url": "a Valkey, Redis or Mooncake store",
    "transfer": "the kernel for engines in server mode",
    "timeout": "the longest wait on a tier that makes no progress",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for key, meaning in _SETTINGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", help=meaning)
    parser.add_argument("--group", help="also let this Unix group use the socket, and so read every entry")
    parser.add_argument(
        "--http-port", type=int, help="serve /healthz, /metrics and /status (default: no port)"
    )
    parser.add_argument("--http-host", default="127.0.0.1", help="the address for that port (%(default)s)")
    lmcache_server.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    given = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    resolved = resolve(given, "the flags", peer_flags=lmcache_server.given_flags(arguments))
    resolved.log_notes()
    settings = resolved.settings
    if settings.server is None:
        raise SetupError("there is no socket to listen at; give --server, such as --server /run/kvhal/socket")
    port = ports.port_of(settings.server)
    if port and arguments.group is not None:
        raise SetupError("--group cannot share a port's socket, whose folder is private; give --server")
    from kvhal.sidecar.server import Sidecar
    from kvhal.sidecar.status import StatusServer

    show_logs("INFO")
    with contextlib.ExitStack() as stack:
        await_stop = stack.enter_context(_stop_signals())
        sidecar = stack.enter_context(contextlib.closing(Sidecar(settings.server, settings, arguments.group)))
        if port:
            log.info('Engines need "lmcache.mp.port": %d in kv_connector_extra_config to use it', port)
        if arguments.http_port is not None:
            status = StatusServer(sidecar, arguments.http_host, arguments.http_port)
            stack.callback(status.close)
            log.info("Status on %s port %d", *status.server_address[:2])
        await_stop()
    return 0


@contextlib.contextmanager
def _stop_signals() -> Iterator[Callable[[], None]]:
    """Gives a function that waits for one.

    A Python handler runs only once the main thread does, and a signal need not wake that thread. The wake-up
    descriptor is written whichever thread gets it.
    """
    numbers, (reader, writer) = (signal.SIGTERM, signal.SIGINT), socket.socketpair()

    def wait() -> None:
        while reader.recv(1)[0] not in numbers:
            pass

    with reader, writer:
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        try:
            for number in numbers:
                signal.signal(number, lambda *_: None)
            yield wait
        finally:
            signal.set_wakeup_fd(earlier)
