"""Pre-quantised copies of checkpoints. compressed-tensors writes them, and it also decodes them for comparison."""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, FP8BlockDequantizer, ModelOptConverter
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.helpers import FOLDER, copy_of

# Each has a preset of compressed-tensors, its format, and changes that suit a tiny model.
SCHEMES = {
    "W4A16": ("W4A16", "pack-quantized", {"group_size": 32}),
    "W4A16_ASYM": ("W4A16_ASYM", "pack-quantized", {"group_size": 16}),
    "W8A16": ("W8A16", "pack-quantized", {"group_size": None, "strategy": "channel"}),
    "W8A8": ("W8A8", "int-quantized", {}),
    "FP8": ("FP8", "float-quantized", {}),
    "FP8_DYNAMIC": ("FP8_DYNAMIC", "float-quantized", {}),
    "FP8_BLOCK": ("FP8_BLOCK", "float-quantized", {"block_structure": [16, 32]}),
    "MXFP8": ("MXFP8A16", "mxfp8-quantized", {}),
    "NVFP4": ("NVFP4A16", "nvfp4-pack-quantized", {}),
    "MXFP4": ("MXFP4A16", "mxfp4-pack-quantized", {}),
}
ACT_ORDERS = ("gptq_act_order", "W4A16_act_order")
OTHERS = (
    "awq",
    "gptq",
    "gptq_v2",
    "gptq_8",
    "fp8",
    "modelopt",
    "mixed",
    "modelopt_mxfp4",
    "modelopt_mxfp8",
    "modelopt_int8",
    *ACT_ORDERS,
)
FORMATS = (*SCHEMES, *OTHERS)
_GROUP = 32


@functools.cache
def exported(folder, name):
    """Returns the folder of the export, and one with its decoded weights in float32."""
    tensors = {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}
    packed, decoded = dict(tensors), dict(tensors)
    config, quantize = _exporter(name)
    for key, weight in tensors.items():
        module = key.removesuffix(".weight")
        if weight.ndim == 2 and key.endswith("_proj.weight") and (result := quantize(module, weight)):
            parts, decoded[key] = result
            del packed[key]
            packed |= {f"{module}.{part}": value for part, value in parts.items()}
    return _saved(folder, packed, quantization_config=config), _saved(folder, decoded)


@functools.cache
def with_mxfp4_experts(folder):
    """Returns a copy of a gpt-oss in the published format, and one with the weights that transformers decodes."""
    packed = load_file(f"{folder}/model.safetensors")
    decoded = dict(packed)
    for key in [key for key in packed if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = packed.pop(key).transpose(1, 2)
        parts = _compressed(weight.flatten(0, 1), scheme_of("MXFP4"))
        blocks = packed[f"{key}_blocks"] = parts["weight_packed"].reshape(*weight.shape[:2], -1, 16)
        scales = packed[f"{key}_scales"] = parts["weight_scale"].reshape(blocks.shape[:-1])
        decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return _saved(folder, packed, quantization_config={"quant_method": "mxfp4"}), _saved(folder, decoded)


def _saved(folder, tensors, **config_changes):
    copy = copy_of(folder, tempfile.mkdtemp(dir=FOLDER.name), **config_changes)
    save_file({key: value.contiguous() for key, value in tensors.items()}, f"{copy}/model.safetensors")
    return copy


def _exporter(name):
    """Returns a quantization_config, and a function from a module and its weight to its tensors and their values."""
    if name in SCHEMES:
        return _config(scheme_of(name)), lambda _, weight: _round_trip(weight, scheme_of(name))
    if name in ACT_ORDERS:
        return _act_order(name.removesuffix("_act_order"))
    if name == "modelopt_mxfp8":
        return {"quant_method": "modelopt", "quant_algo": "MXFP8"}, _exporter("MXFP8")[1]
    if name == "modelopt_int8":
        scheme = scheme_of("W8A8", strategy="group", group_size=_GROUP)
        config = {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO", "group_size": _GROUP}
        return config, lambda _, weight: _round_trip(weight, scheme)
    if name == "mixed":
        return _mixed()
    if name == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm", "zero_point": True}, _awq
    if name == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}, _native_fp8
    if name == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, _modelopt
    if name == "modelopt_mxfp4":
        return {"quant_method": "modelopt", "quant_algo": "MXFP4", "ignore": ["lm_head"]}, _modelopt_mxfp4
    bits, version = 8 if name == "gptq_8" else 4, "gptq_v2" if name == "gptq_v2" else "gptq"
    config = {"quant_method": "gptq", "bits": bits, "group_size": _GROUP, "checkpoint_format": version}
    return config, functools.partial(_gptq, bits, version)


def scheme_of(name, targets=("Linear",), **changes):
    preset, form, own = SCHEMES[name]
    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | own | changes)
    scheme.format = form
    return scheme


def _config(*schemes, ignore=("lm_head",)):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    form = schemes[0].format if len(schemes) == 1 else "mixed-precision"
    config = QuantizationConfig(config_groups=groups, format=form, ignore=list(ignore))
    return json.loads(config.model_dump_json())


