/* Reads the machine's description, and picks the cards that this process may see. */
#include "machine.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct machine description;

int open_machine_file(const char *name, int flags) {
    const char *folder = getenv("EMULATED_MACHINE");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "$EMULATED_MACHINE", name);
    int descriptor = open(path, flags | O_CLOEXEC);
    if (descriptor < 0) {
        fprintf(stderr, "The emulated GPU cannot open %s: %m\n", path);
        _Exit(EXIT_FAILURE);
    }
    return descriptor;
}

static size_t read_number(FILE *file, const char *wanted) {
    char name[64];
    size_t value;
    if (fscanf(file, "%63s %zu", name, &value) != 2 || strcmp(name, wanted) != 0) {
        fprintf(stderr, "The emulated GPU's description lacks %s.\n", wanted);
        _Exit(EXIT_FAILURE);
    }
    return value;
}

static void read_description(void) {
    FILE *file = fdopen(open_machine_file("description", O_RDONLY), "r");
    if (fgets(description.name, sizeof description.name, file))
        description.name[strcspn(description.name, "\n")] = '\0';
    description.cards = read_number(file, "cards");
    description.total_bytes = read_number(file, "total_bytes");
    description.major = read_number(file, "major");
    description.minor = read_number(file, "minor");
    description.multiprocessors = read_number(file, "multiprocessors");
    description.threads_per_multiprocessor = read_number(file, "threads_per_multiprocessor");
    description.shared_bytes_per_multiprocessor = read_number(file, "shared_bytes_per_multiprocessor");
    description.l2_bytes = read_number(file, "l2_bytes");
    description.context_bytes = read_number(file, "context_bytes");
    description.communicator_bytes = read_number(file, "communicator_bytes");
    description.cublas_bytes = read_number(file, "cublas_bytes");
    description.kernel_bytes = read_number(file, "kernel_bytes");
    description.first_graph_bytes = read_number(file, "first_graph_bytes");
    description.graph_node_bytes = read_number(file, "graph_node_bytes");
    description.margin_bytes = read_number(file, "margin_bytes");
    fclose(file);
}

const struct machine *machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_description);
    return &description;
}

/* The cards differ in the second digit, so that a short prefix names one. */
void write_card_uuid(int card, char *text, size_t room) {
    snprintf(text, room, "GPU-e%x000000-0000-0000-0000-000000000000", card);
}

/* An entry of CUDA_VISIBLE_DEVICES is an index, or the start of exactly one UUID. Returns -1 if it names no card. */
static int card_named(const char *entry, size_t length) {
    if (isdigit((unsigned char)entry[0])) {
        unsigned long index = strtoul(entry, NULL, 10);
        return index < machine()->cards ? (int)index : -1;
    }
    int found = -1;
    for (size_t card = 0; length > 0 && card < machine()->cards; card++) {
        char uuid[64];
        write_card_uuid(card, uuid, sizeof uuid);
        if (strncmp(uuid, entry, length) != 0) continue;
        if (found >= 0) return -1;
        found = card;
    }
    return found;
}

static int list_visible_cards(int cards[MOST_CARDS]) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    int count = 0;
    if (!entry) {
        for (; count < (int)machine()->cards; count++) cards[count] = count;
        return count;
    }
    /* CUDA's list ends at the first entry that names nothing. */
    while (count < MOST_CARDS) {
        entry += strspn(entry, " ");
        size_t length = strcspn(entry, ",");
        int card = card_named(entry, length);
        if (card < 0) break;
        cards[count++] = card;
        if (entry[length] == '\0') break;
        entry += length + 1;
    }
    return count;
}

/* Launchers set CUDA_VISIBLE_DEVICES in a process that already runs, so it counts until the first card is used. */
static int visible_cards[MOST_CARDS], visible_count;
static bool list_is_final;

int device_count(void) {
    int cards[MOST_CARDS];
    return list_is_final ? visible_count : list_visible_cards(cards);
}

int card_of_device(int device) {
    if (!list_is_final) {
        visible_count = list_visible_cards(visible_cards);
        list_is_final = true;
    }
    return device >= 0 && device < visible_count ? visible_cards[device] : -1;
}

static void reopen_list(void) { list_is_final = false; }

__attribute__((constructor)) static void let_children_choose_their_cards(void) {
    pthread_atfork(NULL, NULL, reopen_list);
}
