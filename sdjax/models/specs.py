"""What each layer of a decoder is. A family makes these from config.json, and the modules are built from them."""

import dataclasses
from typing import Any, Literal

from sdjax.models.rope import Rope
from sdjax.ops.activations import Activation


@dataclasses.dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # The norm multiplies by its weight plus this.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None  # A token sees this many, itself included.
    scale: float | None = None  # It multiplies the scores. By default it is head_size ** -0.5.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["weighted", "plain"] | None = None  # Each head of the queries and keys is normed before rope.
    value_norm: bool = False  # Each head of the values is normed, with no weight.
    keys_as_values: bool = False  # There is no v_proj. The values are the raw output of k_proj.
    gated: bool = False  # The output is multiplied by the sigmoid of gate_proj.
    kv_from: int | None = None  # It has only queries, and reads the keys and values of this earlier layer.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"num_attention_heads={self.heads} is no multiple of num_key_value_heads={self.kv_heads}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"sliding_window must be positive, not {self.window}")

    @property
    def query_scale(self) -> float:
        """The attention kernels always scale by head_size ** -0.5, so the queries carry the rest."""
        return 1.0 if self.scale is None else self.scale * self.head_size**0.5

    @property
    def values_per_token(self) -> int:
        """How many it adds to the cache."""
        return 2 * self.kv_heads * self.head_size if self.kv_from is None else 0

    def splits_over(self, shards: int) -> bool:
        """KV heads are repeated if there are fewer than devices."""
        return not self.heads % shards and not max(self.kv_heads, shards) % min(self.kv_heads, shards)


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    size: int
    activation: Activation = "silu"
    bias: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    chosen: int  # Each token goes through this many.
    size: int
    activation: Activation = "silu"
    renormalizes: bool = True  # The chosen experts' probabilities are divided by their sum.
    module: str = "mlp"  # The checkpoint has the experts and their router under this name.
    router: str = "gate"

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError(f"a token cannot choose {self.chosen} of {self.count} experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: AttentionSpec
    mlp: MLPSpec | None
    experts: ExpertsSpec | None = None
    norm: NormSpec
    post_norm: NormSpec | None = None  # Each sublayer's output is normed too, before it joins the stream.
    residual_scale: float = 1.0  # It multiplies each sublayer's output.
    block: Any = None  # This is a family's own subclass of `Block`, where the fields above cannot say it all.

    def with_mixer(self, **changes: Any) -> "LayerSpec":
        return dataclasses.replace(self, mixer=dataclasses.replace(self.mixer, **changes))

    @property
    def feed_forward_sizes(self) -> tuple[int, ...]:
        return tuple(part.size for part in (self.mlp, self.experts) if part)