def _mixed():
    """Queries, keys and values are fused at load, and each has a format of its own."""
    own = {"q_proj": "FP8_DYNAMIC", "up_proj": "NVFP4"}
    schemes = {part: scheme_of(name, [f"re:.*{part}"]) for part, name in own.items()}

    def quantize(module, weight):
        part = module.rpartition(".")[2]
        return None if part == "k_proj" else _round_trip(weight, schemes.get(part, scheme_of("W4A16")))

    return _config(scheme_of("W4A16"), *schemes.values(), ignore=["lm_head", "re:.*k_proj"]), quantize


def _act_order(name):
    """Groups the inputs in a random order, and stores the codes in the inputs' own.

    Projections of one input share their order, as in real files. The keys have another, as they could.
    """
    config, in_turn = _exporter(name)
    if name == "gptq":
        config["desc_act"] = True
    else:
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def quantize(module, weight):
        shared = module.replace("up_proj", "gate_proj").replace("v_proj", "q_proj")
        order = np.random.default_rng(zlib.crc32(shared.encode())).permutation(weight.shape[1])
        parts, values = in_turn(module, weight[:, order])
        place = np.argsort(order)
        words = parts["qweight"].T if name == "gptq" else parts["weight_packed"]
        codes = (words[..., None].long() >> torch.arange(0, 32, 4) & 15).reshape(len(words), -1)
        words, groups = _words(codes[:, place], 4), torch.tensor(place // _GROUP, dtype=torch.int32)
        own = (
            {"qweight": words.T, "g_idx": groups}
            if name == "gptq"
            else {"weight_packed": words, "weight_g_idx": groups}
        )
        return parts | own, values[:, place]

    return config, quantize


def _round_trip(weight, scheme):
    parts = _compressed(weight, scheme)
    return parts, _decompressed(parts, scheme)


def _compressed(weight, scheme):
    args = scheme.weights
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    tiles = weight.reshape(-1, rows, weight.shape[1] // columns, columns)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.min(), high.max()
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    state["weight_scale"], zero_point = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    if not args.symmetric:
        state["weight_zero_point"] = zero_point
    if scheme.input_activations and not scheme.input_activations.dynamic:
        state["input_scale"] = torch.ones(1)
    return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)


def _decompressed(parts, scheme):
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"].float()


def _converted(converter, parts):
    tensors = converter.process({f"layer.{part}": value.contiguous() for part, value in parts.items()})
    return {key.removeprefix("layer."): value for key, value in tensors.items()}


def _integers(weight, bits):
    """Returns unsigned codes, zero points and scales, each as [inputs or groups, outputs]."""
    groups = weight.T.reshape(-1, _GROUP, len(weight))
    scales = ((groups.amax(1) - groups.amin(1)) / (2**bits - 1)).half().float()
    zeros = (-groups.amin(1) / scales).round().clamp(0, 2**bits - 1)
    codes = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 2**bits - 1)
    return codes.reshape(weight.T.shape).long(), zeros.long(), scales


def _words(fields, bits, order=None):
    """Packs along the last axis, from the lowest bits of a word on."""
    runs = fields.numpy().reshape(len(fields), -1, 32 // bits)[..., order or slice(None)]
    return torch.tensor((runs << np.arange(0, 32, bits)).sum(2).astype(np.uint32).view(np.int32))


def _awq(module, weight):
    codes, zeros, scales = _integers(weight, 4)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order), "scales": scales}
    converted = _converted(AutoAWQConverter(group_size=_GROUP), parts)
    return parts | {"scales": scales.half()}, _decompressed(converted, scheme_of("W4A16_ASYM", group_size=_GROUP))


def _gptq(bits, version, module, weight):
    """No light library reads GPTQ, so the values come from the codes before they are packed."""
    codes, zeros, scales = _integers(weight, bits)
    stored_zeros = (zeros - int(version == "gptq")) % 2**bits
    group = torch.arange(weight.shape[1], dtype=torch.int32) // _GROUP
    parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(stored_zeros, bits), "scales": scales.half()}
    return parts | {"g_idx": group}, ((codes - zeros[group]) * scales[group]).T


def _native_fp8(module, weight):
    compressed = _compressed(weight, scheme_of("FP8_BLOCK"))
    parts = {"weight": compressed["weight"], "weight_scale_inv": compressed["weight_scale"]}
    return parts, _converted(FP8BlockDequantizer(weight_block_size=(16, 32), dtype=torch.float32), parts)["weight"]


def _modelopt_mxfp4(module, weight):
    """ModelOpt packs MXFP4 as compressed-tensors does, under the weight's own name."""
    parts, values = _round_trip(weight, scheme_of("MXFP4"))
    return {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"]}, values


def _modelopt(module, weight):
    compressed = _compressed(weight, scheme_of("NVFP4"))
    parts = {"weight": compressed["weight_packed"], "weight_scale": compressed["weight_scale"]}
    parts |= {"weight_scale_2": 1 / compressed["weight_global_scale"][0], "input_scale": torch.tensor(1.0)}
    return parts, _decompressed(_converted(ModelOptConverter(quant_algo="NVFP4"), parts), scheme_of("NVFP4"))
