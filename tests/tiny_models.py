"""Small models with real random weights: dummy ones give near-uniform logits, which hide a corrupt cache."""

import random

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY = 1024


def tiny_llama(seed=0, **overrides):
    shape = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 8192}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(LlamaConfig(**shape | overrides, initializer_range=0.08)).eval()


def random_prompt(seed, tokens):
    return random.Random(seed).choices(range(3, VOCABULARY), k=tokens)
