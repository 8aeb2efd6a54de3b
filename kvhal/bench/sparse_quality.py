"""How far sparse attention moves a model's predictions on real text.

A passage is prefilled densely, once. Each method then predicts what follows it, all positions in one pass,
each under the mask of the blocks that a decode step would read there.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from kvhal.errors import SetupError
from kvhal.hal.sparse_kernel import HashKernel
from kvhal.sparse.policy import Policy, Role
from kvhal.sparse.selection import Selector, Step, rotation

# Chapters of Python's own manual. The method was tuned on another, "specialnames".
TOPICS = ("compound", "types")
NEXT_TOKENS, REPEAT_TOKENS = 256, 96
# Where the repeated text starts, as shares of the passage.
_REPEATS_FROM = (1 / 6, 1 / 2)
DENSE, SHIPPED = "dense", "kvhal"
ATTENTION = "kvhal_bench"

Ranking = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Logits [KV heads, queries, blocks] from scaled queries [KV heads, positions, heads each, size], keys
[KV heads, blocks, tokens, size] and the rotation's basis."""
Layers = list[tuple[torch.Tensor, torch.Tensor]]


class Method(NamedTuple):
    policy: Policy | None
    """None for dense attention."""
    ranking: Ranking | None = None
    """None for the selection that ships."""


class Quality(Struct):
    method: str
    perplexity: float
    perplexity_ratio: float
    agreement: float
    """The share of positions whose likeliest token is that of dense attention."""
    repeat_perplexity: float
    repeat_ratio: float


