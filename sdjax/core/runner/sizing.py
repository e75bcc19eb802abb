"""Shares a device's memory out between weights, steps and the KV cache.

It needs only the shapes of the weights, so `sdjax estimate` gets the same answers as the engine.
"""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from sdjax.cache.pages import pages_for
from sdjax.config import Options
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.runner.buckets import LEAST_FREE_TOKENS, MOST_FREE_TOKENS, Buckets
from sdjax.core.runner.programs import Programs
from sdjax.core.runner.vision_plan import VisionPlan
from sdjax.models import Decoder, DecoderConfig
from sdjax.models.loading.loader import half_dtype
from sdjax.models.specs import LayerSpec
from sdjax.models.traffic import weights_read
from sdjax.ops.attention import FLOAT8
from sdjax.ops.quant.block_matrix import largest_operand
from sdjax.ops.sharded import bytes_per_device, weight_matrices
from sdjax.platform import memory
from sdjax.platform.memory import Room
from sdjax.spec import Proposer
from sdjax.spec.proposer import drafting_limit
from sdjax.spec.row_format import table_width
from sdjax.spec.rules.choice import choose_rule


class _Tier(NamedTuple):
    """The defaults of max_num_seqs and max_num_batched_tokens, and the other sizes that give way with them."""

    rows: int
    tokens: int
    decode_tokens: int = 512  # Beyond about this many a GPU is bound by arithmetic, and a draft node costs a token.
    saved_states: int = 4  # More rows get more of both.


_CPU_TIER = _Tier(32, 256)
_GPU_TIERS = (_Tier(256, 2048), _Tier(128, 2048), _Tier(64, 1024), _Tier(32, 512), _Tier(16, 256))
_HYBRID_TIERS = (_Tier(8, 256), _Tier(4, 256), _Tier(2, 256))  # Recurrent states make rows large.
# A hybrid that is short of memory goes on to these. Their logits are those of one whole draft.
_LEAN_TIERS = tuple(_Tier(rows, 256, decode_tokens=64, saved_states=saved) for rows, saved in ((2, 4), (2, 2), (1, 2)))
_WANTED_CONTEXT = 32_000  # With less, and no max_model_len to go by, a GPU is short of memory.
_STEPS_SHARE = 0.4  # A GPU gets the first tier whose steps take at most this share of what the weights leave.
_HYBRID_STEPS_SHARE = 0.7  # Recurrent states count among the steps, though they do the work of a cache.
# Window pages get this share of what they would if there were one for every page. Short requests then lose little
# room, and the rest of the memory goes a long way for long ones.
_WINDOW_SHARE = 0.8
_ALIGNMENT = 64  # A step that is enlarged for an image has a multiple of this many tokens.
_LOGPROB_TOKENS = 256
_MARGIN = 2**28  # This covers fragmentation, and the constants of the programs.


class DoesNotFit(ValueError):
    """There is too little memory for an engine with these options."""


class PageBytes(NamedTuple):
    page: int  # One page takes these in the pools of target and drafter together.
    window_page: int  # Where sliding layers free their pages, one of theirs takes these.


class Sizing(NamedTuple):
    """An engine's programs, buckets and shares of memory. Bytes are those of each device."""

    programs: Programs
    buckets: Buckets
    weight_bytes: int
    step_bytes: int  # These are kept free for the requests' rows, and for what programs need while they run.
    page_bytes: PageBytes
    fills_room: bool  # The KV cache would be larger if there were more memory.
    problem: str | None  # This says why the engine cannot start, and what would help.

    @property
    def limits(self) -> Limits:
        return self.programs.limits

    @property
    def pool_bytes(self) -> int:
        return self.limits.num_pages * self.page_bytes.page + self.limits.window_pages * self.page_bytes.window_page

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds. If every layer slides, only those within windows take any room."""
        limits = self.limits
        all_slide = limits.window and all(self.programs.target.config.windows)
        return (limits.window_pages if all_slide else limits.num_pages) * limits.page_size

    def is_short(self, options: Options) -> bool:
        """Returns whether the engine does not fit, or memory has cut its context to less than most users need."""
        wanted = min(_WANTED_CONTEXT, self.programs.target.config.max_length)
        is_cut = self.fills_room and not options.max_model_len and self.limits.max_model_len < wanted
        return is_cut or bool(self.problem)

    def check_fits(self) -> None:
        if self.problem:
            raise DoesNotFit(self.problem)

    def request_bytes(self, length: int) -> int:
        """Returns the bytes of KV cache that a request of this length holds while it decodes."""
        window_pages = self.limits.decoding_window_pages(length)
        return (
            pages_for(length, self.limits.page_size) * self.page_bytes.page + window_pages * self.page_bytes.window_page
        )


def check_lengths(options: Options, config: DecoderConfig) -> None:
    """Raises ValueError if the stated lengths exceed the model's context, or contradict each other."""
    length = options.max_model_len or config.max_length
    tokens = options.max_num_batched_tokens
    if length > config.max_length:
        raise ValueError(f"max_model_len={length} exceeds the model's context of {config.max_length}; lower it")
    if not options.enable_chunked_prefill and tokens and tokens < length:
        raise ValueError(
            f"without chunked prefill, max_num_batched_tokens={tokens} must be at least max_model_len={length}"
        )


