"""LMCache inside an engine: its file, then its variables, then `lmcache.*` keys."""

import re
from collections.abc import Mapping
from pathlib import Path

from kvhal.config import values
from kvhal.config.peers import ports, stores
from kvhal.config.peers.section import ENVIRONMENT, Entry, Section, Translation, gibibytes, is_on, seconds
from kvhal.config.remote_url import RemoteUrl
from kvhal.config.wording import named
from kvhal.config.yaml_file import SettingsFile, file_named_by

FILE_VARIABLE = "LMCACHE_CONFIG_FILE"
KEY_PREFIX = "lmcache."
BARE_ARGUMENTS = ("discard_partial_chunks", "skip_last_n_tokens", "lmcache_rpc_port", "use_native")
"""The keys that LMCache's connectors read from `kv_connector_extra_config` without the prefix."""

EQUIVALENTS = {
    "chunk_size": "chunk_tokens",
    "max_local_cpu_size": "memory_size",
    "local_disk": "disk_path",
    "max_local_disk_size": "disk_size",
    "save_decode_cache": "save_decode",
    "blocking_timeout_secs": "timeout",
}
ALWAYS_LRU = "kvhal always evicts the least recently used"
NO_P2P = "kvhal has no peer-to-peer transfer; remove it, and give the engines one `remote_url`"
NO_CONTROLLER = "kvhal has no controller; remove it, route by vLLM's KV events, and use `kvhal status`"
NO_BLENDING = "kvhal reuses only whole prefixes, so that no answer changes; remove it"
NO_STORE = f"kvhal has no such store; remove it, and {stores.OTHER_STORE}"
_NO_PD = (
    "kvhal does not hand KV from prefill to decode; remove it, and run vLLM's NixlConnector beside kvhal in "
    "a MultiConnector"
)
REFUSED = {
    **dict.fromkeys(("enable_pd", "enable_xpyd", "enable_nixl"), _NO_PD),
    "enable_p2p": NO_P2P,
    "enable_controller": NO_CONTROLLER,
    "enable_blending": NO_BLENDING,
    **dict.fromkeys(("gds_path", "weka_path", "maru_path"), NO_STORE),
    **dict.fromkeys(("storage_plugins", "remote_storage_plugins", "external_backends"), NO_STORE),
    "remote_config_url": "kvhal fetches no settings; remove it, and put them in the file",
    "mp.autostart": "kvhal starts no server; remove it, and run `kvhal serve` first",
}
_IGNORED = {
    "local_cpu": ("the pool is always a tier too", values.TRUE),
    "cache_policy": (ALWAYS_LRU, ("lru",)),
    "remote_serde": ("kvhal stores exact bytes, never compressed", ("naive",)),
    "min_retrieve_tokens": ("every hit of a chunk or more is loaded", ("0",)),
}
_OTHER_KEYS = ("extra_config", "save_unfull_chunk", "use_layerwise", "enable_async_loading", "numa_mode")
MARKER_KEYS = {*EQUIVALENTS, *REFUSED, *_IGNORED, *_OTHER_KEYS}
"""Keys that mark a file as LMCache's."""

# Variables that are read elsewhere, or ask for what kvhal does anyway: no banner and no usage data.
_NOT_KEYS = ("config_file", "log_level", "musa_native_kv_transfer", "track_usage", "disable_banner")
_MODES = {"auto": None, "engine_driven": "worker", "lmcache_driven": "server"}
_SCHEMES = {"resp": "redis", "redis-cluster": "redis+cluster"} | {
    name: name for name in ("redis", "rediss", "valkey", "valkeys")
}
OWN_SCHEMES = ("resp", "redis-cluster", "mooncakestore", "fs")


def collect(
    translation: Translation, file: SettingsFile | None, arguments: Mapping[str, object], source: str
) -> Section:
    keys = Section(translation)
    if (file := file or file_named_by(FILE_VARIABLE)) is not None:
        keys.add(file.content, file.name)
    for key, variable, value in values.variables("LMCACHE_", ["resp_port"]):
        if key not in _NOT_KEYS:
            keys.entries[key] = Entry(value, named(variable), ENVIRONMENT)
    for key, argument in arguments.items():
        prefix = KEY_PREFIX if key.startswith(KEY_PREFIX) else ""
        keys.add({key.removeprefix(prefix): argument}, source, prefix)
    return keys


def translate(keys: Section) -> None:
    extra = keys.child("extra_config", prefix="extra_config.")
    keys.refuse(REFUSED)
    extra.refuse({"enable_nixl_storage": NO_STORE})
    _sidecar(keys)
    keys.assign("chunk_tokens", "chunk_size", values.token_count)
    keys.assign("timeout", "blocking_timeout_secs", seconds)
    for key in ("save_decode_cache", "mp.save_decode_cache"):
        keys.assign("save_decode", key, values.switch)
    assign_memory(keys, "max_local_cpu_size")
    for key, (reason, usual) in _IGNORED.items():
        keys.ignore(key, reason, usual)
    for key in ("local_disk", "remote_url"):
        if keys.has(key) and not is_on(keys.entries[key].value):
            del keys.entries[key]
    if keys.has("remote_url") and scheme_of(keys.entries["remote_url"].value) == "fs":
        keys.ignore("local_disk", "kvhal has one disk tier, and the folder of the fs:// URL is that")
        keys.assign("disk_path", "remote_url", _shared_folder)
        extra.assign("disk_direct", "fs_connector_use_odirect", values.switch)
    else:
        _local_disk(keys, extra)
        keys.assign("remote_url", "remote_url", lambda value: _remote_url(value, keys, extra))


