"""The shapes of the large kernels' tiles, and how the tiles are shared out among a card's cores.

Each kernel has a few tilings. The first that fits is the default, and a card may time them all and choose another.
This file does not import Triton, so a card's figures can be worked out without it.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdjax.ops.dispatch import Backend
from sdjax.ops.quant.block_forms import BlockForm
from sdjax.ops.quant.block_weights import BITS, FACTORS
from sdjax.platform.gpu_specs import GpuArch

LEAST_TILE = 16  # A product on tensor cores has at least this many rows and columns.
PRODUCT_STEP = 128  # A quantised product takes this many inputs at a time.
_MOST_TERMS = 12
_EVEN_ENOUGH = 1.06  # If the busiest core has at most this share of the mean, cutting tiles costs more than it saves.
_MOST_EXPERT_ROWS = 64
_MOST_ATTENTION_ROWS = 64
_MOST_ACCUMULATED = 8192  # More values than this no longer fit in the registers of attention's four warps.
_REGISTERS_PER_CORE, _REGISTERS_PER_THREAD = 65536, 255
_RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each program.


class Choice(NamedTuple):
    """The tilings that a kernel can run with, for one kind of operands."""

    name: str
    tilings: list[Any]

    def of(self, backend: Backend) -> Any:
        """Returns the tiling that the backend has chosen, or else the first."""
        chosen = dict(backend.tilings).get(self.name)
        return next((tiling for tiling in self.tilings if tiling == chosen), self.tilings[0])


def tile_size(size: int) -> int:
    """Returns the least side of a tile that holds so many rows or columns."""
    return max(LEAST_TILE, _next_power_of_two(size))


class ProductTiling(NamedTuple):
    """A quantised product's tile."""

    rows: int
    columns: int
    warps: int
    stages: int  # The loads of this many steps, less one, are in flight.
    per_core: int  # A core gets this many programs.

    @property
    def registers(self) -> int:
        """How many a thread can have, if a core is to hold all its programs at once."""
        return min(_REGISTERS_PER_CORE // (32 * self.warps * self.per_core) // 8 * 8, _REGISTERS_PER_THREAD)

    def shared_bytes(self, form: BlockForm, dtype: np.dtype, arch: GpuArch) -> int:
        words = sum(_words_in_step(form, name) for name in FACTORS if getattr(form, name))
        bits = 6 if form.encoding == "int5" else BITS[form.encoding]  # It loads its high bits twice.
        weights = self.columns * (PRODUCT_STEP * bits // 8 + 4 * words)
        inputs = self.rows * PRODUCT_STEP * dtype.itemsize
        return (self.stages - 1) * (weights + inputs) + (inputs if arch.multiplies_asynchronously else 0)


# For each number of rows, these are columns, warps, stages, and the most programs for a core.
_PRODUCT_TILINGS = {
    8: [(128, 4, 3, 2), (128, 4, 3, 3), (64, 4, 3, 4), (128, 4, 4, 2)],
    16: [(128, 4, 3, 2), (128, 4, 3, 3), (64, 4, 3, 4), (128, 4, 4, 2)],
    32: [(128, 4, 3, 2), (128, 4, 2, 3), (64, 4, 3, 4)],
    64: [(128, 8, 3, 1), (128, 4, 2, 2), (128, 4, 3, 2), (64, 4, 3, 3)],
    128: [(128, 8, 3, 1), (128, 8, 2, 1), (64, 4, 2, 2)],
}
PRODUCT_ROWS = tuple(_PRODUCT_TILINGS)


def product_tilings(form: BlockForm, rows: int, dtype: np.dtype, arch: GpuArch, kind: str = "product") -> Choice:
    """Returns the tilings for so many rows. Many rows share the work of unpacking, and few leave room for weights."""
    if dtype.itemsize > 2:  # No tensor core multiplies these, so their tiles are small.
        rows = min(32, tile_size(rows))
        return Choice(f"{kind} in {dtype}", [ProductTiling(rows, 64, 4, 2, 2)])
    least = 256 // form.run  # With fewer, a thread's part of a run would be too small to load ahead.
    most = 64 if arch.has_tensor_memory else PRODUCT_ROWS[-1]  # That memory has no room for a step of larger tiles.
    rows = min(max(least, _next_power_of_two(rows)), most)
    tilings = []
    for sizes in _PRODUCT_TILINGS[rows]:
        tiling = ProductTiling(rows, *sizes)
        if held := _programs_held(tiling.shared_bytes(form, dtype, arch), arch):
            tilings.append(tiling._replace(per_core=min(held, tiling.per_core)))
    return Choice(f"{kind} of {form.encoding} in groups of {form.group}, {rows} rows", list(dict.fromkeys(tilings)))


def expert_rows(tokens: int, choices: int, experts: int) -> int:
    """Returns how many of an expert's members to take at once: twice as many as it usually has."""
    return min(_MOST_EXPERT_ROWS, 2 * -(-tokens * choices // experts))


class ProductPlan(NamedTuple):
    """How a quantised product is shared out.

    Whole tiles seldom divide evenly among the cores. Then the steps of all tiles are laid end to end, and each program
    takes an equal stretch (stream-K: Osama et al. 2023). A tile that is cut has a term from each of its programs.
    """

    tiling: ProductTiling
    programs: int
    terms: int  # With 1, each program has a whole tile.
    tiles: int
    steps: int  # A tile has this many,
    stretch: int  # and a program at least this many. The first programs take one more each, until none is left.

    @classmethod
    def of(cls, form: BlockForm, shape: tuple[int, int], rows: int, dtype: np.dtype, backend: Backend) -> "ProductPlan":
        """Plans the product of so many rows with a weight of [outputs, inputs]."""
        assert backend.arch
        tiling = product_tilings(form, rows, dtype, backend.arch).of(backend)
        batches = -(-rows // tiling.rows)
        return cls._for_batches(tiling, shape, batches, batches, backend.arch)

    @classmethod
    def for_experts(
        cls, form: BlockForm, shape: tuple[int, int, int], chosen: tuple[int, int], dtype: np.dtype, backend: Backend
    ) -> "ProductPlan":
        """Plans for a weight of [experts, outputs, inputs], and choices of [tokens, experts that each chooses].

        The kernel finds out how many batches the experts' members make, and shares out those.
        """
        assert backend.arch
        experts, places = shape[0], math.prod(chosen)
        tiling = product_tilings(form, expert_rows(*chosen, experts), dtype, backend.arch, "experts").of(backend)
        usual = max(round(experts * (1 - (1 - chosen[1] / experts) ** chosen[0])), places // tiling.rows)
        most = min(places, experts + places // tiling.rows)
        return cls._for_batches(tiling, shape[1:], usual, most, backend.arch)

    @classmethod
    def _for_batches(
        cls, tiling: ProductTiling, shape: tuple[int, int], usual: int, most: int, arch: GpuArch
    ) -> "ProductPlan":
        across, steps = -(-shape[0] // tiling.columns), -(-shape[1] // PRODUCT_STEP)
        tiles = usual * across
        whole = cls(tiling, most * across, 1, tiles, steps, steps)
        most_programs = tiles * steps // -(-steps // (_MOST_TERMS - 1))
        per_core = min(tiling.per_core, most_programs // arch.cores)
        programs = per_core * arch.cores if per_core else most_programs
        if steps == 1 or (tiles >= programs and whole.imbalance(arch.cores) <= _EVEN_ENOUGH):
            return whole
        stretch = min(tiles * steps // programs, steps)
        return cls(tiling, programs, 1 + -(-(steps - 1) // stretch), tiles, steps, stretch)

    def imbalance(self, cores: int) -> float:
        """Returns the busiest core's steps over the mean, if the cores get the programs in turn."""
        programs = self.tiles if self.terms == 1 else self.programs
        each, longer = divmod(self.tiles * self.steps, programs)
        busiest = each * -(-programs // cores) + -(-longer // cores)
        return busiest * cores / (self.tiles * self.steps)


class ExpertTiling(NamedTuple):
    """The tile of experts whose weights are plain numbers."""

    rows: int
    step_bytes: int  # It takes this much of each input row at a time.
    warps: int
    stages: int


def expert_tilings(rows: int, dtype: np.dtype) -> Choice:
    """Returns the tilings for `expert_rows`."""
    rows = tile_size(rows)
    sizes = [(256, 4, 3), (128, 4, 4), (256, 4, 2), (256, 8, 3)]
    return Choice(f"experts in {dtype}, {rows} rows", [ExpertTiling(rows, *one) for one in sizes])


class AttentionTiling(NamedTuple):
    rows: int
    group: int  # This many rows belong to each token.
    dims: int  # This is the head size, padded.
    block: int  # This many keys are taken at a time.
    warps: int
    stages: int

    @property
    def buffers(self) -> int:
        """How many blocks are in flight. It takes one stage to load their pages, and another to load them."""
        return (self.stages - 1) // 2


def attention_tokens(group: int, size: int, tokens: int) -> int:
    """Returns how many tokens share a program. The smallest tile is a little faster, if it holds them all."""
    group = _next_power_of_two(group)
    rows = LEAST_TILE if tokens * group <= LEAST_TILE else _most_attention_rows(size)
    return max(1, rows // group)


def attention_tilings(tokens: int, group: int, size: int, dtype: np.dtype, cache: np.dtype, arch: GpuArch) -> Choice:
    """Returns the tilings for a tile of so many tokens.

    Those come first that let a core load while it computes, by two programs or a second buffer, and give each warp
    eight keys of its own.
    """
    dims, group = tile_size(size), min(_next_power_of_two(group), _most_attention_rows(size))
    rows = max(LEAST_TILE, tokens * group)
    largest = min(64, max(LEAST_TILE, 16384 // (dims * dtype.itemsize)))
    smaller = max(LEAST_TILE, largest // 2)

    def held(tiling: AttentionTiling) -> int:
        buffers = tiling.buffers + 1 if arch.multiplies_asynchronously and rows == 64 else tiling.buffers
        entries = 2 * buffers * tiling.block * dims * cache.itemsize
        widened = 0 if cache == dtype else tiling.block * dims * dtype.itemsize
        queries, weights = rows * dims * dtype.itemsize, 4 * rows * (tiling.block + 1)
        return _programs_held(entries + widened + queries + weights, arch)

    def drawbacks(tiling: AttentionTiling) -> tuple[bool, bool]:
        waits_for_loads = held(tiling) == 1 and tiling.buffers == 1
        repeats_work = tiling.block < 8 * tiling.warps
        return waits_for_loads, repeats_work

    sizes = dict.fromkeys([(largest, 4, 3), (largest, 8, 5), (smaller, 4, 3), (largest, 4, 5), (smaller, 4, 5)])
    tilings = [tiling for one in sizes if held(tiling := AttentionTiling(rows, group, dims, *one))]
    if not tilings:
        raise ValueError(f"heads of size {size} in {dtype} need more than {arch.shared_bytes} bytes of shared memory")
    return Choice(f"attention of size {size} over {cache}, {rows} rows", sorted(tilings, key=drawbacks))


def _most_attention_rows(size: int) -> int:
    return max(LEAST_TILE, min(_MOST_ATTENTION_ROWS, _MOST_ACCUMULATED // tile_size(size)))


def _programs_held(shared_bytes: int, arch: GpuArch) -> int:
    """Returns how many programs a core has shared memory for."""
    return (arch.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)


def _words_in_step(form: BlockForm, factor: str) -> int:
    """Returns how many words a step loads for each output, for one kind of factor. Some are only shifts."""
    group, size = form.span_of(factor), jnp.dtype(getattr(form, factor)).itemsize
    span = group * 4 // size
    shifts = 0 if PRODUCT_STEP % span == 0 or size == 4 else PRODUCT_STEP // math.gcd(group, PRODUCT_STEP)
    return PRODUCT_STEP // math.gcd(span, PRODUCT_STEP) + shifts


def _next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
