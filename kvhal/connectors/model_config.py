"""Reduces a model's configuration to plain data that is the same wherever the model is loaded from."""

import dataclasses
from collections.abc import Mapping
from enum import Enum

_INCIDENTAL = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "use_cache"}
_LENGTH_FREE_ROPE = {"default", "linear", "llama3", "mrope"}


def plain(value: object) -> object:
    """JSON data. An object that has no stable text gives keys that no other process shares: a miss."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key not in _INCIDENTAL}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(item) for item in value)
    return (
        value if isinstance(value, str | int | float | None) and not isinstance(value, Enum) else str(value)
    )


def rope_types(config: object) -> set[str]:
    """Every kind of rotary scaling in a `plain` configuration."""
    if not isinstance(config, dict):
        return set()
    found = {str(config["rope_type"])} if "rope_type" in config else set()
    for key, item in config.items():
        found |= rope_types(item)
        if key == "rope_scaling" and isinstance(item, dict) and "type" in item:
            found.add(str(item["type"]))
    return found


def rope_may_depend_on_length(config: object) -> bool:
    return bool(rope_types(config) - _LENGTH_FREE_ROPE)
