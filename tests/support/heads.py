"""Random drafter checkpoints in the published layouts, each with a reference written from the method's maths in NumPy.

A reference takes the committed text and a path of draft tokens, and gives the logits of the next draft token.
"""

import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from scipy.special import erf, expit, softmax

from tests.support.helpers import FOLDER, reference_model

H, HEADS, KV_HEADS, SIZE, INNER, THETA = 64, 4, 2, 16, 48, 500.0


@dataclasses.dataclass
class Made:
    folder: str
    reference: Callable
    tensors: dict


class Random(dict):
    """Makes each tensor when it is first asked for, so a checkpoint holds just what its reference uses."""

    def __call__(self, name, *shape):
        if name not in self:
            values = np.random.default_rng([len(self), *shape]).normal(size=shape)
            self[name] = (1 + 0.2 * values if len(shape) == 1 and "weight" in name else 0.15 * values).astype(
                np.float32
            )
        return self[name].astype(np.float64)

    def linear(self, name, x, outputs, bias=False):
        return x @ self(f"{name}.weight", outputs, x.shape[-1]).T + (self(f"{name}.bias", outputs) if bias else 0)

    def norm(self, name, x):
        return rms(x) * self(f"{name}.weight", x.shape[-1])

    def attention(self, name, queries, keys, seen, qk_norm=False):
        """The queries stand at the last positions of the keys."""
        q = self.linear(f"{name}.q_proj", queries, HEADS * SIZE).reshape(-1, HEADS, SIZE)
        k, v = (self.linear(f"{name}.{x}_proj", keys, KV_HEADS * SIZE).reshape(-1, KV_HEADS, SIZE) for x in "kv")
        if qk_norm:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k, v = rope(q, len(k) - len(q)), rope(k, 0).repeat(2, 1), v.repeat(2, 1)
        scores = np.where(seen, np.einsum("qhd,khd->hqk", q, k) / math.sqrt(SIZE), -np.inf)
        return self.linear(f"{name}.o_proj", np.einsum("hqk,khd->qhd", softmax(scores, -1), v).reshape(len(q), -1), H)

    def with_mlp(self, name, x):
        y = self.norm(f"{name}.post_attention_layernorm", x)
        inner = silu(self.linear(f"{name}.mlp.gate_proj", y, INNER)) * self.linear(f"{name}.mlp.up_proj", y, INNER)
        return x + self.linear(f"{name}.mlp.down_proj", inner, H)

    def layer(self, name, x, input_norm=True):
        y = self.norm(f"{name}.input_layernorm", x) if input_norm else x
        return self.with_mlp(name, x + self.attention(f"{name}.self_attn", y, y, np.tri(len(x))))


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


def rope(x, first):
    turn = np.exp(1j * np.outer(first + np.arange(len(x)), THETA ** (-np.arange(0, SIZE, 2) / SIZE)))
    turned = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * turn[:, None]
    return np.concatenate([turned.real, turned.imag], -1)


class Target:
    def __init__(self, folder):
        tensors, self.folder = load_file(f"{folder}/model.safetensors"), folder
        self.embedding, self.head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        self.vocab, self.some_ids = len(self.head), np.flatnonzero(np.arange(len(self.head)) % 4 != 1)

    def features(self, text, layers=(-1,)):
        """Of every token but the last."""
        return np.concatenate([_hidden_states(self.folder, tuple(text[:-1]))[layer] for layer in layers], -1)

    def spread(self, logits):
        whole = np.full(self.vocab, -np.inf)
        whole[self.some_ids] = logits
        return whole

    def vocabulary_tensors(self):
        return {
            "d2t": self.some_ids - np.arange(len(self.some_ids)),
            "t2d": np.isin(np.arange(self.vocab), self.some_ids),
        }

    def layer_config(self, family, layers, **more):
        sizes = {"hidden_size": H, "intermediate_size": INNER, "num_attention_heads": HEADS, "head_dim": SIZE}
        sizes |= {"num_key_value_heads": KV_HEADS, "num_hidden_layers": layers, "vocab_size": self.vocab}
        return (
            {"model_type": family, "rope_theta": THETA, "rms_norm_eps": 1e-6, "max_position_embeddings": 512}
            | sizes
            | more
        )


@functools.lru_cache(maxsize=64)
def _hidden_states(folder, tokens):
    """Each layer's input, the last one's output, and that after the final norm."""
    model, unnormed = reference_model(folder), []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
        *inputs, normed = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [state[0].double().numpy() for state in (*inputs, *unnormed, normed)]


