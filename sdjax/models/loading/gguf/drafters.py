"""GGUF files that hold a drafter alone: the config.json that each stands for, and its tensors by their original names.

A drafter's layers lie in the file as some family's do. So the file is read as one of that family, and only the rest
is described here. Qwen's MTP head needs none of this, since its file has its target's architecture.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sdjax.models.families import read_config
from sdjax.models.loading.gguf.config import check_header, config_fields
from sdjax.models.loading.gguf.header import Header
from sdjax.models.loading.gguf.tensors import GgufTensors
from sdjax.models.loading.stored import INTEGERS, Entry
from sdjax.ops.quant.block_weights import Blocks

# A file that has one of these keys has layers or modules of another kind.
_REFUSED_KEYS = ("hyper_connection", "kv_lora_rank", "lilicorr", "rope_pattern", "expert_feed_forward_length")
_SELECTOR_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

_EAGLE3_NAMES = {
    "fc.weight": "fc.weight",
    "enc.output_norm.weight": "input_norm.weight",
    "blk.{}.attn_norm_2.weight": "layers.{}.hidden_norm.weight",
}
_DFLASH_NAMES = {
    "fc.weight": "fc.weight",
    "enc.output_norm.weight": "hidden_norm.weight",
    "markov_w1.weight": "markov_head.markov_w1.weight",
    "markov_w2.weight": "markov_head.markov_w2.weight",
    "conf_proj.weight": "confidence_head.proj.weight",
    "conf_proj.bias": "confidence_head.proj.bias",
    "blk.{}.attn_conv_base": "layers.{}.attention_conv.base_kernel",
    "blk.{}.attn_conv_proj.weight": "layers.{}.attention_conv.kernel_projection.weight",
    "blk.{}.ffn_conv_base": "layers.{}.mlp_conv.base_kernel",
    "blk.{}.ffn_conv_proj.weight": "layers.{}.mlp_conv.kernel_projection.weight",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
    "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
}
_ASSISTANT_NAMES = {
    "nextn.pre_projection.weight": "pre_projection.weight",
    "nextn.post_projection.weight": "post_projection.weight",
}


class _Form(NamedTuple):
    """How a kind of drafter lies in a GGUF file."""

    family: str  # Its layers are those of this architecture.
    fields: Callable[[Header, dict[str, Any]], dict[str, Any]]  # This makes config.json from its layers' fields.
    names: dict[str, str]  # These are the original names of the tensors that the family lacks. {} is a layer's index.


def is_drafter(header: Header) -> bool:
    return header.architecture in list(_FORMS)


def is_mtp_head_alone(header: Header) -> bool:
    """Returns whether the file has a model's MTP head without the model's own layers."""
    return bool(header.get("nextn_predict_layers")) and not any(name.startswith("blk.0.") for name in header.tensors)


def check_drafter_header(header: Header) -> None:
    """Refuses what is not supported, as far as the header shows that."""
    check_header(_as_family(header))
    for key in header.metadata:
        if key.startswith(f"{header.architecture}.") and any(part in key for part in _REFUSED_KEYS):
            raise ValueError(f"a drafter with the key {key} is not supported")
    if sinks := [name for name in header.tensors if "attn_sinks" in name]:
        raise ValueError(f"a drafter with attention sinks, such as {sinks[0]}, is not supported")


def drafter_fields(header: Header) -> dict[str, Any]:
    """Returns the config.json that the file stands for, and refuses what is not supported."""
    check_drafter_header(header)
    layers = _layer_fields(header)
    if _vocab_size(header) is None:
        del layers["vocab_size"]
    return _FORMS[header.architecture].fields(header, layers)


class DrafterTensors:
    """The same as `GgufTensors`, for a drafter's file. No name starts with "model."."""

    def __init__(self, header: Header) -> None:
        # Rope has no bearing on the tensors' names, and the families refuse a partial one.
        layers = _layer_fields(header)
        layers["rope_parameters"].pop("partial_rotary_factor", None)
        config = read_config(layers)
        pairs = _FORMS[header.architecture].names.items()
        names = {stored.format(i): name.format(i) for stored, name in pairs for i in range(config.num_layers)}
        self._tensors = GgufTensors(_as_family(header), config, names)
        self._ids = header.tensors.get("d2t")

    @property
    def stored_names(self) -> dict[str, str]:
        return {name.removeprefix("model."): stored for name, stored in self._tensors.stored_names.items()}

    def entries(self) -> dict[str, Entry]:
        entries = {name.removeprefix("model."): entry for name, entry in self._tensors.entries().items()}
        if self._ids:
            entries["d2t"] = Entry(self._ids.shape, self._ids.kind, self._offsets)
        return entries

    def first_row(self, name: str, shape: tuple[int, ...]) -> Blocks | None:
        return self._tensors.first_row(name if name in self._tensors.stored_names else f"model.{name}", shape)

    def _offsets(self) -> np.ndarray:
        """Returns `d2t` as trainers store it. The converter has made the target's ids from those offsets."""
        assert self._ids
        ids = np.array(self._ids.mapped()).view(INTEGERS[self._ids.kind]).ravel()
        return ids - np.arange(len(ids))


def _as_family(header: Header) -> Header:
    """Returns the header as if the file were of its layers' family, without what that family would refuse."""
    family, prefix = _FORMS[header.architecture].family, f"{header.architecture}."
    own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    left_out = ("attention.causal", "attention.shared_kv_layers", "nextn_predict_layers", "rope.dimension_count")
    metadata = header.metadata | {f"{family}.{key}": value for key, value in own.items() if key not in left_out}
    tensors = {name: tensor for name, tensor in header.tensors.items() if name != "d2t"}
    return Header(metadata | {"general.architecture": family}, tensors)


