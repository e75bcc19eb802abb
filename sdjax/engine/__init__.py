"""vLLM's import paths. The engine itself is in `sdjax.frontend` and `sdjax.core`."""
