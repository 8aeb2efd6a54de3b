"""The settings. Later sources win: the file, then the environment, then arguments."""

import difflib
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kvhal.config import peers, values
from kvhal.config.remote_url import RemoteUrl
from kvhal.config.yaml_file import read_mapping
from kvhal.errors import SetupError
from kvhal.logs import LEVEL_VARIABLE

PREFIX = "KVHAL_"
FILE_VARIABLE = "KVHAL_CONFIG_FILE"
_HIDDEN = "(not shown: it may hold a password)"


@dataclass(frozen=True)
class Settings:
    """Sizes are bytes and times seconds. None means off, or chosen to fit the machine."""

    memory_size: int | None = None
    disk_path: tuple[Path, ...] = ()
    disk_size: int | None = None
    disk_direct: bool = False
    remote_url: RemoteUrl | None = None
    server: Path | None = None
    transfer_mode: str = "auto"
    transfer: str = "auto"
    platform: str | None = None
    chunk_tokens: int = 256
    save_decode: bool = False
    timeout: float = 10.0
    namespace: str = ""
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Where each setting that is not a default came from."""

    @property
    def shares_entries(self) -> bool:
        """Whether entries outlive this process, or reach another."""
        return any((self.disk_path, self.remote_url, self.server))


class Given(NamedTuple):
    key: str
    value: object
    source: str
    folder: Path
    """What a relative path starts from."""


def _plain(reader: Callable[[object], object]) -> Callable[[object, Path], object]:
    return lambda value, _folder: reader(value)


READERS: Mapping[str, Callable[[object, Path], object]] = {
    "memory_size": _plain(values.size),
    "disk_path": values.folders,
    "disk_size": _plain(values.size),
    "disk_direct": _plain(values.switch),
    "remote_url": _plain(RemoteUrl),
    "server": values.socket_path,
    "transfer_mode": _plain(values.one_of("auto", "worker", "server")),
    "transfer": _plain(values.word),
    "platform": _plain(values.word),
    "chunk_tokens": _plain(values.token_count),
    "save_decode": _plain(values.switch),
    "timeout": _plain(values.duration),
    "namespace": _plain(values.text),
}


def load_settings(arguments: Mapping[str, object] | None = None, source: str = "the arguments") -> Settings:
    """Raises `SetupError` for an unknown key or a bad value. An empty or null value means the default."""
    chosen: dict[str, Any] = {}
    sources: dict[str, str] = {}
    given = (Given(key, value, source, Path()) for key, value in (arguments or {}).items())
    ours = [*_from_file(), *_from_environment(), *given]
    own = {setting.key for setting in ours}
    for key, value, origin, folder in (*_from_peers(), *ours):
        if key not in READERS:
            raise SetupError(f"{_shown(key)} in {origin} is not a setting; {_suggestion(key)}")
        if value is None or (isinstance(value, str) and not value.strip()):
            chosen.pop(key, None)
            sources.pop(key, None)
            continue
        try:
            chosen[key], sources[key] = READERS[key](value, folder), origin
        except ValueError as error:
            shown = _HIDDEN if key == "remote_url" else _shown(value)
            raise SetupError(f"{key} in {origin} is {shown}: {error}") from None
    if "disk_size" in chosen and "disk_path" not in chosen:
        raise SetupError(
            f"disk_size is set in {sources['disk_size']} but disk_path is not; set both, or neither"
        )
    if chosen.get("transfer_mode") == "server" and "server" not in chosen and "transfer_mode" in own:
        raise SetupError(
            f"transfer_mode is server in {sources['transfer_mode']}, but no sidecar is named; set server to "
            "its socket"
        )
    return Settings(**chosen, sources=sources)


def _from_peers() -> Iterator[Given]:
    for key, value, variable in peers.from_environment():
        yield Given(key, value, f"the variable {variable}", Path())


def _from_file() -> Iterator[Given]:
    if name := os.environ.get(FILE_VARIABLE, "").strip():
        file = Path(os.path.expanduser(name)).absolute()
        for key, value in read_mapping(file).items():
            yield Given(key, value, str(file), file.parent)


def _from_environment() -> Iterator[Given]:
    for variable, value in sorted(os.environ.items()):
        if (
            not variable.startswith(PREFIX)
            or variable in (FILE_VARIABLE, LEVEL_VARIABLE)
            or not value.strip()
        ):
            continue
        key = variable.removeprefix(PREFIX).lower()
        # Kubernetes sets KVHAL_PORT, KVHAL_SERVICE_HOST and more for a service that is named kvhal.
        if key not in READERS and {"port", "service"} & set(key.split("_")):
            continue
        yield Given(key, value, f"the variable {variable}", Path())


def _shown(value: object) -> str:
    """A URL may be given for the wrong key, or as part of a mistyped one."""
    return _HIDDEN if any(sign in repr(value) for sign in ("://", "@")) else reprlib.repr(value)


def _suggestion(key: object) -> str:
    nearest = difflib.get_close_matches(str(key)[:100].lower(), READERS, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"the settings are {', '.join(READERS)}"
