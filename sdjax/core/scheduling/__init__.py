"""What each step does, and what becomes of its results. Nothing here uses JAX."""
