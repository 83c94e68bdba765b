/* Who holds how much of each card. It is a file, so that every rank, NVML and safeserve see the same cards.
 *
 * A process owns an account for as long as it holds a POSIX lock on that account's byte of the file. The kernel drops
 * the lock however the process ends, which frees its memory as a real driver does, and a fork does not inherit it.
 */
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct account {
    size_t bytes[MOST_CARDS];
    bool is_desktop;
};

/* The lock on this byte, which is no account's, keeps other processes out while the accounts are read or changed. */
enum { TURN_BYTE = MOST_HOLDERS };

static pthread_mutex_t thread_turn = PTHREAD_MUTEX_INITIALIZER;
static int descriptor = -1;
static struct account *accounts, *own;
/* The most that has ever been in use on one card. It ends the file, where machine.py reads it. */
static size_t *peak_bytes;

static bool lock_byte(int command, short type, off_t byte) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    while (fcntl(descriptor, command, &lock) != 0)
        if (errno != EINTR) return false;
    return true;
}

static void open_ledger(void) {
    size_t bytes = MOST_HOLDERS * sizeof *accounts + sizeof *peak_bytes;
    descriptor = open_machine_file("ledger", O_RDWR);
    accounts = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (accounts == MAP_FAILED || ftruncate(descriptor, bytes) != 0) {
        perror("The emulated GPU cannot map its ledger");
        _Exit(EXIT_FAILURE);
    }
    peak_bytes = (size_t *)&accounts[MOST_HOLDERS];
}

static void begin_turn(void) {
    pthread_mutex_lock(&thread_turn);
    if (descriptor < 0) open_ledger();
    lock_byte(F_SETLKW, F_WRLCK, TURN_BYTE);
}

static void end_turn(void) {
    lock_byte(F_SETLK, F_UNLCK, TURN_BYTE);
    pthread_mutex_unlock(&thread_turn);
}

static struct account *own_account(void) {
    for (int index = 0; !own && index < MOST_HOLDERS; index++) {
        if (!lock_byte(F_SETLK, F_WRLCK, index)) continue;
        own = &accounts[index];
        *own = (struct account){0};
    }
    if (!own) {
        fprintf(stderr, "The emulated GPUs take at most %d processes.\n", MOST_HOLDERS);
        _Exit(EXIT_FAILURE);
    }
    return own;
}

static int list_holders(int card, struct holder found[MOST_HOLDERS]) {
    int count = 0;
    for (int index = 0; index < MOST_HOLDERS; index++) {
        struct account *account = &accounts[index];
        if (account->bytes[card] == 0) continue;
        /* The kernel names the owner of another process's lock, but does not report our own. */
        struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
        if (account == own)
            lock.l_pid = getpid();
        else if (fcntl(descriptor, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
            continue;
        found[count++] = (struct holder){lock.l_pid, account->bytes[card], account->is_desktop};
    }
    return count;
}

static size_t free_bytes(int card) {
    struct holder holders[MOST_HOLDERS];
    size_t left = machine()->total_bytes;
    for (int index = list_holders(card, holders); index-- > 0;) left -= holders[index].bytes;
    return left;
}

bool ledger_take(int card, size_t bytes) {
    begin_turn();
    size_t in_use = machine()->total_bytes - free_bytes(card);
    bool fits = bytes <= machine()->total_bytes - in_use;
    if (fits) own_account()->bytes[card] += bytes;
    if (fits && in_use + bytes > *peak_bytes) *peak_bytes = in_use + bytes;
    end_turn();
    return fits;
}

void ledger_give_back(int card, size_t bytes) {
    begin_turn();
    /* A fork that frees what its parent allocated holds nothing. */
    if (own && own->bytes[card] >= bytes) own->bytes[card] -= bytes;
    end_turn();
}

size_t ledger_own_bytes(int card) { return own ? own->bytes[card] : 0; }

size_t ledger_free_bytes(int card) {
    begin_turn();
    size_t bytes = free_bytes(card);
    end_turn();
    return bytes;
}

int ledger_holders(int card, struct holder found[MOST_HOLDERS]) {
    begin_turn();
    int count = list_holders(card, found);
    end_turn();
    return count;
}

/* For neighbour.py: makes this process hold exactly `bytes` of a card. Returns false if the card has no room. */
bool emulator_hold(int card, size_t bytes, bool is_desktop) {
    begin_turn();
    struct account *account = own_account();
    bool fits = bytes <= account->bytes[card] + free_bytes(card);
    if (fits) account->bytes[card] = bytes;
    account->is_desktop = is_desktop;
    end_turn();
    return fits;
}

/* For neighbour.py too. */
size_t emulator_free_bytes(int card) { return ledger_free_bytes(card); }

static void forget_parent(void) {
    own = NULL;
    pthread_mutex_init(&thread_turn, NULL);
}

__attribute__((constructor)) static void give_children_their_own_accounts(void) {
    pthread_atfork(NULL, NULL, forget_parent);
}
