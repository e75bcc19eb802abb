// What the files of the stand-in share. Its functions have the names and the arguments of NVIDIA's.
#include <cuda.h>
#include <stdlib.h>

// Defines a function that only reports success. C's calling convention lets it ignore its arguments.
// The assembler name keeps it apart from the declaration in cuda.h.
#define SUCCEEDS(name)                      \
  int succeeds_##name(void) __asm__(#name); \
  int succeeds_##name(void) { return 0; }

// Defines a function that only returns a new handle, through its first argument.
#define MAKES_HANDLE(name)                        \
  int makes_##name(void **handle) __asm__(#name); \
  int makes_##name(void **handle) {               \
    *handle = new_handle();                       \
    return 0;                                     \
  }

// Returns a handle that differs from all others.
static inline void *new_handle(void) { return malloc(1); }

// card.c: Returns a figure of the card, from the environment variable of this name.
size_t setting(const char *name);

// memory.c: Shrinks the pool to its release threshold, as the driver does whenever the host waits for the device.
void shrink_pool(void);

// launches.c: Counts a kernel, unless the stream is recording it into a graph.
void launch_kernel(CUstream stream);
