"""Looks requests up without holding the scheduler's thread."""

import dataclasses
import logging
import secrets
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvhal.config import Settings
from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.adapters import Adapter, Adapters
from kvhal.connectors.vllm.controls import Controls
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.prompts import describe_prompt
from kvhal.engine.lookup import Hit
from kvhal.format.keys import Prompt, chunk_hashes
from kvhal.workers import Workers

log = logging.getLogger(__name__)

# A request that is put off waits for a whole engine step, and a local disk answers much sooner than that.
# So the scheduler lingers for answers, but for at most this long in one step.
_LINGER_S = 0.001
# The engine's only request holds up no other.
_LONE_LINGER_S = 0.005
# A request that waits for room is looked up again this often, in the background.
_REFRESH_S = 0.5
_THREADS = 4


def new_use_id() -> int:
    return secrets.randbits(63)


@dataclass(eq=False)
class Tracked:
    """What the connector knows of one request."""

    request: Any
    controls: Controls
    description: "Future[None] | None" = None
    """Done once `prompt` and `adapter` are known."""
    prompt: Prompt | None = None
    """It has no tokens. None for a request that bypasses the cache."""
    adapter: Adapter | None = None
    hashes: list[bytes] = field(default_factory=list)
    first_asked: float | None = None
    """When the scheduler first asked for an answer that it has not yet had."""
    search: "Future[Hit] | None" = None
    searched_at: float = 0.0
    searched_from: int = 0
    hit: Hit | None = None
    computes_all: bool = False
    """Set once a load has failed or cannot be admitted. vLLM may ask again, and then gets no hit."""
    offer_start: int = 0
    counted: bool = False
    loaded_chunks: range = range(0)
    saved_chunks: int = 0
    use_id: int = field(default_factory=new_use_id)
    """Makes its load and its saves, on all ranks, one use of the prompt."""
    inherits: bool | None = None
    """Whether it started from KV that neither it computed nor kvhal loaded. None until its first step."""

    def forget_search(self) -> None:
        self.search = self.hit = self.first_asked = None


class Searcher:
    def __init__(self, config: Any, settings: Settings, index: Index, adapters: Adapters) -> None:
        self._epoch = ""
        self._index = index
        self._chunk_tokens = settings.chunk_tokens
        self._lookahead_tokens = versions.lookahead_tokens(config)
        self._describe_prompt = partial(describe_prompt, identifies_media=versions.identifies_media(config))
        self._timeout_s = settings.timeout
        self._adapters = adapters
        self._describing = Workers("kvhal-describe", 1)
        self._searching = Workers("kvhal-search", _THREADS)
        self._done: Future[None] = Future()
        self._done.set_result(None)
        self._lingered_s = 0.0

    def new_epoch(self) -> None:
        """From now on, form keys that no engine has formed before."""
        self._epoch = secrets.token_hex(16)

    def new_step(self) -> None:
        self._lingered_s = 0.0

    def hashes(self, tracked: Tracked, tokens: int) -> list[bytes]:
        """Those of the chunks that the request's first `tokens` tokens determine."""
        wanted = max(tokens - self._lookahead_tokens, 0) // self._chunk_tokens
        if (prompt := tracked.prompt) is None or tracked.request in self._adapters.displaced:
            return []
        if len(tracked.hashes) < wanted:
            salt = self._index.salt + prompt.salt
            prompt = dataclasses.replace(prompt, salt=salt, tokens=tracked.request.all_token_ids[:tokens])
            tracked.hashes = chunk_hashes(prompt, self._chunk_tokens, self._lookahead_tokens, tracked.hashes)
        return tracked.hashes[:wanted]

    def find(self, tracked: Tracked, start_token: int, most_chunks: int | None, *, alone: bool) -> Hit | None:
        """None to be asked again later. After the time-out, the answer is what is known by then."""
        request, now = tracked.request, time.monotonic()
        if tracked.first_asked is None:
            tracked.first_asked = now
        overdue = now - tracked.first_asked >= self._timeout_s
        description, most_s = self.describe(tracked), _LONE_LINGER_S if alone else _LINGER_S
        if request.num_tokens < self._chunk_tokens or not self._index.ranks_agree:
            return Hit()
        if not (self._linger_for(description, most_s) and self._index.complete):
            return Hit() if overdue else None
        hashes = self._loadable(tracked)[:most_chunks]
        if tracked.computes_all or len(hashes) * self._chunk_tokens <= start_token:
            return Hit()
        if start_token < tracked.searched_from:  # The last answer relied on blocks that the device has lost.
            tracked.search = tracked.hit = None
        if tracked.search is None and (tracked.hit is None or now - tracked.searched_at > _REFRESH_S):
            tracked.searched_at, tracked.searched_from = now, start_token
            in_memory = self._index.find_in_memory(hashes, start_token)
            if in_memory.chunks == len(hashes) or not any(tier.readable for tier in self._index.tiers):
                tracked.hit = in_memory
            else:
                tracked.search = self._searching.submit(lambda: self._index.find(hashes, start_token))
        if (search := tracked.search) is not None and (
            search.done() if tracked.hit else self._linger_for(search, most_s)
        ):
            tracked.hit, tracked.search = search.result(), None
        if tracked.hit is None and overdue:
            tracked.hit = self._index.find_in_memory(hashes, start_token)
        if tracked.hit is not None:
            tracked.first_asked = None
        return tracked.hit

    def find_ahead(self, tracked: Tracked) -> "Future[Hit]":
        """For a request that is still queued. The answer will be too old to offer."""
        hashes = self._loadable(tracked)
        return self._searching.submit(lambda: self._index.find(hashes, 0))

    def describe(self, tracked: Tracked) -> "Future[None]":
        if tracked.description is not None:
            return tracked.description
        request, epoch = tracked.request, self._epoch
        held = self._adapters.note(request) if request.lora_request else None

        def describe() -> None:
            try:
                if held is not None:
                    tracked.adapter = self._adapters.identify(request, held)
                if held is None or tracked.adapter is not None:
                    adapter = tracked.adapter.identity if tracked.adapter else ""
                    tracked.prompt = self._describe_prompt(
                        request, tracked.controls, adapter, epoch, self._chunk_tokens
                    )
            except Exception:
                log.exception("Request %r bypasses the cache", request.request_id)

        if held is not None or request.prompt_embeds is not None:  # These read files, or hash tensors.
            tracked.description = self._describing.submit(describe)
        else:
            describe()
            tracked.description = self._done
        return tracked.description

    def close(self) -> None:
        self._describing.close()
        self._searching.close()

    def _loadable(self, tracked: Tracked) -> list[bytes]:
        """The last token is always computed: its logits are the answer."""
        tokens = tracked.request.num_tokens
        return self.hashes(tracked, tokens)[: (tokens - 1) // self._chunk_tokens]

    def _linger_for(self, future: "Future[Any]", most_s: float) -> bool:
        if not future.done() and self._lingered_s < most_s:
            started = time.monotonic()
            wait([future], most_s - self._lingered_s)
            self._lingered_s += time.monotonic() - started
        return future.done()