def size_engine(
    options: Options, target: Decoder, drafter: Any, proposer: Proposer | None, room: Room | None
) -> Sizing:
    """Returns an engine's sizes, or in `problem` why it does not fit.

    The models may be abstract. `room` is what their weights leave, or None if the device does not tell.
    """
    if room is None and not (options.kv_cache_memory_bytes or options.num_gpu_blocks_override):
        raise ValueError("cannot tell how much memory the device has; set kv_cache_memory_bytes")
    vision = VisionPlan.of(options, target, drafter, proposer)
    return _Sizer(options, target, drafter, proposer, room and room.less(vision.weight_bytes), vision).sizing()


@dataclasses.dataclass(frozen=True)
class _Sizer:
    options: Options
    target: Decoder
    drafter: Any
    proposer: Proposer | None
    room: Room | None
    vision: VisionPlan

    def sizing(self) -> Sizing:
        """Returns the sizes with the largest steps that leave room for what the user has asked for."""
        # Fewer rows leave a hybrid much more context. They would only slow any other model down.
        seeks_context = self.target.saves_memory and self.target.config.is_recurrent
        for tier in (*self._tiers(), *(_LEAN_TIERS if seeks_context else ())):
            sizing = self._sizing_at(tier)
            if not (sizing.is_short(self.options) if seeks_context else sizing.problem):
                break
        return sizing

    def _sizing_at(self, tier: _Tier) -> Sizing:
        options, config = self.options, self.target.config
        length = options.max_model_len or config.max_length
        limits = self._limits(tier, length)
        page_bytes = self._page_bytes(limits)
        if not options.max_model_len:
            length = self._longest_that_fits(tier, length, page_bytes) or length

        limits = self._with_pages(self._limits(tier, length), page_bytes)
        top = config.vocab_size if options.max_logprobs < 0 else min(options.max_logprobs, config.vocab_size)
        buckets = Buckets.choose(limits, top, self.target.backend.like_gpu, free_tokens(self.target))
        weight_bytes = bytes_per_device((self.target, self.drafter)) + self.vision.weight_bytes
        fills_room = not self._pool_is_stated and limits.num_pages < self._useful_pages(limits)
        step_bytes = self._step_bytes(limits)
        sizing = Sizing(self._programs(limits), buckets, weight_bytes, step_bytes, page_bytes, fills_room, None)
        return sizing._replace(problem=self._problem(sizing))

    @property
    def _pool_is_stated(self) -> bool:
        return bool(self.options.kv_cache_memory_bytes or self.options.num_gpu_blocks_override)

    def _tiers(self) -> Sequence[_Tier]:
        """Returns the tiers that are worth trying, from the largest down."""
        tiers: tuple[_Tier, ...] = (_CPU_TIER,) if self.target.backend.on_cpu else _GPU_TIERS
        if self.target.config.is_recurrent:
            tiers += _HYBRID_TIERS
        if self.room is None or self._pool_is_stated:
            return tiers
        share = _HYBRID_STEPS_SHARE if self.target.config.is_recurrent else _STEPS_SHARE
        for index, tier in enumerate(tiers):
            # The context is left out of it, since it may still be lowered.
            if self._step_bytes(self._limits(tier, tier.tokens)) <= share * self.room.bytes:
                return tiers[index:]
        return tiers[-1:]

    def _longest_that_fits(self, tier: _Tier, context: int, page_bytes: PageBytes) -> int:
        """Returns the longest context, up to the model's, for which the KV cache has room.

        A longer one needs more pages. Without chunked prefill it also leaves less memory for them.
        """
        page_size = self.options.block_size

        def falls_short(pages: int) -> bool:
            length = min(context, pages * page_size)
            return self._with_pages(self._limits(tier, length), page_bytes).longest_held < length

        most = pages_for(context, page_size)
        if not falls_short(most):
            return context
        return page_size * bisect.bisect_left(range(1, most), True, key=falls_short)

    def _limits(self, tier: _Tier, length: int) -> Limits:
        """Returns limits that have no pages yet."""
        options = self.options
        vision = self.vision.spec
        whole_images = bool(vision and vision.bidirectional)
        tokens = options.max_num_batched_tokens or max(tier.tokens, options.max_num_seqs or 0)
        if vision and whole_images and not options.max_num_batched_tokens:
            beside_decodes = vision.max_image_tokens + (options.max_num_seqs or tier.rows)
            tokens = max(tokens, _ALIGNMENT * pages_for(beside_decodes, _ALIGNMENT))
        if not options.enable_chunked_prefill:
            tokens = max(tokens, length)
        rows = options.max_num_seqs or min(tier.rows, tokens)
        whole_step = options.max_num_batched_tokens or not self.target.backend.like_gpu
        return Limits(
            rows=rows,
            tokens=tokens,
            decode_tokens=None if whole_step else max(tier.decode_tokens, 4 * rows),
            logprob_tokens=min(_LOGPROB_TOKENS, tier.decode_tokens),
            num_pages=0,
            page_size=options.block_size,
            max_model_len=length,
            chunked=options.enable_chunked_prefill,
            drafter=self._drafter_limits(length),
            window=self._window(),
            saved_states=self._saved_states(tier, rows),
            adapter_slots=options.lora_slots,
            adapter_rank=options.lora_rank,
            takes_images=vision is not None,
            whole_images=whole_images,
        )

    def _saved_states(self, tier: _Tier, rows: int) -> int:
        if not self.target.config.is_recurrent:
            return 0
        return max(tier.saved_states, rows // 2) if self.options.enable_prefix_caching else 1

    def _window(self) -> int | None:
        """Returns the widest window, or None if no request is long enough for a page to leave every window."""
        config = self.target.config
        widest = max((window for window in config.windows if window), default=0)
        length = self.options.max_model_len or config.max_length
        return widest if 0 < widest < length - self.options.block_size else None

    def _drafter_limits(self, length: int) -> DrafterLimits:
        proposer = self.proposer
        speculative = self.options.speculative_config
        if proposer is None or speculative is None:
            return DrafterLimits()
        draft_model = proposer.draft_model
        deepest = draft_model.depth if draft_model else 0
        return DrafterLimits(
            nodes=proposer.nodes,
            depth=proposer.depth,
            branches=proposer.branches,
            takes_host_drafts=not proposer.distribution_size,
            scratch=proposer.scratch,
            drafting_limit=drafting_limit(proposer, length),
            prefill_limit=drafting_limit(draft_model, length) if draft_model else 0,
            pause_at=speculative.disable_by_batch_size,
            absorbs=proposer.absorbs,
            reads_features=bool(proposer.feature_layers),
            reads_cache=proposer.reads_cache,
            shares_prefixes=draft_model is None or draft_model.shares_prefixes,
            sees_images=self.vision.drafter_sees,
            observes=proposer.observes,
            serves_one_scope=not all(source.keeps_scopes_apart for source in proposer.source_proposers),
            planned_depth=deepest if speculative.planned else None,
        )

    def _programs(self, limits: Limits) -> Programs:
        speculative = self.options.speculative_config
        bonus = not (speculative and speculative.disable_bonus_tokens)
        processed = self.options.logprobs_mode != "raw_logprobs"
        kv_dtype = FLOAT8 if self.options.caches_in_fp8 else None
        rule = choose_rule(speculative, self.proposer) if speculative and self.proposer else None
        return Programs(self.target, self.drafter, self.proposer, limits, bonus, processed, kv_dtype, rule)

    def _with_pages(self, limits: Limits, page_bytes: PageBytes) -> Limits:
        """Returns the limits with as many pages and window pages as the memory allows."""
        if pages := self.options.num_gpu_blocks_override:
            return dataclasses.replace(limits, num_pages=pages, window_pages=pages if limits.window else 0)
        budget = self.options.kv_cache_memory_bytes
        if not budget:
            assert self.room
            budget = memory.steady(self.room.bytes - self._step_bytes(limits))
        window_pages = self._least_window_pages(limits, budget, page_bytes) if limits.window else 0
        pages = min((budget - window_pages * page_bytes.window_page) // page_bytes.page, self._useful_pages(limits))
        if limits.window:  # They also get what the pages have no use for.
            window_pages = min(pages, (budget - pages * page_bytes.page) // page_bytes.window_page)
        return dataclasses.replace(limits, num_pages=pages, window_pages=window_pages)

    def _least_window_pages(self, limits: Limits, budget: int, page_bytes: PageBytes) -> int:
        """Returns the number of window pages to set aside first.

        They give way to a stated max_model_len, down to what one request needs to read its prompt.
        """
        one_for_each = budget // (page_bytes.page + page_bytes.window_page)
        window_pages = int(_WINDOW_SHARE * one_for_each)
        if self.options.max_model_len:
            for_one_request = pages_for(limits.max_model_len, limits.page_size) * page_bytes.page
            window_pages = min(window_pages, (budget - for_one_request) // page_bytes.window_page)
        return min(one_for_each, max(window_pages, limits.window_pages_for(limits.max_model_len, limits.tokens)))

    def _useful_pages(self, limits: Limits) -> int:
        """Returns the most pages that are of use: the rows cannot fill more, and a slot's index must fit 30 bits."""
        of_all_rows = limits.rows * table_width(limits.max_model_len, limits.page_size, self.proposer)
        return min(of_all_rows, 2**30 // limits.page_size)

    def _page_bytes(self, limits: Limits) -> PageBytes:
        least = self._state_bytes(limits)
        window_page = self._state_bytes(limits, window_pages=2) - least if limits.window else 0
        return PageBytes(self._state_bytes(limits, pages=2) - least, window_page)

    def _state_bytes(self, limits: Limits, pages: int = 1, window_pages: int = 1) -> int:
        programs = self._programs(dataclasses.replace(limits, num_pages=pages, window_pages=window_pages))
        return bytes_per_device(jax.eval_shape(programs.allocate))

    def _step_bytes(self, limits: Limits) -> int:
        """Returns the memory to keep free of the KV cache, for the rows and for running programs.

        A CPU's pools get so small a share of its memory that only recurrent states count against it.
        """
        if self.target.backend.on_cpu:
            return self._state_bytes(limits) if limits.saved_states else 0
        # While a program compiles, XLA times its products on copies of their operands.
        largest_matrix = largest_operand((self.target.layers, self.target.head, self.drafter))
        tuning = largest_matrix // self.target.backend.shards + 8 * limits.max_logits * self.target.config.vocab_size
        running = temporary_bytes(limits, self.target.config, self.proposer)
        if self.target.backend.before_ampere and self.target.dtype.name == "bfloat16":
            running += 2 * largest_matrix // self.target.backend.shards  # A product copies its matrix to float32.
        predictions = 4 * limits.rows * limits.max_model_len if limits.drafter.takes_host_drafts else 0
        return self._state_bytes(limits) + predictions + max(tuning, running, self.vision.working_bytes) + _MARGIN

    def _problem(self, sizing: Sizing) -> str | None:
        """Returns why an engine of these sizes cannot start, or None if it can."""
        limits, room = sizing.limits, self.room
        on_cpu = self.target.backend.on_cpu
        held = limits.longest_held
        request_bytes = sizing.request_bytes(limits.max_model_len)
        if held < limits.max_model_len and on_cpu and sizing.step_bytes and not self._pool_is_stated:
            return (
                f"the recurrent states of max_num_seqs={limits.rows} take {sizing.step_bytes / 1e9:.3g} GB, and leave "
                f"a KV cache of {held} tokens; lower max_num_seqs or max_model_len, or free some memory"
            )
        if held < limits.max_model_len and (self._pool_is_stated or on_cpu):
            return (
                f"max_model_len={limits.max_model_len} needs {request_bytes / 1e9:.3g} GB of KV cache, but the pool "
                f"holds {held} tokens; lower max_model_len, free some memory, or raise kv_cache_memory_bytes or "
                "num_gpu_blocks_override"
            )
        if room is None or on_cpu:
            return None
        if held < limits.max_model_len:
            cache = f"a KV cache for max_model_len={limits.max_model_len} {request_bytes / 1e9:.3g} GB"
            return self._too_large(sizing, cache, f"{room.limit} allows", room.bytes)
        # As in vLLM, a stated pool is not held to gpu_memory_utilization, but JAX has to be able to allocate it.
        pool_bytes = sizing.pool_bytes
        if self._pool_is_stated and pool_bytes + sizing.step_bytes > room.at_most:
            return self._too_large(sizing, f"the KV cache {pool_bytes / 1e9:.3g} GB", "JAX can have", room.at_most)
        return None

    def _too_large(self, sizing: Sizing, cache: str, limit: str, left_by_weights: int) -> str:
        return (
            f"the model does not fit: on each device its weights take {sizing.weight_bytes / 1e9:.3g} GB, its steps "
            f"{sizing.step_bytes / 1e9:.3g} GB and {cache}, but {limit} "
            f"{(left_by_weights + sizing.weight_bytes) / 1e9:.3g} GB; try {', or '.join(self._remedies(sizing))}"
        )

    def _remedies(self, sizing: Sizing) -> list[str]:
        """Returns the changes of options that would make the engine smaller."""
        options, held = self.options, sizing.limits.longest_held
        has_own_head = hasattr(self.drafter, "prefix_in_target")
        stated: tuple[str, ...] = (
            "kv_cache_memory_bytes",
            "num_gpu_blocks_override",
            "max_num_seqs",
            "max_num_batched_tokens",
        )
        stated += ("max_loras", "max_lora_rank") if options.enable_lora else ()
        remedies = {
            f"max_model_len={held} or less": 0 < held < sizing.limits.max_model_len,
            **{f"a lower {name}": bool(getattr(options, name)) for name in stated},
            "enable_chunked_prefill=True": not options.enable_chunked_prefill,
            "language_model_only=True, which takes no images": sizing.limits.takes_images,
            "a smaller drafter": self.drafter is not None and not has_own_head,
            'the method "suffix", which leaves its MTP head out': has_own_head,
            f'dtype="{half_dtype(self.target.config, self.target.backend)}"': self.target.dtype.itemsize > 2,
            'quantization="int8"': options.quantization in (None, "none") and not self.target.prequantized_tensors(),
            'quantization="int4"': options.quantization != "int4" and not self.target.prequantized_tensors(),
            'kv_cache_dtype="fp8"': not options.caches_in_fp8 and held > 0,
            "a higher gpu_memory_utilization": options.gpu_memory_utilization < 0.95,
            "more GPUs with tensor_parallel_size": True,
        }
        return [remedy for remedy, helps in remedies.items() if helps]


def free_tokens(target: Decoder) -> int:
    """Returns how many tokens a GPU verifies in little more time than one, as a power of two.

    Their arithmetic takes at most half as long as reading the weights, since the two never overlap completely.
    """
    arch = target.backend.arch
    if arch is None or target.backend.on_cpu:
        return MOST_FREE_TOKENS
    weights = weights_read(target, 1, lambda parts: sum(math.prod(shape) for _, shape in weight_matrices(parts)))
    break_even = arch.flops_per_byte * weights_read(target, 1, bytes_per_device) / (2 * weights)
    return min(max(2 ** math.floor(math.log2(break_even / 2)), LEAST_FREE_TOKENS), MOST_FREE_TOKENS)


def temporary_bytes(limits: Limits, config: DecoderConfig, proposer: Proposer | None) -> int:
    """Returns a bound on what a program needs beside its arguments. The factors are fitted to programs for GPUs."""
    drafted = limits.rows * (proposer.logits_per_request if proposer else 1)
    distributions = limits.rows * limits.drafter.nodes * (proposer.distribution_size or 0) if proposer else 0
    logits = max(limits.max_logits, drafted, min(limits.logprob_tokens, limits.tokens)) * config.vocab_size
    activations = limits.tokens * max(_widest_activations(layer, config.hidden_size) for layer in config.layers)
    return 16 * max(logits, activations) + 8 * distributions + 8 * limits.rows * limits.max_model_len


def _widest_activations(layer: LayerSpec, hidden_size: int) -> int:
    dense = layer.mlp.size if layer.mlp else 0
    sparse = layer.experts.chosen * (layer.experts.size + hidden_size // 2) if layer.experts else 0
    return max(dense + sparse, layer.mixer.widest_activations) + 2 * hidden_size
