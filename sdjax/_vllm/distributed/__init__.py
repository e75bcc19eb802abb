"""What vLLM's examples call between two engines."""

import gc


def cleanup_dist_env_and_memory() -> None:
    """Frees the engines that nothing refers to any more."""
    gc.collect()
