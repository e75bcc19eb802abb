"""From options to a running engine. Whatever can be refused is refused before any weights are fetched."""

import dataclasses
import logging
from typing import Any

import jax

from sdjax.cache.allocator import pages_for
from sdjax.config import Options, is_quantized
from sdjax.engine.buckets import Buckets
from sdjax.engine.compiler import use_persistent_cache
from sdjax.engine.detokenizer import Vocabulary
from sdjax.engine.engine import Engine
from sdjax.engine.plan import Limits
from sdjax.engine.programs import Programs
from sdjax.engine.runner import Runner
from sdjax.engine.weights import Weights
from sdjax.models import Checkpoint, DecoderConfig
from sdjax.models.loading import load_decoder
from sdjax.ops import memory
from sdjax.ops.backend import choose_backend, default_device, make_mesh
from sdjax.ops.sharded import bytes_per_device
from sdjax.spec import Merged, Proposer
from sdjax.spec.methods import choose_drafter
from sdjax.spec.proposing import drafting_limit
from sdjax.spec.setup import table_width

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Platform:
    rows: int
    tokens: int
    launch_bound: bool  # launching a program takes the host about as long as running it takes the device


_CPU = _Platform(rows=32, tokens=256, launch_bound=False)
_GPU = _Platform(rows=256, tokens=2048, launch_bound=True)


