"""From a `speculative_config` to a proposer and its weights."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax._utils.checks import note_no_effect
from sdjax.config import Name, SpeculativeConfig
from sdjax.host_proposer import HostProposer
from sdjax.models import Checkpoint, Decoder, DecoderConfig
from sdjax.models.layers.shortlist import ShortlistSpec
from sdjax.ops.backend import Backend
from sdjax.spec.draft import MAX_NODES
from sdjax.spec.proposer import Proposer, check_settings
from sdjax.spec.proposers import dflash, dflash2, draft_model, dspark, eagle, eagle3, medusa, mlp_speculator, mtp
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.features import Head
from sdjax.spec.proposers.given import unwrapped, with_weights
from sdjax.spec.proposers.hosted import Hosted
from sdjax.spec.proposers.merged import Merged
from sdjax.spec.proposers.ngram import Ngram
from sdjax.spec.proposers.recycle import Recycle
from sdjax.spec.proposers.shortlist import likely_tokens
from sdjax.spec.proposers.suffix import Suffix
from sdjax.spec.rules.choice import check_rule

logger = logging.getLogger(__name__)

_CPU_NODES = 15  # more rarely pay there, and building a tree takes time too
_CPU_DEPTH = 7  # A CPU stops drafting as soon as another level would not pay.
_CPU_LEVEL_NODES = 4  # It multiplies this many by a draft model's weights in the time that it takes to read those.
_ENGINE_KEYS = (
    "adaptive",
    "disable_bonus_tokens",
    "disable_by_batch_size",
    "draft_tensor_parallel_size",
    "shortlist_size",
)
_OF_SPECULATORS = ("eagle3", "dflash", "dflash2", "dspark")

# Each module has `recognizes(checkpoint)` and `prepare(checkpoint)`. The first that recognizes a checkpoint gets it,
# and the last takes any.
_WITH_CHECKPOINT = {
    "medusa": medusa,
    "mlp_speculator": mlp_speculator,
    "dspark": dspark,
    "dflash2": dflash2,
    "dflash": dflash,
    "mtp": mtp,
    "eagle3": eagle3,
    "eagle": eagle,
    "draft_model": draft_model,
}


def choose_drafter(
    options: SpeculativeConfig,
    target: DecoderConfig,
    target_files: Checkpoint | None,
    load_format: str,
    on_cpu: bool,
    head_rounding: str | None = None,
) -> Drafter:
    """Returns the drafter that the options describe. Weights are fetched only where config.json does not say enough.

    `head_rounding` is the default for a drafter that reads the target's hidden states.
    """
    if not isinstance(options.proposer, Proposer | HostProposer | None):
        raise ValueError(
            "speculative_config key 'proposer' must be an sdjax.spec.Proposer or HostProposer, "
            f"not {options.proposer!r}"
        )
    limit, nodes = options.max_model_len, options.num_tree_nodes
    if options.is_auto or (options.method in ("suffix", "recycle") and not options.num_speculative_tokens):
        nodes = nodes or max(_CPU_NODES if on_cpu else MAX_NODES, options.num_speculative_tokens or 0)
    checkpoint = _find_checkpoint(options, target, target_files, load_format)
    if isinstance(options.proposer, HostProposer):
        drafter = Drafter(Hosted.of(options, target))
    elif options.proposer is not None:
        check_settings(options.proposer, target)
        if options.proposer.depth > (options.num_speculative_tokens or MAX_NODES):
            note_no_effect({"num_speculative_tokens": options.num_speculative_tokens}, "on the depth of your proposer")
        own = dataclasses.replace(options.proposer, max_length=limit) if limit else options.proposer
        drafter = with_weights(own, options.weights)
    elif checkpoint:
        drafter = _from_checkpoint(checkpoint, target_files.name if target_files else "model", on_cpu, head_rounding)
    else:
        _refuse_keys_for_weights(options)
        drafter = Drafter(_model_free(options.method if not options.is_auto else "suffix", options, target, nodes))
    if options.is_auto:
        given = [drafter.proposer] if checkpoint or options.proposer is not None else []
        for one in given:
            check_settings(one, target)
        model_free = [_model_free(method, options, target, nodes) for method in ("suffix", "recycle")]
        drafter = drafter._replace(proposer=Merged.of([*model_free, *given], nodes, limit))
    check_settings(drafter.proposer, target)
    check_rule(options, drafter.proposer, target.vocab_size)
    return drafter


def choose_shortlist(
    options: SpeculativeConfig, target: DecoderConfig, drafter: Drafter, weights: Any, shards: int
) -> ShortlistSpec | None:
    """Returns the shortlist that the target is to keep for a drafter with these weights, if any."""
    if not isinstance(weights, Head) or not weights.borrows_projection:
        note_no_effect({"shortlist_size": options.shortlist_size or None}, "on a drafter with its own projection")
        return None
    size = options.shortlist_size
    # Over several devices, each step would send the rows of the requests' own tokens to all of them.
    if size is None and (options.drafts_shape_text or shards > 1):
        return None
    tokens = likely_tokens(target.vocab_size, size)
    return ShortlistSpec(tokens, drafter.rounding) if tokens else None


def with_forecasts(proposer: Proposer) -> Proposer:
    """Returns the proposer within a `Merged`, which gives it the calibrated chances that the planner needs."""
    return proposer if isinstance(proposer, Merged) else Merged.of([proposer], max_length=proposer.max_length)


def load_drafter(target: Decoder, **keys: Any) -> tuple[Proposer, Any]:
    """Returns a proposer and its weights, for stepping by hand.

        proposer, weights = load_drafter(target, model="HuggingFaceTB/SmolLM2-135M-Instruct", num_speculative_tokens=4)

    Args:
        target: The model that it drafts for, from `load_model`.
        **keys: Those of a `speculative_config`.
    """
    note_no_effect({name: keys.get(name) for name in _ENGINE_KEYS}, "outside the engine")
    options = SpeculativeConfig.parse(keys)
    if options.host_proposer is not None:
        raise ValueError("a HostProposer has no part in stepping by hand; give it to LLM or to bench.replay")
    drafter = choose_drafter(options, target.config, None, "auto", target.backend.on_cpu)
    weights = drafter.load(target.dtype, target.backend)
    return drafter.proposer, drafter.proposer.bind(unwrapped(weights), *target.shared)


def _find_checkpoint(
    options: SpeculativeConfig, target: DecoderConfig, target_files: Checkpoint | None, load_format: str
) -> DrafterCheckpoint | None:
    """Returns the drafter's checkpoint, if any. With none named, "mtp" and "auto" look for a head in the target's."""
    if options.model is not None:
        find = target_files.beside if target_files else Checkpoint
        files = find(options.model, options.revision)
        return DrafterCheckpoint(options, files, files.fields(), target, load_format)
    if options.proposer is not None or options.method not in ("mtp", "auto"):
        return None
    if target_files is None and not options.is_auto:
        raise ValueError("outside the engine, the method 'mtp' needs the target's checkpoint as its 'model'")
    if target_files is None:
        return None
    own = DrafterCheckpoint(options, target_files, {}, target, load_format)
    if mtp.has_head(own):
        return own
    return _sibling_of(own) or (None if options.is_auto else own)


def _sibling_of(own: DrafterCheckpoint) -> DrafterCheckpoint | None:
    """Returns the `mtp-` file beside the target's GGUF file, if any. "auto" goes on without one that it cannot use."""
    if not mtp.may_have_sibling(own.files):
        return None
    try:
        if (files := own.files.mtp_sibling()) is None:
            return None
        sibling = dataclasses.replace(own, files=files, fields=files.fields())
        if not mtp.recognizes(sibling):
            raise ValueError(f"{files} holds no MTP head alone")
        mtp.prepare(sibling)
    except (ValueError, OSError) as error:
        if not own.options.is_auto:
            raise ValueError(f"the mtp- file beside {own.files} cannot draft for it: {error}") from error
        logger.warning("The mtp- file beside %s is not used: %s", own.files, error)
        return None
    logger.info("%s drafts for the target", files)
    return sibling


