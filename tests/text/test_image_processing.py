"""Images give the token ids and the pixels that transformers' processors give."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdjax.models import Checkpoint
from sdjax.text.image_processing import ImageProcessor
from tests.support.helpers import copy_of, tiny
from tests.support.vision import PLACEHOLDERS, SMOLVLM_500M, drawn, reference_inputs, tiny_vision

KINDS = ["idefics3", "qwen3_5", "gemma4"]


def folder_of(family):
    return tiny_vision(family, resizes=family.startswith("gemma"))


@functools.cache
def tokenizer_of(folder):
    return Checkpoint(folder).tokenizer()


def load(family, settings=None):
    return ImageProcessor.load(folder_of(family), tokenizer_of(folder_of(family)), settings)


def normalised(tile):
    """Returns a tile's patches as [rows, columns, channels, a patch's pixels]."""
    is_real = tile.arrays["positions"][:, 0] >= 0
    pixels, positions = tile.arrays["pixels"][is_real], tile.arrays["positions"][is_real]
    grid = np.full((*positions.max(0) + 1, *pixels.shape[1:]), np.nan, np.float32)
    grid[*positions.T] = tile.arrays["levels"][np.arange(3)[:, None], pixels]
    return grid


def reference_patches(family, inputs):
    """Returns the same for each tile of transformers' one image. Patches are 4 x 4."""
    pixels = inputs["pixel_values"].numpy()
    if family.startswith("qwen"):
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        first_frame = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16)[..., 0, :]
        return [first_frame.swapaxes(1, 2).reshape(rows, columns, 3, 16)]
    if family.startswith("gemma"):
        columns, rows = inputs["image_position_ids"][0].numpy().max(0) + 1
        return [pixels[0, : rows * columns].reshape(rows, columns, 16, 3).swapaxes(2, 3)]
    return [crop.reshape(3, 4, 4, 4, 4).transpose(1, 3, 0, 2, 4).reshape(4, 4, 3, 16) for crop in pixels[0]]


@pytest.mark.parametrize("family", [*KINDS, "smolvlm"])
def test_pixels_equal_transformers(family):
    processor, transparent = load(family), drawn(30, 20).convert("RGBA")
    transparent.putalpha(drawn(30, 20, seed=1).convert("L"))
    images = [drawn(*size) for size in [(32, 32), (75, 21), (9, 60), (500, 330), (1, 1), (3, 3), (40, 3)]]
    images += [transparent, *(drawn().convert(mode) for mode in ("L", "P", "1", "CMYK", "LA"))]
    for image in images:
        expected = reference_patches(family, reference_inputs(folder_of(family), processor.placeholder, [image]))
        for tile, patches in zip(processor.process(image).tiles, expected, strict=True):
            np.testing.assert_array_equal(normalised(tile), patches, err_msg=str(image))


def assert_same_ids(folder, images, settings):
    tokenizer = tokenizer_of(folder)
    processor = ImageProcessor.load(folder, tokenizer, settings)
    mark = processor.placeholder
    text = f"A {mark}\n\nand {mark}{mark} end"
    processed = [processor.process(image) for image in images]
    token_ids, placed = processor.place(tokenizer.encode(text), processed)
    assert token_ids == reference_inputs(folder, text, images, **settings)["input_ids"][0].tolist()
    positions = np.flatnonzero(np.array(token_ids) == processor.image_token_id)
    assert np.concatenate([one.positions for one in placed]).tolist() == positions.tolist()
    assert [(one.image, len(one.positions)) for one in placed] == [(one, one.num_tokens) for one in processed]

    again, placed_again = processor.place(token_ids, processed)
    assert again == token_ids
    assert [one.positions.tolist() for one in placed_again] == [one.positions.tolist() for one in placed]
    spec = Checkpoint(folder).config().vision.with_processor_kwargs(settings)
    assert (spec.image_token_id, spec.max_image_tokens) == (processor.image_token_id, processor.max_image_tokens)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in KINDS),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 80}}),  # These rows and columns have no tokens of their own.
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 6400}}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
    ids=str,
)
def test_token_ids_equal_transformers(family, settings):
    assert_same_ids(folder_of(family), [drawn(120, 90), drawn(8, 8), drawn(20, 70)], settings)


@pytest.mark.download
@pytest.mark.full
def test_smolvlms_published_token_ids_equal_transformers():
    assert_same_ids(SMOLVLM_500M, [drawn(640, 480), drawn(100, 900), drawn(900, 100)], {})


@pytest.mark.parametrize("family", KINDS)
def test_placeholders_and_images_must_match(family):
    processor = load(family)
    image, encode = processor.process(drawn()), tokenizer_of(folder_of(family)).encode
    for placeholders, images in [(0, 1), (2, 1), (1, 2), (1, 0)]:
        with pytest.raises(ValueError, match=f"has {placeholders} image placeholders but {images} images"):
            processor.place(encode("a" + PLACEHOLDERS[family] * placeholders), [image] * images)
    torn = list(image.token_ids)
    torn.insert(torn.index(processor.image_token_id) + 1, 5)
    with pytest.raises(ValueError, match="image placeholders but 1 images"):
        processor.place(torn, [image])
    assert processor.place([5, 6], []) == ([5, 6], [])