def medusa(target, w, layout):
    def reference(text, path):
        x, i = target.features(text)[-1], len(path)
        for j in range(2):
            name = f"{i}.{j}.linear" if layout == "authors" else f"medusa_heads.blocks.{i}.layers.{j}"
            x = x + silu(w.linear(name, x, H, bias=layout == "authors"))
        if layout == "authors":
            return w.linear(f"{i}.2", x, target.vocab)
        if layout == "shared":
            return 0.5 * target.spread(w.linear("medusa_heads.lm_heads.0", x, target.vocab)[target.some_ids])
        return target.spread(w.linear(f"medusa_heads.lm_heads.{i}", x, len(target.some_ids)))

    if layout == "authors":
        return reference, {"medusa_num_heads": 2, "medusa_num_layers": 2}, {}, "medusa_lm_head.pt"
    config = {
        "model_type": "medusa",
        "num_heads": 3,
        "num_hidden_layers": 2,
        "hidden_size": H,
        "vocab_size": target.vocab,
    }
    config |= {"truncated_vocab_size": len(target.some_ids)}
    config |= {"original_lm_head": True, "logit_scale": 0.5} if layout == "shared" else {}
    return reference, config, {"medusa_heads.token_map": target.some_ids}, "model.safetensors"


def mlp_speculator(target, w, layout):
    tied, prefix, inner = (True, "", 40) if layout == "tied" else (False, "speculator.", H)
    state_weight = 0.5 ** (0.5 / 4)
    emb_weight = math.sqrt((1 - state_weight**2) * inner / 2)

    def reference(text, path):
        s = target.features(text)[-1]
        s = rms(s) / math.sqrt(2) if tied else s
        for stage, token in enumerate([text[-1], *path]):
            i, j = (0, min(stage, 1)) if tied else (stage, stage)
            embedded = w(f"{prefix}emb.{i}.weight", target.vocab, inner)[token]
            u = w.linear(f"{prefix}proj.{j}", s, inner) + emb_weight / state_weight * embedded
            u = w.norm(f"{prefix}ln.{i}", u) + w(f"{prefix}ln.{i}.bias", inner)
            s = u * (1 + erf(u / math.sqrt(2))) / 2
        return w.linear(f"{prefix}head.{i}", s, target.vocab)

    reference([1, 2], [1, 2, 3])
    config = {"model_type": "mlp_speculator", "vocab_size": target.vocab, "emb_dim": H, "inner_dim": inner * tied}
    return reference, config | {"n_predict": 4, "tie_weights": tied, "scale_input": tied}, {}, "model.safetensors"


def eagle(target, w, layout):
    authors = layout == "authors"

    def reference(text, path):
        states = target.features(text)
        for depth in range(len(path) + 1):
            embedded = (w("embed_tokens.weight", target.vocab, H) if authors else target.embedding)[
                text[1:] + path[:depth]
            ]
            x = w.layer("layers.0", w.linear("fc", np.concatenate([embedded, states], 1), H, authors), input_norm=False)
            x = x if authors else w.layer("layers.1", x)
            states = np.concatenate([states, x[-1:]])
        return target.head @ x[-1] if authors else w.linear("lm_head", x[-1], target.vocab)

    if authors:
        return reference, target.layer_config("llama", 1, architectures=["LlamaForCausalLM"]), {}, "pytorch_model.bin"
    return reference, {"model_type": "eagle", "model": target.layer_config("llama", 2)}, {}, "model.safetensors"


