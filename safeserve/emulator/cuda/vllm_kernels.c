/* The first file to check when a new release starts but never answers.
 *
 * vLLM's scheduler reads back from the GPU how many tokens each request got in a step: one, or none while its prompt is
 * unfinished. Three Triton kernels in vllm/v1/worker/gpu work that out, so their part in it is done here on the host.
 * Draft tokens are all rejected. vLLM's older model runner counts on the host, and needs none of this.
 *
 * The arguments are in the order of the kernels' parameters, except that Triton leaves out an integer that equals 1.
 */
#include "emulator.h"

#include <stdint.h>
#include <string.h>

/* Both are indexed by the slot that vLLM gives to a request. */
static int32_t *computed_tokens;
static int64_t slot_count;
static const void *unread_result;

static void *pointer(void **arguments, int position) { return *(void **)arguments[position]; }

/* In a dummy run the slots come from a kernel, and so are leftovers. */
static bool is_slot(int64_t slot) { return slot >= 0 && slot < slot_count; }

/* _apply_write_kernel stores a few values in any of vLLM's tables. A new request's cached tokens arrive that way. */
static void apply_write(int writes, void **arguments) {
    if (pointer(arguments, 0) != computed_tokens) return;
    const int32_t *slots = pointer(arguments, 1), *values = pointer(arguments, 3);
    for (int index = 0; index < writes; index++)
        if (is_slot(slots[index])) computed_tokens[slots[index]] = values[index];
}

/* _prepare_pos_seq_lens_kernel gives each request's length after this step. vLLM adds the step to the computed tokens
 * in a later kernel, which nothing reads in between, so that is done here too. */
static void prepare_lengths(int requests, void **arguments) {
    int32_t *lengths = pointer(arguments, 1);
    const int64_t *slots = pointer(arguments, 2);
    const int32_t *starts = pointer(arguments, 3);
    computed_tokens = pointer(arguments, 4);
    /* If there is one slot, this position has the null pointer that Triton appends to the arguments. */
    int32_t most_requests = *(int32_t *)arguments[5];
    slot_count = most_requests > 0 ? most_requests : 1;
    for (int index = 0; index < requests; index++) {
        if (!is_slot(slots[index])) continue;
        computed_tokens[slots[index]] += starts[index + 1] - starts[index];
        lengths[index] = computed_tokens[slots[index]];
    }
}

/* _get_num_sampled_and_rejected_kernel */
static void count_sampled(int requests, void **arguments) {
    int32_t *sampled = pointer(arguments, 0);
    const int32_t *lengths = pointer(arguments, 2), *prompt_lengths = pointer(arguments, 5);
    const int64_t *slots = pointer(arguments, 4);
    for (int index = 0; index < requests; index++)
        sampled[index] = is_slot(slots[index]) && lengths[index] >= prompt_lengths[slots[index]];
    unread_result = sampled;
}

void imitate_vllm_kernel(const char *name, int programs, void **arguments) {
    if (strcmp(name, "_apply_write_kernel") == 0)
        apply_write(programs, arguments);
    else if (strcmp(name, "_prepare_pos_seq_lens_kernel") == 0)
        prepare_lengths(programs - 1, arguments); /* Its last program only pads. */
    else if (strcmp(name, "_get_num_sampled_and_rejected_kernel") == 0)
        count_sampled(programs, arguments);
}

bool claim_imitated_result(const void *start) {
    if (start != unread_result) return false;
    unread_result = NULL;
    return true;
}
