"""vLLM's helpers that lm-eval, TRL and vLLM's examples import. `install_as_vllm` gives them their names there."""