def _peak(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return _products(queries, keys).amax(-1)


def _products(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(queries.flatten(1, 2) @ keys.flatten(1, 2).mT, -1, keys.shape[1:3])


def _recent(queries: torch.Tensor, keys: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return torch.linspace(0, 1, keys.shape[1]).expand(*queries.flatten(1, 2).shape[:2], -1)


def _hamming(queries: torch.Tensor, keys: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    return _peak((queries.mean(2, keepdim=True) @ basis).sign(), (keys @ basis).sign())


def _exact_query(queries: torch.Tensor, keys: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    return _peak(queries @ basis, (keys @ basis).sign()) * (keys @ basis).abs().mean()


def _bounds(queries: torch.Tensor, keys: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    queries = queries.flatten(1, 2)
    return queries.clamp(min=0) @ keys.amax(2).mT + queries.clamp(max=0) @ keys.amin(2).mT


def _oracle(queries: torch.Tensor, keys: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return _products(queries, keys).logsumexp(-1)


def alternatives(policy: Policy) -> dict[str, Method]:
    """Methods that each differ from the shipped one in one respect."""
    large = Policy.of(dataclasses.replace(policy.shape, block_tokens=128), policy.budget_tokens)
    dense = policy.roles.count(Role.DENSE)
    halved = [
        Role.REUSES if at > dense and (at - dense) % 2 else role for at, role in enumerate(policy.roles)
    ]
    return {
        "first and recent blocks": Method(policy, _recent),
        "plain Hamming": Method(policy, _hamming),
        "exact query, plain signs": Method(policy, _exact_query),
        "key bounds": Method(policy, _bounds),
        "kvhal, blocks of 128": Method(large),
        "kvhal, half reusing": Method(dataclasses.replace(policy, roles=tuple(halved))),
        "oracle": Method(policy, _oracle),
    }


def passages(tokenizer: Any, tokens: int) -> list[torch.Tensor]:
    """Each passage has `tokens` of context, and the text that follows."""
    from pydoc_data.topics import topics as manual

    found = [tokenizer(manual[topic], verbose=False).input_ids for topic in TOPICS]
    if (most := min(map(len, found)) - NEXT_TOKENS - 1) < tokens:
        raise SetupError(f"the text has room for a context of {most} tokens, not {tokens}; ask for fewer")
    return [torch.tensor(ids[: tokens + NEXT_TOKENS + 1]) for ids in found]


class ModelRunner:
    """Runs a Transformers model of the Llama kind with an attention function of the benchmark's."""

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, _attention)
        model.set_attn_implementation(ATTENTION)
        self.model = model

    def run(
        self, tokens: torch.Tensor, start: int, attend: Callable[..., torch.Tensor], keep: int = 0
    ) -> Any:
        """The logits. `attend(layer, queries, keys, values, scale)` gets and gives [heads, tokens, size]."""
        positions = torch.arange(start, start + len(tokens))[None]
        arguments = {"position_ids": positions, "use_cache": False, "logits_to_keep": keep, "attend": attend}
        return self.model(tokens[None], **arguments).logits[0]

    def prefill(self, tokens: torch.Tensor) -> Layers:
        layers: Layers = []

        def attend(_: int, queries: Any, keys: Any, values: Any, scale: float) -> torch.Tensor:
            layers.append((keys, values))
            return _attend(queries, keys, values, scale, None)

        self.run(tokens, 0, attend, keep=1)
        return layers

    def continue_from(self, past: Layers, tokens: torch.Tensor, method: Method, kernel: HashKernel) -> Any:
        start = past[0][0].shape[1]
        lengths = torch.arange(start + 1, start + len(tokens) + 1)
        causal = (torch.arange(start + len(tokens)) < lengths[:, None])[None, None]
        masks = method.policy and _Masks(method.policy, method.ranking, lengths, kernel)

        def attend(layer: int, queries: Any, keys: Any, values: Any, scale: float) -> torch.Tensor:
            keys, values = torch.cat((past[layer][0], keys), 1), torch.cat((past[layer][1], values), 1)
            read = masks.of(layer, queries, keys, scale) if masks else None
            return _attend(queries, keys, values, scale, causal if read is None else causal & read)

        return self.run(tokens, start, attend)


class _Masks:
    """A method's attention masks. Each position is a request of its own, and all share one block table."""

    def __init__(self, policy: Policy, ranking: Ranking | None, lengths: torch.Tensor, kernel: HashKernel):
        self._policy, self._ranking, self._rotation = policy, ranking, rotation(policy.shape)
        self._blocks = -(-int(lengths[-1]) // policy.shape.block_tokens)
        self._selector = Selector(policy, range(policy.shape.layers), self._blocks, kernel)
        tables = torch.arange(self._blocks, dtype=torch.int32).expand(len(lengths), -1)
        self._step: Step = self._selector.begin(tables, lengths)

    def of(self, layer: int, queries: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor | None:
        """[KV heads, 1, positions, tokens], or None for a dense layer."""
        role, step, block_tokens = self._policy.roles[layer], self._step, self._policy.shape.block_tokens
        if role is Role.DENSE:
            return None
        full = torch.unflatten(keys[:, : (self._blocks - 1) * block_tokens], 1, (-1, block_tokens))
        if self._ranking is None or role is Role.REUSES:
            by_position = queries.transpose(0, 1)
            chosen = self._selector.select(
                step, layer, by_position, scale, lambda ids: full[:, ids].transpose(0, 1)
            )
        else:
            grouped = torch.unflatten(queries, 0, (len(keys), -1)).transpose(1, 2) * scale
            logits = torch.unflatten(self._ranking(grouped, full, self._rotation), 1, (len(step.blocks), -1))
            chosen = step.choose(
                logits.transpose(0, 1).masked_fill(step.blocks[:, None, None] < 0, -torch.inf)
            )
        read = torch.zeros(*chosen.shape[:2], self._blocks, dtype=torch.bool).scatter_(2, chosen.long(), True)
        return read.transpose(0, 1).repeat_interleave(block_tokens, 2)[:, None, :, : keys.shape[1]]


def measure_quality(
    runner: ModelRunner, texts: Sequence[torch.Tensor], methods: Mapping[str, Method], kernel: HashKernel
) -> list[Quality]:
    """Dense attention first, then each method."""
    methods = {DENSE: Method(None), **methods}
    losses: dict[tuple[str, bool], list[torch.Tensor]] = {}
    likeliest: dict[str, list[torch.Tensor]] = {name: [] for name in methods}
    for text in texts:
        context = len(text) - NEXT_TOKENS - 1
        past = runner.prefill(text[:context])
        starts = [int(share * context) for share in _REPEATS_FROM]
        endings = [(False, text[context:]), *((True, text[at : at + REPEAT_TOKENS + 1]) for at in starts)]
        for name, method in methods.items():
            for repeats, ending in endings:
                logits = runner.continue_from(past, ending[:-1], method, kernel)
                loss = torch.nn.functional.cross_entropy(logits, ending[1:], reduction="none")
                losses.setdefault((name, repeats), []).append(loss)
                if not repeats:
                    likeliest[name].append(logits.argmax(-1))
    perplexity = {key: math.exp(torch.cat(parts).mean()) for key, parts in losses.items()}
    return [
        Quality(
            name,
            perplexity[name, False],
            perplexity[name, False] / perplexity[DENSE, False],
            float((torch.cat(likeliest[name]) == torch.cat(likeliest[DENSE])).float().mean()),
            perplexity[name, True],
            perplexity[name, True] / perplexity[DENSE, True],
        )
        for name in methods
    ]


def _attention(
    module: Any, query: Any, key: Any, value: Any, _mask: object, *, scaling: float, attend: Any, **_: object
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, query[0], key[0], value[0], scaling).transpose(0, 1)[None], None


def _attend(queries: Any, keys: Any, values: Any, scale: float, mask: torch.Tensor | None) -> torch.Tensor:
    """Each KV head is an item of the batch, so that its query heads share its mask."""
    grouped = queries.unflatten(0, (len(keys), -1))
    return torch.nn.functional.scaled_dot_product_attention(
        grouped, keys[:, None], values[:, None], mask, is_causal=mask is None, scale=scale, enable_gqa=True
    ).flatten(0, 1)
