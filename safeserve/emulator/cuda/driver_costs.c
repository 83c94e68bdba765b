/* What the driver and its libraries take for themselves, at the moment when they take it. driver_costs.py has the sizes.
 *
 * The moment matters: vLLM counts against its utilization only what is taken after its first reading of free memory.
 */
#include "emulator.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <unistd.h>

/* The calibration adds these lines up, to learn how much a start's memory depends on each cost. */
static void report_charge(const char *name, long count) {
    int descriptor = open_machine_file("charges", O_WRONLY | O_APPEND);
    dprintf(descriptor, "%d %s %ld\n", getpid(), name, count);
    close(descriptor);
}

static cudaError_t charge(const char *name, long count, size_t bytes_each) {
    cudaError_t error = take_from_device(current_device(), count * bytes_each);
    if (error == cudaSuccess) report_charge(name, count);
    return error;
}

static cudaError_t charge_once(bool charged[MOST_CARDS], const char *name, size_t bytes) {
    cudaError_t error = charged[current_device()] ? cudaSuccess : charge(name, 1, bytes);
    charged[current_device()] = error == cudaSuccess;
    return error;
}

static bool has_read_free_memory;

void note_reading_of_free_memory(void) {
    has_read_free_memory = true;
    report_charge("reading", 1);
}

/* After the first reading, so that it comes out of the KV cache as a cost that we had missed would. */
static cudaError_t charge_for_margin(void) {
    static bool charged[MOST_CARDS];
    return has_read_free_memory ? charge_once(charged, "margin_bytes", machine()->margin_bytes) : cudaSuccess;
}

cudaError_t charge_for_cublas(void) {
    static bool charged[MOST_CARDS];
    return charge_once(charged, "cublas_bytes", machine()->cublas_bytes);
}

static int compare_addresses(const void *left, const void *right) { return (left > right) - (left < right); }

/* CUDA loads a kernel when it is first launched. */
cudaError_t charge_for_kernel(const void *function) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    static void *loaded[MOST_CARDS];
    pthread_mutex_lock(&turn);
    cudaError_t error = charge_for_margin();
    if (error == cudaSuccess && !tfind(function, &loaded[current_device()], compare_addresses)) {
        error = charge("kernel_bytes", 1, machine()->kernel_bytes);
        if (error == cudaSuccess) tsearch(function, &loaded[current_device()], compare_addresses);
    }
    pthread_mutex_unlock(&turn);
    return error;
}

cudaError_t charge_for_graph(size_t nodes) {
    static bool charged[MOST_CARDS];
    cudaError_t error = charge_once(charged, "first_graph_bytes", machine()->first_graph_bytes);
    if (error == cudaSuccess) report_charge("graphs", 1);
    return error != cudaSuccess ? error : charge("graph_node_bytes", nodes, machine()->graph_node_bytes);
}

void refund_graph(int device, size_t nodes) {
    give_back_to_device(device, nodes * machine()->graph_node_bytes);
    report_charge("graph_node_bytes", -(long)nodes);
}
