"""Tiny random checkpoints that see images, images to show them, and transformers' answers.

folder = tiny_vision("qwen3_5")
image = drawn(40, 24)
text = PLACEHOLDERS["qwen3_5"] + "What is this?"
reference_greedy_with_images(folder, text, [image], 8)
"""

import functools
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.helpers import FAMILIES, reference_model, saved_with_random_weights
from tests.support.tokenizer_kinds import byte_tokenizer

SMOLVLM_256M = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_500M = "HuggingFaceTB/SmolVLM-500M-Instruct"
VOCAB_SIZE = 272  # The tokenizers have a token for each byte, and then their marks.

_SMOL_MARKS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SMOL_MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_QWEN_MARKS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA_MARKS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA_MARKS |= {
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
_TOWER = {"hidden_size": 24, "intermediate_size": 40, "patch_size": 4}
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)

PLACEHOLDERS = (
    dict.fromkeys(("idefics3", "smolvlm"), "<image>")
    | dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "<|vision_start|><|image_pad|><|vision_end|>")
    | dict.fromkeys(("gemma4", "gemma4_moe", "gemma4_e", "gemma4_unified"), "<|image|>")
)


def tiny_vision(family="idefics3", seed=0, noise=0.0, bidirectional=False, resizes=False, **text_overrides):
    """A checkpoint's folder, for a family in `PLACEHOLDERS`. With `noise` it is a disturbed copy, as for `tiny`.

    SmolVLM has 4 tokens for each crop: 12 for a long image and 20 for a square one. For the others a token is 8 x 8
    pixels. Qwen shrinks an image to 30 tokens. Gemma's processor makes about 70 of any image, so it is told to keep
    the size unless it `resizes`, and sides have to be multiples of 8. Only Gemma can be `bidirectional`.
    """
    return _tiny_vision(family, seed, noise, bidirectional, resizes, json.dumps(text_overrides, sort_keys=True))


@functools.cache
def _tiny_vision(family, seed, noise, bidirectional, resizes, text_overrides):
    text = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    text |= FAMILIES.get(family, {}) | json.loads(text_overrides)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", PLACEHOLDERS[family])
    if family.startswith("gemma"):
        fields, resizer = _gemma(family, text, tokenizer, bidirectional, resizes)
    else:
        fields, resizer = (_qwen if family.startswith("qwen") else _smolvlm)(family, text, tokenizer)
    config = transformers.AutoConfig.for_model(**fields, text_config=text, tie_word_embeddings=False)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    _fill_buffers(model, seed)
    folder = saved_with_random_weights(model, seed, noise)
    tokenizer.save_pretrained(folder)
    resizer.save_pretrained(folder)
    return folder


def _smolvlm(family, text, tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": _SMOL_MARKS})
    text["model_type"] = "llama"
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    fields = {"model_type": family, "vision_config": tower, "scale_factor": 2, "pad_token_id": 0}
    fields["image_token_id"] = tokenizer.convert_tokens_to_ids("<image>")
    resizer = _resizer_class(family)(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return fields, resizer


def _qwen(family, text, tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": _QWEN_MARKS})
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    text.setdefault("rope_parameters", rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True})
    text["mtp_num_hidden_layers"] = 0  # transformers writes no such head.
    tower = _TOWER | {"depth": 2, "num_heads": 2, "num_position_embeddings": 25, "out_hidden_size": text["hidden_size"]}
    names = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
    fields = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_MARKS), strict=True))
    resizer = _resizer_class(family)(size={"shortest_edge": 4 * 64, "longest_edge": 30 * 64}, patch_size=4)
    return fields | {"model_type": family, "vision_config": tower}, resizer


def _gemma(family, text, tokenizer, bidirectional, resizes):
    tokenizer.add_special_tokens({"additional_special_tokens": list(_GEMMA_MARKS.values())})
    tokenizer.pad_token = "<s>"
    text["use_bidirectional_attention"] = "vision" if bidirectional else None
    fields = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in _GEMMA_MARKS.items()}
    if family == "gemma4_unified":
        tower = {"patch_size": 4, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80}
    else:
        tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12}
        is_e_model = family == "gemma4_e"
        tower |= {"position_embedding_size": 160, "use_clipped_linears": is_e_model, "standardize": not is_e_model}
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    fields |= {"model_type": text["model_type"].removesuffix("_text"), "vision_soft_tokens_per_image": 70}
    resizer = _resizer_class(family)(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70, do_resize=resizes)
    return fields | {"vision_config": tower | {"pooling_kernel_size": 2}, "audio_config": None}, resizer