def _refuse_keys_for_weights(options: SpeculativeConfig) -> None:
    """Raises ValueError for the keys that "auto" takes in the hope of finding a head."""
    for name in ("quantization", "shortlist_size"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"speculative_config key {name!r} has no meaning without a 'model' or a head in the target; remove it"
            )


def _model_free(method: str | None, options: SpeculativeConfig, target: DecoderConfig, nodes: int | None) -> Proposer:
    depth, limit = options.num_speculative_tokens, options.max_model_len
    deepest = min([nodes or MAX_NODES, *(max(1, window - 1) for window in target.windows if window)])
    if method == "suffix":
        return Suffix(depth or min(deepest, 24), nodes, max_length=limit)
    if method == "recycle":
        own = min(deepest, 4 if deepest <= _CPU_NODES else 7)  # a deeper node is never among the best
        depth = min(depth or own, own) if options.is_auto else depth or own
        return Recycle(depth, tree_nodes=nodes, max_length=limit)
    shortest = options.prompt_lookup_min or options.prompt_lookup_max or 5
    return Ngram(depth or 8, shortest, options.prompt_lookup_max or shortest, max_length=limit)


def _under_auto(checkpoint: DrafterCheckpoint, method: str, on_cpu: bool) -> DrafterCheckpoint:
    """Returns the checkpoint with the options that "auto" gives its draft model.

    The depth and the nodes that the user gives are the merged tree's. By default a head drafts a chain on a CPU.
    """
    options = checkpoint.options
    nodes = options.num_tree_nodes or (None if on_cpu else 32)
    if on_cpu and method == "draft_model":
        level_nodes = None if nodes else _CPU_LEVEL_NODES
        checkpoint = dataclasses.replace(checkpoint, usual_depth=_CPU_DEPTH, level_nodes=level_nodes)
        nodes = nodes or _CPU_NODES
    own = dataclasses.replace(options, num_speculative_tokens=None, num_tree_nodes=nodes)
    return dataclasses.replace(checkpoint, options=own, deepest=options.num_speculative_tokens)


