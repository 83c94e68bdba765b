/* Streams, events and CUDA graphs. All work has always just finished, so streams and events matter only to a capture.
 *
 * PyTorch asks whether a stream is capturing in order to give a graph its private pool of memory. So that answer must
 * be true, also for a stream that has joined the capture by waiting for an event.
 */
#include "emulator.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Every timing is this long, so that autotuners, which repeat a kernel until some time has passed, stop soon. */
static const float ELAPSED_MILLISECONDS = 100;
enum { GREATEST_PRIORITY = -5 };

/* CUDA's headers leave these four types opaque. A capture is known by its number, and 0 means none. */
struct CUstream_st { unsigned long long capture; };
struct CUevent_st { unsigned long long capture; };
struct CUgraph_st { size_t nodes; };
struct CUgraphExec_st { int device; size_t nodes; };

static atomic_ullong captures_begun;
/* Kernels are launched by the thread that began the capture, whatever their stream. */
static __thread unsigned long long capture;
static __thread cudaGraph_t captured_graph;

static cudaStream_t resolve(cudaStream_t stream) {
    static struct CUstream_st default_stream;
    return stream == NULL || stream == cudaStreamLegacy || stream == cudaStreamPerThread ? &default_stream : stream;
}

bool capture_node(void) {
    if (capture) captured_graph->nodes++;
    return capture != 0;
}

/* ---- Streams and events */

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = calloc(1, sizeof **stream);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return (CUresult)cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = GREATEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->capture = resolve(stream)->capture;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (capture && event->capture == capture) resolve(stream)->capture = capture;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = ELAPSED_MILLISECONDS;
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    if (!capture_node()) function(data);
    return cudaSuccess;
}

/* ---- Capturing */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    resolve(stream)->capture = capture = ++captures_begun;
    captured_graph = calloc(1, sizeof *captured_graph);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture = 0;
    *graph = captured_graph;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    bool capturing = capture && resolve(stream)->capture == capture;
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *dependency_count) {
    if (id) *id = capture;
    if (graph) *graph = captured_graph;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* ---- Graphs. Only one that is instantiated takes device memory. */

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = graph->nodes;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    cudaError_t error = charge_for_graph(graph->nodes);
    if (error != cudaSuccess) return remember(error);
    *executable = malloc(sizeof **executable);
    **executable = (struct CUgraphExec_st){current_device(), graph->nodes};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    refund_graph(executable->device, executable->nodes);
    free(executable);
    return cudaSuccess;
}
