"""Writes a random Llama with tied embeddings, and prints the tokens that transformers generates from it as JSON."""

import argparse
import json

import tokenizers
import torch
import transformers

PROMPT = [11, 22, 33, 44, 55]
NEW_TOKENS = 16
WORDS, LAYERS, WIDTH = 384, 3, 128


def feed_forward_width(mib):
    """Only this width grows with the model, so that a large model has a small one's graph."""
    bytes_for_each_unit = LAYERS * 3 * WIDTH * 4
    return max(256, mib * 2**20 // bytes_for_each_unit // 64 * 64)


def make_model(mib):
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=feed_forward_width(mib),
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        initializer_range=0.25,  # With the default, the model repeats its last token whatever its layers hold.
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    # Keep a wide feed-forward from drowning out attention.
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= (256 / config.intermediate_size) ** 0.5
    return model


def make_tokenizer():
    vocabulary = {f"t{number}": number for number in range(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--mib", type=int, default=0, help="about how large the weights are; the least is 2")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    model = make_model(options.mib)
    model.save_pretrained(options.folder)
    make_tokenizer().save_pretrained(options.folder)
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False)
    print(json.dumps({"prompt": PROMPT, "tokens": output[0, len(PROMPT) :].tolist()}))


if __name__ == "__main__":
    main()
