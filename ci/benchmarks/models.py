"""The models, prompts and answers of the serving benchmarks."""

import random
from pathlib import Path

from benchmarks.row import UnprovenError
from benchmarks.servers import Model
from kvhal.admin.verify.answers import Step, compare

SMOLLM2 = Model("HuggingFaceTB/SmolLM2-135M-Instruct", 30 * 2 * 3 * 64 * 4)
_VOCABULARY = 1024
# In nats. In float32, batching a request with others moves a log-probability by far less.
_MOST_DRIFT = 1e-3


def small_llama(
    folder: Path,
    *,
    layers: int,
    hidden: int,
    mlp: int,
    heads: int,
    kv_heads: int,
    head_size: int = 64,
    longest_tokens: int = 8192,
) -> Model:
    """With real random weights: vLLM's dummy ones give near-uniform logits, which hide a corrupt cache."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils.logging import disable_progress_bar

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        vocab_size=_VOCABULARY,
        max_position_embeddings=longest_tokens,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    return Model(str(folder / "model"), layers * 2 * kv_heads * head_size * 4)


def text(generator: random.Random, tokens: int) -> list[int]:
    return generator.choices(range(300, _VOCABULARY), k=tokens)


def require_same(answer: list[Step], other: list[Step]) -> None:
    if (comparison := compare(answer, other)).wrong or comparison.drift > _MOST_DRIFT:
        raise UnprovenError(f"two engines answer one prompt differently: {comparison.detail}")
