"""The CPU back end: C++ kernels, which XLA calls through its FFI."""
