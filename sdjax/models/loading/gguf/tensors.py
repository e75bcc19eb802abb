"""A GGUF file's tensors, by their Hugging Face names and in that layout. llama.cpp's converter changes both."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sdjax.models.config import DecoderConfig
from sdjax.models.loading.expert_names import in_one_form
from sdjax.models.loading.gguf.config import form_of_file
from sdjax.models.loading.gguf.header import Header
from sdjax.models.loading.gguf.quants import FLOATS, read_tensor
from sdjax.models.loading.stored import Entry
from sdjax.models.specs import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec
from sdjax.ops.linear import starts_of
from sdjax.ops.quant.block_weights import Blocks, GroupIsCut, Weight, concatenate, decoded

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_TOWERS = ("v.", "a.", "mm.")  # Ollama keeps those for images and sound in the model's file, with their projections.
_NOT_FOR_WEIGHTS = (".input_scale", ".k_scale", ".v_scale")  # These are for rounding activations or the KV cache.
_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_GEMMA_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_norm": "post_per_layer_input_norm",
}
_MTP_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


class _Recipe(NamedTuple):
    stored: tuple[str, ...]  # Several tensors are joined, expert by expert.
    rows: np.ndarray | None = None  # This is the order in which to take the stored rows.
    change: Callable[[Any], Weight] | None = None  # It treats each row by itself.
    new_axis: int | None = None  # The file may lack this axis, of size 1.


class GgufTensors:
    def __init__(self, header: Header, config: DecoderConfig, more_names: dict[str, str] | None = None) -> None:
        """Indexes the tensors of a model with this config. `more_names` renames others, as a drafter has them."""
        self._tensors = {name: one for name, one in header.tensors.items() if not name.startswith(_TOWERS)}
        self._interleaves_rope = form_of_file(header)[1].interleaves_rope
        self._recipes: dict[str, _Recipe] = {}
        self._stored_prefix = self._prefix = ""
        self._tensors.pop("rope_freqs.weight", None)  # The config has what it says.
        for stored, name in (more_names or {}).items():
            self._add_one(stored, name)
        for stored, name in _OUTSIDE_LAYERS.items():
            self._add(stored, name, change=_less(config.norm_offset if stored == "output_norm" else 0))
        for index, layer in enumerate(config.layers):
            self._add_layer(layer, index, f"model.layers.{index}.")
        if config.mtp_layer:
            self._add_layer(config.mtp_layer, config.num_layers, "mtp.layers.0.")
            self._prefix = "mtp."
            self._add("nextn.eh_proj", "fc")
            for stored, name in _MTP_NORMS.items():
                self._add(f"nextn.{stored}", name, change=_less(config.norm_offset))

    @property
    def stored_names(self) -> dict[str, str]:
        """The file's name for each of ours, also for those that it lacks."""
        return {name: " and ".join(recipe.stored) for name, recipe in self._recipes.items()}

    def entries(self) -> dict[str, Entry]:
        """Returns the tensors by our names. One that the model has no place for keeps its own."""
        recipes = {name: one for name, one in self._recipes.items() if self._tensors.keys() >= set(one.stored)}
        used = {stored for recipe in recipes.values() for stored in recipe.stored}
        used |= set(filter(None, map(self._scale_of, used)))
        unused = (name for name in self._tensors if name not in used and not name.endswith(_NOT_FOR_WEIGHTS))
        recipes |= {name: _Recipe((name,)) for name in unused}
        return {name: Entry(self._shape(one), "F32", partial(self._read, one)) for name, one in recipes.items()}

    def first_row(self, name: str, shape: tuple[int, ...]) -> Blocks | None:
        """Returns a tensor's first row if it is held quantised, and otherwise None."""
        recipe = self._recipes.get(name, _Recipe(()))
        tensors = [self._tensors[stored] for stored in recipe.stored if stored in self._tensors]
        if len({tensor.kind for tensor in tensors}) != 1 or tensors[0].kind in FLOATS:
            return None
        row = read_tensor(tensors[0]._replace(shape=(1, tensors[0].shape[-1])))
        row = recipe.change(row) if recipe.change else row
        return row if isinstance(row, Blocks) else None

    def _shape(self, recipe: _Recipe) -> tuple[int, ...]:
        first, *others = (self._tensors[stored] for stored in recipe.stored)
        shape = list(first.shape)
        for other in others:
            if other.shape != first.shape or len(shape) != (2 if other.name.endswith(".bias") else 3):
                raise ValueError(
                    f"{other.name} in {other.file} has shape {other.shape}, but {first.name} has {first.shape}"
                )
            shape[1] += other.shape[1]
        if recipe.new_axis is not None and 1 not in shape:
            shape.insert(recipe.new_axis, 1)
        return tuple(shape)

    def _read(self, recipe: _Recipe) -> Weight:
        pieces = [self._read_scaled(stored) for stored in recipe.stored]
        weight = concatenate(in_one_form(" and ".join(recipe.stored), pieces), axis=1)
        if recipe.rows is not None:
            weight = weight[recipe.rows]
        if recipe.change:
            weight = recipe.change(weight)
        return weight if recipe.new_axis is None else decoded(weight).reshape(self._shape(recipe))

    def _scale_of(self, stored: str) -> str | None:
        """Returns the tensor that scales one of NVFP4, as a whole or expert by expert, unless that is Gemma's own."""
        name = stored.removesuffix("weight") + "scale"
        is_scaled = self._tensors[stored].kind == "NVFP4" and name in self._tensors
        return name if is_scaled and not any(name in recipe.stored for recipe in self._recipes.values()) else None

    def _read_scaled(self, stored: str) -> Weight:
        weight = read_tensor(self._tensors[stored])
        if not isinstance(weight, Blocks) or not (name := self._scale_of(stored)):
            return weight
        scales, experts = decoded(read_tensor(self._tensors[name])), weight.shape[:-2]
        if scales.shape != (experts or (1,)) or not np.isfinite(scales).all():
            raise ValueError(f"{name} in {self._tensors[name].file} must be finite, with the shape {experts or (1,)}")
        return weight.replace(super_scales=weight.super_scales * scales.reshape(*experts, 1, 1))

    def _add(self, stored: str, name: str, **how: Any) -> None:
        """Adds a module's weight and its bias."""
        self._add_one(f"{stored}.weight", f"{name}.weight", **how)
        self._add_one(f"{stored}.bias", f"{name}.bias", rows=how.get("rows"))

    def _add_one(self, stored: str, name: str, **how: Any) -> None:
        self._recipes[self._prefix + name] = _Recipe((self._stored_prefix + stored,), **how)

    def _cut(self, fused: str, sizes: dict[str, int]) -> None:
        """Replaces a tensor that the converter has fused, if the file has it, with its parts."""
        for kind in ("weight", "bias"):
            if (tensor := self._tensors.pop(f"{self._stored_prefix}{fused}.{kind}", None)) is None:
                continue
            rows, implied = tensor.shape[0], sum(sizes.values())
            if rows != implied:
                raise ValueError(f"{tensor.name} in {tensor.file} has {rows} rows, but its metadata implies {implied}")
            for first, (part, size) in zip(starts_of(sizes.values()), sizes.items(), strict=True):
                self._tensors[f"{self._stored_prefix}{part}.{kind}"] = tensor.outputs(first, size)

    def _add_layer(self, layer: LayerSpec, index: int, prefix: str) -> None:
        self._stored_prefix, self._prefix = f"blk.{index}.", prefix
        less = _less(layer.norm.offset)
        self._add("attn_norm", "input_layernorm", change=less)
        if layer.post_norm:
            self._add("post_attention_norm", "post_attention_layernorm", change=_less(layer.post_norm.offset))
            self._add("post_ffw_norm", "post_feedforward_layernorm", change=_less(layer.post_norm.offset))
            self._add("ffn_norm", "pre_feedforward_layernorm", change=less)
        else:
            has_own_name = f"blk.{index}.post_attention_norm.weight" in self._tensors
            self._add("post_attention_norm" if has_own_name else "ffn_norm", "post_attention_layernorm", change=less)
        if isinstance(layer.mixer, AttentionSpec):
            self._add_attention(layer.mixer)
        elif isinstance(layer.mixer, DeltaNetSpec):
            self._add_delta_net(layer.mixer)
        for stored, name in _MLP.items():
            self._add(stored, f"mlp.{name}")
        if layer.experts:
            self._add_experts(layer.experts, is_beside_mlp=layer.mlp is not None)
        for stored, name in _GEMMA_NORMS.items():
            self._add(stored, name)
        self._add("inp_gate", "per_layer_input_gate")
        self._add("proj", "per_layer_projection")
        self._add_one("layer_output_scale.weight", "layer_scalar")

    def _add_attention(self, spec: AttentionSpec) -> None:
        def halves_apart(heads: int) -> np.ndarray | None:
            """Returns the order of rows that undoes llama.cpp's, which turns adjacent dimensions together."""
            by_pair = np.arange(heads * spec.head_size).reshape(heads, -1, 2)
            return by_pair.swapaxes(1, 2).ravel() if self._interleaves_rope else None

        queries = spec.heads * spec.head_size * (2 if spec.gate == "q_proj" else 1)
        keys = spec.kv_heads * spec.head_size
        self._cut("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
        self._add("attn_q", "self_attn.q_proj", rows=halves_apart(spec.heads))
        self._add("attn_k", "self_attn.k_proj", rows=halves_apart(spec.kv_heads))
        self._add("attn_v", "self_attn.v_proj")
        self._add("attn_output", "self_attn.o_proj")
        self._add("attn_gate", "self_attn.gate_proj")
        self._add_one("attn_sinks.weight", "self_attn.sinks")
        for norm in ("q_norm", "k_norm"):
            self._add(f"attn_{norm}", f"self_attn.{norm}", change=_less(spec.norm_offset))
            if spec.qk_norm == "plain":  # The converter makes up constant weights, and the config has their value.
                self._tensors.pop(f"{self._stored_prefix}attn_{norm}.weight", None)

    def _add_delta_net(self, spec: DeltaNetSpec) -> None:
        """Adds a recurrent layer.

        Value heads that share a key head are neighbours here, and `key_heads` apart in the file.
        """
        heads = np.arange(spec.value_heads).reshape(-1, spec.key_heads).T.ravel()
        values = (heads[:, None] * spec.value_size + np.arange(spec.value_size)).ravel()
        keys = spec.channels - len(values)
        channels = np.concatenate([np.arange(keys), keys + values])

        def columns_in_order(weight: Weight) -> Weight:
            if isinstance(weight, Blocks):
                with contextlib.suppress(GroupIsCut):
                    return weight.columns(spec.value_size, heads.tolist())
            return decoded(weight)[:, values]

        self._cut("attn_qkv_gate", {"attn_qkv": spec.channels, "attn_gate": len(values)})
        self._cut("ssm_beta_alpha", {"ssm_beta": spec.value_heads, "ssm_alpha": spec.value_heads})
        self._add("attn_qkv", "linear_attn.in_proj_qkv", rows=channels)
        self._add("attn_gate", "linear_attn.in_proj_z", rows=values)
        self._add("ssm_beta", "linear_attn.in_proj_b", rows=heads)
        self._add("ssm_alpha", "linear_attn.in_proj_a", rows=heads)
        self._add("ssm_conv1d", "linear_attn.conv1d", rows=channels, new_axis=1)
        self._add("ssm_norm", "linear_attn.norm")
        self._add("ssm_out", "linear_attn.out_proj", change=columns_in_order)
        self._add_one("ssm_a", "linear_attn.A_log", rows=heads, change=lambda rates: np.log(-decoded(rates)))
        self._add_one("ssm_dt.bias", "linear_attn.dt_bias", rows=heads)

    def _add_experts(self, spec: ExpertsSpec, is_beside_mlp: bool) -> None:
        module = "" if is_beside_mlp else f"{spec.module}."
        self._add("ffn_gate_inp", "router.proj" if is_beside_mlp else module + spec.router)
        if is_beside_mlp:
            self._add_one("ffn_gate_inp.scale", "router.scale")
            self._add_one("ffn_down_exps.scale", "router.per_expert_scale")
        self._add_one("ffn_down_exps.weight", f"{module}experts.down_proj")
        is_fused = f"{self._stored_prefix}ffn_gate_up_exps.weight" in self._tensors
        parts = ["gate_up"] if is_fused else ["gate", "up"]
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            stored = tuple(f"{self._stored_prefix}ffn_{part}_exps.{kind}" for part in parts)
            self._recipes[f"{self._prefix}{module}experts.gate_up_proj{suffix}"] = _Recipe(stored)
        self._add_one("ffn_down_exps.bias", f"{module}experts.down_proj_bias")
        self._add("ffn_gate_inp_shexp", f"{module}shared_expert_gate", new_axis=0)
        for part, name in _MLP.items():
            self._add(f"{part}_shexp", f"{module}shared_expert.{name}")


def _less(offset: float) -> Callable[[Any], Weight] | None:
    """Returns a function that takes a norm's offset away again, which the file has added to its weight."""
    return (lambda weight: decoded(weight).astype(np.float32) - offset) if offset else None
