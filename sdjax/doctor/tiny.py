"""A tiny random model, and what an engine has to write with it."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from sdjax.llm import LLM
from sdjax.models import Checkpoint, load_model
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend
from sdjax.sampling_params import SamplingParams

LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
MIXED = LLAMA | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 32,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
HYBRID = LLAMA | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
_PROMPT_LENGTH, _NEW_TOKENS = 21, 96


def write_checkpoint(folder: Path, noise: float = 0.0, fields: dict[str, Any] = LLAMA) -> str:
    """Writes a random model. With `noise` it is a disturbed copy, whose drafts are accepted only in part."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    checkpoint, backend = Checkpoint(folder), Backend("cpu", "reference")  # This does not start JAX.
    abstract = load_decoder(checkpoint, checkpoint.config(), np.dtype(np.float32), backend, SHAPES_ONLY)
    own, disturbance, tensors = np.random.default_rng(0), np.random.default_rng(1), {}
    for name, shape in abstract.tensor_shapes().items():
        values = 0.05 * (own.normal(size=shape) + noise * disturbance.normal(size=shape))
        tensors[name] = (values + (len(shape) == 1)).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def start(folder: str, on_gpu: bool, **options: Any) -> LLM:
    """Starts an engine. A CPU has a program for each small size of batch, so there short steps save compiling."""
    tokens = 64 if on_gpu else 8
    return LLM(folder, skip_tokenizer_init=True, max_num_seqs=2, max_num_batched_tokens=tokens, **options)


def check_greedy(llm: LLM, folder: str, dtype: str) -> float:
    """Returns how far a greedy token's logit falls short of the best, by a plain pass in float32 with no cache.

    The prompts run three times: on fallback buckets, with drafts, and on each step's own programs, when a
    model-free drafter has something to find.
    """
    prompts = np.random.default_rng(2).integers(LLAMA["vocab_size"], size=(2, _PROMPT_LENGTH)).tolist()
    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    outputs = _generate(llm, prompts, params)
    for _ in range(2):
        llm.llm_engine.finish_compiling()
        outputs += _generate(llm, prompts, params)
    tokens = np.concatenate([3 * prompts, outputs], axis=1)
    model = load_model(folder, dtype="float32", kernels="reference")
    logits = np.asarray(jax.jit(type(model).__call__)(model, tokens))[:, _PROMPT_LENGTH - 1 : -1]
    chosen = np.take_along_axis(logits, np.array(outputs)[..., None], 2)[..., 0]
    shortfall = float((logits.max(2) - chosen).max())
    if not shortfall <= (1e-3 if dtype == "float32" else 0.1):
        raise ArithmeticError(f"the engine chose a token whose logit is {shortfall:.2g} below the best")
    return shortfall


def check_seed(llm: LLM) -> None:
    """Raises unless a seed gives the same text with drafts as without."""
    values: dict[str, Any] = {"seed": 0, "top_p": 0.9, "max_tokens": 32, "ignore_eos": True}
    drafted, plain = _generate(llm, [[5, 6, 7]] * 2, [SamplingParams(speculate=on, **values) for on in (True, False)])
    if drafted != plain:
        raise ArithmeticError("a seed gave another text with drafts than without")


def _generate(llm: LLM, prompts: list[list[int]], params: Any) -> list[list[int]]:
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]
