"""The layers that LoRA can adapt, and one adapter on them that is being trained. An engine's are in `adapters.py`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from sdjax.lora.adapter import Adapter, Factors, Target
from sdjax.models.config import DecoderConfig
from sdjax.models.layers.weights import Linear
from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.tensor_names import usual_name
from sdjax.models.named import NamedWeights
from sdjax.ops.backend import Backend
from sdjax.ops.low_rank import LowRank

_NOT_IN_LAYERS = ("embed_tokens", "embed_tokens_per_layer", "lm_head")
_NOT_USUAL = ("lm_head", ".gate", ".router", ".router.proj", ".router.layer")
_WRAPPED_BODIES = ("model.text_model.", "model.language_model.")  # A multimodal model has its text model at one.


class Projection(NamedTuple):
    names: tuple[str, ...]  # These are the Hugging Face names of its parts.
    linear: Linear


def projections_in_layers(model: NamedWeights) -> list[Projection]:
    """Returns every linear layer but the embeddings and the head."""
    return [
        Projection(tuple(prefix + name for name, _ in linear.parts), linear)
        for prefix, linear in model.owners()
        if isinstance(linear, Linear) and linear.parts[0][0] not in _NOT_IN_LAYERS
    ]


def shapes_of(projections: Sequence[Projection]) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each part, by its name."""
    return {
        name: (size, linear.inputs)
        for names, linear in projections
        for name, (_, size) in zip(names, linear.parts, strict=True)
    }


def targets_of(projections: Sequence[Projection], config: DecoderConfig, checkpoint: Checkpoint | None) -> list[Target]:
    """Returns the parts under the names that PEFT gives them, in the model that transformers makes of a checkpoint."""
    body = "model."
    if checkpoint and "text_config" in checkpoint.fields():
        body = next((one for one in _WRAPPED_BODIES if _own_name(f"{one}norm", config) == "model.norm"), body)
    return [
        Target(re.sub(r"^model\.", body, name), *shape, is_usual=not name.endswith(_NOT_USUAL))
        for name, shape in shapes_of(projections).items()
    ]


def attach_adapter(
    projections: Sequence[Projection], adapter: Adapter, config: DecoderConfig, dtype: np.dtype, backend: Backend
) -> None:
    """Has the projections run every token under the adapter, as an engine's would. They must be a copy's."""
    factors = _scaled_factors(adapter, shapes_of(projections), config)
    for names, linear in projections:
        if rank := max(len(factors[name].a) if name in factors else 0 for name in names):
            downs, ups = [], []
            for part, (name, (_, outputs)) in enumerate(zip(names, linear.parts, strict=True)):
                a, b = factors.get(name) or (jnp.zeros((0, linear.inputs)), jnp.zeros((outputs, 0)))
                downs.append(jnp.pad(a, ((0, rank - len(a)), (0, 0))))
                ups.append(linear.with_head_copies(part, jnp.pad(b, ((0, 0), (0, rank - len(a))))))
            down, up = jnp.stack(downs)[:, None].astype(dtype), jnp.concatenate(ups).T[None].astype(dtype)
            linear.adapters = nnx.data(LowRank(down, up, jnp.zeros(1, jnp.int32), backend))


def _scaled_factors(adapter: Adapter, shapes: dict[str, tuple[int, int]], config: DecoderConfig) -> dict[str, Factors]:
    """Checks the adapter against the model. Returns its factors by the model's own names, with each scale in `b`."""
    if not isinstance(adapter, Adapter):
        raise ValueError(f"adapter must come from sdjax.lora.init or load, not be a {type(adapter).__name__}")
    factors = {}
    for module, scale in adapter.scales().items():
        a, b = adapter.factors[module]
        if (own := _own_name(module, config)) is None:  # It is of a part that never runs, such as a tower.
            continue
        if own not in shapes:
            raise ValueError(f"the adapter's {module} is no layer of this model that can be adapted")
        outputs, inputs = shapes[own]
        if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
            raise ValueError(
                f"the adapter's {module} has the factors {a.shape} and {b.shape}, "
                f"but this model's has {inputs} inputs and {outputs} outputs"
            )
        factors[own] = Factors(a, b * scale)
    if not factors:
        raise ValueError("the adapter adapts no layer of this language model")
    return factors


def _own_name(module: str, config: DecoderConfig) -> str | None:
    own = config.rename(usual_name(f"{module}.weight"))
    return own and own.removesuffix(".weight")
