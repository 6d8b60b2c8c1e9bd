"""Write FOLDER/text, a tiny model with a tokenizer and no card."""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

folder = Path(sys.argv[1]) / "text"
vocabulary = {f"w{i}": i for i in range(64)}

torch.manual_seed(0)
config = LlamaConfig(
    hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=len(vocabulary)
)
LlamaForCausalLM(config).save_pretrained(folder)

tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

(folder / "notes").mkdir()
(folder / "notes" / "a b.txt").write_text("odd")