def _fill_buffers(model, seed):
    """Gemma's tower has bounds and a standardisation that are no parameters."""
    random = np.random.default_rng(seed)
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            sign = -1 if name.endswith("_min") else 1
            buffer.data = torch.tensor(sign * random.uniform(0.7, 1.5, buffer.shape), dtype=torch.float32)


def _resizer_class(model_type):
    names = {"idef": "Idefics3", "smol": "SmolVLM", "qwen": "Qwen2VL", "gemm": "Gemma4"}
    return getattr(transformers, names[model_type[:4]] + "ImageProcessorPil")


def drawn(width=32, height=24, seed=0):
    """An image of a few coloured shapes on a gradient."""
    random = np.random.default_rng([width, height, seed])
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    image = Image.fromarray((np.stack([x, y, 1 - x * y], axis=2) * random.uniform(100, 255, 3)).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 2:
        corners = np.sort(random.uniform(0, 1, (2, 2)), axis=0) * (width, height)
        shape(corners.ravel().tolist(), fill=tuple(random.integers(0, 256, 3).tolist()))
    return image


@functools.cache
def reference_processor(folder):
    """transformers' whole processor, less its parts for video and sound, which need torchvision."""
    config = transformers.AutoConfig.from_pretrained(folder)
    resizer = _resizer_class(config.model_type).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if config.model_type.startswith("qwen"):
        return _unchecked(transformers.Qwen3VLProcessor)(resizer, tokenizer, None)
    if config.model_type.startswith("gemma"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_GEMMA_MARKS)
        return _unchecked(transformers.Gemma4Processor)(None, resizer, tokenizer, None)
    tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
    return _unchecked(transformers.Idefics3Processor)(resizer, tokenizer, image_seq_len=tokens)


def _unchecked(processor_class):
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})


def reference_inputs(folder, text, images, add_special_tokens=True, **settings):
    """The arguments of transformers' model, `reference_model(folder)`, for a text with a placeholder for each image."""
    options = {"images_kwargs": settings, "text_kwargs": {"add_special_tokens": add_special_tokens}}
    processor = reference_processor(folder)
    inputs = dict(processor(text=[text], images=[list(images)] if images else None, return_tensors="pt", **options))
    inputs.pop("num_soft_tokens_per_image", None)
    if images and Path(folder).is_dir() and reference_model(folder).config.model_type == "gemma4_unified":
        inputs |= _joined_patches(inputs["pixel_values"], inputs["image_position_ids"], processor.image_processor)
    return inputs


def _joined_patches(pixels, positions, resizer):
    """The unified models' processor needs torchvision. This puts each image together, and cuts it a token at a time."""
    size, merge = resizer.patch_size, resizer.pooling_kernel_size
    tokens, side = pixels.shape[1] // merge**2, size * merge
    joined, places = torch.zeros(len(pixels), tokens, 3 * side**2), torch.full((len(pixels), tokens, 2), -1)
    for index in range(len(pixels)):
        columns, rows = (positions[index].max(0).values + 1).tolist()
        image = pixels[index, : rows * columns].reshape(rows, columns, size, size, 3).transpose(1, 2)
        image = image.reshape(rows * size, columns * size, 3)
        for token, (y, x) in enumerate(np.ndindex(rows // merge, columns // merge)):
            joined[index, token] = image[y * side : (y + 1) * side, x * side : (x + 1) * side].flatten()
            places[index, token] = torch.tensor([x, y])
    return {"pixel_values": joined, "image_position_ids": places}


def reference_embeddings(folder, image, **settings):
    """What transformers puts in the place of an image's tokens."""
    model = reference_model(folder)
    inputs = reference_inputs(folder, reference_processor(folder).image_token, [image], **settings)
    of_image = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    with torch.no_grad():
        return torch.cat(list(model.model.get_image_features(**of_image, return_dict=True).pooler_output)).numpy()


def reference_logits_with_images(folder, text, images, **options):
    with torch.no_grad():
        return reference_model(folder)(**reference_inputs(folder, text, images, **options)).logits[0].numpy()


def reference_greedy_with_images(folder, text, images, count, **options):
    """`count` tokens, whatever the model's end tokens are."""
    inputs = reference_inputs(folder, text, images, **options)
    settings = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, eos_token_id=[], pad_token_id=0)
    tokens = reference_model(folder).generate(**inputs, generation_config=settings)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()
