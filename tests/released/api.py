"""The Python surface: exported names, the members that the manual lists, signatures and import paths."""

import contextlib
import enum
import inspect
import pkgutil
import sys
from pathlib import Path

import torch

import kvhal
from kvhal import hal
from tests.released.snapshots import FOLDER

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PACKAGES = ["kvhal", "kvhal.config", "kvhal.config.peers", "kvhal.conformance", "kvhal.hal", "kvhal.tiers"]
NOT_IN_ALL = [
    "kvhal.connectors.transformers.PromptCache",
    "kvhal.hal.ipc.Token",
    "kvhal.hal.plan.SKIP",
    "kvhal.tiers.contract.ContractError",
    "kvhal.tiers.contract.check_tier",
    "kvhal_backends.sim.SimDevice",
]
WITH = "__enter__ __exit__"
# `__init__` stands for calling the class.
MEMBERS = {
    "kvhal.Cache": f"__init__ attach stats flush close {WITH}",
    "kvhal.Group": "__init__ read_slots write_slots",
    "kvhal.Shard": "chunk_tokens lookup store restore",
    "kvhal.Result": "tokens failure failed_at tokens_by_tier size_bytes seconds kernel",
    "kvhal.Prompt": "__init__ tokens salt adapter media",
    "kvhal.Media": "__init__ start length identity",
    "kvhal.TensorStore": f"__init__ put get delete close {WITH}",
    "kvhal.connectors.transformers.PromptCache": f"__init__ generate restore store close {WITH}",
    "kvhal.conformance.Suite": f"__init__ run close {WITH}",
    "kvhal.conformance.Case": "name",
    "kvhal.conformance.Result": "name outcome reason",
    "kvhal.hal.Capability": "__init__ state reason",
    "kvhal.hal.Copier": "__init__ copy kernel_for",
    "kvhal.hal.CopyPlan": "__init__ direction table block_ids host slot_offsets slot_bytes size_bytes "
    "blocks_per_slot",
    "kvhal.hal.Device": "__init__ platform torch_type index torch_device info evidence priority detected "
    "cpu_addressable open allocate allocate_host register_host host_cuts create_event export_memory "
    "open_memory export_event open_event",
    "kvhal.hal.DeviceInfo": "__init__ name identity total_memory_bytes shares_host_memory numa_node versions "
    "physical",
    "kvhal.hal.Event": "__init__ wait seconds_since",
    "kvhal.hal.EventHandle": "platform device_identity",
    "kvhal.hal.HostMemory": "view tensor address size_bytes pinned closed segments device_address close "
    + WITH,
    "kvhal.hal.Kernel": "__init__ name priority wanted levels",
    "kvhal.hal.MemoryHandle": "platform device_identity size_bytes",
    "kvhal.hal.Pages": "__init__ of memory offset blocks block_stride run_bytes repeat inner_stride address "
    "block_bytes",
    "kvhal.hal.PageTable": "__init__ pages blocks block_bytes starts",
    "kvhal.hal.Stream": "__init__ copy submit record wait synchronize native_handle takes_every_core close "
    + WITH,
    "kvhal.tiers.Recency": "__init__ stamp_ns chunk rank",
    "kvhal.tiers.RemoteUrl": "__init__ scheme user password addresses path options refusal allow_options",
    "kvhal.tiers.Tier": "name host_local on_removed",
    "kvhal_backends.sim.SimDevice": "__init__ faults stalled",
}
# What another package overrides. It would not take a new parameter, even an optional one.
HOOKS = {
    "kvhal.hal.Device": "count capability free_memory_bytes create_stream current_stream owns claim driver "
    "_create _allocate _create_event _place_near _pin _unpin _export_memory _open_memory _export_event "
    "_open_event",
    "kvhal.hal.Event": "done _wait _seconds_since",
    "kvhal.hal.Kernel": "serves refusal launch describe",
    "kvhal.hal.Stream": "_submit _record _wait",
    "kvhal.tiers.Tier": "use_pool prepare contains read write touch delete records head clear blames_record "
    "close",
}
MISSING = object()


def find(path):
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return MISSING


def signature_facts(subject, function, hook=False):
    yield f"{subject}: can be called"
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject}: takes any {kind.description} arguments"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"{subject}: takes {name} at position {position}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{subject}: takes {name} by keyword"
        if parameter.default is parameter.empty:
            yield f"{subject}: requires {name}"
        else:
            yield f"{subject}: {name} defaults to {parameter.default!r}"
        if hook:
            yield f"{subject}: requires overrides to take {name}"


def class_facts(path, kind, samples):
    if issubclass(kind, enum.Enum):
        yield from (f"{path}: has {member.name} = {member.value!r}" for member in kind)
    if issubclass(kind, Exception):
        yield from (f"{path}: is caught as {base.__name__}" for base in kind.__mro__[1:-2])
    for name in getattr(kind, "__abstractmethods__", ()):
        yield f"{path}: requires subclasses to define {name}"
    declared = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    declared.update(dir(kind), *(dir(sample) for sample in samples if isinstance(sample, kind)))
    hooks = HOOKS.get(path, "").split()
    for name in declared.intersection([*MEMBERS.get(path, "").split(), *hooks]):
        yield f"{path}: has {name}"
        if name == "__init__":
            yield from signature_facts(f"{path}()", kind)
        elif not name.startswith("__") and inspect.isroutine(member := getattr(kind, name, None)):
            yield from signature_facts(f"{path}.{name}()", member, name in hooks)


@contextlib.contextmanager
def open_samples():
    """Instances, for the attributes that their classes do not show."""
    device, kv = hal.open_device("cpu"), torch.zeros(4, 16, dtype=torch.uint8)
    with kvhal.Cache(device, memory_size="1MiB") as cache, device.allocate_host(16) as host:
        table = hal.PageTable(hal.Pages.of(kv))
        yield [
            *(device, host, table, *table.pages, hal.CopyPlan(hal.Direction.TO_HOST, table, [0], host)),
            *(device.current_stream(), cache.attach(kvhal.Group([kv], 16), model="any")),
            find("kvhal.tiers.RemoteUrl")("valkey://host"),
            find("kvhal_backends.sim.SimDevice")(),
        ]


def released_paths():
    lines = [line for file in FOLDER.glob("*/api.txt") for line in file.read_text().splitlines()]
    return [line.split(": is also ") for line in lines if ": is also " in line]


def entry_point_facts():
    project = tomllib.loads((Path(kvhal.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    yield from (f"extras: has {name}" for name in project["optional-dependencies"])
    for group, points in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        # A remote store's client library is not installed everywhere, but its tier imports without it.
        yield from (f"{group}: has {name}" for name, target in points.items() if find(target) is not MISSING)


def facts(_folder):
    yield from entry_point_facts()
    exported = [f"{package}.{name}" for package in PACKAGES for name in getattr(find(package), "__all__", ())]
    yield from (f"{path}: is in __all__" for path in exported)
    aliases = released_paths()
    with open_samples() as samples:
        for path in [*exported, *NOT_IN_ALL]:
            if (found := find(path)) is MISSING:
                continue
            yield f"{path}: can be imported"
            if inspect.isclass(found):
                yield from class_facts(path, found, samples)
            elif inspect.isfunction(found):
                yield from signature_facts(f"{path}()", found)
            elif isinstance(found, int):
                yield f"{path}: is {found}"
            if getattr(found, "__module__", "").startswith("kvhal"):
                aliases.append((path, f"{found.__module__}.{found.__name__}"))
    for path, alias in aliases:
        if alias != path and find(alias) is find(path) is not MISSING:
            yield f"{path}: is also {alias}"
