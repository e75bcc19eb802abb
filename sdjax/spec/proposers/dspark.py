"""DSpark (DeepSeek 2026): DFlash, and a Markov head that biases each slot's logits by the token before it.

One pass gives the logits of the whole block. The bias has a low rank, so each parent gets its own at little cost, and
the draft is grown into a tree of the likeliest paths. The confidence head is not read: it rates a slot, and a tree
needs a chance for each token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax._utils.checks import check_int
from sdjax.models import DecoderConfig
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.spec.proposers import dflash
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Level, Reads
from sdjax.spec.proposers.features import BoundHead
from sdjax.spec.requests import Requests

_KINDS = ("vanilla", "gated", "rnn")


class Node(NamedTuple):
    """The Markov head's state at a node."""

    code: Float[Array, "n rank"]  # Its projection is the bias of the token after the node.
    memory: Float[Array, "n rank"]  # The kind "rnn" carries this along a path.


class MarkovHead(nnx.Module):
    def __init__(self, kind: str, rank: int, config: DecoderConfig, outputs: int, source: WeightSource) -> None:
        size = config.hidden_size
        self.rank = rank
        self.markov_w1 = Linear(source, rank, {"markov_w1": config.vocab_size})
        self.markov_w2 = Linear(source, rank, {"markov_w2": outputs})
        self.gate_proj = Linear(source, size + rank, {"gate_proj": rank}, bias=True) if kind == "gated" else None
        joint = {"joint_proj": 3 * rank}
        self.joint_proj = Linear(source, size + 2 * rank, joint, bias=True) if kind == "rnn" else None

    def __call__(self, tokens: Int[Array, " n"], hidden: Array, memory: Array, live: Array) -> Node:
        """Returns the nodes of these tokens. `hidden` is of the slot after each, and `memory` is its parent's."""
        embedded = self.markov_w1.embed(tokens).astype(hidden.dtype)
        if self.gate_proj:
            gate = jax.nn.sigmoid(self.gate_proj(jnp.concatenate([hidden, embedded], axis=1), live))
            return Node(gate * embedded, memory)
        if self.joint_proj:
            joint = self.joint_proj(jnp.concatenate([memory, embedded, hidden], axis=1), live)
            gate, candidate, output = jnp.split(joint, 3, axis=1)
            kept = jax.nn.sigmoid(gate)
            return Node(jnp.tanh(output), kept * memory + (1 - kept) * jnp.tanh(candidate))
        return Node(embedded, memory)


class DSparkLayers(dflash.DFlashLayers):
    def __init__(self, kind: str, rank: int, config: DecoderConfig, source: WeightSource, *others: Any) -> None:
        super().__init__(config, source, *others)
        outputs = len(self.vocabulary.ids) if self.vocabulary else config.vocab_size
        self.markov_head = MarkovHead(kind, rank, config, outputs, source / "markov_head")


@dataclasses.dataclass(frozen=True)
class DSpark(dflash.DFlash):
    """Drafts with `DSparkLayers`."""

    def reads(self, weights: BoundHead, requests: int) -> Reads:
        head = weights.own.markov_head
        return Reads((head.markov_w2, head.gate_proj, head.joint_proj), super().reads(weights, requests).once)

    def expansion(self, own: DSparkLayers, requests: Requests, hidden: Array, logits: Array) -> Expansion:
        """Returns how each node biases the logits of the slot after it."""
        head, rows = own.markov_head, requests.num_rows

        def for_each_node(by_slot: Array, slot: Any, nodes: int) -> Array:
            return by_slot[:, slot].repeat(nodes // rows, axis=0)

        def biased(node: Node, depth: Any, live: Array) -> Array:
            bias = own.spread(head.markov_w2.matrix.apply(node.code, live) * self.logit_scale)
            return for_each_node(logits, depth, len(bias)) + bias

        def advance(carry: None, parent: Node, level: Level) -> tuple[None, Node]:
            tokens, live = level.batch.tokens, level.batch.runs.total
            slot = self.first_slot + level.depth
            return carry, head(tokens, for_each_node(hidden, slot, len(tokens)), parent.memory, live)

        root = Node(*jnp.zeros((2, rows, head.rank), hidden.dtype))
        for slot in range(self.first_slot + 1):  # As in training, the memory also passes a slot that guesses nothing.
            root = head(requests.last_token, hidden[:, slot], root.memory, (~requests.done).sum())
        return Expansion(root, biased, advance)


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    fields = checkpoint.flat_fields
    names = [fields.get(key) for key in ("architectures", "speculators_model_type", "projector_type")]
    return "dspark" in str(names).lower() or "markov_rank" in fields


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    fields = checkpoint.flat_fields
    is_speculators = "aux_hidden_state_layer_ids" in fields
    rank = check_int("markov_rank", fields.get("markov_rank", 256 if is_speculators else 0) or 0, 0)
    kind = str(fields.get("markov_head_type") or "vanilla").lower()
    if kind not in _KINDS:
        raise ValueError(f"markov_head_type={kind!r} is not supported; only {', '.join(_KINDS)} are")
    # Releases of `speculators` that write no such key drafted from the masks alone.
    defaults = {"sample_from_anchor": not fields.get("dspark_bonus_anchor", is_speculators)}
    if "num_anchors" in fields:  # The authors' trainer stores copies of the target's two tables.
        defaults |= {"has_embed_tokens": True, "has_own_lm_head": True}
    checkpoint = dataclasses.replace(checkpoint, fields=defaults | dict(checkpoint.fields))
    if not rank:  # The authors publish DFlash in this form too.
        return dflash.prepare(checkpoint, projector="dspark")
    return dflash.prepare(checkpoint, DSpark, functools.partial(DSparkLayers, kind, rank), projector="dspark")
