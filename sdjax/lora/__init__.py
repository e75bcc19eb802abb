"""LoRA adapters: `init`, `save` and `load` for training one in JAX, and `LoRARequest` for serving one.

adapter = sdjax.lora.init(model, rank=8)
gradient = jax.grad(lambda adapter: -model.logprobs(tokens, adapter=adapter).sum())(adapter)
llm.generate(prompt, lora_request=LoRARequest("policy", 1, adapter))
"""

from sdjax.lora.adapter import Adapter
from sdjax.lora.request import LoRARequest
from sdjax.lora.training import init, load, save

__all__ = ["Adapter", "LoRARequest", "init", "load", "save"]
