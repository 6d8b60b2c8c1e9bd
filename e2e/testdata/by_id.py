"""Load models by their Hub ids, with HF_HUB_CACHE in the mount.

by_id.py make FOLDER            Write FOLDER/old and FOLDER/new, which differ in their configs and their weights.
by_id.py share ID PATH LOCAL    Load by id and by path. Print the files of weights that are mapped then.
by_id.py overtaken ID LOCAL     Load by id. Once the config is read, print a line, and wait for one.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, pipeline

PROMPT = torch.arange(1, 17).unsqueeze(0)


def make(folder):
    for seed, (name, epsilon) in enumerate({"old": 1e-6, "new": 1e-2}.items()):
        torch.manual_seed(seed)
        config = LlamaConfig(
            hidden_size=512, intermediate_size=2048, num_hidden_layers=2, vocab_size=4000, rms_norm_eps=epsilon
        )
        LlamaForCausalLM(config).save_pretrained(Path(folder, name), max_shard_size="26MB")
        tokenizer = Tokenizer(models.WordLevel({"unknown": 0, name: 1}, unk_token="unknown"))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(Path(folder, name))


def check_logits(model, local):
    with torch.no_grad():
        got, want = model(PROMPT).logits, AutoModelForCausalLM.from_pretrained(local)(PROMPT).logits
    assert want.std() > 0
    assert torch.equal(got, want), (got - want).abs().max()


def share(repo, path, local):
    loaded = [AutoModelForCausalLM.from_pretrained(name) for name in (repo, path)]
    assert pipeline(model=repo).tokenizer("old")["input_ids"] == [1]
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
    for model in loaded:
        check_logits(model, local)
    print(json.dumps({fields[-1]: f"{fields[3]} {fields[4]}" for fields in maps}))


def overtaken(repo, local):
    paused = []

    def pause_after_config(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_dict_from_json_file" and not paused:
            paused.append(True)
            print("has the config", flush=True)
            input()

    sys.setprofile(pause_after_config)
    model = AutoModelForCausalLM.from_pretrained(repo)
    sys.setprofile(None)
    assert paused
    check_logits(model, local)


{"make": make, "share": share, "overtaken": overtaken}[sys.argv[1]](*sys.argv[2:])
