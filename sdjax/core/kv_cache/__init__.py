"""Who holds which page of the KV cache, and which prefixes it keeps. No JAX."""
