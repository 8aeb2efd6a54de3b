"""For the hardware lane: restores from memory through `Cache`, beside one contiguous copy over the link."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping

from benchmarks.row import Row, UnprovenError
from kvhal import Cache, Group, Prompt
from kvhal.bench import workload
from kvhal.bench.kernels import contiguous_copy
from kvhal.bench.timing import Spread, time_interleaved
from kvhal.bench.workload import BLOCK_TOKENS, CHUNK_BLOCKS, Layout, PagedKv, Workload, require_measurable
from kvhal.format.record import record_bytes
from kvhal.hal import Device, Direction

CHUNK_TOKENS = CHUNK_BLOCKS * BLOCK_TOKENS
LAYOUTS = (*workload.LAYOUTS, Layout("llama-tp8", "80 layers x 2 x 1 head x 128, bf16", ((2, 128 * 2),) * 80))
LONG_ROUNDS, SHORT_ROUNDS = 5, 15
LEAST_OF_LINK, MOST_ABOVE_LINK_MS = 0.9, 0.3


def rows(device: Device, tokens: int) -> list[Row]:
    """A layout's prompt is shorter than `tokens` where it would take over a quarter of the free memory."""
    require_measurable(device, 2 * max(layout.chunk_bytes for layout in workload.LAYOUTS))
    found = []
    for layout in LAYOUTS:
        chunks = min(tokens // CHUNK_TOKENS, device.free_memory_bytes() // 4 // layout.chunk_bytes)
        long_row, link_gb_per_s = _long_hit(device, layout, chunks)
        found += [long_row, _short_hit(device, layout, link_gb_per_s)]
    return found


def _long_hit(device: Device, layout: Layout, chunks: int) -> tuple[Row, float]:
    kv = Workload(device, layout, chunks * layout.chunk_bytes)
    with contextlib.closing(kv.host), device.create_stream() as stream:
        link, copy = contiguous_copy(kv, Direction.TO_DEVICE, [stream])
        seconds, kernel = _time_restores(device, kv, {link: copy}, LONG_ROUNDS)
    speeds = {name: Spread.of_gb_per_s(kv.size_bytes, times) for name, times in seconds.items()}
    ratio = Spread.of_speedup(seconds[link], seconds["kvhal"]).median
    row = Row(
        measure=f"Restore of {chunks * CHUNK_TOKENS:,} tokens from memory, {layout.about}",
        unit="GB/s",
        figures=speeds,
        result=f"{ratio:.2f}x one {link}, with the {kernel} kernel",
        target=f"≥ {LEAST_OF_LINK}x",
        met=ratio >= LEAST_OF_LINK,
    )
    return row, speeds[link].median


def _short_hit(device: Device, layout: Layout, link_gb_per_s: float) -> Row:
    seconds, kernel = _time_restores(device, PagedKv(device, layout, layout.chunk_bytes), {}, SHORT_ROUNDS)
    hit_ms, link_ms = [1e3 * taken for taken in seconds["kvhal"]], layout.chunk_bytes / link_gb_per_s / 1e6
    above_ms = statistics.median(hit_ms) - link_ms
    return Row(
        measure=f"Hit of {CHUNK_TOKENS} tokens, call to result, {layout.about}",
        unit="ms",
        figures={"kvhal": Spread.of(hit_ms)},
        result=f"{above_ms:+.2f} ms on the link's {link_ms:.2f} ms, with the {kernel} kernel",
        target=f"≤ +{MOST_ABOVE_LINK_MS} ms",
        met=above_ms <= MOST_ABOVE_LINK_MS,
    )


def _time_restores(
    device: Device, kv: PagedKv, others: Mapping[str, Callable[[], None]], rounds: int
) -> tuple[dict[str, list[float]], str | None]:
    """Returns the seconds of "kvhal" and of the others, and the kernel of the last restore."""
    stream, tokens, results = device.current_stream(), kv.chunks * CHUNK_TOKENS, []
    prompt = Prompt(list(range(tokens)))
    kv.fill(stream)
    digest = kv.digest(stream)

    @contextlib.contextmanager
    def proven(name: str) -> Iterator[None]:
        if name == "kvhal":
            kv.clear(stream)
        yield
        if name == "kvhal" and results[-1].tokens_by_tier != {"memory": tokens}:
            raise UnprovenError(f"a restore of {tokens} tokens from memory gave {results[-1]}")
        if name == "kvhal" and kv.digest(stream) != digest:
            raise UnprovenError("a restore gave other bytes than were stored")

    pool_bytes = (kv.chunks + 1) * record_bytes(kv.size_bytes // kv.chunks)
    with Cache(device, memory_size=f"{pool_bytes}B", chunk_tokens=CHUNK_TOKENS) as cache:
        shard = cache.attach(Group(kv.tensors, BLOCK_TOKENS, block_axis=1), model="bench")
        shard.store(prompt, kv.ids).result()
        methods = {"kvhal": lambda: results.append(shard.restore(prompt, kv.ids).result()), **others}
        return time_interleaved(methods, rounds, proven), results[-1].kernel
