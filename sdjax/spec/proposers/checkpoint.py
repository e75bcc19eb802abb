"""What a drafting method is given to set itself up from a checkpoint, and what it gives back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax._utils.checks import check_float, check_int
from sdjax.config import SpeculativeConfig
from sdjax.models import Checkpoint, DecoderConfig
from sdjax.models.families import complete, read_config
from sdjax.models.layers.weights import WeightSource
from sdjax.models.loading.checkpoint import PICKLES
from sdjax.models.loading.kernel_check import with_checked_kernels
from sdjax.models.loading.tensors import Tensors, open_tensors
from sdjax.models.named import NamedWeights
from sdjax.models.rope import Rope
from sdjax.ops.backend import Backend
from sdjax.spec.draft import MAX_NODES
from sdjax.spec.proposer import LAST_OUTPUT, Proposer
from sdjax.spec.proposers.features import DraftVocabulary

_USUAL_DEPTH = 5
_NESTED = ("transformer_layer_config", "model", "eagle_config", "dflash_config")
# Any other value of these would change what a drafter's layers compute.
_USUAL_LAYERS = {
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "attention_value_scale": 1,
    "attn_logit_softcapping": None,
    "use_gemma_norm": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
}


class Drafter(NamedTuple):
    """A proposer, and the function that loads its weights."""

    proposer: Proposer
    load: Callable[[np.dtype, Backend], Any] = lambda dtype, backend: None
    rounding: str | None = None  # `load` rounds them to this.
    name: str | None = None  # They come from this checkpoint.


@dataclasses.dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter's checkpoint beside its target. A ValueError that is raised here is reported with the names of both."""

    options: SpeculativeConfig
    files: Checkpoint
    fields: Mapping[str, Any]  # its config.json
    target: DecoderConfig
    load_format: str
    deepest: int | None = None  # bounds a depth that the options leave open
    usual_depth: int = _USUAL_DEPTH  # serves where neither the options nor the checkpoint give one
    level_nodes: int | None = None  # is as in `AutoregressiveProposer`

    @property
    def flat_fields(self) -> dict[str, Any]:
        """The fields of config.json, with those that trainers nest brought to the top."""
        flat = dict(self.fields)
        for nested in map(self.fields.get, _NESTED):
            if isinstance(nested, dict):
                flat |= {name: value for name, value in nested.items() if value is not None and name != "architectures"}
        return flat

    @property
    def logit_scale(self) -> float:
        return check_float("logit_scale", self.flat_fields.get("logit_scale") or 1, 0)

    @property
    def is_bfloat16(self) -> bool:
        """Whether config.json says that the weights are stored in bfloat16."""
        stated = (fields.get(key) for fields in (self.fields, self.flat_fields) for key in ("dtype", "torch_dtype"))
        return next(filter(None, stated), None) == "bfloat16"

    def refuse_unusual(self, usual: Mapping[str, Any]) -> None:
        """Raises ValueError if config.json, at any level, gives one of these keys another value than its usual one."""
        fields = self.flat_fields
        for name, value in usual.items():
            if fields.get(name) not in (None, value):
                raise ValueError(f"{name}={fields[name]!r} is not supported")

    def size(self, name: str, default: int | None = None, low: int = 1) -> int:
        """Returns a checked integer of config.json."""
        value = self.fields.get(name)
        return check_int(f"{name} in config.json", default if value is None else value, low)

    def expect(self, name: str, value: Any, of_target: Any) -> None:
        """Raises ValueError if the checkpoint states a value that is not the target's."""
        if value is not None and value != of_target:
            raise ValueError(f"its {name} is {value!r}, but the target's is {of_target}")

    def layer_config(self, allows_gemma: bool = False) -> DecoderConfig:
        """Returns the config of a drafter that is made of decoder layers. `speculators` and vLLM nest it."""
        self.refuse_unusual(_USUAL_LAYERS)
        nested = (self.fields.get(key) for key in ("transformer_layer_config", "model"))
        fields = next((inner for inner in nested if isinstance(inner, dict)), self.fields)
        fields = {key: value for key, value in fields.items() if key != "architectures"}
        config = _read_layers({"vocab_size": self.target.vocab_size} | fields)
        self.expect("vocab_size", config.vocab_size, self.target.vocab_size)
        is_gemma = allows_gemma and fields["model_type"].startswith("gemma4")
        if is_gemma:
            self.refuse_unusual(
                {"enable_moe_block": False, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
            )
        elif config.is_recurrent or any(layer.experts or layer.post_norm for layer in config.layers):
            raise ValueError(f"its layers must be like Llama's or Qwen's, not those of {fields['model_type']!r}")
        if fields["model_type"] != "llama" or not fields.get("layer_types"):
            return config
        # transformers' Llama has no windows, but `speculators` gives its layers some.
        kinds = fields["layer_types"]
        if not isinstance(kinds, list) or len(kinds) != config.num_layers:
            raise ValueError(f"layer_types must name each of its {config.num_layers} layers, not {kinds!r}")
        window = check_int("sliding_window", fields.get("sliding_window"), 1) if "sliding_attention" in kinds else None
        windows = [window if kind == "sliding_attention" else None for kind in kinds]
        pairs = zip(config.layers, windows, strict=True)
        return config.with_layers(layer.with_mixer(window=one) for layer, one in pairs)

    def feature_layers(self, name: str, ids: Any, shift: int = 0) -> tuple[int, ...]:
        """Checks a list of the target's layers from config.json, and returns it with `shift` added to each.

        One past the last layer means that layer's output before the final norm, as it does in vLLM.
        """
        if not isinstance(ids, list | tuple) or not ids:
            raise ValueError(f"{name} in config.json must be a list of the target's layers, not {ids!r}")
        count = self.target.num_layers
        layers = [check_int(f"each of {name}", one, -shift, count - shift) + shift for one in ids]
        return tuple(LAST_OUTPUT if layer == count else layer for layer in layers)

    def proposer_settings(self, deepest: int | None = None, context: int | None = None) -> dict[str, Any]:
        """Returns the settings of an `AutoregressiveProposer`. An unstated depth or context is the checkpoint's own."""
        options = self.options
        depth = options.num_speculative_tokens or self._suggested_depth() or deepest or self.usual_depth
        if not options.num_speculative_tokens:
            depth = min(depth, deepest or depth, options.num_tree_nodes or depth, self.deepest or depth)
        if deepest and depth > deepest:
            raise ValueError(f"it drafts at most {deepest} tokens, fewer than num_speculative_tokens={depth}")
        return {
            "depth": depth,
            "tree_nodes": options.num_tree_nodes,
            "level_nodes": self.level_nodes,
            "vocab_size": self.target.vocab_size,
            "independent": options.needs_distributions,
            "fresh_noise": options.rejection_sample_method == "block",
            "max_length": options.max_model_len or context,
        }

    def tensors(self, rename: Callable[[str], str | None] = str, other_files: Sequence[str] = ()) -> Tensors:
        return open_tensors(self.files, self.load_format, rename, (*other_files, *PICKLES))

    def loader(
        self,
        build: Callable[[Tensors, WeightSource], NamedWeights],
        rename: Callable[[str], str | None] = str,
        other_files: Sequence[str] = (),
    ) -> Callable[[np.dtype, Backend], NamedWeights]:
        """Returns a `Drafter`'s `load`. It is strict: a tensor that `build` does not read is an error."""

        def load(dtype: np.dtype, backend: Backend) -> NamedWeights:
            tensors = self.tensors(rename, other_files)
            rounding = self.options.rounding
            source = WeightSource(tensors.read, dtype, backend, rounding=rounding, load_format=self.load_format)
            model = build(tensors, source)
            tensors.check_all_read()
            return model if source.abstract else with_checked_kernels(model)

        return load

    def vocabulary(self, tensors: Tensors) -> tuple[int, DraftVocabulary | None]:
        """Returns how many logits it has, and which. `d2t` holds offsets; `t2d` says the same as a mask."""
        whole = self.target.vocab_size
        size = self.size("draft_vocab_size", whole)
        offsets = tensors.read_ids("d2t", size) if size != whole or tensors.has("d2t", False) else 0
        ids = np.arange(size) + offsets
        if tensors.has("t2d", False):
            mask = tensors.read_ids("t2d", whole)
            if size != whole and not np.array_equal(np.flatnonzero(mask), np.sort(ids)):
                raise ValueError("its tensors d2t and t2d name different tokens")
        return size, None if np.array_equal(ids, np.arange(whole)) else DraftVocabulary(ids, whole)

    def _suggested_depth(self) -> int | None:
        try:
            stated = self.fields["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
            return check_int("speculative_tokens", stated, 1, MAX_NODES)
        except (LookupError, TypeError):
            return None


def _read_layers(fields: dict[str, Any]) -> DecoderConfig:
    """Reads a config of decoder layers. A drafter's Llama or Qwen3 may keep the partial rope of its target."""
    if fields.get("model_type") not in ("llama", "qwen3"):
        return read_config(fields)
    rope = dict(complete(fields).rope_parameters)
    share = rope.pop("partial_rotary_factor", None)
    if share in (None, 1) or rope.get("rope_type") == "proportional":
        return read_config(fields)
    others = {name: value for name, value in fields.items() if name not in ("partial_rotary_factor", "rope_scaling")}
    config = read_config(others | {"rope_parameters": rope})
    size = int(config.head_size * check_float("partial_rotary_factor", share, 0, 1))
    if size % 2 or not size:
        raise ValueError(f"partial_rotary_factor={share} must leave an even part of head_dim={config.head_size}")
    partial = Rope.from_settings(rope, size, config.rope.fields["max_position_embeddings"])
    return config.with_layers(layer.with_mixer(rope=partial, rotary_size=size) for layer in config.layers)
