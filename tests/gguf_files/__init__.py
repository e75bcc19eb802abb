"""GGUF files for tests: those that record.py has stored, and copies that the gguf package rewrites."""

import functools
import tempfile
from pathlib import Path

import gguf
import numpy as np

from tests.support.helpers import FOLDER

STORED = Path(__file__).parent / "stored"
TOKENS = [*range(1, 32), 7, 3, 7]  # Beside each stored file are transformers' logits for these.


def read(file):
    """Returns the metadata, and each tensor in float32 as the gguf package decodes it."""
    reader = gguf.GGUFReader(file)
    metadata = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return metadata, {one.name: np.array(gguf.dequantize(one.data, one.tensor_type)) for one in reader.tensors}


def write(file, metadata, tensors, **options):
    """A tensor is float32, or a pair of its bytes and its type's name."""
    writer = gguf.GGUFWriter(file, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(file)


@functools.cache
def quantized(family, kinds=("Q8_0", "Q4_0", "Q5_1"), vocab_size=None):
    """Returns a file whose matrices take these types in turn, and one with their decoded values."""
    metadata, tensors = read(STORED / f"{family}.gguf")
    if vocab_size:
        rng = np.random.default_rng(0)
        metadata |= {f"{family}.vocab_size": vocab_size, f"{family}.context_length": 256}
        for name in sorted(tensors.keys() & {"token_embd.weight", "output.weight"}):
            tensors[name] = np.float32(rng.normal(0, tensors[name].std(), (vocab_size, tensors[name].shape[1])))
    packed, decoded = dict(tensors), dict(tensors)
    matrices = [name for name, values in tensors.items() if values.ndim > 1 and values.shape[-1] % 32 == 0]
    for index, name in enumerate(matrices):
        kind = gguf.GGMLQuantizationType[kinds[0 if "_exps" in name else index % len(kinds)]]
        packed[name] = gguf.quantize(tensors[name], kind), kind.name
        decoded[name] = gguf.dequantize(packed[name][0], kind)
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    return write(folder / "packed.gguf", metadata, packed), write(folder / "decoded.gguf", metadata, decoded)
