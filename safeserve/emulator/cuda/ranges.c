/* Sets of address ranges, kept in the C library's search trees. */
#include "emulator.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

/* Ranges that overlap count as equal, so a search for one byte finds the range around it. */
static int compare(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    if (a->start + a->bytes <= b->start) return -1;
    return b->start + b->bytes <= a->start;
}

void add_range(struct range_set *set, struct range range) {
    struct range *copy = malloc(sizeof *copy);
    *copy = range;
    pthread_mutex_lock(&turn);
    tsearch(copy, &set->root, compare);
    pthread_mutex_unlock(&turn);
}

static bool look_up(struct range_set *set, const void *address, struct range *found, bool remove) {
    struct range byte = {.start = (char *)address, .bytes = 1};
    pthread_mutex_lock(&turn);
    struct range **node = tfind(&byte, &set->root, compare);
    struct range *range = node ? *node : NULL;
    bool exists = range != NULL;
    if (exists) *found = *range;
    if (exists && remove) {
        tdelete(&byte, &set->root, compare);
        free(range);
    }
    pthread_mutex_unlock(&turn);
    return exists;
}

bool find_range(struct range_set *set, const void *address, struct range *found) {
    return look_up(set, address, found, false);
}

bool remove_range(struct range_set *set, const void *address, struct range *found) {
    return look_up(set, address, found, true);
}
