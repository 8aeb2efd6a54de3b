"""The address of a remote store. No message here quotes it: a typing slip can put a password anywhere."""

import re
from collections.abc import Collection
from urllib.parse import unquote

from kvhal.config import values
from kvhal.errors import SetupError

# All before the last @ is the login, so a password needs no escapes but for %.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://(?:(.*)@)?([^/?#]*)(/[^?#]*)?(?:\?([^#]*))?", re.DOTALL)
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", re.ASCII)


class RemoteUrl:
    """`scheme://user:password@host:port,host:port/path?name=value`. It prints without login or options."""

    def __init__(self, value: object) -> None:
        if not (match := _URL.fullmatch(text := values.text(value).strip())):
            raise ValueError("it must be a URL, such as valkey://host:6379 or mooncake://host:50051")
        scheme, login, hosts, path, query = match.groups("")
        self.scheme = scheme.lower()
        user, _, password = login.partition(":")
        self.user, self.password = unquote(user), unquote(password)
        self.addresses = [_address(host) for host in hosts.split(",")] if hosts else []
        self.path = unquote(path.removeprefix("/"))
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        self.options = {name: unquote(option) for name, _, option in pairs}
        if len(self.options) != len(pairs) or not all(sign for _, sign, _ in pairs):
            raise ValueError("write each option once, as ?name=value&name=value")
        self._shown = f"{self.scheme}://{'***@' if login else ''}{hosts}"
        self._text = text

    def with_secrets(self) -> str:
        """The whole URL. Use it only for a settings file that the user asks for."""
        return self._text

    def refusal(self, cause: str) -> SetupError:
        """An error for a tier to raise. The cause must not quote the URL."""
        return SetupError(f"remote_url is {self}: {cause}")

    def allow_options(self, names: Collection[str]) -> None:
        if not self.options.keys() <= set(names):
            raise self.refusal(f"it has an unknown option; {self.scheme} takes {', '.join(names) or 'none'}")

    def __repr__(self) -> str:
        return self._shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteUrl) and vars(self) | {"_text": ""} == vars(other) | {"_text": ""}

    def __hash__(self) -> int:
        return hash(self._shown)


def _address(text: str) -> tuple[str, int | None]:
    if not (match := _ADDRESS.fullmatch(text)) or (match[3] and not 0 < int(match[3]) < 1 << 16):
        raise ValueError("write each address as host or host:port, with a port from 1 to 65535")
    return match[1] or match[2], int(match[3]) if match[3] else None
