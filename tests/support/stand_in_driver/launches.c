// Streams, kernels and graphs. Nothing runs, so all work is done at once, and launches are only counted.
#include <stdatomic.h>

#include "stand_in.h"

// A test reads these.
atomic_long stand_in_graph_launches;
atomic_long stand_in_kernel_launches;  // These are the kernels outside any graph.

struct CUgraph_st {
  size_t nodes;
};

struct CUstream_st {
  CUgraph recording;  // While this is set, kernels go into that graph.
};

// Streams and events.

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  *stream = calloc(1, sizeof **stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  return cuStreamCreate(stream, flags);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  shrink_pool();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return cuCtxSynchronize(); }

CUresult cuEventSynchronize(CUevent event) { return cuCtxSynchronize(); }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  function(argument);
  return CUDA_SUCCESS;
}

MAKES_HANDLE(cuEventCreate)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamDestroy_v2)

// Kernels.

MAKES_HANDLE(cuModuleLoadFatBinary)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleLoadDataEx)
MAKES_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = 0;
  return CUDA_SUCCESS;
}

void launch_kernel(CUstream stream) {
  if (stream && stream->recording) {
    stream->recording->nodes++;
  } else {
    stand_in_kernel_launches++;
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  launch_kernel(stream);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  launch_kernel(config->hStream);
  return CUDA_SUCCESS;
}

// Graphs. XLA adds its own kernels as nodes, and records a library's from a stream.

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  *graph = calloc(1, sizeof **graph);
  return CUDA_SUCCESS;
}

#define ADDS_NODE(name)                                             \
  int adds_##name(CUgraphNode *node, CUgraph graph) __asm__(#name); \
  int adds_##name(CUgraphNode *node, CUgraph graph) {               \
    *node = new_handle();                                           \
    graph->nodes++;                                                 \
    return 0;                                                       \
  }

ADDS_NODE(cuGraphAddKernelNode_v2)
ADDS_NODE(cuGraphAddMemcpyNode)
ADDS_NODE(cuGraphAddMemsetNode)
ADDS_NODE(cuGraphAddChildGraphNode)
ADDS_NODE(cuGraphAddEmptyNode)
ADDS_NODE(cuGraphAddNode_v2)

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode) {
  stream->recording = graph;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = stream && stream->recording ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  *graph = stream->recording;
  stream->recording = NULL;
  return CUDA_SUCCESS;
}

// XLA asks only how many nodes there are. The stand-in keeps no list of them.
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  *count = nodes ? 0 : graph->nodes;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  return cuGraphGetNodes(graph, nodes, count);
}

MAKES_HANDLE(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphNodeGetType)
SUCCEEDS(cuGraphExecNodeSetParams)
SUCCEEDS(cuGraphExecKernelNodeSetParams_v2)
SUCCEEDS(cuGraphExecMemcpyNodeSetParams)
SUCCEEDS(cuGraphExecMemsetNodeSetParams)
SUCCEEDS(cuGraphExecChildGraphNodeSetParams)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphDestroy)

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  stand_in_graph_launches++;
  return CUDA_SUCCESS;
}
