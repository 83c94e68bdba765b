/* The emulated machine, and who holds how much of each of its cards. Nothing here needs CUDA's headers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

enum { MOST_CARDS = 16, MOST_HOLDERS = 128 };

/* ---- machine.c: the description that machine.py wrote. All of a machine's cards are alike. */

struct machine {
    char name[96];
    size_t cards, total_bytes;
    size_t major, minor; /* the compute capability */
    size_t multiprocessors, threads_per_multiprocessor, shared_bytes_per_multiprocessor, l2_bytes;
    /* What the driver takes for itself. driver_costs.py says when, and where the figures come from. */
    size_t context_bytes, communicator_bytes, cublas_bytes, kernel_bytes, first_graph_bytes, graph_node_bytes;
    size_t margin_bytes; /* held back on top, since those figures can be too low */
};

const struct machine *machine(void);
int open_machine_file(const char *name, int flags);

/* A "card" is numbered as NVML does it. A "device" is a card as CUDA numbers it, after CUDA_VISIBLE_DEVICES. */
int device_count(void);
int card_of_device(int device);
void write_card_uuid(int card, char *text, size_t room);

/* ---- ledger.c */

struct holder {
    pid_t pid;
    size_t bytes;
    bool is_desktop;
};

/* Returns false, and changes nothing, if the card has no room. */
bool ledger_take(int card, size_t bytes);
void ledger_give_back(int card, size_t bytes);
size_t ledger_own_bytes(int card);
size_t ledger_free_bytes(int card);
/* Returns how many it found. */
int ledger_holders(int card, struct holder found[MOST_HOLDERS]);

#pragma GCC visibility pop
