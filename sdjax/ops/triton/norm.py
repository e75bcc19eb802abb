"""The residual addition and the RMS norm that follows it, as one kernel."""

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from sdjax.ops.dispatch import WHOLE, Backend
from sdjax.ops.triton.launch import launch


def add_and_norm(x: Array, update: Array, weight: Array, offset: float, eps: float, backend: Backend) -> list[Array]:
    rows, size = x.shape
    block = triton.next_power_of_2(size)
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2
    warps = min(16, max(1, block // 256))
    sizes = {"TERMS": len(update), "ROWS": rows, "SIZE": size, "BLOCK": block}

    def on_one_device(*inputs: Array) -> list[Array]:
        return launch(add_norm, backend, (rows, 1, 1), inputs, outputs, warps, OFFSET=offset, EPS=eps, **sizes)

    return backend.on_each_device(on_one_device, WHOLE, WHOLE)(x, update, weight)


@triton.jit
def add_norm(
    x_ptr,
    update_ptr,
    weight_ptr,
    sum_ptr,
    normed_ptr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OFFSET: tl.constexpr,
    EPS: tl.constexpr,
):
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    place = tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(x_ptr + place, inside, 0.0)
    update = tl.load(update_ptr + place, inside, 0.0)
    for term in tl.static_range(1, TERMS):
        update += tl.load(update_ptr + term * ROWS * SIZE + place, inside, 0.0)
    total = (x.to(tl.float32) + update).to(x.dtype)
    tl.store(sum_ptr + place, total, inside)

    wide = total.to(tl.float32)
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32) + OFFSET
    tl.store(normed_ptr + place, wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + EPS) * weight, inside)
