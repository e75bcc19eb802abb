"""The head for multi-token prediction that Qwen3.5's checkpoints hold. It is EAGLE with four more norms.

vLLM gives the name "mtp" to Gemma's assistants too, which have a file of their own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from sdjax.models import Checkpoint, DecoderConfig
from sdjax.models.layers.decoder_layer import LayerContext, make_layers, run_layers
from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.loading.gguf.drafters import is_mtp_head_alone
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.norm import Residual
from sdjax.spec.proposers import gemma_assistant
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.eagle import Eagle, EagleHead

_PREFIX = "mtp."


class MTPLayers(EagleHead):
    """The head's weights. It borrows the target's embedding and output projection."""

    prefix_in_target = _PREFIX

    def __init__(self, config: DecoderConfig, source: WeightSource) -> None:
        size = config.hidden_size
        super().__init__(source, size)
        self.config = config
        self.feature_size = size
        source = source / "mtp"

        def norm(name: str) -> RMSNorm:
            return RMSNorm(source, name, size, config.norm_eps, offset=config.norm_offset)

        self.pre_fc_norm_embedding = norm("pre_fc_norm_embedding")
        self.pre_fc_norm_hidden = norm("pre_fc_norm_hidden")
        self.fc = Linear(source, 2 * size, {"fc": size})
        self.layers = nnx.List(make_layers(config, source))
        self.norm = norm("norm")

    def __call__(
        self, embedded: Array, state: Array, contexts: Sequence[LayerContext], pools: Sequence[Any]
    ) -> tuple[Array, tuple[Any, ...]]:
        both = jnp.concatenate([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(state)], axis=1)
        stream = Residual.start(self.fc(both, contexts[0].live), self.backend)
        streams, written = run_layers(self.config, self.layers, stream, contexts, pools)
        return self.norm.after(streams[-1])[1], written

    def _prefix(self, path: tuple[object, ...]) -> str:
        return _PREFIX + super()._prefix(path)


@dataclasses.dataclass(frozen=True)
class MTP(Eagle):
    """Drafts with `MTPLayers`. It is a class of its own so that traces name it."""


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    """Returns whether it is an assistant, or a head alone. A model with a head may be meant as a draft model."""
    return gemma_assistant.recognizes(checkpoint) or _is_head_alone(checkpoint)


def may_have_sibling(files: Checkpoint) -> bool:
    """Returns whether it is a GGUF file of a family whose heads are published as `mtp-` files."""
    return files.gguf is not None and str(files.gguf.architecture).startswith(("qwen35", "gemma4"))


def has_head(checkpoint: DrafterCheckpoint) -> bool:
    """Returns whether the checkpoint holds a head.

    Some exports leave it out, and do not say so in config.json. An index can tell before any shard is fetched.
    """
    if checkpoint.target.mtp_layer is None:
        return False
    reads_files = checkpoint.load_format not in ("dummy", SHAPES_ONLY)
    if reads_files and (names := checkpoint.files.weight_map()):
        return any(name.startswith("mtp.fc.") for name in names)
    return checkpoint.tensors(_rename).has("mtp.fc.weight", True)


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    if gemma_assistant.recognizes(checkpoint):
        return gemma_assistant.prepare(checkpoint)
    target = checkpoint.target
    if _is_head_alone(checkpoint):  # The target's file then says nothing of a head.
        stated = checkpoint.files.config()
        for name in ("hidden_size", "vocab_size", "num_layers"):
            checkpoint.expect(name, getattr(stated, name), getattr(target, name))
        layer = stated.mtp_layer
    else:
        layer = target.mtp_layer if has_head(checkpoint) else None
    if layer is None:
        raise ValueError("the method 'mtp' takes a Gemma 4 assistant, or a checkpoint with one layer of mtp.* tensors")
    config = target.with_layers([layer])
    proposer = MTP(**checkpoint.proposer_settings(), layers=(target.num_layers,))
    return Drafter(proposer, checkpoint.loader(lambda tensors, source: MTPLayers(config, source), _rename))


def _is_head_alone(checkpoint: DrafterCheckpoint) -> bool:
    header = checkpoint.files.gguf
    return header is not None and is_mtp_head_alone(header)


def _rename(name: str) -> str | None:
    return name if name.startswith(_PREFIX) else None
