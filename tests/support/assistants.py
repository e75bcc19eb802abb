"""Gemma 4's, Muse Glimmer's and Qwen3.5's own drafters, and the logits that transformers' classes give.

As in `heads.py`, a reference takes the committed text and a path of draft tokens.
"""

import copy
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.support.helpers import FAMILIES, FOLDER, copy_of, reference_model, saved_with_random_weights, tiny


@functools.cache
def gemma_assistant(family, vocab_size=256, clusters=False):
    unified = family == "gemma4_unified"
    text = {name: FAMILIES[family][name] for name in ("sliding_window", "head_dim", "global_head_dim", "model_type")}
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "num_hidden_layers": 3}
    text |= {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"vocab_size": vocab_size, "num_kv_shared_layers": 3, "num_global_key_value_heads": 1}
    text["attention_k_eq_v"] = FAMILIES[family].get("attention_k_eq_v", False)
    if not unified:
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        "gemma4_unified_assistant" if unified else "gemma4_assistant",
        text_config=text,
        backbone_hidden_size=64,
        use_ordered_embeddings=clusters,
        num_centroids=4,
        centroid_intermediate_top_k=3,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if clusters:
        model.masked_embedding.token_ordering[:] = torch.arange(vocab_size) * 3 % vocab_size
    return saved_with_random_weights(model)


def gemma_reference(target_folder, folder):
    target = reference_model(target_folder)
    assistant = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()

    @functools.lru_cache(maxsize=8)
    def read(text):
        return target.model(torch.tensor([text]), use_cache=False, return_shared_kv_states=True)

    @torch.no_grad()
    def reference(text, path):
        before = read(tuple(text[:-1]))
        state = before.last_hidden_state[:, -1:]
        for token in [text[-1], *path]:
            inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(text) - 1]])
            output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=before.shared_kv_states)
            state = output.last_hidden_state
        logits = output.logits[0, 0].double()
        if assistant.config.use_ordered_embeddings:  # transformers gives the unscored tokens one less than the least.
            logits[logits == logits.min()] = -torch.inf
        return logits.numpy()

    return reference


@functools.cache
def muse_assistant():
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "sliding_window": 9}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    no_ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    own = {"block_size": 5, "mask_token_id": 3, "target_layer_ids": [0, 1]}
    config = transformers.MuseGlimmerAssistantConfig(**sizes, **no_ids, **own)
    return saved_with_random_weights(transformers.MuseGlimmerAssistantModel(config))


def muse_reference(target_folder, folder):
    target = reference_model(target_folder)
    assistant = transformers.MuseGlimmerAssistantModel.from_pretrained(folder, attn_implementation="eager").eval()
    config = assistant.config

    @functools.lru_cache(maxsize=8)
    @torch.no_grad()
    def block_logits(text):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        context = torch.cat([states[layer + 1] for layer in config.target_layer_ids], -1)
        block = torch.tensor([[text[-1]] + [config.mask_token_id] * (config.block_size - 1)])
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(len(text) - 1)
        hidden = assistant(target.get_input_embeddings().weight[block], context, cache=cache).last_hidden_state
        return target.lm_head(hidden)[0].double().numpy()

    return lambda text, path: block_logits(tuple(text))[1 + len(path)]


