"""The two paged-attention operators that vLLM's CPU back end calls, in PyTorch.

The key cache is [block, head, chunk, position, element of the chunk], and the value cache
is [block, head, element, position].
"""

import torch


def write_cache(key, value, key_cache, value_cache, slots, *unused):
    _, heads, chunks, block_size, chunk_size = key_cache.shape
    for token, slot in enumerate(slots.tolist()):
        block, position = divmod(slot, block_size)
        key_cache[block, :, :, position] = key[token].reshape(heads, chunks, chunk_size)
        value_cache[block, :, :, position] = value[token]


def decode(output, query, key_cache, value_cache, kv_heads, scale, block_tables, lengths, block_size, *unused):
    queries_for_each_head = query.shape[1] // kv_heads
    for sequence, length in enumerate(lengths.tolist()):
        tokens = torch.arange(length)
        blocks = block_tables[sequence, tokens // block_size].long()
        positions = tokens % block_size
        keys = key_cache[blocks, :, :, positions].flatten(2).repeat_interleave(queries_for_each_head, dim=1)
        values = value_cache[blocks, :, :, positions].repeat_interleave(queries_for_each_head, dim=1)
        scores = torch.einsum("he,the->ht", query[sequence], keys) * scale
        output[sequence] = torch.einsum("ht,the->he", scores.softmax(dim=-1), values)


def install():
    from vllm import _custom_ops

    _custom_ops.reshape_and_cache = write_cache
    _custom_ops.paged_attention_v1 = decode
