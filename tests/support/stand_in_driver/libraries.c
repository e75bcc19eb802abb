// The little that XLA needs of CUDA's runtime, cuBLAS, cuDNN and NVML. The real ones would refuse the stand-in.
#include <stdio.h>
#include <string.h>

#include "stand_in.h"

// The runtime.

int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }

int cudaGetDevice(int *device) { return cuCtxGetDevice(device); }

const char *cudaGetErrorString(int error) { return "the stand-in runtime lacks this function"; }

void *__cudaRegisterFatBinary(void *binary) { return new_handle(); }

MAKES_HANDLE(cudaGetFuncBySymbol)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)

// cuBLAS. Each product counts as one kernel.

enum { MAJOR_VERSION = 0, HEURISTIC_BYTES = 96 };

int cublasGetProperty(int property, int *value) {
  *value = property == MAJOR_VERSION ? 13 : 1;
  return 0;
}

size_t cublasLtGetVersion(void) { return 130101; }

MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutGetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulDescGetAttribute)
SUCCEEDS(cublasLtMatmulAlgoInit)
SUCCEEDS(cublasLtMatmulAlgoCheck)
SUCCEEDS(cublasLtMatmulAlgoConfigSetAttribute)
SUCCEEDS(cublasLtMatmulAlgoCapGetAttribute)
SUCCEEDS(cublasLtMatmulAlgoConfigGetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  memset(algorithms, 0, HEURISTIC_BYTES);
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *handle, void *product, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace,
                   size_t workspace_bytes, CUstream stream) {
  launch_kernel(stream);
  return 0;
}

// cuDNN, of which XLA asks only the version.

int cudnnGetProperty(int property, int *value) {
  *value = property == MAJOR_VERSION ? 9 : 30;
  return 0;
}

size_t cudnnGetVersion(void) { return 93000; }

// NVML. It has to start, but XLA does without its answers about links between cards.

SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
  snprintf(version, size, "580.0.0");
  return 0;
}

const char *nvmlErrorString(int error) { return "the stand-in NVML lacks this function"; }

MAKES_HANDLE(cudnnCreate)