def _with_rounding(checkpoint: DrafterCheckpoint, method: str, head_rounding: str | None) -> DrafterCheckpoint:
    """Returns the checkpoint with the default `quantization` in its options, unless they state one."""
    options = checkpoint.options
    if options.quantization or options.drafts_shape_text:
        return checkpoint
    rounding = None if method == "draft_model" else head_rounding
    is_in_target = options.model is None  # Even a packed target may have left its head in floats.
    if options.is_auto and (is_in_target or (method == "draft_model" and not _is_packed(checkpoint.files))):
        rounding = rounding or "int8"
    return dataclasses.replace(checkpoint, options=dataclasses.replace(options, quantization=rounding))


def _is_packed(files: Checkpoint) -> bool:
    """Returns whether its weights are stored quantised. A GGUF file may also hold plain floats."""
    if header := files.gguf:
        return any(tensor.kind not in ("F32", "F16", "BF16") for tensor in header.tensors.values())
    return files.is_prequantized


def _from_checkpoint(
    checkpoint: DrafterCheckpoint, target_name: Name, on_cpu: bool, head_rounding: str | None
) -> Drafter:
    @contextlib.contextmanager
    def naming_both() -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{checkpoint.files} cannot draft for the target {target_name}: {error}") from error

    with naming_both():
        kind = checkpoint.fields.get("speculators_model_type")
        if kind not in (None, *_OF_SPECULATORS):
            raise ValueError(f"speculators_model_type {kind!r} is not supported; only {', '.join(_OF_SPECULATORS)} are")
        found = "mtp"
        if checkpoint.options.model is not None:
            found = next(name for name, one in _WITH_CHECKPOINT.items() if one.recognizes(checkpoint))
        stated = None if checkpoint.options.is_auto else checkpoint.options.method
        if (stated, found) == ("dflash", "dflash2"):  # vLLM has one name for both.
            stated = found
        if stated not in (None, found) and found != "draft_model":
            raise ValueError(f"its checkpoint is for the method {found!r}, not {stated!r}; leave the method out")
        configured = _under_auto(checkpoint, stated or found, on_cpu) if checkpoint.options.is_auto else checkpoint
        configured = _with_rounding(configured, stated or found, head_rounding)
        drafter = _WITH_CHECKPOINT[stated or found].prepare(configured)

    @naming_both()
    def load(dtype: np.dtype, backend: Backend) -> Any:
        return drafter.load(_dtype_beside(dtype, checkpoint, drafter.proposer, backend), backend)

    return Drafter(drafter.proposer, load, configured.options.rounding, str(checkpoint.files))


def _dtype_beside(target: np.dtype, checkpoint: DrafterCheckpoint, proposer: Proposer, backend: Backend) -> np.dtype:
    """Returns a drafter's type, given its target's. A head that was trained in bfloat16 may overflow in float16.

    One that attends to the target's cache needs that cache's type, and a GPU before Ampere has no bfloat16.
    """
    is_head = bool(proposer.feature_layers) and not proposer.reads_cache
    may_overflow = is_head and checkpoint.is_bfloat16 and backend.activation_dtype(target) == np.float16
    return np.dtype(jnp.bfloat16) if may_overflow and not backend.before_ampere else target