def eagle3(target, w, layout):
    authors, count = layout == "authors", reference_model(target.folder).config.num_hidden_layers
    name, layers = ("midlayer", [2, count // 2, count - 3]) if authors else ("layers.0", [0, count])
    flags = {"speculators": ["norm_before_residual", "norm_before_fc"], "3.1": ["fc_norm", "norm_output"]}.get(
        layout, []
    )

    def reference(text, path):
        features = target.features(text, layers)
        if "norm_before_fc" in flags:
            features = w.norm("input_norm", features)
        if "fc_norm" in flags:
            features = np.concatenate(
                [w.norm(f"fc_norm.{i}", part) for i, part in enumerate(np.split(features, 2, 1))], 1
            )
        g = w.linear("fc", features, H)
        for depth in range(len(path) + 1):
            embedded = (w("embed_tokens.weight", target.vocab, H) if layout == "3.1" else target.embedding)[
                text[1:] + path[:depth]
            ]
            normed = w.norm(f"{name}.hidden_norm", g)
            both = np.concatenate([w.norm(f"{name}.input_layernorm", embedded), normed], 1)
            x = (normed if "norm_before_residual" in flags else g) + w.attention(
                f"{name}.self_attn", both, both, np.tri(len(g))
            )
            x = w.layer("layers.1", w.with_mlp(name, x)) if layout == "3.1" else w.with_mlp(name, x)
            g = np.concatenate([g, w.norm("norm", x[-1:]) if "norm_output" in flags else x[-1:]])
        return target.spread(w.linear("lm_head", w.norm("norm", x[-1]), len(target.some_ids)))

    config = {"draft_vocab_size": len(target.some_ids)}
    if authors:
        config |= target.layer_config("llama", 1, architectures=["LlamaForCausalLM"])
    else:
        config |= {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": layers} | dict.fromkeys(
            flags, True
        )
        config["transformer_layer_config"] = target.layer_config("llama", 1 + (layout == "3.1"))
        config["speculators_config"] = {"proposal_methods": [{"speculative_tokens": 2}]}
    return reference, config, target.vocabulary_tensors(), "model.safetensors"


def dflash(target, w, layout):
    authors, block, mask_token, window = layout == "authors", 5, 3, 7

    def reference(text, path):
        context = w.norm("hidden_norm", w.linear("fc", target.features(text, [1, 2]), H))
        x = target.embedding[[text[-1]] + [mask_token] * (block - 1)]
        behind = len(context) + np.arange(block)[:, None] - np.arange(len(context) + block)
        for i in range(2):
            y, seen = w.norm(f"layers.{i}.input_layernorm", x), authors or i or (behind >= 0) & (behind < window)
            x = w.with_mlp(
                f"layers.{i}", x + w.attention(f"layers.{i}.self_attn", y, np.concatenate([context, y]), seen, True)
            )
        x = w.norm("norm", x[1 + len(path)])
        return target.head @ x if authors else target.spread(w.linear("lm_head", x, len(target.some_ids)))

    if authors:
        own = {"target_layer_ids": [0, 1], "mask_token_id": mask_token}
        config = target.layer_config(
            "qwen3", 2, architectures=["DFlashDraftModel"], block_size=block, dflash_config=own
        )
        return reference, config, {}, "model.safetensors"
    sliding = {
        "use_sliding_window": True,
        "sliding_window": window,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": target.layer_config("qwen3", 2, **sliding),
    }
    config |= {"block_size": block, "mask_token_id": mask_token, "aux_hidden_state_layer_ids": [1, 2]}
    return (
        reference,
        config | {"draft_vocab_size": len(target.some_ids)},
        target.vocabulary_tensors(),
        "model.safetensors",
    )


def dspark(target, w, layout):
    """The authors' layout drafts from the last token's own slot too, and has its own tables and a gate."""
    authors, block, mask_token, rank = layout == "authors", 4, 3, 32

    def reference(text, path):
        context = w.norm("hidden_norm", w.linear("fc", target.features(text, [1, 5]), H))
        embedding = w("embed_tokens.weight", target.vocab, H) if authors else target.embedding
        x = embedding[[text[-1]] + [mask_token] * (block - 1)]
        y = w.norm("layers.0.input_layernorm", x)
        x = w.with_mlp("layers.0", x + w.attention("layers.0.self_attn", y, np.concatenate([context, y]), True, True))
        x = w.norm("norm", x[len(path) + (not authors)])
        code = w("markov_head.markov_w1.weight", target.vocab, rank)[(text + path)[-1]]
        w.linear("confidence_head.proj", np.concatenate([x, code]), 1, bias=True)
        if authors:
            code = code * expit(w.linear("markov_head.gate_proj", np.concatenate([x, code]), rank, bias=True))
        outputs = target.vocab if authors else len(target.some_ids)
        logits = w.linear("lm_head", x, outputs) + w.linear("markov_head.markov_w2", code, outputs)
        return logits if authors else target.spread(logits)

    config = {"block_size": block, "mask_token_id": mask_token, "markov_rank": rank, "enable_confidence_head": True}
    if authors:
        config |= {"target_layer_ids": [0, 4], "markov_head_type": "gated", "num_anchors": 512}
        config |= target.layer_config("qwen3", 1, architectures=["Qwen3DSparkModel"])
        return reference, config, {}, "model.safetensors"
    config |= {"speculators_model_type": "dspark", "architectures": ["DSparkSpeculator"]}
    config |= {"aux_hidden_state_layer_ids": [1, 5], "draft_vocab_size": len(target.some_ids)}
    config["transformer_layer_config"] = target.layer_config("qwen3", 1)
    return reference, config, target.vocabulary_tensors(), "model.safetensors"


LAYOUTS = {
    "medusa": ["authors", "vllm", "shared"],
    "mlp_speculator": ["untied", "tied"],
    "eagle": ["authors", "vllm"],
    "eagle3": ["authors", "speculators", "3.1"],
    "dflash": ["authors", "speculators"],
}


@functools.cache
def head(method, layout, target):
    weights, folder = Random(), Path(tempfile.mkdtemp(dir=FOLDER.name))
    reference, config, others, file = globals()[method](Target(target), weights, layout)
    for depth in range(3):
        reference([1, 2, 3], [4] * depth)
    tensors = {**weights, **others}
    if file.endswith(".safetensors"):
        save_file(tensors, folder / file)
    else:
        torch.save({name: torch.tensor(value) for name, value in tensors.items()}, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    return Made(str(folder), reference, dict(weights))
