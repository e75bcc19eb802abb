// The card's memory. It is the host's address space, which costs nothing until it is written.
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "stand_in.h"

enum { PAGE = 4096, GRANULE = 2 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t allocated;  // This process has this much outside the pool.

// The pool behind the cuda_async allocator. What is freed there stays reserved until the pool shrinks.
static struct {
  size_t used;
  size_t reserved;
  size_t release_threshold;
} pool;

static size_t total_bytes(void) { return setting("STAND_IN_MEMORY_BYTES"); }

// A test may change what other programs hold while it runs.
static size_t free_bytes(void) {
  size_t taken = setting("STAND_IN_USED_BYTES") + allocated + pool.reserved;
  return taken < total_bytes() ? total_bytes() - taken : 0;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

// Returns new zeros. The page before them holds their size.
static CUdeviceptr map(size_t size) {
  size_t *header = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (header == MAP_FAILED) abort();
  *header = size;
  return (CUdeviceptr)header + PAGE;
}

// Undoes `map`, and returns the size.
static size_t unmap(CUdeviceptr address) {
  if (!address) return 0;
  size_t *header = (size_t *)(address - PAGE);
  size_t size = *header;
  munmap(header, PAGE + size);
  return size;
}

CUresult cuDeviceTotalMem(size_t *total, CUdevice device) {
  *total = total_bytes();
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  pthread_mutex_lock(&lock);
  *free = free_bytes();
  *total = total_bytes();
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

// It takes every address to be on the card.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return cuDevicePrimaryCtxRetain(value, 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return cuCtxGetDevice(value);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(CUmemorytype *)value = CU_MEMORYTYPE_DEVICE; return CUDA_SUCCESS;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

SUCCEEDS(cuPointerGetAttributes)

// Plain allocations, on which JAX's default allocator builds.

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  pthread_mutex_lock(&lock);
  int fits = size <= free_bytes();
  if (fits) {
    *address = map(size);
    allocated += size;
  }
  pthread_mutex_unlock(&lock);
  return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  pthread_mutex_lock(&lock);
  allocated -= unmap(address);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

// The same in two steps: memory is created, and then mapped to addresses that were reserved.

CUresult cuMemGetAllocationGranularity(size_t *granule, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *granule = GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  return cuMemAlloc(handle, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return cuMemFree(handle); }

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  *address = map(size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  unmap(address);
  return CUDA_SUCCESS;
}

SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)

// The pool.

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *handle, CUdevice device) {
  *handle = (CUmemoryPool)&pool;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool handle, CUstream stream) {
  pthread_mutex_lock(&lock);
  int fits = pool.used + size <= pool.reserved + free_bytes();
  if (fits) {
    *address = map(size);
    pool.used += size;
    pool.reserved = larger(pool.reserved, pool.used);
  }
  pthread_mutex_unlock(&lock);
  return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  pthread_mutex_lock(&lock);
  pool.used -= unmap(address);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t kept) {
  pthread_mutex_lock(&lock);
  if (pool.reserved > kept) pool.reserved = larger(pool.used, kept);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

void shrink_pool(void) { cuMemPoolTrimTo((CUmemoryPool)&pool, pool.release_threshold); }

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) pool.release_threshold = *(cuuint64_t *)value;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
  cuuint64_t *bytes = value;
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: *bytes = pool.release_threshold; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: *bytes = pool.reserved; break;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: *bytes = pool.used; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

// Memory that does not count against the card: pinned memory of the host, and a module's constants.

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  *address = (void *)map(size);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  unmap((CUdeviceptr)address);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  *size = 16 << 20;  // The stand-in does not read modules, so it offers more than any constant needs.
  *address = map(*size);
  return CUDA_SUCCESS;
}

// Copies really happen, so an array comes back as it was sent.

#define COPIES(name)                                                         \
  int copies_##name(void *to, const void *from, size_t size) __asm__(#name); \
  int copies_##name(void *to, const void *from, size_t size) {               \
    memmove(to, from, size);                                                 \
    return 0;                                                                \
  }

COPIES(cuMemcpyHtoD_v2)
COPIES(cuMemcpyDtoH_v2)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)
COPIES(cuMemcpyAsync)

// Filling a KV cache would take that much of the host's memory, so fills do nothing, like kernels.
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuMemsetD32Async)
