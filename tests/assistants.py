"""Gemma 4's and Muse Glimmer's drafters as transformers writes them, and the logits that its classes give.

As in `heads.py`, a reference takes the committed text and a path of draft tokens.
"""

import functools

import torch
import transformers

from tests.helpers import FAMILIES, reference_model, saved_with_random_weights, tiny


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


def small_vocabulary(family):
    """With so few tokens, a random drafter is sometimes right."""
    per_layer = {"vocab_size_per_layer_input": 8} if family == "gemma4_e" else {}
    layers = {"num_hidden_layers": 3} if family == "muse_glimmer" else {}
    return tiny(family, vocab_size=8, **per_layer, **layers)
