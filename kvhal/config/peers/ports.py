"""LMCache's server has a port, and kvhal's sidecar a socket. A port number on this host names one."""

import contextlib
import ipaddress
import os
import re
import socket
import stat
from pathlib import Path

from kvhal.config import values
from kvhal.errors import SetupError

DEFAULT_PORT = 5555
# No variable moves ROOT, so a service and a shell agree. Containers that share LMCache's memory share it.
ROOT = Path("/dev/shm")
_ONLY_LOCAL = (
    "a sidecar serves only its own host, so give localhost, or its socket as `server`; hosts share a cache "
    "through `remote_url` or a shared `disk_path`"
)


def socket_of(port: int) -> Path:
    return ROOT / f"kvhal-{os.geteuid()}" / f"{port}.socket"


def port_of(path: Path) -> int | None:
    return int(path.stem) if path.stem.isdecimal() and path == socket_of(int(path.stem)) else None


def make_private_folder(port: int) -> None:
    """Whichever side starts first makes the folder, so that no other user can put a socket there."""
    folder = socket_of(port).parent
    remedy = "set server to a socket's path, for the sidecar and its engines alike"
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
    except OSError as error:
        raise SetupError(f"cannot make {folder} for port {port} ({error.strerror}); {remedy}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise SetupError(f"{folder} is not a folder private to this user; remove it, or {remedy}")


def port_number(value: object) -> int:
    if not re.fullmatch("[0-9]{1,5}", digits := values.word(value)) or not 0 < int(digits) < 1 << 16:
        raise ValueError("it must be a port from 1 to 65535")
    return int(digits)


def local_host(value: object) -> str:
    """A host is judged by its spelling: a look-up could take seconds, and give ranks different answers."""
    host = re.sub("^(tcp|grpc)://", "", values.word(value)).strip("[]/")
    try:
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = host in ("localhost", "*", socket.gethostname().lower())
    if not local:
        raise ValueError(_ONLY_LOCAL)
    return host


def local_url(value: object) -> int:
    """The port of a list of one `tcp://host:port`."""
    urls = value if isinstance(value, list) else values.text(value).split(",")
    if len(urls) != 1:
        raise ValueError(f"an engine uses one sidecar, and {_ONLY_LOCAL}")
    host, _, port = values.text(urls[0]).rpartition(":")
    local_host(host)
    return port_number(port)
