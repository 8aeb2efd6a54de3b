"""Everything about a request that decides its KV, apart from its tokens."""

import hashlib
import logging
import os
import secrets
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvhal.connectors.model_config import plain
from kvhal.connectors.vllm.identity import local_folder
from kvhal.engine.fingerprint import fingerprint, weight_files
from kvhal.errors import SetupError
from kvhal.format.keys import Media, Prompt, canonical

log = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_MOST_ADAPTERS = 65_536


class _Adapter(NamedTuple):
    files: list[tuple[str, int, int]]
    identity: str | None


class Describer:
    """Describes requests. Those that are `slow` belong on a thread other than the scheduler's."""

    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._run = secrets.token_hex(16)
        self._adapters: OrderedDict[tuple[int, str, bool], _Adapter] = OrderedDict()
        self._sources: OrderedDict[int, tuple[str, bool] | None] = OrderedDict()
        """By adapter id, what vLLM loaded last. None if that cannot be known."""

    def note(self, request: Any) -> None:
        """On the scheduler's thread, before the request can run."""
        if lora := request.lora_request:
            path, in_place = source = _source(lora)
            known = self._sources.pop(lora.lora_int_id, source)
            # Unless told to load in place, vLLM goes on with whichever adapter it holds under an id.
            self._sources[lora.lora_int_id] = source if in_place or (known and known[0] == path) else None
            if known and self._sources[lora.lora_int_id] is None:
                log.warning(
                    "Requests for adapter id %d bypass the cache: it names both %r and %r; give each its own",
                    *(lora.lora_int_id, known[0], path),
                )
            if len(self._sources) > _MOST_ADAPTERS:
                self._sources.popitem(last=False)

    def displaced(self, request: Any) -> bool:
        """Whether vLLM may by now run the request with another adapter than the one that it names."""
        lora = request.lora_request
        return bool(lora) and self._sources.get(lora.lora_int_id) != _source(lora)

    @staticmethod
    def slow(request: Any) -> bool:
        return request.lora_request is not None or request.prompt_embeds is not None

    def describe(self, request: Any, epoch: str, chunk_tokens: int) -> Prompt | None:
        """A prompt with no tokens yet, or None if the request must bypass the cache."""
        adapter = self._adapter(request.lora_request) if request.lora_request else ""
        # A streaming session gains input after this point, which its keys would not cover.
        if adapter is None or getattr(request, "resumable", False):
            return None
        media = [
            Media(item.mm_position.offset, item.mm_position.length, item.identifier)
            for item in request.mm_features or ()
        ]
        if request.prompt_embeds is not None:
            media += _embedding_media(request, chunk_tokens)
        salt = canonical([request.cache_salt or "", epoch]).decode() if request.cache_salt or epoch else ""
        return Prompt((), salt, adapter, media)

    def _adapter(self, lora: Any) -> str | None:
        """vLLM loads an id once and does not say when, so files identify it only if they have not changed."""
        key = (lora.lora_int_id, *_source(lora))
        known = self._adapters.get(key)
        if known and known.identity is None:
            return None
        try:
            folder = local_folder(lora.lora_path, None, None, [_ADAPTER_CONFIG])
            files = _versions([folder / _ADAPTER_CONFIG, *weight_files(folder)])
            if known and known.files == files:
                return known.identity
            if known and not key[2]:
                raise SetupError("its files changed while it was loaded; load it again under a new name")
            parts = [
                fingerprint(folder),
                (folder / _ADAPTER_CONFIG).read_text(),
                getattr(lora, "is_3d_lora_weight", False),
            ]
            if max(changed for _, _, changed in files) >= self._started_ns:
                log.info(
                    "Adapter %r is newer than this engine, so its entries stay private to it", lora.lora_name
                )
                parts += [self._run, key]
            known = _Adapter(files, hashlib.sha256(canonical(plain(parts))).hexdigest())
        except (SetupError, OSError) as error:
            log.warning("Requests for adapter %r bypass the cache: %s", lora.lora_name, error)
            known = _Adapter([], None)
        self._adapters[key] = known
        if len(self._adapters) > _MOST_ADAPTERS:
            self._adapters.popitem(last=False)
        return known.identity


def _source(lora: Any) -> tuple[str, bool]:
    return lora.lora_path, bool(getattr(lora, "load_inplace", False))


def _versions(files: list[Path]) -> list[tuple[str, int, int]]:
    """The change time is the one that a copy or a rename cannot set back."""
    return [(file.name, status.st_size, status.st_ctime_ns) for file in files for status in [os.stat(file)]]


def _embedding_media(request: Any, chunk_tokens: int) -> list[Media]:
    embeddings, is_token = request.prompt_embeds, getattr(request, "prompt_is_token_ids", None)
    media = []
    for start in range(0, len(embeddings), chunk_tokens):
        rows = embeddings[start : start + chunk_tokens].detach().contiguous()
        data = bytearray(rows.nbytes)
        torch.frombuffer(data, dtype=torch.uint8).copy_(rows.view(-1).view(torch.uint8))
        state = hashlib.sha256(
            canonical([str(rows.dtype), is_token and is_token[start : start + chunk_tokens]])
        )
        state.update(data)
        media.append(Media(start, len(rows), state.hexdigest()))
    return media