def build_engine(options: Options, checkpoint: Checkpoint, config: DecoderConfig, tokenizer: Any) -> Engine:
    dtype, speculative = config.resolve_dtype(options.dtype), options.speculative_config
    if options.enable_sleep_mode:
        memory.prefer_releasable_allocator()
    use_persistent_cache()
    backend = dataclasses.replace(choose_backend(options.kernels), mesh=make_mesh(options.tensor_parallel_size))
    config.check_shards(backend.shards)
    drafter = speculative and choose_drafter(speculative, config, checkpoint.name, options.load_format, backend.on_cpu)
    proposer = drafter.proposer if drafter else None
    if speculative and speculative.planned and proposer and not isinstance(proposer, Merged):
        proposer = Merged.of([proposer], max_length=proposer.max_length)  # for its calibrated forecasts
    if speculative and speculative.model and tokenizer is not None:
        _check_same_tokens(tokenizer, checkpoint, Checkpoint(speculative.model, speculative.revision))
    platform = _CPU if backend.on_cpu else _GPU
    limits = _unpaged_limits(options, config, platform, proposer)

    form = options.load_format, is_quantized(options.quantization)
    device, placement = default_device(), backend.placement()
    draft_backend = backend if speculative and speculative.draft_tensor_parallel_size > 1 else backend.unsharded
    draft_weights = Weights(lambda: drafter.load(dtype, draft_backend) if drafter else None, device, placement)
    target_weights = Weights(lambda: load_decoder(checkpoint, config, dtype, backend, *form), device, placement)
    if options.enable_sleep_mode:
        target_weights.pin()
        draft_weights.pin()
    bonus, processed = not (speculative and speculative.disable_bonus_tokens), options.logprobs_mode != "raw_logprobs"
    programs = Programs(target_weights.outline, draft_weights.outline, proposer, limits, bonus, processed)
    page_bytes = _page_bytes(programs)
    spare = _working_bytes(limits, config, proposer)
    held, devices = target_weights.bytes_per_device + draft_weights.bytes_per_device, placement.device_set
    budget = options.kv_cache_memory_bytes or min(
        memory.pool_budget(each, options.gpu_memory_utilization, held, spare) for each in devices
    ) // (len(devices) if backend.on_cpu else 1)  # host devices share one memory
    limits = _with_pool(limits, options, proposer, budget // page_bytes, page_bytes)
    top = config.vocab_size if options.max_logprobs < 0 else min(options.max_logprobs, config.vocab_size)
    programs = dataclasses.replace(programs, limits=limits)
    buckets = Buckets.choose(limits, top, platform.launch_bound)
    runner = Runner(target_weights, draft_weights, programs, buckets, placement)
    run_ahead = platform.launch_bound if options.async_scheduling is None else options.async_scheduling
    return Engine(
        runner, run_ahead, None if tokenizer is None else Vocabulary(tokenizer), not options.disable_log_stats
    )


def _page_bytes(programs: Programs) -> int:
    """What one more page adds to the pools of target and drafter, on each device."""

    def total(pages: int) -> int:
        sized = dataclasses.replace(programs, limits=dataclasses.replace(programs.limits, num_pages=pages))
        return bytes_per_device(jax.eval_shape(sized.allocate))

    return total(2) - total(1)


def _check_same_tokens(ours: Any, target: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens may differ: models of one family often have a few of their own."""
    if draft == target or not draft.has_tokenizer():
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


def _unpaged_limits(options: Options, config: DecoderConfig, platform: _Platform, proposer: Proposer | None) -> Limits:
    length = options.max_model_len or config.max_length
    if length > config.max_length:
        raise ValueError(f"max_model_len={length} exceeds the model's context of {config.max_length}; lower it")
    tokens = options.max_num_batched_tokens or max(platform.tokens, options.max_num_seqs or 0)
    if not options.enable_chunked_prefill:
        if options.max_num_batched_tokens and tokens < length:
            raise ValueError(
                f"without chunked prefill, max_num_batched_tokens={tokens} must be at least max_model_len={length}"
            )
        tokens = max(tokens, length)
    speculative, absorber = options.speculative_config, proposer and proposer.absorber
    return Limits(
        rows=options.max_num_seqs or min(platform.rows, tokens),
        tokens=tokens,
        num_pages=0,
        page_size=options.block_size,
        max_model_len=length,
        chunked=options.enable_chunked_prefill,
        nodes=proposer.nodes if proposer else 0,
        scratch=proposer.scratch if proposer else 0,
        rest_at=speculative.disable_by_batch_size if speculative else None,
        absorbs=proposer is not None and proposer.absorbs,
        reads_features=proposer is not None and bool(proposer.feature_layers),
        observes=proposer is not None and proposer.observes,
        planned_depth=(absorber.depth if absorber else 0) if speculative and speculative.planned else None,
    )


def _working_bytes(limits: Limits, config: DecoderConfig, proposer: Proposer | None) -> int:
    """A generous estimate of all but weights and pools: the rows, and a few copies of logits and activations."""
    logits = min(limits.tokens, max(256, limits.rows * (1 + limits.nodes))) * config.vocab_size
    activations = limits.tokens * (config.intermediate_size + 2 * config.hidden_size)
    distributions = limits.nodes * (proposer.distribution_size or 0) if proposer else 0
    row = 8 * (limits.max_model_len + distributions) + 10 * config.vocab_size + 2**17
    return 2**28 + 16 * (logits + activations) + limits.rows * row


def _with_pool(limits: Limits, options: Options, proposer: Proposer | None, affordable: int, page_bytes: int) -> Limits:
    length, page_size = limits.max_model_len, limits.page_size
    useful = limits.rows * table_width(length, page_size, proposer)
    pages = options.num_gpu_blocks_override or min(affordable, useful, 2**30 // page_size)
    if pages * page_size < length:
        if options.max_model_len or not pages:
            raise ValueError(
                f"max_model_len={length} needs {pages_for(length, page_size) * page_bytes / 1e9:.3g} GB of KV cache, "
                f"but the pool holds {pages * page_size} tokens; lower max_model_len, free some memory, or raise "
                "kv_cache_memory_bytes, gpu_memory_utilization or num_gpu_blocks_override"
            )
        logger.warning("max_model_len is lowered from %d to %d, which the KV cache can hold", length, pages * page_size)
        length = pages * page_size
    logger.info("The KV cache holds %d tokens in %.2f GB", pages * page_size, pages * page_bytes / 1e9)
    drafting, absorbing = (
        drafting_limit(one, length) if one else 0 for one in (proposer, proposer and proposer.absorber)
    )
    return dataclasses.replace(
        limits, num_pages=pages, max_model_len=length, drafting_limit=drafting, absorbing_limit=absorbing
    )