def _vocab_size(header: Header) -> int | None:
    """Returns the size of the target's vocabulary, if the file shows it."""
    tables = (header.tensors.get(f"{name}.weight") for name in ("token_embd", "markov_w1", "selector_predecessor"))
    return next((table.shape[0] for table in tables if table), header.get("vocab_size"))


def _layer_fields(header: Header) -> dict[str, Any]:
    """Returns the config.json of a model that has the drafter's layers."""
    as_family, vocab_size = _as_family(header), _vocab_size(header) or 1
    if header.architecture == "dflash" and "blk.0.post_ffw_norm.weight" in header.tensors:
        return _gemma_fields(as_family, vocab_size)
    fields = config_fields(as_family, vocab_size)
    if header.architecture == "gemma4-assistant":
        return fields
    if (turning := header.get("rope.dimension_count", fields["head_dim"])) != fields["head_dim"]:
        fields["rope_parameters"] |= {"partial_rotary_factor": turning / fields["head_dim"]}
    if header.get("attention.scale") is not None:
        raise ValueError(f"{header.architecture}.attention.scale is not supported beside Qwen3's or Llama's layers")
    return fields | {"hidden_act": header.get("hidden_activation", "silu")}


def _gemma_fields(header: Header, vocab_size: int) -> dict[str, Any]:
    """Returns the fields of DSpark's layers for Gemma 4, which are all like the target's global ones."""
    others = {name: tensor for name, tensor in header.tensors.items() if name != "rope_freqs.weight"}
    fields = config_fields(Header(header.metadata, others), vocab_size)
    rope = fields["rope_parameters"]
    if "rope_freqs.weight" in header.tensors:  # Pairs that do not turn have their frequency divided by 1e30.
        turning_share = float((header.floats("rope_freqs.weight") == 1).mean())
        rope |= {"rope_type": "proportional", "partial_rotary_factor": turning_share}
    return fields | {
        "model_type": "gemma4_text",
        "layer_types": ["full_attention"] * fields["num_hidden_layers"],
        "global_head_dim": fields["head_dim"],
        "num_global_key_value_heads": fields["num_key_value_heads"],
        "attention_k_eq_v": "blk.0.attn_v.weight" not in header.tensors,
        "hidden_size_per_layer_input": 0,
        "rope_parameters": {"full_attention": rope},
    }


def _table_fields(header: Header) -> dict[str, Any]:
    """Returns which of the vocabulary's tables the drafter has of its own."""
    fields: dict[str, Any] = {
        "has_embed_tokens": "token_embd.weight" in header.tensors,
        "has_own_lm_head": "output.weight" in header.tensors,
    }
    return fields | ({"draft_vocab_size": header.tensors["d2t"].shape[0]} if "d2t" in header.tensors else {})


def _eagle3_fields(header: Header, layers: dict[str, Any]) -> dict[str, Any]:
    own = {name: header.get(name) for name in ("target_hidden_size", "norm_before_residual", "norm_before_fc")}
    own |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": header["target_layers"]}
    return layers | _table_fields(header) | own


def _dflash_fields(header: Header, layers: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of DFlash, DFlash 2 or DSpark, which only their tensors tell apart."""
    own = {
        "aux_hidden_state_layer_ids": header["target_layers"],
        "block_size": header.get("block_size", 16),
        "mask_token_id": header.metadata.get("tokenizer.ggml.mask_token_id"),
        "sample_from_anchor": header.get("sample_from_anchor", "markov_w1.weight" in header.tensors),
        "causal": header.get("attention.causal"),
        "input_embedding_scale": header.get("embedding_scale"),
        "output_multiplier": header.get("logit_scale"),
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "attention_value_scale": header.get("attention.value_scale"),
    }
    architecture = "DFlashDraftModel"
    if "markov_w1.weight" in header.tensors:
        architecture = "DSparkDraftModel"
        own["markov_rank"] = header.tensors["markov_w1.weight"].shape[-1]
    elif "selector_hidden.weight" in header.tensors:
        architecture = "DFlash2DraftModel"
        own |= {name: header[name] for name in _SELECTOR_KEYS}
    if window := header.get("attention.sliding_window"):
        kinds = header.layer_types()
        layers |= {"layer_types": kinds, "sliding_window": window}
        # The converter writes `causal` only if the config states it. The trainers that give every layer a window do
        # not make them causal, and the others do.
        if own["causal"] is None and "full_attention" not in kinds:
            own["causal"] = False
    # They are trained in bfloat16, and need its range whatever type the file has.
    return layers | _table_fields(header) | {"architectures": [architecture], "dflash_config": own, "dtype": "bfloat16"}


def _assistant_fields(header: Header, layers: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of Gemma's assistant. The converter leaves its clusters out, so it scores every token."""
    own = {"num_kv_shared_layers": layers["num_hidden_layers"], "vocab_size_per_layer_input": 0}
    return {
        "model_type": "gemma4_assistant",
        "text_config": layers | own,
        "backbone_hidden_size": header["embedding_length_out"],
        "tie_word_embeddings": layers["tie_word_embeddings"],
        "use_ordered_embeddings": False,
    }


_FORMS = {
    "eagle3": _Form("llama", _eagle3_fields, _EAGLE3_NAMES),
    "dflash": _Form("qwen3", _dflash_fields, _DFLASH_NAMES),
    "gemma4-assistant": _Form("gemma4", _assistant_fields, _ASSISTANT_NAMES),
}