@pytest.mark.parametrize("family", KINDS)
def test_the_digest_follows_the_pixels_and_the_shape(family):
    processor, spotted = load(family), drawn()
    spotted.putpixel((5, 5), (1, 2, 3))
    images = [drawn(), spotted, Image.new("RGB", (16, 32)), Image.new("RGB", (32, 16))]
    processed = [processor.process(image) for image in images]
    # SmolVLM's two black images have the same crops, and only their token ids differ.
    assert len({(one.digest, family == "idefics3" and one.token_ids) for one in processed}) == len(images)
    assert pickle.loads(pickle.dumps(processor.process(drawn()))).digest == processed[0].digest


def test_qwens_pixels_have_a_limit_that_only_the_engine_can_raise(tmp_path):
    folder = copy_of(folder_of("qwen3_5"), tmp_path)
    file = tmp_path / "preprocessor_config.json"
    file.write_text(file.read_text().replace("1920", "16777216"))
    image, processor = drawn(1024, 512), ImageProcessor.load(folder, None)
    assert processor.process(image).grid == (32, 64)
    assert processor.process(image, {"max_pixels": 32 * 64}).grid == (4, 8)
    with pytest.raises(ValueError, match="max_pixels=524288 is over the engine's limit of 131072"):
        processor.process(image, {"max_pixels": 2**19})
    assert ImageProcessor.load(folder, None, {"max_pixels": 2**19}).process(image).grid == (64, 128)
    rooms = {len(processor.process(drawn(side, 200)).tiles[0].arrays["pixels"]) for side in range(8, 700, 24)}
    assert len(rooms) == 6


@pytest.mark.parametrize("size", [(9, 7), (900, 8)])
def test_an_image_that_transformers_rounds_past_qwens_limit_is_shrunk(size):
    image = load("qwen3_5", {"min_pixels": 16 * 64, "max_pixels": 16 * 64}).process(drawn(*size))
    assert image.num_tokens == image.grid[0] * image.grid[1] == 16


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("idefics3", {"max_pixels": 5}, "has 'max_pixels', but this model takes only size, do_image_splitting"),
        ("idefics3", {"size": {"longest_edge": 4096}}, "can be at most 96"),
        ("idefics3", {"size": 5}, "size in mm_processor_kwargs must be a dict"),
        ("idefics3", {"size": {"height": 5}}, "size in mm_processor_kwargs must be a dict"),
        ("idefics3", {"do_image_splitting": "no"}, "must be true or false"),
        ("qwen3_5", {"min_pixels": -1}, "min_pixels in mm_processor_kwargs must be a positive integer"),
        ("qwen3_5", ["max_pixels"], "must be a dict"),
        ("gemma4", {"max_soft_tokens": 100}, "must be one of"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(family, settings, message):
    with pytest.raises(ValueError, match=message):
        load(family, settings)
    with pytest.raises(ValueError, match=message):
        load(family).process(drawn(), settings)


def test_what_cannot_be_processed_is_refused_with_its_cause(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"1000 x 2 pixels cannot be used: .*aspect ratio"):
        load("qwen3_5").process(drawn(1000, 2))
    with pytest.raises(ValueError, match="0 x 4 pixels is empty"):
        load("idefics3").process(Image.new("RGB", (0, 4)))
    with pytest.raises(ValueError, match="max_soft_tokens=140 is over the engine's limit of 70"):
        load("gemma4").process(drawn(), {"max_soft_tokens": 140})
    with pytest.raises(ValueError, match="need a tokenizer"):
        ImageProcessor.load(folder_of("idefics3"), None)
    folder = copy_of(folder_of("qwen3_5"), tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match=r"cannot be loaded: .*preprocessor_config\.json"):
        ImageProcessor.load(folder, None)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ValueError, match=r"pip install 'sdjax\[images\]'"):
        load("qwen3_5")
    assert ImageProcessor.load(tiny(), None) is None


def test_processing_needs_no_torch():
    script = """
import sys, transformers
from PIL import Image
from sdjax.text.image_processing import ImageProcessor
assert sys.modules["torch"] is None
for folder in sys.argv[1:]:
    processor = ImageProcessor.load(folder, transformers.AutoTokenizer.from_pretrained(folder))
    print(processor.process(Image.new("RGB", (50, 30), "red")).digest.hex())
"""
    families, tests = [*KINDS, "smolvlm"], Path(__file__).parents[1]
    path = os.pathsep.join(map(str, (tests / "support" / "no_torch", tests.parent)))
    command = [sys.executable, "-c", script, *map(folder_of, families)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    expected = [load(family).process(Image.new("RGB", (50, 30), "red")).digest.hex() for family in families]
    assert result.stdout.split() == expected, result.stderr
    assert result.returncode == 0, result.stderr
