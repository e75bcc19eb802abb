"""What each layer of a decoder is. A family makes these from config.json, and the modules are built from them."""

import dataclasses
from typing import Any, Literal

from sdjax.models.rope import Rope
from sdjax.ops.tokenwise import Activation, SwigluClamp


@dataclasses.dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # The norm multiplies by its weight plus this.


class MixerSpec:
    """The settings of a layer's mixer. Each kind is a frozen dataclass, and `register_mixer` names its module.

    The defaults are those of a recurrent kind whose state lies whole on each device.
    """

    window: int | None = None
    kv_from: int | None = None

    @property
    def values_per_token(self) -> int:
        """How many values a token adds to the paged cache."""
        return 0

    @property
    def widest_activations(self) -> int:
        """How many values a token has within the mixer at once, if more than in an MLP. Memory is kept for them."""
        return 0

    def without_view(self) -> "MixerSpec":
        """Returns the spec without what only the mixer's view depends on. Layers that then match are traced once."""
        return self

    def splits_over(self, shards: int) -> bool:
        """Returns whether tensor parallelism can split the mixer over this many devices."""
        return True

    def describe_heads(self) -> str:
        """Returns what an error calls the parts that `splits_over` divides."""
        return "the mixer's heads"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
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
    # The output is multiplied by the sigmoid of gate_proj, or of a gate that follows each head's query in q_proj.
    gate: Literal["gate_proj", "q_proj"] | None = None
    rotary_size: int | None = None  # Rope turns only this many of a head's first dimensions.
    norm_offset: float = 0.0  # It is added to the weights of the queries' and keys' norms.
    sinks: bool = False  # Each head has a learned score that joins its softmax, and has no value.
    kv_from: int | None = None  # It has only queries, and reads the keys and values of this earlier layer.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"num_attention_heads={self.heads} is no multiple of num_key_value_heads={self.kv_heads}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"sliding_window must be positive, not {self.window}")

    @property
    def query_scale(self) -> float:
        """The queries' factor. The kernels always scale by head_size ** -0.5, so the queries carry the rest."""
        return 1.0 if self.scale is None else self.scale * self.head_size**0.5

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size if self.kv_from is None else 0

    def without_view(self) -> "AttentionSpec":
        return dataclasses.replace(self, window=None, rope=None)  # type: ignore[arg-type]

    def splits_over(self, shards: int) -> bool:
        """Returns whether the heads divide. KV heads are repeated if there are fewer than devices."""
        return not self.heads % shards and not max(self.kv_heads, shards) % min(self.kv_heads, shards)

    def describe_heads(self) -> str:
        return f"{self.heads} heads, {self.kv_heads} KV heads"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(MixerSpec):
    """A recurrent layer: a causal convolution over `taps` tokens, and then the gated delta rule."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads or self.taps < 2:
            raise ValueError(
                f"a recurrent layer cannot have {self.value_heads} value heads for {self.key_heads} key heads, "
                f"and a convolution over {self.taps} tokens"
            )

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def widest_activations(self) -> int:
        return 2 * self.channels

    def splits_over(self, shards: int) -> bool:
        return not self.key_heads % shards

    def describe_heads(self) -> str:
        return f"{self.key_heads} recurrent key heads"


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
    clamp: SwigluClamp | None = None  # With this, `clamped_swiglu` takes the activation's place.
    bias: bool = False  # The router and both of an expert's products have one.
    interleaved: bool = False  # The checkpoint has the experts as gpt-oss does; see `interleaved.py`.
    renormalizes: bool = True  # The chosen experts' probabilities are divided by their sum.
    shared_size: int = 0  # Every token also goes through an MLP of this size, under a gate of its own.
    module: str = "mlp"  # The checkpoint has the experts and their router under this name.
    router: str = "gate"

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError(f"a token cannot choose {self.chosen} of {self.count} experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MLPSpec | None
    experts: ExpertsSpec | None = None
    norm: NormSpec
    post_norm: NormSpec | None = None  # Each sublayer's output is normed too, before it joins the stream.
    residual_scale: float = 1.0  # It multiplies each sublayer's output.
    layer_class: Any = None  # A family has its own subclass of `DecoderLayer` where the fields above cannot say it all.

    def with_mixer(self, **changes: Any) -> "LayerSpec":
        """Returns the layer with these fields of its attention changed."""
        return dataclasses.replace(self, mixer=dataclasses.replace(self.attention, **changes))

    @property
    def feed_forward_sizes(self) -> tuple[int, ...]:
        shared = self.experts.shared_size if self.experts else 0
        return (*(part.size for part in (self.mlp, self.experts) if part), *([shared] if shared else []))

    @property
    def attention(self) -> AttentionSpec:
        """The mixer of a layer that is known not to be recurrent."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer
