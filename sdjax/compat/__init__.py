"""What sdjax takes only so that vLLM's programs run."""
