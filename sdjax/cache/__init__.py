"""The KV cache and the recurrent states as a pytree on the device. `core/kv_cache` gives out its pages."""
