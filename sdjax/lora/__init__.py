"""LoRA adapters, under vLLM's names."""
