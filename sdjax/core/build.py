"""Builds a core from the options. Whatever can be refused is refused before any weights are fetched."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import numpy as np

from sdjax.config import Options
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.compilation.program_store import keep_jitted_functions, open_store
from sdjax.core.compilation.tuning import tuned_backend
from sdjax.core.core import EngineCore
from sdjax.core.host_drafter import HostDrafter
from sdjax.core.limits import Limits
from sdjax.core.messages import CoreInfo
from sdjax.core.runner.image_encoder import ImageEncoder
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.sizing import Sizing, check_lengths, size_engine
from sdjax.core.runner.sleep_manager import SleepManager
from sdjax.core.runner.weights import Weights
from sdjax.core.speculation.watch import AcceptanceWatch, likely_causes
from sdjax.models import Checkpoint, Decoder, DecoderConfig
from sdjax.models.adapters import adaptable_modules
from sdjax.models.layers.shortlist import ShortlistSpec
from sdjax.models.loading.gguf.drafters import is_drafter
from sdjax.models.loading.kernel_check import with_checked_kernels
from sdjax.models.loading.loader import (
    choose_dtype,
    half_dtype,
    load_decoder,
    rounding_for,
    rounding_like,
    with_shortlist,
)
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.models.named import NamedWeights
from sdjax.models.towers import load_tower
from sdjax.models.traffic import weights_read
from sdjax.ops.backend import Backend, choose_backend, make_mesh
from sdjax.ops.host_table import host_bytes
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform import allocator, claims, memory
from sdjax.platform.devices import default_device
from sdjax.platform.mapped import can_map
from sdjax.spec import Proposer
from sdjax.spec.proposers.checkpoint import Drafter
from sdjax.spec.proposers.registry import choose_drafter, choose_shortlist, with_forecasts
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.grammar_compiler import GrammarCompiler

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class SharedTarget:
    """One copy of a target's weights, for engines whose options differ only in their drafters.

    The first of them loads it. Whichever sleeps or shuts down frees it for all.
    """

    model: Decoder | None = None  # It has no shortlist, since that depends on the drafter.


class EngineConfig(NamedTuple):
    """All that the options settle before any weights are read."""

    options: Options
    checkpoint: Checkpoint
    config: DecoderConfig
    dtype: np.dtype
    backend: Backend
    drafter: Drafter | None
    proposer: Proposer | None
    saves_memory: bool = False  # `fitted` sets it. See `WeightSource`.

    @classmethod
    def of(cls, options: Options, checkpoint: Checkpoint, config: DecoderConfig, backend: Backend) -> "EngineConfig":
        """Resolves the type and the drafter. Raises ValueError for sizes that the model cannot have."""
        dtype = choose_dtype(options.dtype, config, backend)
        speculative = options.speculative_config
        config.check_shards(backend.shards)
        check_lengths(options, config)
        if speculative is None:
            return cls(options, checkpoint, config, dtype, backend, None, None)
        head_rounding = None if backend.on_cpu else rounding_like(checkpoint, config, options.quantization, backend)
        drafter = choose_drafter(speculative, config, checkpoint, options.load_format, backend.on_cpu, head_rounding)
        proposer = with_forecasts(drafter.proposer) if speculative.planned else drafter.proposer
        return cls(options, checkpoint, config, dtype, backend, drafter, proposer)

    def load_target(self, load_format: str | None = None, drafter: Any = None) -> Decoder:
        """Loads the target, with the shortlist that suits the loaded `drafter`, which may be abstract."""
        load_format = load_format or self.options.load_format
        rounding = rounding_for(self.options.quantization, self.checkpoint)
        given = self.checkpoint, self.config, self.dtype, self.backend
        target = load_decoder(*given, load_format, rounding, self._shortlist(drafter), self.saves_memory)
        return self._with_checked_cache(target, load_format)

    def share_target(self, shared: SharedTarget, drafter: Any) -> Decoder:
        """Returns what `load_target` would, but with the arrays of `shared`."""
        if shared.model is None:
            shared.model = Weights(self.load_target, default_device(), self.backend.placement()).model()
        rounding = rounding_for(self.options.quantization, self.checkpoint)
        load_format = self.options.load_format
        return with_shortlist(shared.model, self.checkpoint, load_format, rounding, self._shortlist(drafter))

    def fitted(self, drafter: Any, room: memory.Room, may_save: bool = True) -> tuple["EngineConfig", Sizing]:
        """Sizes an engine on a GPU by its target's shapes. Only if memory is short does the result save some.

        `room` is what the drafter leaves. The drafter may be abstract.
        """
        target = self.load_target(SHAPES_ONLY, drafter)
        sizing = size_engine(self.options, target, drafter, self.proposer, room.less(bytes_per_device(target)))
        if may_save and sizing.is_short(self.options):
            return self._replace(saves_memory=True).fitted(drafter, room, may_save=False)
        return self, sizing

    def load_drafter(self) -> Any:
        speculative = self.options.speculative_config
        if self.drafter is None or speculative is None:
            return None
        split = speculative.draft_tensor_parallel_size > 1
        drafter = self.drafter.load(self.dtype, self.backend if split else self.backend.unsharded)
        return self._with_checked_cache(drafter, self.options.load_format)

    def image_encoders(self, limits: Limits, compiler: Compiler) -> list[ImageEncoder]:
        """Returns an encoder for the target if it takes images, and one for a draft model that sees them too."""
        checkpoints = [self.checkpoint] if limits.takes_images else []
        speculative = self.options.speculative_config
        if limits.drafter.sees_images and speculative and speculative.model:
            checkpoints.append(self.checkpoint.beside(speculative.model, speculative.revision))
        encoders = []
        for checkpoint in checkpoints:
            spec = (self.config if checkpoint is self.checkpoint else checkpoint.config()).vision
            assert spec
            load = functools.partial(load_tower, checkpoint, self.dtype, self.backend, self.options.load_format)
            encoders.append(ImageEncoder(spec, load, compiler))
        return encoders

    def _shortlist(self, drafter: Any) -> ShortlistSpec | None:
        speculative = self.options.speculative_config
        if self.drafter is None or speculative is None:
            return None
        return choose_shortlist(speculative, self.config, self.drafter, drafter, self.backend.shards)

    def _with_checked_cache(self, model: Any, load_format: str) -> Any:
        """Returns the model with its kernels checked for an fp8 cache. Loading checks only a cache of its own type."""
        if self.options.caches_in_fp8 and load_format != SHAPES_ONLY and isinstance(model, NamedWeights):
            return with_checked_kernels(model, caches_in_fp8=True)
        return model


def build_core(
    options: Options,
    checkpoint: Checkpoint,
    config: DecoderConfig,
    vocabulary: Vocabulary | None,
    grammars: GrammarCompiler,
    shared: SharedTarget | None = None,
) -> EngineCore:
    """Loads the weights, sizes the engine to the memory, and returns its core."""
    allocator.start_jax(options.gpu_memory_utilization, options.enable_sleep_mode, options.tensor_parallel_size)
    store = open_store()
    keep_jitted_functions(store)
    backend = dataclasses.replace(choose_backend(options.kernels), mesh=make_mesh(options.tensor_parallel_size))
    engine_config = EngineConfig.of(options, checkpoint, config, backend)
    speculative = options.speculative_config
    if speculative and speculative.model and vocabulary:
        draft = checkpoint.beside(speculative.model, speculative.revision)
        if options.tokenizer or options.tokenizer_revision or not draft.has_tokenizer_file_of(checkpoint):
            _check_same_tokens(vocabulary.tokenizer, checkpoint, draft)
    placement = backend.placement()
    if not backend.on_cpu and engine_config.dtype == np.float32 and options.dtype == "auto":
        half = half_dtype(config, backend)
        logger.warning('The checkpoint is in float32. On a GPU, dtype="%s" takes half the memory and is faster.', half)

    allocator.keep_freed_memory(*placement.device_set)
    if shared is None or shared.model is None:  # A target that cannot fit alone is refused before any download.
        alone = options.without_drafter()
        fitted = _fit_target(engine_config._replace(options=alone, drafter=None, proposer=None), None)
        if shared or not speculative:
            engine_config = engine_config._replace(saves_memory=fitted.saves_memory)
    if not backend.on_cpu:
        outline = engine_config.load_target(SHAPES_ONLY)
        engine_config = engine_config._replace(backend=tuned_backend(outline, options.caches_in_fp8, store))
    target, drafter, sizing, claim = _load_and_size(engine_config, shared)
    _log_sizes(sizing, options.max_model_len or config.max_length)
    memory.warn_if_driver_is_short(placement.device_set)
    _log_drafting_limit(engine_config, sizing.limits.max_model_len)
    if options.enable_sleep_mode:
        target.pin()
        drafter.pin()

    compiler = Compiler(sizing.programs.description, placement, backend.mimics_gpu, store)
    encoders = engine_config.image_encoders(sizing.limits, compiler)
    runner = ModelRunner(target, drafter, sizing.programs, sizing.buckets, compiler, encoders=encoders)
    async_scheduling = backend.like_gpu if options.async_scheduling is None else options.async_scheduling
    watch = _watch_for(engine_config, drafter.abstract)
    info = _describe(runner, sizing)
    host_drafter = _host_drafter_for(engine_config, sizing.limits)
    if host_drafter:  # Traces name the user's class, and not what stands for it on the device.
        info = info._replace(proposers=(*info.proposers[:-1], type(host_drafter.proposer).__name__))
    sleep_manager = SleepManager(runner, claim)
    return EngineCore(runner, sleep_manager, info, async_scheduling, vocabulary, grammars, watch, host_drafter)


def _host_drafter_for(engine_config: EngineConfig, limits: Limits) -> HostDrafter | None:
    speculative = engine_config.options.speculative_config
    if speculative is None or speculative.host_proposer is None:
        return None
    tree_nodes = limits.drafter.nodes if limits.drafter.branches else None
    return HostDrafter(speculative.host_proposer, engine_config.config.vocab_size, limits.drafter.depth, tree_nodes)


def _watch_for(engine_config: EngineConfig, weights: Any) -> AcceptanceWatch | None:
    """Returns the watch over a drafter that was loaded from a checkpoint. Random weights are meant to be wrong."""
    drafter = engine_config.drafter
    if drafter is None or drafter.name is None or engine_config.options.load_format == "dummy":
        return None
    causes = likely_causes(bool(drafter.proposer.feature_layers), weights.activation_dtype.name, drafter.rounding)
    return AcceptanceWatch(drafter.name, causes)


def _describe(runner: ModelRunner, sizing: Sizing) -> CoreInfo:
    """Returns what the front end needs to know of the core."""
    limits = runner.buckets.limits
    target = runner.programs.target
    proposer = runner.programs.proposer
    mixers = [layer.mixer for layer in target.config.layers]
    value_bytes = (runner.programs.kv_dtype or target.dtype).itemsize
    return CoreInfo(
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.rows,
        kv_cache_tokens=sizing.cache_tokens,
        longest_requests_at_once=limits.longest_requests_at_once,
        proposers=tuple(type(source).__name__ for source in proposer.source_proposers) if proposer else (),
        draft_depth=proposer.depth if proposer else 0,
        remembers=limits.drafter.observes,
        kernels=target.backend.kernels,
        disabled_kernels=target.backend.disabled,
        on_cpu=target.backend.on_cpu,
        tensors=frozenset(target.tensor_shapes()),
        weight_bytes=runner.target.nbytes + runner.drafter.nbytes,
        step_bytes=weights_read(target, 1, bytes_per_device),
        kv_layers=tuple(
            (mixer.values_per_token * value_bytes // target.backend.shards, mixer.window) for mixer in mixers
        ),
        drafter_class=type(runner.drafter.abstract).__name__,
        takes_predictions=limits.drafter.takes_host_drafts,
        takes_images=limits.takes_images,
        max_image_tokens=limits.longest_chunk if limits.whole_images else None,
        adaptable_modules=adaptable_modules(target) if limits.adapter_slots else {},
    )


def _load_and_size(
    engine_config: EngineConfig, shared: SharedTarget | None
) -> tuple[Weights, Weights, Sizing, claims.Claim | None]:
    """Loads target and drafter, and sizes the engine. On a CPU it also claims the pool's memory.

    A refusal frees what was loaded, since a notebook keeps the traceback while the user tries other options.
    """
    options = engine_config.options
    placement = engine_config.backend.placement()
    with contextlib.ExitStack() as undo:
        drafter = Weights(engine_config.load_drafter, default_device(), placement)
        undo.callback(drafter.drop)
        if options.speculative_config and not shared:
            engine_config = _fit_target(engine_config, drafter.abstract)
        load_target = functools.partial(engine_config.load_target, drafter=drafter.abstract)
        if shared:
            load_target = functools.partial(engine_config.share_target, shared, drafter.abstract)
        target = Weights(load_target, default_device(), placement)
        undo.callback(target.drop)
        held = bytes_per_device((target.abstract, drafter.abstract))
        on_cpu = engine_config.backend.on_cpu
        with claims.taking_turns() if on_cpu else contextlib.nullcontext():
            room = memory.room(placement.device_set, options.gpu_memory_utilization, held)
            if room and on_cpu:  # Replicas may share the machine.
                room = room._replace(bytes=room.bytes // options.data_parallel_size)
            sizing = size_engine(options, target.abstract, drafter.abstract, engine_config.proposer, room)
            sizing.check_fits()
            claim = claims.Claim(sizing.pool_bytes * len(placement.device_set)) if on_cpu else None
        undo.pop_all()
    if room and room.limit in (allocator.limit_name(), memory.FREE_MEMORY) and sizing.fills_room:
        share = options.gpu_memory_utilization
        logger.warning("The engine gets less memory than gpu_memory_utilization=%s, because of %s", share, room.limit)
    return target, drafter, sizing, claim


def _fit_target(engine_config: EngineConfig, loaded_drafter: Any) -> EngineConfig:
    """Settles how a GPU is to hold the target, judging by its shapes. Raises `DoesNotFit` if there is no room for it.

    Loading a model that is too large would end in XLA's own error, and only after the download.
    """
    if engine_config.backend.on_cpu:
        return engine_config
    devices = engine_config.backend.placement().device_set
    room = memory.room(devices, engine_config.options.gpu_memory_utilization, bytes_per_device(loaded_drafter))
    if room is None:
        return engine_config
    engine_config, sizing = engine_config.fitted(loaded_drafter, room, all(map(can_map, devices)))
    sizing.check_fits()
    return engine_config


def _log_sizes(sizing: Sizing, wanted_length: int) -> None:
    limits = sizing.limits
    if limits.max_model_len < wanted_length:
        logger.warning(
            "max_model_len is lowered from %d to %d, which the KV cache can hold", wanted_length, limits.max_model_len
        )
    if on_host := host_bytes(sizing.programs.target):
        logger.info("Memory is short, so the embedding's %.2f GB stay in the host's memory", on_host / 1e9)
    logger.info("The KV cache holds %d tokens in %.2f GB", sizing.cache_tokens, sizing.pool_bytes / 1e9)
    if limits.window:
        logger.info(
            "Sliding layers hold %d tokens; a stated max_model_len may take room from them to fit",
            limits.window_pages * limits.page_size,
        )
    logger.info("A step holds up to %d requests and %d tokens", limits.rows, limits.tokens)


def _log_drafting_limit(engine_config: EngineConfig, max_model_len: int) -> None:
    speculative = engine_config.options.speculative_config
    draft_model = engine_config.proposer.draft_model if engine_config.proposer else None
    if not speculative or not speculative.model or speculative.max_model_len or not draft_model:
        return
    if draft_model.max_length and draft_model.max_length < max_model_len:
        logger.warning("%s drafts only up to its context of %d tokens", speculative.model, draft_model.max_length)


def _check_same_tokens(ours: Any, target: Checkpoint, draft: Checkpoint) -> None:
    """Raises ValueError if the draft model's tokenizer spells an id differently.

    Added tokens may differ: models of one family often have a few of their own.
    """
    if draft == target or not draft.has_tokenizer():
        return
    if draft.gguf and is_drafter(draft.gguf):  # The converter gives a head a copy of its target's tokenizer.
        return
    theirs = draft.tokenizer()
    added = ours.added_tokens_decoder.keys() | theirs.added_tokens_decoder.keys()
    spellings = {index: token for token, index in theirs.get_vocab().items()}
    for token, index in ours.get_vocab().items():
        if spellings.get(index, token) != token and index not in added:
            raise ValueError(
                f"the draft model {draft} has another tokenizer than the target {target}: id {index} is "
                f"{spellings[index]!r} there and {token!r} here; choose a draft model of the target's family"
            )
