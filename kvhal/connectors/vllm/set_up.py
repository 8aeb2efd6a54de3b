"""Reads an engine's settings and groups. Both halves do, so what cannot work is refused on every rank."""

import dataclasses
import logging
from typing import Any

from kvhal.config import Settings
from kvhal.config.settings import Resolved, resolve
from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.refusals import accepted_groups
from kvhal.logs import show_logs

log = logging.getLogger(__name__)


def given_settings(kv_transfer_config: Any) -> Resolved:
    return resolve(kv_transfer_config.kv_connector_extra_config or {}, "kv_connector_extra_config")


def set_up(
    config: Any, kv_cache_config: Any, *, logs_notes: bool
) -> tuple[list[versions.GroupInfo], Settings]:
    """The groups that a hit restores, and the settings with a chunk that fits them."""
    show_logs("INFO")
    given = given_settings(config.kv_transfer_config)
    groups, wanted = accepted_groups(config, kv_cache_config, given.settings), given.settings.chunk_tokens
    tokens = fit_chunk_tokens(wanted, config, kv_cache_config, groups)
    if tokens != wanted:
        log.info("Chunks have %d tokens, not %d, to fit vLLM's blocks", tokens, wanted)
    if logs_notes:
        given.log_notes()
    return groups, dataclasses.replace(given.settings, chunk_tokens=tokens)


def fit_chunk_tokens(wanted: int, config: Any, kv_cache_config: Any, groups: list[versions.GroupInfo]) -> int:
    """Whole blocks. vLLM offers a recurrent state at a block of its own choice, so each must end a chunk."""
    unit = versions.hit_unit_tokens(config, kv_cache_config)
    return unit if any(group.recurrent for group in groups) else -(-wanted // unit) * unit