@functools.cache
def gemma_dspark():
    """Returns a folder and a reference. transformers has no DSpark, so this one is put together from Gemma's layers."""
    body = reference_model(tiny("gemma4", seed=1, vocab_size=8)).model
    target, layer = reference_model(small_vocabulary("gemma4")), copy.deepcopy(body.layers[1])
    shapes = {"fc": (64, 128), "lm_head": (8, 64), "markov_head.markov_w1": (8, 32), "markov_head.markov_w2": (8, 32)}
    rng = np.random.default_rng(0)
    own = {name: torch.tensor(0.15 * rng.normal(size=shape), dtype=torch.float32) for name, shape in shapes.items()}

    @torch.no_grad()
    def reference(text, path):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        context = body.layers[0].input_layernorm(torch.cat(states[:2], -1) @ own["fc"].T)
        x = torch.cat([context, body.embed_tokens(torch.tensor([[text[-1], 3, 3]]))], 1)
        angles = body.rotary_emb(x, torch.arange(x.shape[1])[None], "full_attention")
        with layer.input_layernorm.register_forward_hook(lambda _, __, y: torch.cat([context, y[:, -3:]], 1)):
            x = layer(x, position_embeddings=angles, attention_mask=torch.zeros(1, 1, 1, 1), shared_kv_states={})
        logits = 4 * torch.tanh(own["lm_head"] @ body.norm(x)[0, len(path) - 3] / 4)
        return (logits + own["markov_head.markov_w2"] @ own["markov_head.markov_w1"][(text + path)[-1]]).numpy()

    own |= {"embed_tokens": body.embed_tokens.weight, "norm": body.norm.weight}
    own["hidden_norm"] = body.layers[0].input_layernorm.weight
    tensors = {f"{name}.weight": value for name, value in own.items()}
    tensors |= {f"layers.0.{name}": value for name, value in layer.state_dict().items()}
    config = FAMILIES["gemma4"] | {"architectures": ["Gemma4DSparkModel"], "layer_types": ["full_attention"]}
    config |= {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    config |= {"block_size": 3, "mask_token_id": 3, "target_layer_ids": [-1, 0], "markov_rank": 32}
    config["rope_parameters"] = body.config.rope_parameters
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    save_file({name: value.detach().numpy() for name, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder), reference


def small_vocabulary(family):
    """With so few tokens, a random drafter is sometimes right."""
    per_layer = {"vocab_size_per_layer_input": 8} if family == "gemma4_e" else {}
    layers = {"num_hidden_layers": 3} if family == "muse_glimmer" else {}
    return tiny(family, vocab_size=8, **per_layer, **layers)


class MTPHead(torch.nn.Module):
    """transformers drops Qwen3.5's head at loading, so this one is put together from its layers."""

    def __init__(self, target):
        super().__init__()
        body = _text_model(target)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(body.norm) for _ in range(3))
        self.fc = torch.nn.Linear(2 * body.config.hidden_size, body.config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[1])])
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            weight.data = 0.15 * torch.randn(weight.shape, generator=generator)

    def forward(self, body, tokens, states):
        embedded = body.embed_tokens(tokens).detach()
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], -1))
        length = x.shape[1]
        angles = body.rotary_emb(x, torch.arange(length).expand(3, 1, length))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))

    def tensors(self):
        return {f"mtp.{name}": value.numpy() for name, value in self.state_dict().items()}


def _text_model(target):
    return getattr(target.model, "language_model", target.model)


@functools.cache
def with_mtp_head(family, vocab_size=8):
    """Returns a checkpoint's folder and a reference."""
    plain = tiny(family, vocab_size=vocab_size)
    target = reference_model(plain)
    body, head = _text_model(target), MTPHead(target)

    @torch.no_grad()
    def reference(text, path):
        states = body(torch.tensor([text[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            last = head(body, torch.tensor([text[1:] + path[:depth]]), states)[:, -1:]
            states = torch.cat([states, last], 1)
        return target.lm_head(last)[0, 0].double().numpy()

    folder = copy_of(plain, tempfile.mkdtemp(dir=FOLDER.name))
    save_file(load_file(f"{plain}/model.safetensors") | head.tensors(), f"{folder}/model.safetensors", {"format": "pt"})
    return folder, reference


def trained_mtp_head(folder, texts):
    target, tokens = reference_model(folder), torch.tensor(texts)
    body, head = _text_model(target), MTPHead(target)
    with torch.no_grad():
        states = body(tokens[:, :-2]).last_hidden_state
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(60):
        logits = head(body, tokens[:, 1:-1], states) @ target.lm_head.weight.detach().T
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 2:].flatten()).backward()
        optimizer.step()
    return head.tensors()
