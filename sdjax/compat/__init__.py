"""What sdjax takes only so that vLLM's programs run."""

from sdjax.compat.importing import install_as_vllm

__all__ = ["install_as_vllm"]
