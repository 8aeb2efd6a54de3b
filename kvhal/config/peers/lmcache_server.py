"""The flags of `lmcache server`, on `kvhal serve`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from kvhal.config import values
from kvhal.config.peers import lmcache, ports, stores
from kvhal.config.peers.section import Section, gibibytes
from kvhal.config.remote_url import RemoteUrl
from kvhal.config.wording import named
from kvhal.errors import SetupError

SOURCE = "the flags"
COMMON = {
    "--l1-size-gb": "the pool, in GiB",
    "--port": f"names a socket private to this user; no port is opened (default: {ports.DEFAULT_PORT})",
    "--host": "must be this host",
    "--l2-adapter": "a lower tier as JSON, of type fs, fs_native, resp, valkey or mooncake_store",
    "--eviction-policy": "always LRU",
    "--chunk-size": "no effect: each engine has its own chunk_tokens",
    "--max-workers": "no effect: each connection has a thread",
}
REFUSED = {
    **dict.fromkeys(("--p2p-advertise-url", "--p2p-listen-url"), lmcache.NO_P2P),
    "--coordinator-url": lmcache.NO_CONTROLLER,
    **dict.fromkeys(("--gds-l1-path", "--l1-devdax-path"), lmcache.NO_STORE),
    "--l1-manager": "kvhal has one pool; remove it, and give --memory-size",
}
_OTHERS = """
    disable-logging disable-metrics disable-observability enable-extra-logging enable-tracing engine-type
    eviction-ratio eviction-trigger-watermark hash-algorithm instance-id isolated-ipc l1-align-bytes
    l1-init-size-gb l1-mlock l1-read-ttl-seconds l1-use-hugepages l1-use-lazy l1-write-ttl-seconds
    l2-prefetch-max-in-flight l2-prefetch-policy l2-store-policy max-cpu-workers max-gpu-workers
    metrics-sample-rate no-l1-use-lazy otlp-endpoint prometheus-port separate-object-groups shm-name
    supported-transfer-mode transport
"""
_HIDDEN = (*REFUSED, *(f"--{name}" for name in _OTHERS.split()))


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("flags of `lmcache server`", "The flags above win over these.")
    for flag, meaning in COMMON.items():
        action, value = ("append", "JSON") if flag == "--l2-adapter" else ("store", flag.split("-")[-1])
        group.add_argument(flag, dest=flag, action=action, metavar=value.upper(), help=meaning)
    for flag in _HIDDEN:
        group.add_argument(flag, dest=flag, nargs="?", const="true", help=argparse.SUPPRESS)


def given_flags(arguments: argparse.Namespace) -> dict[str, object]:
    return {flag: value for flag in (*COMMON, *_HIDDEN) if (value := getattr(arguments, flag)) is not None}


def translate(given: Mapping[str, object], variables: Section) -> None:
    translation = variables.translation
    flags = Section(translation).add(given, SOURCE)
    if "blend" in str(given.get("--engine-type")).lower():
        flags.refuse({"--engine-type": lmcache.NO_BLENDING})
    flags.refuse(REFUSED)
    flags.assign("memory_size", "--l1-size-gb", gibibytes)
    flags.ignore("--eviction-policy", lmcache.ALWAYS_LRU, ("lru",))
    flags.ignore("--chunk-size", "each engine has its own chunks; set chunk_tokens there", ("256",))
    flags.ignore("--prometheus-port", "/metrics is served on --http-port")
    if "server" not in translation.own:
        if flags.take("--host", ports.local_host) in ("0.0.0.0", "::", "*"):
            translation.notes.append(f"--host in {SOURCE} has no effect: a sidecar serves only its own host")
        if not flags.has("--port"):
            flags.add({"--port": ports.DEFAULT_PORT}, "the defaults")
    flags.assign("server", "--port", lambda value: ports.socket_of(ports.port_number(value)))
    kinds: set[str] = set()
    for text in flags.take("--l2-adapter", lambda texts: texts if isinstance(texts, list) else []) or []:
        with values.blaming("--l2-adapter"):
            adapter = Section(translation).add(values.mapping(text), "--l2-adapter")
        if (kind := _translate_adapter(adapter, variables)) in kinds:
            raise SetupError(f"--l2-adapter names a second {kind}, and kvhal has one such tier; keep one")
        kinds.add(kind)


def _translate_adapter(adapter: Section, variables: Section) -> str:
    if not adapter.has("type"):
        raise SetupError('--l2-adapter has no type; write it like {"type": "fs", "base_path": "/var/cache"}')
    if str(adapter.entries["type"].value).strip().lower() not in ("fs", "fs_native"):
        adapter.assign("remote_url", "type", lambda kind: _remote_url(values.word(kind), adapter, variables))
        return "remote store"
    if not adapter.has("base_path"):
        raise SetupError("--l2-adapter is of type fs but has no base_path; give the folder")
    adapter.take("type", values.word)
    adapter.assign("disk_path", "base_path", lambda value: values.folders(value, Path()))
    adapter.assign("disk_size", "max_capacity_gb", gibibytes)
    adapter.assign("disk_direct", "use_odirect", values.switch)
    return "folder"


def _remote_url(kind: str, adapter: Section, variables: Section) -> RemoteUrl:
    if kind == "mooncake_store":
        return stores.mooncake(adapter)
    if kind == "resp":
        address = adapter.take("host", values.word) or "", adapter.take("port", ports.port_number)
        return lmcache.resp(adapter, variables, [address])
    if kind != "valkey":
        raise ValueError(f"kvhal has no {named(kind)} store; {stores.OTHER_STORE}")
    if not (nodes := adapter.take("startup_nodes", stores.addresses)):
        raise ValueError("it has no startup_nodes; give them as host:port,host:port")
    scheme = "valkeys" if adapter.take("tls_enable", values.switch) else "valkey"
    user, password = adapter.take("username", values.text), adapter.take("password", values.text)
    if adapter.take("cluster_mode", values.switch):
        return stores.compose(f"{scheme}+cluster", nodes, user, password)
    return stores.compose(scheme, nodes[:1], user, password, adapter.take("database_id", values.word))
