from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import tiny_llama


def save_model(folder):
    """With a tokenizer that makes a token of each word and each mark."""
    tokenizer = Tokenizer(models.WordLevel({"unknown": 0, "A": 3, "long": 4, "document": 5}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_llama(num_hidden_layers=3).save_pretrained(folder)
    return folder
