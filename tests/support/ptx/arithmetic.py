"""The instructions that work on one thread's registers."""

import ml_dtypes
import numpy as np

from tests.support.ptx.values import FLOATS, decode, encode, width


def _divide(a, b):
    """Divides floats, or else integers towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


OPERATIONS = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "div": _divide,
    "ex2": np.exp2,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "lg2": np.log2,
    "mad": lambda a, b, c: a * b + c,
    "max": lambda *values: np.fmax.reduce(values),
    "min": lambda *values: np.fmin.reduce(values),
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "popc": np.bitwise_count,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor}


def _calculate(threads, instruction):
    kind, modifiers = instruction.type, instruction.modifiers
    result, *sources = instruction.operands
    result_kind = f"{kind[0]}{2 * width(kind)}" if "wide" in modifiers else kind
    values = [threads.get(source, own) for source, own in zip(sources, (kind, kind, result_kind), strict=False)]
    if "hi" in modifiers:
        product = values[0].astype(object) * values[1].astype(object)
        value = (product >> width(kind)) % 2**64
    else:
        value = OPERATIONS[instruction.name](*values)
    if "NaN" in modifiers:
        value = np.where(np.isnan(values).any(0), np.nan, value)
    if "sat" in modifiers:
        value = np.clip(value, 0, 1)
    threads.set(result, value, result_kind)


def _move(threads, instruction):
    """Copies a register, cuts one into a vector of narrower ones, or joins such a vector."""
    result, source = instruction.operands
    bits = width(instruction.type)
    if isinstance(result, list):
        step, whole = bits // len(result), threads.bits(source)
        for index, part in enumerate(result):
            threads.set_bits(part, whole >> index * step & 2**step - 1)
    elif isinstance(source, list):
        step = bits // len(source)
        parts = [(threads.bits(part) & 2**step - 1) << index * step for index, part in enumerate(source)]
        threads.set_bits(result, sum(parts))
    else:
        threads.set_bits(result, threads.bits(source) & 2**bits - 1)


def _convert(threads, instruction):
    *modes, result_kind, kind = instruction.modifiers
    result, *sources = instruction.operands
    values = [threads.get(source, kind) for source in sources]
    value = values[0] if len(values) == 1 else np.stack(values[::-1], -1)  # The first source is a pair's high half.
    for mode in _ROUNDINGS.keys() & modes:
        value = _ROUNDINGS[mode](value)
    element = result_kind.removesuffix("x2")
    if "sat" in modes:
        value = np.clip(value, 0, 1)
    if "satfinite" in modes:
        largest = float(ml_dtypes.finfo(FLOATS[element]).max)
        value = np.clip(value, -largest, largest)
    if element in FLOATS:
        threads.set(result, value, result_kind)
    else:  # A register that is wider than the type gets its sign too.
        narrow = encode(value.astype(np.int64), result_kind)
        threads.set_bits(result, decode(narrow, result_kind).astype(np.uint64))


def _compare(threads, instruction):
    test = instruction.modifiers[0]
    result, *sources = instruction.operands
    a, b = (threads.get(source, instruction.type) for source in sources[:2])
    has_nan = (a != a) | (b != b)
    if test in ("nan", "num"):
        holds = has_nan == (test == "nan")
    else:  # A test such as "ltu" also holds for NaN.
        holds = _COMPARISONS[test[:2]](a, b) | (has_nan & test.endswith("u"))
    if len(sources) == 3:
        holds = OPERATIONS[instruction.modifiers[1]](holds, threads.holds(sources[2]))
    threads.set(result, holds, "pred")


def _select(threads, instruction):
    result, if_true, if_false, condition = instruction.operands
    threads.set_bits(result, np.where(threads.get(condition, "pred"), threads.bits(if_true), threads.bits(if_false)))


def _shift(threads, instruction):
    result, source, distance = instruction.operands
    value = threads.get(source, instruction.type)
    by = np.minimum(threads.get(distance, "u32"), 63).astype(value.dtype)
    threads.set(result, value << by if instruction.name == "shl" else value >> by, instruction.type)


def _extract_field(threads, instruction):
    result, source, start, length = instruction.operands
    start, length = threads.get(start, "s32"), threads.get(length, "s32")
    field = threads.get(source, instruction.type).astype(np.int64) >> start & (1 << length) - 1
    if instruction.type.startswith("s"):
        field -= field >> length - 1 << length
    threads.set(result, field, instruction.type)


def _permute_bytes(threads, instruction):
    """Each nibble of the selector picks one of eight bytes. With its top bit set, it takes that byte's sign."""
    result, low, high, selector = instruction.operands
    both = threads.get(low, "u32") | threads.get(high, "u32") << 32
    word = 0
    for place in range(4):
        nibble = threads.bits(selector) >> 4 * place
        byte = both >> 8 * (nibble & 7) & 0xFF
        word = word | np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    threads.set_bits(result, word)


def _logic_by_table(threads, instruction):
    """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
    result, *sources, table = instruction.operands
    a, b, c = map(threads.bits, sources)
    word = np.zeros_like(a)
    for case in range(8):
        if int(table, 0) >> case & 1:
            word |= (a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c)
    threads.set(result, word, "b32")


INSTRUCTIONS = dict.fromkeys(OPERATIONS, _calculate) | {
    "bfe": _extract_field,
    "cvt": _convert,
    "cvta": _move,
    "lop3": _logic_by_table,
    "mov": _move,
    "prmt": _permute_bytes,
    "selp": _select,
    "setp": _compare,
    "shl": _shift,
    "shr": _shift,
}
