"""The paged KV cache: its pytree on the device, and its allocator on the host."""
