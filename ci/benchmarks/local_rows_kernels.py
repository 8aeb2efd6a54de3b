"""Gather and scatter beside a contiguous copy and LMCache's CPU path."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.row import Row, UnprovenError
from kvhal.bench.kernels import contiguous_copy, copy_and_wait
from kvhal.bench.timing import Spread, time_interleaved
from kvhal.bench.workload import BLOCK_TOKENS, CHUNK_BLOCKS, LAYOUTS, Layout, Workload
from kvhal.hal import Copier, Direction, Stream, open_device

SIZE_BYTES = 512 << 20
ROUNDS = 21
OF_MEMCPY = {"llama": (0.9, 1.1), "mla": (0.85, 0.95), "mla-fp8": (0.75, 0.95)}
"""Gather, then scatter."""
OF_LMCACHE, TORCH_OF_MEMCPY = 3, 0.6
OF_PINNED_COPY = {32: 0.9, 2: 0.8}
"""By the KiB in a run."""
NATIVE, TORCH, TORCH_LIMIT = "kvhal, native", "kvhal, torch", "torch, contiguous"

Copy = Callable[[], None]


def on_the_cpu() -> list[Row]:
    rows, device = [], open_device("cpu")
    with device.create_stream() as stream:
        for layout in LAYOUTS:
            workload = Workload(device, layout, SIZE_BYTES)
            kernels = {NATIVE: "native"} | ({TORCH: "torch"} if layout.name == "llama" else {})
            peers = _lmcache(workload, layout, stream)
            for direction, target in zip(Direction, OF_MEMCPY[layout.name], strict=True):
                methods = _checked(workload, direction, stream, kernels)
                methods |= {name: partial(copy, direction) for name, copy in peers.items()}
                if TORCH in kernels:
                    ends = (workload.host.tensor, workload.pool[: workload.size_bytes])
                    methods[TORCH_LIMIT] = partial(
                        torch.Tensor.copy_, *ends[:: 1 if direction is Direction.TO_HOST else -1]
                    )
                seconds = time_interleaved(methods, ROUNDS)
                peer = min(peers, key=lambda name: statistics.median(seconds[name]))
                of_limit, of_peer = _ratio(seconds, NATIVE, "memcpy"), _ratio(seconds, NATIVE, peer)
                rows.append(
                    Row(
                        measure=f"Native {direction.value}, {layout.about}",
                        unit="GB/s",
                        figures=_speeds(workload, seconds, NATIVE, "memcpy", peer),
                        result=f"{of_limit:.2f}x memcpy, {of_peer:.1f}x LMCache",
                        target=f"≥ {target}x, ≥ {OF_LMCACHE}x",
                        met=of_limit >= target and of_peer >= OF_LMCACHE,
                    )
                )
                if TORCH in kernels:
                    of_limit = _ratio(seconds, TORCH, "memcpy")
                    rows.append(
                        Row(
                            measure=f"torch {direction.value}, the same layout",
                            unit="GB/s",
                            figures=_speeds(workload, seconds, TORCH, TORCH_LIMIT, "memcpy"),
                            result=f"{of_limit:.2f}x memcpy",
                            target=f"≥ {TORCH_OF_MEMCPY}x",
                            met=of_limit >= TORCH_OF_MEMCPY,
                        )
                    )
    return rows


def on_an_accelerator() -> list[Row]:
    device = open_device()
    if device.cpu_addressable or not device.info.physical:
        target = ", ".join(
            f"≥ {ratio}x a pinned copy for {run} KiB runs" for run, ratio in OF_PINNED_COPY.items()
        )
        return [Row(measure="Accelerator to and from host", result="no accelerator", target=target, met=None)]
    rows = []
    with device.create_stream() as stream:
        for run, target in OF_PINNED_COPY.items():
            layout = Layout("runs", "", ((2, (run << 10) // BLOCK_TOKENS),) * 32)
            workload = Workload(device, layout, SIZE_BYTES)
            for direction in Direction:
                seconds = time_interleaved(_checked(workload, direction, stream, {"kvhal": "auto"}), ROUNDS)
                limit = next(iter(seconds))
                ratio = _ratio(seconds, "kvhal", limit)
                rows.append(
                    Row(
                        measure=f"{device.info.name}: {direction.value} of {run} KiB runs",
                        unit="GB/s",
                        figures=_speeds(workload, seconds, "kvhal", limit),
                        result=f"{ratio:.2f}x a {limit}",
                        target=f"≥ {target}x a pinned copy",
                        met=ratio >= target and workload.host.pinned,
                    )
                )
    return rows


def _checked(
    workload: Workload, direction: Direction, stream: Stream, kernels: dict[str, str]
) -> dict[str, Copy]:
    """The limit, then each kernel."""
    methods = dict([contiguous_copy(workload, direction, [stream])])
    for name, kernel in kernels.items():
        methods[name] = partial(
            copy_and_wait, Copier(stream.device, kernel), workload.plans[direction], stream
        )
        if not workload.copies_correctly(methods[name], direction, stream):
            raise UnprovenError(f"the {kernel} kernel's {direction.value} gave wrong bytes")
    return methods


def _lmcache(workload: Workload, layout: Layout, stream: Stream) -> dict[str, Callable[[Direction], None]]:
    """Its two paths, on the same memory. A chunk's bytes have another order, so a round trip checks each."""
    from lmcache.lmcache_native import EngineKVFormat, TransferDirection
    from lmcache.v1.platform.ops_types import PageBufferShapeDesc
    from lmcache.v1.platform.torch_ops.mem_kernels import multi_layer_kv_transfer
    from lmcache.v1.platform.torch_ops.mp_mem_kernels import multi_layer_block_kv_transfer

    ways = {Direction.TO_HOST: TransferDirection.D2H, Direction.TO_DEVICE: TransferDirection.H2D}
    chunk_tokens, blocks, ids = CHUNK_BLOCKS * BLOCK_TOKENS, 2 * len(workload.ids), torch.tensor(workload.ids)
    slots = (ids[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).view(workload.chunks, -1)
    kinds = list(dict.fromkeys(layout.tensors))
    sizes = [chunk_tokens * planes * size * layout.tensors.count((planes, size)) for planes, size in kinds]
    parts = workload.host.tensor.view(workload.chunks, -1).split_with_sizes(sizes, dim=1)
    calls: dict[str, list[Callable[..., None]]] = {"LMCache, by block": [], "LMCache, by slot": []}
    by_block, by_slot = calls.values()
    for (planes, size), part in zip(kinds, parts, strict=True):
        # Two bytes an element for fp8 too, which only helps it.
        same = zip(workload.tensors, layout.tensors, strict=True)
        layers = [tensor.view(torch.bfloat16) for tensor, kind in same if kind == (planes, size)]
        chunks = [row.view(torch.bfloat16).view(planes, len(layers), chunk_tokens, -1) for row in part]
        shape, heads = PageBufferShapeDesc(), 8 if planes == 2 else 1
        shape.kv_size, shape.nl, shape.nb, shape.bs = planes, len(layers), blocks, BLOCK_TOKENS
        shape.nh, shape.hs, shape.element_size = heads, size // 2 // heads, 2
        form = EngineKVFormat.NL_X_TWO_NB_BS_NH_HS if planes == 2 else EngineKVFormat.NL_X_NB_BS_HS
        axes = (2, blocks, BLOCK_TOKENS, heads, -1) if planes == 2 else (blocks, BLOCK_TOKENS, -1)
        paged, objects = [layer.view(axes) for layer in layers], [chunk.squeeze(0) for chunk in chunks]
        rest = {"shape_desc": shape, "lmcache_chunk_size": chunk_tokens, "skip_prefix_n_blocks": 0}
        by_block.append(
            partial(multi_layer_block_kv_transfer, paged, objects, ids, "cpu", engine_kv_format=form, **rest)
        )
        flat = [layer.view(planes, blocks * BLOCK_TOKENS, -1).squeeze(0) for layer in layers]
        by_slot += (
            partial(
                multi_layer_kv_transfer,
                chunk,
                flat,
                mapping,
                "cpu",
                blocks * BLOCK_TOKENS,
                engine_kv_format=form,
            )
            for chunk, mapping in zip(chunks, slots, strict=True)
        )

    def copy(name: str, direction: Direction) -> None:
        for call in calls[name]:
            call(direction=ways[direction])

    workload.fill(stream)
    digest = workload.digest(stream)
    for name in calls:
        workload.host.tensor.zero_()
        copy(name, Direction.TO_HOST)
        workload.clear(stream)
        copy(name, Direction.TO_DEVICE)
        if workload.digest(stream) != digest:
            raise UnprovenError(f"{name} gave wrong bytes")
    return {name: partial(copy, name) for name in calls}


def _ratio(seconds: dict[str, list[float]], own: str, other: str) -> float:
    return Spread.of_speedup(seconds[other], seconds[own]).median


def _speeds(workload: Workload, seconds: dict[str, list[float]], *names: str) -> dict[str, Spread]:
    return {name: Spread.of_gb_per_s(workload.size_bytes, seconds[name]) for name in names}
