"""Stores a tiny model of each family as llama.cpp's own converter writes it, with transformers' logits.

Run `python -m tests.gguf_files.record [FAMILY ...]` with llama.cpp's own `gguf` and `conversion` packages installed.
The stored files come from the llama.cpp within llama-cpp-python 0.3.38.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from safetensors.torch import load_file, save_file

from tests.gguf_files import STORED, TOKENS
from tests.support import helpers
from tests.support.assistants import MTPHead
from tests.support.exports import with_mxfp4_experts

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
HYBRID = {"head_dim": 16, "linear_value_head_dim": 16, "attention_bias": False, "full_attention_interval": 2}
# These change the tests' usual checkpoints, where GGUF cannot hold them or they would miss a part of the format.
CHANGES = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 8192}},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [],
    },
    "granite": {},
    "granitemoe": {"num_local_experts": 4},
    "gemma4_moe": {"num_experts": 3, "moe_intermediate_size": 32},
    "gemma4_e": {"vocab_size_per_layer_input": 32},
    "muse_glimmer": {"head_dim": 8},
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 3, "swiglu_limit": 7.0},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}


def record(family: str) -> None:
    plain = helpers.tiny(family, **SIZES | CHANGES[family])
    tensors = load_file(f"{plain}/model.safetensors")
    if family.startswith("qwen3_5"):
        tensors |= MTPHead(helpers.reference_model(plain)).tensors()
    folder = Path(helpers.copy_of(plain, tempfile.mkdtemp(dir=helpers.FOLDER.name)))
    rounded = {name: torch.as_tensor(values).bfloat16().float() for name, values in tensors.items()}
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    expected = {"logits": helpers.reference_logits(str(folder), TOKENS)}
    expected |= {name: values.numpy() for name, values in rounded.items() if name.startswith("mtp.")}
    np.savez_compressed(STORED / f"{family}.npz", **expected)

    fields = json.loads((folder / "config.json").read_text())
    if family == "gpt_oss":  # The converter repacks the published format, and the logits are of what that decodes to.
        packed, decoded = with_mxfp4_experts(str(folder))
        np.savez_compressed(STORED / f"{family}.npz", logits=helpers.reference_logits(decoded, TOKENS))
        folder = Path(packed)
    converter = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    # Gemma's converter cuts the embedding to the size of the tokenizer.
    vocabulary = {"model": {"vocab": list(range(SIZES["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    converter.set_vocab = lambda self: None
    converter(
        folder, gguf.LlamaFileType.MOSTLY_BF16, STORED / f"{family}.gguf", model_name=fields["model_type"]
    ).write()


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CHANGES:
        record(name)
