"""The connector's half in vLLM's scheduler: it offers hits, and gives the workers each step's orders."""

import itertools
import logging
import multiprocessing
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm import envs

from kvhal.config import Settings
from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.events import Announcer
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.messages import Load, Orders, Reports
from kvhal.connectors.vllm.metrics import Meter
from kvhal.connectors.vllm.saves import Saver
from kvhal.connectors.vllm.search import Searcher, Tracked
from kvhal.engine.lookup import MEMORY, Hit, tokens_by_tier
from kvhal.engine.shard import Result, Stamps
from kvhal.engine.space import restore_moves
from kvhal.engine.transfer import Job
from kvhal.hal import SKIP

log = logging.getLogger(__name__)

_COMPLETED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


@dataclass
class _Loading:
    tracked: Tracked
    start_token: int
    expected_tiers: Counter[str]
    results: list[Result] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, config: Any, kv_cache_config: Any, groups: Sequence[versions.GroupInfo], settings: Settings
    ) -> None:
        self._groups = groups
        self._settings = settings
        self._loads_wanted = config.kv_transfer_config.is_kv_consumer
        self._saves_wanted = config.kv_transfer_config.is_kv_producer
        self._lookahead_tokens = versions.lookahead_tokens(config)
        self._stops_with_requests = _runs_in_callers_process()
        self._stamps = Stamps()
        self.meter = Meter()
        self._index = Index(settings, config.parallel_config.world_size, self.meter.stats)
        self._searcher = Searcher(
            self._index, settings.chunk_tokens, self._lookahead_tokens, settings.timeout
        )
        self.saver = Saver(groups, self._index, self._stamps, self.meter.stats)
        self._announcer = Announcer.if_wanted(config, kv_cache_config, groups, self._index)
        self._block_tables = versions.BlockTables()
        self._tracked: dict[str, Tracked] = {}
        self._unsaved: dict[str, Tracked] = {}
        """The running requests that may still fill a chunk, so that a decode step visits no others."""
        self._loading: dict[str, _Loading] = {}
        self._unsent_loads: list[Load] = []
        self._held_back: set[str] = set()
        self._echoes = itertools.count()
        self._awaited_echo: int | None = None

    @property
    def has_pending_work(self) -> bool:
        return self.saver.busy or bool(self.saver.unsent)

    def may_load(self, request: Any) -> bool:
        long_enough = request.num_tokens > self._settings.chunk_tokens
        return bool(self._loads_wanted and long_enough and not _must_compute_all(request))

    def offer(self, request: Any, start_token: int) -> int | None:
        """The tokens beyond `start_token` that could be loaded. It reserves nothing, so it may be dropped."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            tracked = self._tracked[request.request_id] = Tracked(request)
        hit = self._searcher.find(tracked, start_token, loads=self.may_load(request))
        tracked.offer_start = start_token
        return None if hit is None else max(hit.chunks * self._settings.chunk_tokens - start_token, 0)

    def admit(self, request: Any, blocks: Any, tokens_to_load: int) -> None:
        if (tracked := self._tracked.get(request.request_id)) is None:
            return
        start_token, chunk_tokens = tracked.offer_start, self._settings.chunk_tokens
        if not tracked.counted and self.may_load(request):
            tracked.counted = True
            self.meter.stats.add(
                "looked_up_tokens", max(request.num_tokens // chunk_tokens * chunk_tokens - start_token, 0)
            )
            hit_tokens = start_token + tokens_to_load if tokens_to_load else 0
            log.info(
                "Request %r: total tokens %d, on the device: %d, hit tokens: %d, need to load: %d",
                *(request.request_id, request.num_tokens, start_token, hit_tokens, tokens_to_load),
            )
        if tokens_to_load:
            self._start_load(tracked, blocks.get_block_ids(), start_token + tokens_to_load)
        elif self._saves_wanted:
            tracked.saved_chunks = 0
            self._unsaved[request.request_id] = tracked
        tracked.forget_search()

    def expected_tiers(self, request_id: str) -> Counter[str]:
        return self._loading[request_id].expected_tiers

    def orders(self, step: Any) -> Orders:
        self._searcher.new_step()
        orders = Orders(
            computes=step.total_num_scheduled_tokens > 0,
            finish_saves=self._stops_with_requests,
            wants_hello=not self._index.complete,
        )
        tables_of = self._block_tables.of_step(step)
        nested = any(hello.beside_other_connectors for hello in self._index.hellos.values())
        if nested and versions.may_load_synchronously(step):
            # Another connector's load may fail after this step has computed from it. Save nothing until
            # known.
            orders.echo = self._awaited_echo = next(self._echoes)
        if self._index.complete and self._awaited_echo is None:
            offers, scheduled = versions.boundary_states(step), step.num_scheduled_tokens
            due = [request_id for request_id in self._unsaved if request_id in scheduled]
            for request_id in dict.fromkeys([*due, *(offers.keys() & self._tracked.keys())]):
                tracked, tokens = self._tracked[request_id], scheduled.get(request_id, 0)
                computed = tracked.request.num_computed_tokens + tokens if tokens else 0
                self._save(tracked, computed, partial(tables_of, request_id), offers.get(request_id, ()))
        orders.loads, self._unsent_loads = self._unsent_loads, []
        orders.saves, self.saver.unsent = self.saver.unsent, []
        orders.released = [
            request_id for request_id in self._held_back if not self.saver.busy_with(request_id)
        ]
        self._held_back.difference_update(orders.released)
        return orders

    def receive(self, reports: Reports) -> None:
        for report in reports.ranks:
            self._index.update(report)
            self.meter.update(report)
            if report.echo == self._awaited_echo:
                self._awaited_echo = None
            for number, result in report.saves.items():
                self.saver.report(number, result)
            for request_id, result in report.loads.items():
                loading = self._loading[request_id]
                loading.results.append(result)
                if len(loading.results) == self._index.ranks:
                    self._end_load(self._loading.pop(request_id))
        if self._announcer is not None:
            self._announcer.update(reports)

    def finish(self, request: Any, tables: Sequence[Sequence[int]]) -> bool:
        """True if vLLM must keep the request's blocks until the workers report it as sent."""
        request_id = request.request_id
        self._tracked.pop(request_id, None)
        tracked = self._unsaved.pop(request_id, None)
        if (
            tracked
            and self._index.complete
            and request.status.name in _COMPLETED
            and not self._stops_with_requests
        ):
            # Every token but the last has been computed and accepted, whatever is still in flight.
            computed = min(request.num_computed_tokens, request.num_tokens - 1)
            self._save(tracked, computed, lambda: tables, (), last_chance=True)
        # A request that is still loading is reported as received, and a second report would be an error.
        if versions.steps_for_pending_saves() or self._stops_with_requests or request_id in self._loading:
            return False
        if self.saver.busy_with(request_id):
            self._held_back.add(request_id)
        return request_id in self._held_back

    def reset(self) -> None:
        """The weights may have changed, so form new keys. Earlier entries stay, for other engines."""
        self._searcher.new_epoch()
        self._tracked.clear()
        self._unsaved.clear()
        if self._announcer is not None:
            self._announcer.withdraw_all()
        log.info("Cache reset: this engine no longer sees earlier entries")

    def take_events(self) -> list[Any]:
        return self._announcer.take() if self._announcer is not None else []

    def close(self) -> None:
        self._searcher.close()
        self._index.close()

    def _start_load(self, tracked: Tracked, vllm_tables: Sequence[Sequence[int]], end_token: int) -> None:
        request_id, start_token = tracked.request.request_id, tracked.offer_start
        chunk_tokens = self._settings.chunk_tokens
        hashes = tracked.hashes[: end_token // chunk_tokens]
        tables = [
            [SKIP if block == versions.NULL_BLOCK else block for block in vllm_tables[info.index]]
            for info in self._groups
        ]
        spaces = [self._index.space(group) for group in range(len(self._groups))]
        job = None
        try:
            if len(hashes) * chunk_tokens != end_token:
                raise ValueError(f"vLLM asks for {end_token} tokens, which is not a whole number of chunks")
            job = Job(
                hashes,
                restore_moves(spaces, tables, start_token, len(hashes)),
                self._stamps.next(len(hashes)),
            )
        except ValueError as error:
            log.warning("Request %r will be recomputed: %s", request_id, error)
        first_block, end_block = (token // spaces[0].block_tokens for token in (start_token, end_token))
        self._unsent_loads.append(Load(request_id, start_token, job, tables[0][first_block:end_block]))
        expected = tokens_by_tier((tracked.hit or Hit()).tiers, start_token, end_token, chunk_tokens)
        self._loading[request_id] = _Loading(tracked, start_token, expected)
        self._unsaved.pop(request_id, None)
        if self._announcer is not None:
            self._announcer.learn(tracked.request, hashes)

    def _end_load(self, loading: _Loading) -> None:
        tracked, results, stats = loading.tracked, loading.results, self.meter.stats
        chunk_tokens = self._settings.chunk_tokens
        # A hit is as long as its shortest rank, and as slow as its furthest tier.
        decisive = min(results, key=lambda result: (result.tokens, result.tokens_by_tier.get(MEMORY, 0)))
        kept = decisive.failure is None or (len(self._groups) == 1 and self._groups[0].window_tokens is None)
        end_token = decisive.tokens if kept else loading.start_token
        tracked.loaded_chunks = range(loading.start_token // chunk_tokens, end_token // chunk_tokens)
        for tier, tokens in decisive.tokens_by_tier.items() if kept else ():
            stats.add(f"restored_tokens.{tier}", tokens)
        self.meter.time("restore", max(result.seconds for result in results))
        if failed := [result for result in results if result.failure]:
            stats.add(f"failed_restores.{failed[0].failure}")
            # vLLM may ask again. One shorter try is worth it, but not a second wait.
            retry = tracked.ceiling_chunks is None and all(
                result.failure in ("missing", "corrupt") for result in failed
            )
            tracked.ceiling_chunks = (
                min(result.failed_at or 0 for result in failed) // chunk_tokens if retry else 0
            )

    def _save(
        self,
        tracked: Tracked,
        computed_tokens: int,
        tables: Callable[[], Sequence[Sequence[int]]],
        offers: Sequence[tuple[int, int, int]],
        *,
        last_chance: bool = False,
    ) -> None:
        """`computed_tokens` have their KV by the end of this step."""
        request, lookahead = tracked.request, self._lookahead_tokens
        known = request.num_tokens if self._settings.save_decode else request.num_prompt_tokens
        # A draft layer's KV is final once the tokens that it depends on, but for the last, have been
        # computed.
        ready_tokens = min(known - lookahead, computed_tokens - max(lookahead - 1, 0))
        chunks = max(ready_tokens // self._settings.chunk_tokens, tracked.saved_chunks)
        if self._saves_wanted and (chunks > tracked.saved_chunks or offers):
            hashes = self._searcher.hashes(tracked, known)
            moves = self.saver.state_moves(tracked, hashes, offers)
            if self.saver.full and not last_chance:
                self.saver.drop(moves)  # Attention blocks can wait for a later step.
                return
            if chunks > tracked.saved_chunks:
                moves += self.saver.attention_moves(tracked, hashes[:chunks], tables())
            used = hashes[: max([chunks, *(move.chunk + 1 for move in moves)])]
            if self.saver.full and moves:
                self.saver.drop(moves)
            elif moves or len(used) > max(tracked.loaded_chunks.stop, tracked.saved_chunks):
                self.saver.start(request.request_id, used, moves)
                if self._announcer is not None:
                    self._announcer.learn(request, used)
            tracked.saved_chunks = chunks
        if computed_tokens >= known + max(lookahead - 1, 0) and not self._settings.save_decode:
            self._unsaved.pop(request.request_id, None)


def _must_compute_all(request: Any) -> bool:
    """For the log-probabilities of a prompt, say."""
    return any(
        getattr(request, name, False) for name in ("skip_reading_prefix_cache", "skip_reading_external_kv")
    )


def _runs_in_callers_process() -> bool:
    """Such an engine stops stepping at its last token, so nothing may be left for a later step."""
    in_core_process = multiprocessing.current_process().name.startswith("EngineCore")
    return not envs.VLLM_ENABLE_V1_MULTIPROCESSING and not in_core_process