def assign_memory(keys: Section, key: str) -> None:
    if keys.assign("memory_size", key, gibibytes):
        keys.translation.notes.append(
            f"{keys.origin(key)} is taken as the total for an engine's ranks on this host, not for each; "
            "with several ranks, set memory_size to their sum"
        )


def scheme_of(value: object) -> str:
    return str(value).strip().lower().partition("://")[0]


def resp(keys: Section, variables: Section, addresses: stores.Addresses) -> RemoteUrl:
    """The `LMCACHE_RESP_*` variables fill in what the keys leave out."""
    host, port = addresses[0] if addresses else (None, None)
    if not (host := host or variables.take("resp_host", values.word)):
        raise ValueError("it names no host; give one there, or in LMCACHE_RESP_HOST")
    port = port or variables.take("resp_port", ports.port_number)
    user, password = (
        keys.take(key, values.text) or variables.take(f"resp_{key}", values.text)
        for key in ("username", "password")
    )
    return stores.compose("redis", [(host, port)], user, password)


def _sidecar(keys: Section) -> None:
    """Any `lmcache.mp.*` key says that the engine was a client of `lmcache server`."""
    first = next((key for key in keys.entries if key.startswith("mp.")), None)
    if first and not keys.overridden("server", "mp.host", "mp.port", "mp.server_urls"):
        origin = keys.origin(next(key for key in ("mp.server_urls", "mp.port", first) if keys.has(key)))
        keys.take("mp.host", ports.local_host)
        port = keys.take("mp.server_urls", ports.local_url) or keys.take("mp.port", ports.port_number)
        keys.translation.settings["server"] = ports.socket_of(port or ports.DEFAULT_PORT), origin
    keys.assign(
        "transfer_mode", "musa_handle_transfer", lambda on: "server" if values.switch(on) else "worker"
    )
    for key in ("mp_transfer_mode", "mp.mp_transfer_mode"):
        keys.assign("transfer_mode", key, lambda value: _MODES[values.one_of(*_MODES)(value)])


def _local_disk(keys: Section, extra: Section) -> None:
    if keys.has("local_disk") or keys.translation.effective("disk_path"):
        if keys.assign("disk_size", "max_local_disk_size", gibibytes) or "disk_size" in keys.translation.own:
            keys.assign("disk_path", "local_disk", _folders)
            extra.assign("disk_direct", "use_odirect", values.switch)
        keys.ignore("local_disk", "as in LMCache, it needs a max_local_disk_size above 0")
    keys.ignore("max_local_disk_size", "local_disk is not set", ("0", "0.0"))


def _folders(value: object) -> tuple[Path, ...]:
    names = value if isinstance(value, list) else values.text(value).split(",")
    paths = (re.sub("(?i)^file://", "", values.text(name).strip()) for name in names)
    return values.folders([path for path in paths if path], Path())


def _shared_folder(value: object) -> tuple[Path, ...]:
    """`fs://host:0/folder`, where the host means nothing."""
    if not (match := re.fullmatch("(?i)fs://[^/]*(/.+)", values.text(value).strip())):
        raise ValueError("it names no folder; write it like fs://localhost:0/var/cache/kv")
    return _folders(match[1])


def _remote_url(value: object, keys: Section, extra: Section) -> RemoteUrl:
    scheme, text = scheme_of(value), values.text(value)
    if "://" in text and scheme not in (*_SCHEMES, "mooncakestore"):
        raise ValueError(f"kvhal has no {named(scheme)}:// store; {stores.OTHER_STORE}")
    url = RemoteUrl(re.sub(r"(?i),\s*redis(-cluster)?://", ",", text))
    if scheme == "mooncakestore":
        if values.variable(stores.MOONCAKE_VARIABLE):  # LMCache then reads only that file, too.
            return RemoteUrl("mooncake://")
        return stores.mooncake(extra, url.addresses)
    if scheme == "resp" and not url.password:
        return resp(extra, keys, url.addresses)
    scheme, user, password, database = _SCHEMES[scheme], url.user, url.password, url.path
    if scheme.startswith("valkey"):
        scheme = "valkeys" if extra.take("tls_enable", values.switch) else scheme
        user = extra.take("valkey_username", values.text) or user
        password = extra.take("valkey_password", values.text) or password
        if extra.take("valkey_mode", values.one_of("standalone", "cluster")) == "cluster":
            scheme, database = f"{scheme}+cluster", ""
        else:
            database = extra.take("valkey_database", values.word) or database
    return stores.compose(scheme, url.addresses, user, password, database, url.options)
