"""How to join a Mooncake store: from `remote_url`, over Mooncake's own JSON file."""

import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvhal.config import values
from kvhal.config.peers.stores import UNUSABLE_MOONCAKE_PROTOCOLS
from kvhal.config.remote_url import RemoteUrl
from kvhal.errors import SetupError

log = logging.getLogger(__name__)

_FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"
_LARGEST_FILE_BYTES = 1 << 20
_DEFAULT_PORT = 50051
_FILE_DEFAULTS = {"global_segment_size": 3355443200, "local_buffer_size": 1 << 30}
"""Mooncake's own. With no file a process lends nothing, so that `memory_size` is all that it takes."""


@dataclass(frozen=True, repr=False)  # A metadata server's address may hold a password.
class MooncakeConfig:
    master_server_address: str
    local_hostname: str = ""
    """If empty, the address from which this host reaches the master."""
    metadata_server: str = "P2PHANDSHAKE"
    protocol: str = "tcp"
    device_name: str = ""
    global_segment_size: int = 0
    local_buffer_size: int = 16 << 20
    tenant_id: str = ""


def _size(value: object) -> int:
    """As Mooncake reads one: a bare number is bytes, and `gb` is 2^30."""
    if not (match := re.fullmatch(r"([0-9]+\.?[0-9]*)\s*(?:([kmgt])i?)?b?", values.word(value))):
        raise ValueError("it must be a number of bytes, or a size such as 4gb")
    return values.size(match[1] + (match[2] or "b")) if float(match[1]) else 0


def _text(value: object) -> str:
    if not (text := values.text(value).strip()).isprintable():
        raise ValueError("it must be printable text")
    return text


_OPTIONS: dict[str, Callable[[object], object]] = {
    "local_hostname": _text,
    "metadata_server": _text,
    "protocol": lambda value: _text(value).lower(),
    "device_name": _text,
    "global_segment_size": _size,
    "local_buffer_size": _size,
}
_KEYS = {**_OPTIONS, "master_server_address": _text, "tenant_id": _text}


def read_config(url: RemoteUrl) -> MooncakeConfig:
    if url.scheme != "mooncake" or url.user or url.password or url.path or len(url.addresses) > 1:
        raise url.refusal("write mooncake://MASTER:PORT, with no login, path or second host")
    url.allow_options(_OPTIONS)
    fields: dict[str, Any] = {}
    if file := os.environ.get(_FILE_VARIABLE):

        def refusal(cause: str) -> SetupError:
            return SetupError(f"{_FILE_VARIABLE} is {file}: {cause}")

        fields = _FILE_DEFAULTS | _read_keys(_load(file, refusal), refusal)
    fields |= _read_keys(url.options, url.refusal)
    for host, port in url.addresses:
        fields["master_server_address"] = f"{f'[{host}]' if ':' in host else host}:{port or _DEFAULT_PORT}"
    if "master_server_address" not in fields:
        raise url.refusal(
            f"it names no master; write mooncake://MASTER:PORT, or set {_FILE_VARIABLE} to a file with "
            "master_server_address"
        )
    if cause := UNUSABLE_MOONCAKE_PROTOCOLS.get(fields.get("protocol", "")):
        raise url.refusal(f"Mooncake's protocol is {fields['protocol']}, which {cause}; use tcp or rdma")
    return MooncakeConfig(**fields)


def _load(file: str, refusal: Callable[[str], SetupError]) -> dict[str, Any]:
    try:
        with open(file, "rb") as stream:
            content = json.loads(stream.read(_LARGEST_FILE_BYTES))
    except OSError as error:
        raise refusal(f"it cannot be read ({error.strerror}); name Mooncake's JSON file") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"it is not JSON of at most 1 MiB ({error}); correct it") from None
    if not isinstance(content, dict):
        raise refusal('it must hold one object, such as {"master_server_address": "host:50051"}')
    if unused := sorted(content.keys() - _KEYS.keys()):  # Other programs read the same file.
        log.warning("kvhal does not use %s in %s", ", ".join(map(repr, unused)), file)
    return {name: value for name, value in content.items() if name in _KEYS}


def _read_keys(given: dict[str, Any], refusal: Callable[[str], SetupError]) -> dict[str, Any]:
    fields = {}
    for name, value in given.items():
        try:
            if value not in (None, ""):
                fields[name] = _KEYS[name](value)
        except ValueError as error:
            raise refusal(f"{name} is wrong: {error}") from None
    return fields
