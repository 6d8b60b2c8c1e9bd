"""Fail unless the models in two folders give exactly the same logits."""

import sys

import torch
from transformers import AutoModelForCausalLM

prompt = torch.arange(1, 17).unsqueeze(0)
with torch.no_grad():
    want, got = (AutoModelForCausalLM.from_pretrained(folder)(prompt).logits for folder in sys.argv[1:])
assert want.std() > 0
assert torch.equal(got, want), (got - want).abs().max()
