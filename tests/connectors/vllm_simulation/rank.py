"""A worker on the sim backend. Its "model" checks every KV byte that attention would read, then writes more.

A token's bytes are a function of its whole prefix, its layer and the rank's shard.
"""

import random
import threading
from dataclasses import dataclass, replace

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput

from kvhal_backends.sim import SimDevice, SimEvent

BLOCK = 16


class WrongBytesError(AssertionError):
    pass


@dataclass(frozen=True)
class Layers:
    """One KV cache group: the bytes that a token takes in each layer."""

    token_bytes: tuple[int, ...]
    window: int | None = None
    recurrent: bool = False
    """A block then holds one state: that after the last token computed in it."""
    local: bool = False
    """The window is a chunk of local attention, and does not slide."""
    replayed: bool = False
    """The window is in no prefix cache. After a hit vLLM computes its tokens again."""
    row_tokens: tuple[int, ...] = ()
    """For each layer, the tokens that one row compresses. `token_bytes` is then a row's size."""
    ring: int = 0
    """If set, the one block is a ring of the tokens that wait for a row of this many."""
    block: int = BLOCK

    @property
    def layers(self):
        """Each layer's row size, and the tokens in a row."""
        return list(zip(self.token_bytes, self.row_tokens or [1] * len(self.token_bytes), strict=True))

    @property
    def page_bytes(self):
        return [self.block // tokens * size for size, tokens in self.layers]


@dataclass(frozen=True)
class Work:
    """One request's share of a step."""

    states: np.ndarray
    """For each position of the sequence, a hash of everything up to it."""
    tables: tuple[list[int], ...]
    start: int
    accepted: int
    rejected: int
    replay_start: int = 0
    """A replayed window holds nothing before this."""
    hit_end: int = 0
    """A replay writes no other group before this."""


class Clock:
    """Counts steps, so that a copy can be held back for some."""

    def __init__(self, seed, most_late_steps):
        self.steps, self.stopped, self.held = 0, False, False
        self._random, self._most_late_steps = random.Random(seed), most_late_steps
        self._changed = threading.Condition()

    def tick(self):
        with self._changed:
            self.steps += 1
            self._changed.notify_all()

    def due_step(self):
        """Most copies are a little late; a few outlast their request."""
        return self.steps + round(self._most_late_steps * self._random.random() ** 6)

    def wait_for(self, step, timeout_s):
        with self._changed:
            return self._changed.wait_for(
                lambda: self.stopped or (self.steps >= step and not self.held), timeout_s
            )


class LateEvent(SimEvent):
    """sim runs a copy only when it is awaited; this makes the cache's threads await it some steps late."""

    def __init__(self, device, timing):
        super().__init__(device, timing=timing)
        self._due = device.clock.due_step()

    def _wait(self, timeout_s):
        on_model_thread = threading.current_thread() is threading.main_thread()
        return (on_model_thread or self.device.clock.wait_for(self._due, timeout_s)) and super()._wait(
            timeout_s
        )


class LateDevice(SimDevice):
    def __init__(self, index, seed, clock):
        super().__init__(index, seed=seed)
        self.clock = clock

    def _create_event(self, timing, shareable):
        return LateEvent(self, timing)


class Rank:
    def __init__(self, config, kv_cache_config, groups, device):
        self.device, self._groups, self.calls_wait_for_save = device, groups, True
        self._shard = config.parallel_config.rank // kv_cache_config.kv_tp_replicas
        blocks = kv_cache_config.num_blocks
        # As in vLLM, groups overlay the same bytes: a block id belongs to one of them at a time.
        arena = device.allocate(blocks * max(sum(group.page_bytes) for group in groups))
        arena.fill_(255)
        self._arena, self._layers, named = arena.numpy(), [], {}
        for group, vllm_group in zip(groups, kv_cache_config.kv_cache_groups, strict=True):
            pages = arena.view(blocks, -1)[:, : sum(group.page_bytes)].split(group.page_bytes, dim=1)
            sizes = zip(pages, group.token_bytes, strict=True)
            memories = [memory.unflatten(1, (1, -1, size)) for memory, size in sizes]
            named |= zip(vllm_group.layer_names, memories, strict=True)
            self._layers.append([memory[:, 0].view(torch.int32).numpy() for memory in memories])
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
        self.connector.register_kv_caches(named)

    def execute(self, step, works):
        """vLLM's model runner calls the hooks in this order. Returns their results and the forward's end."""
        connector, compute = self.connector, self.device.current_stream()
        connector.handle_preemptions(step.kv_connector_metadata)
        connector.bind_connector_metadata(step.kv_connector_metadata)
        if step.has_sync_kv_loads:
            connector.start_load_kv(None)
        failed_blocks = set()
        compute.submit(lambda: [self._forward(work, failed_blocks) for work in works])
        ended = compute.record()
        if not step.has_sync_kv_loads:
            connector.start_load_kv(None)
        if self.calls_wait_for_save:
            connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        if step.has_sync_kv_loads:
            failed_blocks |= output.invalid_block_ids
        return output, ended

    def scribble(self):
        self.device.current_stream().submit(lambda: self._arena.fill(255))

    def _forward(self, work, failed_blocks):
        if failed_blocks.intersection(
            work.tables[0]
        ):  # vLLM drops this step's output, but it computes rubbish.
            work = replace(work, start=0, accepted=0, rejected=work.start + work.accepted)
        for number, (group, layers, table) in enumerate(
            zip(self._groups, self._layers, work.tables, strict=True)
        ):
            if group.recurrent:
                self._advance_state(number, layers, table, work)
            elif group.ring:
                self._advance_ring(number, group, layers, table, work)
            else:
                self._attend(number, group, layers, table, work)

    def _attend(self, number, group, layers, table, work):
        """A row's bytes follow from its last token, and are written when that is computed."""
        first, end = 0, work.start + work.accepted
        if group.local:
            first = work.start - work.start % group.window
        elif group.window:
            first = max(work.start - group.window + 1, work.replay_start * group.replayed, 0)
        start = work.start if group.replayed else min(max(work.start, work.hit_end), end)
        for layer, (memory, (_, row_tokens)) in enumerate(zip(layers, group.layers, strict=True)):
            positions = np.arange(first, end + work.rejected)
            positions = positions[(positions + 1) % row_tokens == 0]
            slots = np.stack(
                [np.asarray(table)[positions // group.block], positions % group.block // row_tokens]
            )
            read, kept = np.searchsorted(positions, [start, end])
            old, new, rubbish = (tuple(part) for part in np.split(slots, [read, kept], axis=1))
            expected = work.states[positions[:kept], None] ^ self._pattern(number, layer, memory)
            if not np.array_equal(found := memory[old], expected[:read]):
                position = positions[int((found != expected[:read]).any(axis=1).argmax())]
                raise WrongBytesError(f"wrong bytes at token {position} of group {number}, layer {layer}")
            memory[new] = expected[read:]
            memory[rubbish] = -1

    def _advance_ring(self, number, group, layers, table, work):
        """vLLM never zeroes a ring, so it starts with whatever its block held."""
        waiting = np.arange(work.start - work.start % group.ring, work.start)
        computed = np.arange(work.start, work.start + work.accepted)[-group.block :]
        for layer, memory in enumerate(layers):
            ring, pattern = memory[table[0]], self._pattern(number, layer, memory)
            if (ring[waiting % group.block] != work.states[waiting, None] ^ pattern).any():
                raise WrongBytesError(f"wrong bytes in the ring at token {work.start}, layer {layer}")
            ring[computed % group.block] = work.states[computed, None] ^ pattern

    def _advance_state(self, number, layers, table, work):
        before, last = work.start - 1, work.start + work.accepted - 1
        for layer, memory in enumerate(layers):
            pattern = self._pattern(number, layer, memory)
            if work.start and (memory[table[before // BLOCK]] != work.states[before] ^ pattern).any():
                raise WrongBytesError(f"wrong bytes in the state at token {before}, layer {layer}")
            memory[table[last // BLOCK]] = work.states[last] ^ pattern

    def _pattern(self, number, layer, memory):
        own = ((self._shard * 4 + number) * 128 + layer) << 20
        return np.arange(memory.shape[2], dtype=np.int32) * 7919 + own
