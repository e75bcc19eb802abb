"""Products on tensor cores: `mma` of one warp, and an H100's `wgmma` of four.

A *fragment* is a matrix of 8 rows that a warp holds in one register, with four threads to a row.
"""

import numpy as np

from tests.support.ptx.values import decode, width

_WARP_GROUP = 4
_DEPTH_BYTES = 32  # A product sums over this much of each row.
_SWIZZLE_BYTES = np.array([0, 128, 64, 32])


def _numbers(bits, kind):
    """Returns float32. A tensor core ignores the low 13 bits of a tf32."""
    return decode(bits & 0xFFFFE000, "f32") if kind == "tf32" else decode(bits, kind)


def _fragment(threads, register, kind):
    """Returns [warps, 8, columns]."""
    values = _numbers(threads.bits(register), kind if kind == "tf32" else f"{kind}x2")
    return values.reshape(len(threads) // 32, 8, -1)


def _left_operand(threads, registers, kind):
    """Returns [warps, 16, depth]. Its fragments go down first, and then across."""
    fragments = [_fragment(threads, register, kind) for register in registers]
    return np.block([fragments[::2], fragments[1::2]])


def _accumulate(threads, results, previous, product):
    """Adds a product of [warps, 16, columns]. Each four registers hold eight columns."""
    tiles = product.reshape(len(product), 2, 8, -1, 4, 2)
    for index, (result, before) in enumerate(zip(results, previous, strict=True)):
        own = tiles[:, index // 2 % 2, :, index // 4, :, index % 2]
        threads.set(result, before + own.ravel(), "f32")


def _multiply_in_warp(threads, instruction):
    results, left, right, previous = instruction.operands
    kind = instruction.modifiers[-2]
    columns = np.concatenate([_fragment(threads, register, kind) for register in right], -1)
    product = _left_operand(threads, left, kind) @ columns.swapaxes(1, 2)
    _accumulate(threads, results, [threads.get(register, "f32") for register in previous], product)


def _described_addresses(descriptors, rows, size, is_transposed):
    """Returns [warps, rows, depth], for the matrix in shared memory that each warp's descriptor gives."""
    descriptors = descriptors[:, None, None]
    start, leading, stride = (16 * (descriptors >> shift & 0x3FFF).astype(np.int64) for shift in (0, 16, 32))
    line = _SWIZZLE_BYTES[descriptors >> 62]
    row, depth = np.ogrid[:rows, : _DEPTH_BYTES // size]
    if not line.all():
        within = depth % 8 * 16 + row % 8 * size if is_transposed else row % 8 * 16 + depth * size % 16
        return start + row // 8 * stride + depth * size // 16 * leading + within
    if is_transposed:
        addresses = start + row * size // line * leading + row * size % line + depth % 8 * line + depth // 8 * stride
    else:
        addresses = start + row // 8 * stride + row % 8 * line + depth * size
    return addresses ^ (addresses >> 7 & line // 16 - 1) << 4


def _read_described(threads, addresses, kind):
    """Returns the values at [warps, rows, depth]. Warps that do not take this instruction read nothing."""
    size, active = width(kind) // 8, threads.active[::32]
    each = addresses[0].size
    programs, warps = (values[::32][active].repeat(each) for values in (threads.program, threads.warp))
    bits = np.zeros(addresses.shape, np.uint64)
    data = threads.shared.load(addresses[active].ravel(), size, programs, warps)
    bits[active] = data.view(f"u{size}").reshape(-1, *addresses.shape[1:])
    return _numbers(bits, kind)


def _multiply_in_warp_group(threads, instruction):
    if instruction.modifiers[0] != "mma_async":  # Here a product is over at once, so there is nothing to wait for.
        return
    results, left, right, accumulates, _, _, *transposes = instruction.operands
    kind = instruction.type
    size = width(kind) // 8
    left_is_transposed, right_is_transposed = [False, False, *(one == "1" for one in transposes)][-2:]

    def described(register, rows, is_transposed):
        return _described_addresses(threads.bits(register)[::32], rows, size, is_transposed)

    if isinstance(left, list):
        rows = _left_operand(threads, left, kind)
    else:
        whole = described(left, 16 * _WARP_GROUP, left_is_transposed)
        warp = np.arange(len(whole))
        rows = _read_described(threads, whole.reshape(len(whole), _WARP_GROUP, 16, -1)[warp, warp % _WARP_GROUP], kind)
    columns = _read_described(threads, described(right, 2 * len(results), right_is_transposed), kind)
    previous = [np.where(threads.get(accumulates, "pred"), threads.get(result, "f32"), 0) for result in results]
    _accumulate(threads, results, previous, rows @ columns.swapaxes(1, 2))


INSTRUCTIONS = {"mma": _multiply_in_warp, "wgmma": _multiply_in_warp_group}
