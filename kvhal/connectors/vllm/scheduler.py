"""The connector's half in vLLM's scheduler: it offers hits, and gives the workers each step's orders."""

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvhal.config import Settings
from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.adapters import Adapters
from kvhal.connectors.vllm.controls import ControlReader
from kvhal.connectors.vllm.events import Announcer
from kvhal.connectors.vllm.holds import Holder
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.loads import Loader, Reservations
from kvhal.connectors.vllm.messages import Orders, Reports
from kvhal.connectors.vllm.meter import Meter
from kvhal.connectors.vllm.origins import Origins
from kvhal.connectors.vllm.prefetch import Prefetcher
from kvhal.connectors.vllm.saves import Saver
from kvhal.connectors.vllm.search import Searcher, Tracked
from kvhal.stats import Stats

log = logging.getLogger(__name__)

_COMPLETED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


class Scheduler:
    def __init__(
        self, config: Any, kv_cache_config: Any, groups: Sequence[versions.GroupInfo], settings: Settings
    ) -> None:
        self._settings = settings
        self._loads_wanted = config.kv_transfer_config.is_kv_consumer
        self._saves_wanted = config.kv_transfer_config.is_kv_producer
        self._lookahead_tokens = versions.lookahead_tokens(config)
        self._saves_outlast_steps = versions.lets_saves_outlast_steps()
        self._block_pool: Any = None
        # Such engines step together, so one with nothing to compute still holds up the others' requests.
        self._in_lockstep = config.parallel_config.data_parallel_size > 1
        stats = Stats()
        self._index = Index(settings, config.parallel_config.world_size, stats)
        self.meter = Meter(stats, self._index, config.kv_transfer_config.kv_role)
        self._origins, self._controls = Origins(), ControlReader()
        self._searcher = Searcher(config, settings, self._index, Adapters(self._origins))
        by_block = versions.fails_loads_by_block(kv_cache_config, groups)
        self.loader = Loader(groups, self._index, self.meter, by_block=by_block)
        self._reserved = Reservations(kv_cache_config.num_blocks, groups[0].block_tokens)
        self._reserves = not versions.reserves_blocks_after_loads()
        self._holds_hits = not versions.recomputes_failed_loads(config, kv_cache_config, groups)
        patience_s = settings.timeout if versions.defers_look_ups() else 0
        self.holder = Holder(self._index, stats, patience_s)
        self.saver = Saver(groups, self._index, stats, config.cache_config)
        self._prefetcher = Prefetcher(self._index, self._searcher)
        self.announcer = Announcer(config, kv_cache_config, groups, self._index)
        self._block_tables = versions.BlockTables(groups)
        self._tracked: dict[str, Tracked] = {}
        self._unsaved: dict[str, Tracked] = {}
        """The running requests that may still fill a chunk, so that a decode step visits no others."""
        self._turned_away: dict[str, Tracked] = {}
        """Those that got an answer in this step, but no blocks."""
        self._short_of_blocks = False
        self._held_back: set[str] = set()
        self._echoes = itertools.count()
        self._awaited_echo: int | None = None

    def bind(self, block_pool: Any) -> None:
        self._block_pool = self.saver.block_pool = block_pool

    @property
    def has_pending_work(self) -> bool:
        return self.saver.busy or bool(self.saver.unsent)

    def await_saves(self) -> bool:
        """vLLM asks when a running request gets no block. True if saves are about to free some."""
        self._short_of_blocks = True
        return self.saver.busy

    def may_load(self, request: Any) -> bool:
        long_enough = request.num_tokens > self._settings.chunk_tokens
        return bool(self._loads_wanted and long_enough and not _must_compute_all(request))

    def arrive(self, request: Any) -> None:
        if self._index.tiers and self.may_load(request):
            self._prefetcher.add(self._track(request))

    def offer(self, request: Any, start_token: int) -> int | None:
        """The tokens beyond `start_token` that could be loaded. vLLM may drop the offer, and ask again."""
        tracked, request_id = self._track(request), request.request_id
        if not self._reserved.leave_room_for(request):
            return None
        most_chunks = None if self.may_load(request) and request_id not in self.loader.in_flight else 0
        if self._holds_hits and most_chunks is None and self._index.complete:
            most_chunks = self.holder.most_chunks(request_id, start_token)
        alone = len(self._tracked) == 1 and not self._in_lockstep
        if (hit := self._searcher.find(tracked, start_token, most_chunks, alone=alone)) is None:
            return None
        chunks: int | None = hit.chunks
        if self._holds_hits and hit.chunks:
            chunks = self.holder.secure(tracked, start_token, min(hit.chunks, most_chunks or 0))
        if chunks is None:
            return None
        tracked.offer_start = start_token
        self._turned_away[request_id] = tracked
        return max(chunks * self._settings.chunk_tokens - start_token, 0)

    def admit(self, request: Any, blocks: Any, tokens_to_load: int) -> None:
        request_id = request.request_id
        if tokens_to_load and self._reserves:
            self._reserved.add(request)
        else:
            self._reserved.remove(request_id)
        if (tracked := self._tracked.get(request_id)) is None:
            return
        self._turned_away.pop(request_id, None)
        self._prefetcher.remove(request_id)
        if not tracked.counted and self.may_load(request):
            self._count_look_up(tracked, tokens_to_load)
        if tokens_to_load:
            self._unsaved.pop(request_id, None)
            held, end_token = self.holder.held.get(request_id), tracked.offer_start + tokens_to_load
            hashes = self.loader.start(
                tracked, blocks.get_block_ids(), end_token, held.number if held else None
            )
            self.announcer.learn(request, hashes)
        elif self._may_save(tracked):
            tracked.saved_chunks = 0
            self._unsaved[request_id] = tracked
        self._drop_hold(request_id)
        tracked.inherits = None
        tracked.forget_search()

    def orders(self, step: Any) -> Orders:
        """Most steps only decode, and run this on cold caches, so each part first asks if it has work."""
        orders = Orders()
        orders.computes = step.total_num_scheduled_tokens > 0
        orders.finish_saves = self._saves_within_steps
        orders.wants_figures = self.meter.wants_figures(step)
        orders.wants_hello = not self._index.complete
        orders.prefetches = self._prefetcher.jobs()
        if self._short_of_blocks or self._turned_away or step.preempted_req_ids:
            orders.hurry = self.saver.busy
        if self._holds_hits:
            orders.holds = self.holder.take_orders()
        if (self.loader.in_flight or self.holder.held) and not (orders.computes or self._in_lockstep):
            orders.only_loads = self._tracked.keys() <= self.loader.in_flight.keys() | self.holder.awaited
        self._end_offers()
        tables_of = self._block_tables.of_step(step)
        if self._index.beside_other_connectors and versions.may_load_synchronously(step):
            # Another connector's load may fail after this step has computed from it: save nothing till then.
            orders.echo = self._awaited_echo = next(self._echoes)
        offers = versions.boundary_states(step)
        if (self._unsaved or offers) and self._index.complete and self._awaited_echo is None:
            scheduled = step.num_scheduled_tokens
            due = [request_id for request_id in self._unsaved if request_id in scheduled]
            for request_id in dict.fromkeys([*due, *(offers.keys() & self._tracked.keys())]):
                tracked, tokens = self._tracked[request_id], scheduled.get(request_id, 0)
                computed = tracked.request.num_computed_tokens + tokens if tokens else 0
                self._save(tracked, computed, partial(tables_of, request_id), offers.get(request_id, ()))
        if self.loader.unsent:
            orders.loads, self.loader.unsent = self.loader.unsent, []
        if self.saver.unsent:
            orders.saves, self.saver.unsent = self.saver.unsent, []
        if self._held_back:
            orders.released = [held for held in self._held_back if not self.saver.busy_with(held)]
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
                self.loader.report(request_id, result)
                self._drop_hold(request_id)
            for number, answer in report.holds.items():
                self.holder.report(number, *answer)
        self.announcer.update(reports)

    def finish(self, request: Any, tables: Sequence[Sequence[int]]) -> bool:
        """True if vLLM must keep the request's blocks until the workers report it as sent."""
        request_id = request.request_id
        self._tracked.pop(request_id, None)
        self._reserved.remove(request_id)
        self._prefetcher.remove(request_id)
        tracked = self._unsaved.pop(request_id, None)
        self._drop_hold(request_id)
        if self._saves_within_steps:
            return False
        if tracked and self._index.complete and request.status.name in _COMPLETED:
            # Every token but the last has been computed and accepted, whatever is still in flight.
            self._save(tracked, min(request.num_computed_tokens, request.num_tokens - 1), lambda: tables, ())
        # A request that is still loading is reported as received, and a second report would be an error.
        if versions.steps_for_pending_saves() or request_id in self.loader.in_flight:
            return False
        if self.saver.busy_with(request_id):
            self._held_back.add(request_id)
        return request_id in self._held_back

    def reset(self) -> None:
        """The weights may have changed, so form new keys. Earlier entries stay, for other engines."""
        self._searcher.new_epoch()
        if not self._holds_no_kv():
            self._origins.note_failed_reset()
        self.meter.note_reset()
        for request_id in self._tracked:
            self._drop_hold(request_id)
        self._tracked.clear()
        self._unsaved.clear()
        self._prefetcher.clear()
        self._short_of_blocks = True  # vLLM's own reset succeeds only once no save holds a block.
        self.announcer.withdraw_all()
        log.info("Cache reset: this engine no longer sees earlier entries")

    def close(self) -> None:
        self._searcher.close()
        self._index.close()

    @property
    def _saves_within_steps(self) -> bool:
        return not self._saves_outlast_steps or self._block_pool is None

    def _may_save(self, tracked: Tracked) -> bool:
        return bool(self._saves_wanted and tracked.controls.saves)

    def _drop_hold(self, request_id: str) -> None:
        if request_id not in self.loader.in_flight:
            self.holder.drop(request_id)

    def _all_blocks_free(self) -> bool:
        """False if that is not known."""
        pool = self._block_pool
        return pool is not None and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1

    def _holds_no_kv(self) -> bool:
        return self._all_blocks_free() and not self._block_pool.cached_block_hash_to_block

    def _track(self, request: Any) -> Tracked:
        if not self._tracked and self._holds_no_kv():
            self._origins.clear()
        if (tracked := self._tracked.get(request.request_id)) is None:
            tracked = self._tracked[request.request_id] = Tracked(request, self._controls.read(request))
        return tracked

    def _count_look_up(self, tracked: Tracked, tokens_to_load: int) -> None:
        request, start_token, chunk_tokens = tracked.request, tracked.offer_start, self._settings.chunk_tokens
        tracked.counted = True
        self.meter.stats.add(
            "looked_up_tokens", max(request.num_tokens // chunk_tokens * chunk_tokens - start_token, 0)
        )
        hit_tokens = start_token + tokens_to_load if tokens_to_load else 0
        log.info(
            "Request %r: total tokens %d, on the device: %d, hit tokens: %d, need to load: %d",
            *(request.request_id, request.num_tokens, start_token, hit_tokens, tokens_to_load),
        )

    def _end_offers(self) -> None:
        # vLLM admits a load by stricter rules than a cold start. One that an empty device cannot admit never
        # will be, and would hold up the whole queue.
        if self._turned_away and self._all_blocks_free():
            for tracked in self._turned_away.values():
                tracked.computes_all = True
        self._turned_away.clear()
        self._short_of_blocks = False
        self._searcher.new_step()

    def _save(
        self,
        tracked: Tracked,
        computed_tokens: int,
        tables: Callable[[], Sequence[Sequence[int]]],
        offers: Sequence[tuple[int, int, int]],
    ) -> None:
        """`computed_tokens` have their KV by the end of this step."""
        request, lookahead = tracked.request, self._lookahead_tokens
        known = request.num_tokens if self._settings.save_decode else request.num_prompt_tokens
        # A draft layer's KV is final once all but the last of the tokens that it depends on are computed.
        settled_tokens = computed_tokens - max(lookahead - 1, 0)
        chunks = max(
            min(known - lookahead, settled_tokens) // self._settings.chunk_tokens, tracked.saved_chunks
        )
        if tracked.inherits is None:
            loaded_tokens = tracked.loaded_chunks.stop * self._settings.chunk_tokens
            tracked.inherits = tracked.offer_start > 0 or request.num_computed_tokens > loaded_tokens
        if self._may_save(tracked) and (chunks > tracked.saved_chunks or offers):
            hashes = self._searcher.hashes(tracked, known)  # Once it has any, `origins` knows its adapter.
            if not (tracked.inherits and self._origins.in_doubt(request)):
                self.announcer.learn(request, self.saver.start(tracked, hashes, chunks, tables, offers))
            tracked.saved_chunks = chunks
        if settled_tokens >= known - lookahead and not self._settings.save_decode:
            self._unsaved.pop(request.request_id, None)


def _must_compute_all(request: Any) -> bool:
    """For the log-probabilities of a prompt, say."""
    return any(
        getattr(request, name, False) for name in ("skip_reading_prefix_cache", "skip_reading_external_kv")
    )
