"""The CPU runner's compiled operators, in PyTorch. Importing the worker from here installs them.

`slots` maps a batch position to the request's row in the runner's state; `starts` holds each query's offset.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layers
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def queries(slots, starts):
    """Yield the batch position, state row and token span of each request."""
    for position, (slot, span) in enumerate(zip(slots.tolist(), pairwise(starts.tolist()), strict=False)):
        yield position, slot, slice(*span)


def width(span):
    return span.stop - span.start


def prefill_inputs(input_ids, next_tokens, slots, starts, all_tokens, prompt_lengths, computed):
    for _, slot, span in queries(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            input_ids[span] = all_tokens[slot].narrow(0, int(computed[slot]), width(span))


def positions_and_lengths(slots, starts, computed, positions, lengths):
    lengths[:] = 0
    for position, slot, span in queries(slots, starts):
        end = int(computed[slot]) + width(span)
        positions[span] = torch.arange(end - width(span), end)
        lengths[position] = end


def decode_inputs(input_ids, slots, last_sampled, starts, lengths, prompt_lengths, *drafts):
    logit_rows = []
    for position, slot, span in queries(slots, starts):
        logit_rows.append(span.stop - 1)
        if lengths[position] > prompt_lengths[slot]:
            input_ids[span.stop - 1] = last_sampled[slot].item()
    return torch.tensor(logit_rows, dtype=torch.int64)


def record_step(slots, computed, last_sampled, counts, sampled, accepted, rejected, starts, all_tokens, totals):
    for position, slot, span in queries(slots, starts):
        computed[slot] += width(span) - rejected[position]
        if accepted[position] > 0:
            token = sampled[position, 0].item()
            all_tokens[slot, totals[slot]] = token
            last_sampled[slot] = token
            totals[slot] += 1


def gather_blocks(table, gathered, slots, *sizes):
    for position, slot in enumerate(slots.tolist()):
        gathered[position] = table[slot]


def map_slots(table, mapping, slots, starts, positions, block_size, enabled, padding):
    mapping[:] = padding
    for _, slot, span in queries(slots, starts):
        block, offset = positions[span] // block_size, positions[span] % block_size
        mapping[span] = offset + block_size * table[slot][block].long()


def sample(logits, slots, temperatures, seeds, positions, apply_temperature, *options):
    tokens = []
    for row, slot in zip(logits.float(), slots.tolist(), strict=True):
        temperature = temperatures[slot].item()
        if temperature == 0:
            tokens.append(row.argmax())
        else:
            tokens.append(torch.multinomial((row / temperature if apply_temperature else row).softmax(0), 1)[0])
    return torch.stack(tokens)


def write_cache(keys, values, key_cache, value_cache, mapping, *args, **kwargs):
    for token, place in enumerate(mapping.tolist()):
        if place >= 0:
            block, offset = divmod(place, key_cache.size(2))
            key_cache[block, :, offset] = keys[token]
            value_cache[block, :, offset] = values[token]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    for position, length, span in queries(seq_lens, query_start_loc):
        past = torch.arange(length)
        blocks, offsets = block_table[position][past // key_cache.size(2)].long(), past % key_cache.size(2)
        by_head = [
            tensor.movedim(1, 0)
            for tensor in (query[span], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets])
        ]
        visible = past[None, :] <= past[length - width(span) :, None]
        attention = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[span] = attention.movedim(0, 1)


vars(_cpu_ops).update(
    combine_sampled_and_draft_tokens_cpu=decode_inputs,
    compute_slot_mapping_cpu=map_slots,
    gather_block_table_cpu=gather_blocks,
    gumbel_sample_cpu=sample,
    post_update_cpu=record_step,
    prepare_pos_seq_lens_cpu=positions_and_lengths,
    prepare_prefill_inputs_cpu=prefill_inputs,
)
vars(cpu_attn.ops).update(
    cpu_attention_with_kv_cache=attend,
    cpu_attn_get_scheduler_metadata=lambda **options: None,
    cpu_attn_reshape_and_cache=write_cache,
)
cpu_attn._get_attn_isa = lambda *args: "vec"
layers.check_cpu_sgl_kernel = lambda *args: False
torch.ops._C.init_cpu_memory_env = lambda *args: None
