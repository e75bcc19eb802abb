"""What an engine's compiled programs have in common: their static description, and the state that they work on.

`stages.py` has the programs of a step, and `auxiliary.py` the small ones that run between steps.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.paged import KVCache, Paging
from sdjax.core.compilation.compiler import Name
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.runner.rows import Rows
from sdjax.models.adapters import Bank, empty_bank
from sdjax.models.decoder import Decoder
from sdjax.sampling import LogitsProcessors
from sdjax.sampling.masks import Masks
from sdjax.spec import Proposer
from sdjax.spec.proposer import ProposerState
from sdjax.spec.proposers.given import unwrapped
from sdjax.spec.proposers.prediction import Prediction, Predictions
from sdjax.spec.row_format import RowFormat
from sdjax.spec.rules.verdict import Rule

MASKS_PER_UPLOAD = 32

Arrays = dict[str, Any]  # These are a program's arguments or results, by name.


class DeviceState(NamedTuple):
    """All that the engine holds on the device, beside weights."""

    cache: KVCache  # This is the target's. A drafter's is in its own state.
    rows: Rows
    processors: LogitsProcessors
    proposer: ProposerState
    # These two are the target's activations for the last step's tokens. They fit any step, so readers compile once.
    hidden: Array
    features: Array | None
    masks: Masks  # Their `first` says that no request has any. A step with grammars passes its own.
    adapters: Bank
    predictions: Predictions | None = None  # It is as large as the rows' tokens, so the first prediction allocates it.

    @property
    def window_table(self) -> Array | None:
        """The part of the cache that maps pages to window pages. A program may take it alone, which saves time."""
        return self.cache.window_table

    def updated(self, window_table: Array | None = None, **fields: Any) -> "DeviceState":
        """Returns a state with these parts replaced."""
        if window_table is not None:
            fields["cache"] = self.cache.replace(window_table=window_table)
        return self._replace(**fields)


@dataclasses.dataclass(frozen=True)
class Programs:
    """All that an engine's programs depend on, beside the sizes of a step. It is the first argument of each."""

    target: Decoder  # Each model has a shape and a type in place of each weight.
    drafter: Any
    proposer: Proposer | None
    limits: Limits
    bonus: bool = True
    processed_logprobs: bool = False
    kv_dtype: np.dtype | None = None  # By default each model's cache has the type of its weights.
    rule: Rule | None = None  # None is the default rule.

    def without_drafter(self) -> "Programs":
        """Returns the programs that the same options would have without speculation."""
        limits = dataclasses.replace(self.limits, drafter=DrafterLimits())
        return dataclasses.replace(self, drafter=None, proposer=None, limits=limits, bonus=True, rule=None)

    @property
    def description(self) -> Any:
        """The fields, for the programs' key. Each model appears as its structure and the shapes of its weights."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"target": jax.tree.flatten(self.target), "drafter": jax.tree.flatten(self.drafter)}

    @property
    def row_format(self) -> RowFormat:
        limits = self.limits
        config = self.target.config
        sizes = limits.max_model_len, limits.page_size, config.vocab_size
        shifts_rope = limits.takes_images and config.has_multimodal_rope
        has_adapters = limits.adapter_slots > 0
        backend = self.target.backend
        return RowFormat(*sizes, self.proposer, has_adapters, config.suppressed_tokens, shifts_rope, backend)

    @property
    def mask_words(self) -> int:
        return -(-self.target.config.vocab_size // 32)

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.proposer.feature_layers if self.proposer else ()

    @property
    def prediction(self) -> Prediction:
        """The proposer that drafts from requests' predictions."""
        return Prediction(self.limits.drafter.depth, self.limits.max_model_len)

    def allocate(self) -> DeviceState:
        """Returns a state with empty pools, and no sequences in its rows."""
        limits = self.limits
        width = self.target.config.hidden_size
        dtype = self.target.activation_dtype
        features_shape = limits.draft_prefill_tokens, len(self.feature_layers) * width
        masks = limits.max_logits + -limits.max_logits % MASKS_PER_UPLOAD
        return DeviceState(
            cache=self.allocate_kv_cache(),
            rows=Rows.pack(self.row_format.unused(limits.rows, jnp)),
            processors=self.row_format.no_processors(limits.rows, jnp),
            proposer=self.initial_proposer_state(),
            hidden=jnp.zeros((limits.tokens, width), dtype),
            features=jnp.zeros(features_shape, dtype) if self.feature_layers else None,
            masks=Masks(jnp.zeros((masks, self.mask_words), jnp.uint32), jnp.full(limits.rows, -1, jnp.int32)),
            adapters=empty_bank(self.target, limits.adapter_slots, limits.adapter_rank) if limits.adapter_slots else (),
        )

    def allocate_kv_cache(self) -> KVCache:
        """Returns an empty cache for the target."""
        limits = self.limits
        paging = dataclasses.replace(
            self._paging,
            window_pages=limits.window_pages if limits.window else None,
            nodes=min(limits.rows * limits.drafter.nodes, limits.max_decode_tokens),
            saved_states=limits.saved_states,
        )
        return self.target.make_cache(paging)

    def allocate_predictions(self) -> Predictions:
        return self.prediction.init(None, self._paging)

    def initial_proposer_state(self) -> ProposerState:
        if self.proposer is None:
            return ()
        weights = jax.eval_shape(self.proposer.bind, unwrapped(self.drafter), *self.target.shared)
        return self.proposer.init(weights, self._paging)

    @property
    def _paging(self) -> Paging:
        limits = self.limits
        return Paging(limits.rows, limits.num_pages, limits.page_size, kv_dtype=self.kv_dtype, scopes=limits.scopes)


class Program(NamedTuple):
    """A function that the runner compiles and launches, with the names of the arrays that it takes.

    Each array costs the host time at every launch, so a program lists only what it needs. A name is that of a part
    of `DeviceState`, of some weights, of an input from the host, or of an earlier program's result in the same step.
    """

    name: str
    function: Callable[..., Arrays]  # It takes the `Programs`, and then the arrays as keywords.
    updates: tuple[str, ...]  # These parts of the state are donated, and replaced by its results of the same names.
    reads: tuple[str, ...]
    static: Mapping[str, Any] = {}  # These are the sizes and variants that `function` is specialised for.
    ladder: str = ""  # In a step, this field of the `Shape` sets its size.

    @property
    def key(self) -> Name:
        """What tells it from the engine's other programs."""
        return (self.name, *self.static.values())

    def bind(self, programs: Programs) -> Callable[..., tuple[Arrays, Arrays]]:
        """Returns the function to compile, which keeps the state apart from the other arguments and results.

        JAX gives a donated buffer to the first result of its shape, so the state has to come first in both.
        """

        def run(donated: Arrays, others: Arrays, **static: Any) -> tuple[Arrays, Arrays]:
            results = self.function(programs, **donated, **others)
            return {name: results.pop(name) for name in self.updates}, results

        run.__name__ = self.name
        return run
