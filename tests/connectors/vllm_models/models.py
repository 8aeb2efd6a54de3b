"""Tiny models of each family, with real random weights, saved as vLLM loads them."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny_models import VOCABULARY, tiny_llama

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
    "initializer_range": 0.08,
}


def llama(folder, seed=0, **overrides):
    return _save(tiny_llama(seed, **overrides), folder)


def one_head(folder):
    return llama(folder, num_key_value_heads=1)


def mla(folder, **overrides):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    dense = {"q_lora_rank": None, "first_k_dense_replace": 2, "num_key_value_heads": 4}
    return _random(transformers.DeepseekV2Config(**SHAPE | latent | dense | overrides), folder)


def sliding_window(folder):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    heads = {"head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": False}
    return _random(transformers.Gemma3TextConfig(**SHAPE | layers | heads, sliding_window=150), folder)


def linear_attention(folder):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    heads = {"head_dim": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    experts |= {"shared_expert_intermediate_size": 64}
    return _random(transformers.Qwen3NextConfig(**SHAPE | layers | heads | experts), folder)


def lora_adapter(folder, seed):
    rank, noise = 8, torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{part}.weight": 0.1
        * torch.randn(shape, generator=noise)
        for layer in range(2)
        for module in ("k_proj", "v_proj")
        for part, shape in (("A", (rank, 256)), ("B", (128, rank)))
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def similar_llama(folder):
    """A draft model for `llama` that guesses some of its tokens and not others."""
    model = tiny_llama()
    for weight in model.parameters():
        weight.data += 0.002 * torch.randn_like(weight)
    return _save(model, folder)


def eagle_head(folder):
    model = tiny_llama(1, num_hidden_layers=1)
    weights = {f"layers.0.{name}": weight for name, weight in model.model.layers[0].state_dict().items()}
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = 0.08 * torch.randn(256, 512)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def blip2(folder):
    """An image becomes the first 32 tokens. Unlike most of its kind, it runs without torchvision."""
    from tokenizers import Tokenizer, models

    words = ["<unk>", "</s>", "<image>", *map(str, range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    transformers.Blip2Processor(images, tokenizer, num_query_tokens=32).save_pretrained(folder)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    small |= {"initializer_range": 0.08}
    config = transformers.Blip2Config(
        vision_config=small | {"image_size": 32, "patch_size": 8},
        qformer_config=small,
        text_config=SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        image_token_index=2,
    )
    torch.manual_seed(0)
    return _save(transformers.Blip2ForConditionalGeneration(config), folder)


def _random(config, folder):
    torch.manual_seed(0)
    return _save(transformers.AutoModelForCausalLM.from_config(config), folder)


def _save(model, folder):
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)
