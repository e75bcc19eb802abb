"""Drafters in GGUF files, against the checkpoints from which llama.cpp's converter wrote them."""

import dataclasses
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest

from sdjax import spec
from sdjax.config import SpeculativeConfig
from sdjax.models import Checkpoint, load_model
from sdjax.models.loading.gguf.names import GgufName, mtp_file_for
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import choose_backend
from sdjax.ops.sharded import bytes_per_device
from sdjax.spec.proposers.registry import choose_drafter
from tests.gguf_files import STORED, read, write
from tests.gguf_files.drafters import NAMES, file_of, original
from tests.support.helpers import draft, generate, greedy, ids, reference_greedy, small_llm

quick = pytest.mark.quick


def chosen(target, load_format="auto", **keys):
    """Returns the proposer that an engine would choose, and its weights."""
    files = Checkpoint(target)
    options = SpeculativeConfig.parse({"quantization": "none"} | keys if keys else "auto")
    drafter = choose_drafter(options, files.config(), files, load_format, on_cpu=True)
    return drafter.proposer, drafter.load(np.dtype(np.float32), choose_backend())


@quick
@pytest.mark.parametrize("name", NAMES)
def test_a_converted_drafter_has_the_settings_and_the_weights_of_its_original(name):
    target, folder = original(name)
    model = load_model(target, dtype="bfloat16")
    (proposer, weights), (expected, its_weights) = (
        spec.load_drafter(model, **draft(one, 2)) for one in (file_of(name), folder)
    )
    assert proposer == expected
    got, wanted = weights.own, its_weights.own
    unrelated = {"stored_dtype": "", "tied": False, "logit_cap": None, "rename": str, "layers": ()}
    assert dataclasses.replace(got.config, **unrelated) == dataclasses.replace(wanted.config, **unrelated)
    assert got.config.layers == wanted.config.layers and got.vocabulary == wanted.vocabulary
    if name == "eagle3":
        assert got.settings.norm_before_residual and got.settings.norm_before_fc
    np.testing.assert_equal(*({key: np.float32(one) for key, one in own.tensors().items()} for own in (got, wanted)))


def test_a_quantised_drafter_is_sized_by_its_header_and_its_drafts_are_accepted(tmp_path):
    target, kind = original("dflash2")[0], gguf.GGMLQuantizationType.Q8_0
    metadata, tensors = read(file_of("dflash2"))
    matrices = {name: values for name, values in tensors.items() if values.ndim == 2 and values.shape[1] % 32 == 0}
    tensors |= {name: (gguf.quantize(values, kind), kind.name) for name, values in matrices.items()}
    metadata["tokenizer.ggml.tokens"] = list("abcdefgh")
    file = write(tmp_path / "dflash-m-Q8_0.gguf", metadata, tensors)
    shapes, weights = (chosen(target, load_format, model=file)[1] for load_format in (SHAPES_ONLY, "auto"))
    assert "fc.weight" in weights.prequantized_tensors()
    assert shapes.prequantized_tensors() == weights.prequantized_tensors()
    assert bytes_per_device(shapes) == pytest.approx(bytes_per_device(weights), rel=0.1)

    llm = small_llm(target, draft(f"{tmp_path}:Q8_0", 2, num_tree_nodes=6), max_model_len=64)
    assert generate(llm, [ids(9, vocab=8)], greedy(20)) == [reference_greedy(target, ids(9, vocab=8), 20)]
    assert llm.spec_stats().num_accepted_tokens


@quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dflash.attention.value_scale": 0.5}, "attention_value_scale=0.5"),
        ({"dflash.attention.scale": 0.5}, "attention.scale"),
        ({"dflash.hyper_connection.count": 4}, "hyper_connection.count"),
        ({"dflash.hidden_activation": "swigluoai"}, "swigluoai"),
        ({"dflash.target_layers": None}, "target_layers is missing"),
        ({"tokenizer.ggml.mask_token_id": None}, "mask_token_id"),
    ],
    ids=str,
)
def test_a_key_that_would_change_the_maths_is_refused(changes, message, tmp_path):
    metadata, tensors = read(file_of("dflash2"))
    with pytest.raises(ValueError, match=message):
        chosen(original("dflash2")[0], model=write(tmp_path / "d.gguf", metadata | changes, tensors))


@quick
def test_a_drafters_file_is_no_model():
    with pytest.raises(ValueError, match=r"DSparkDraftModel.* is not supported"):
        load_model(file_of("dspark"))


def split_qwen(folder, **changes):
    """Writes a model without its head, and the head alone, as the converter's --no-mtp and --mtp do."""
    metadata, tensors = read(STORED / "qwen3_5.gguf")
    head = {name: values for name, values in tensors.items() if not name.startswith(("blk.0.", "blk.1.", "blk.2."))}
    body = {name: values for name, values in tensors.items() if not name.startswith("blk.3.")}
    write(folder / "mtp-m-Q8_0.gguf", metadata | changes, head)
    no_head = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    return write(folder / "m-UD-Q4_K_M.gguf", metadata | no_head, body)


@quick
def test_a_head_in_a_file_of_its_own_is_found_in_a_folder_and_on_the_hub(tmp_path, monkeypatch):
    file = split_qwen(tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [one.name for one in tmp_path.iterdir()])
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: "cached")
    monkeypatch.setattr(Checkpoint, "_fetch", lambda _, name: tmp_path / name if name.endswith(".gguf") else None)
    expected = {name: values for name, values in np.load(STORED / "qwen3_5.npz").items() if name != "logits"}
    for target, keys in [
        (file, {"method": "auto"}),
        (f"{tmp_path}:Q4_K_M", {"method": "mtp"}),
        ("some/repo:Q4_K_M", {"method": "auto"}),
        (file, {"model": "some/repo:mtp"}),
    ]:
        got = chosen(target, **keys)[1].tensors()
        assert got.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(got[name], values, atol=1e-6, err_msg=name)


@quick
def test_auto_goes_on_without_a_sibling_that_does_not_fit_and_says_so(tmp_path, caplog):
    file = split_qwen(tmp_path, **{"qwen35.embedding_length": 64})
    assert chosen(file)[1] is None
    assert "is not used: its hidden_size is 64" in caplog.text
    with pytest.raises(ValueError, match="hidden_size is 64"):
        chosen(file, method="mtp")

    caplog.clear()
    shutil.move(tmp_path / "mtp-m-Q8_0.gguf", Path(tmp_path, "mtp-other-Q8_0.gguf"))
    assert chosen(file)[1] is None and not caplog.text


@quick
@pytest.mark.parametrize(
    ("files", "is_only_model", "expected"),
    [
        (["mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf"], False, "mtp-m-Q4_K_M.gguf"),
        (["mtp-m-BF16.gguf", "MTP/mtp-M-Q8_0.gguf", "mtp-n-Q4_K_M.gguf"], True, "MTP/mtp-M-Q8_0.gguf"),
        (["mtp-m.gguf"], False, "mtp-m.gguf"),
        (["mtp-n-Q8_0.gguf"], True, "mtp-n-Q8_0.gguf"),
        (["mtp-m-2-Q8_0.gguf", "dflash-m-Q8_0.gguf"], False, None),
    ],
)
def test_the_sibling_is_of_the_same_model_and_the_nearest_type(files, is_only_model, expected):
    assert mtp_file_for("m-Q4_K_M-00001-of-00002.gguf", files, is_only_model) == expected


@quick
@pytest.mark.parametrize(
    ("quant", "expected"),
    [("dflash-Q8_0", "dflash-m-Q8_0.gguf"), ("eagle3", "eagle3-m-F16.gguf"), ("MTP-Q8_0", "m-MTP-Q8_0.gguf")],
)
def test_a_name_picks_a_drafter_by_its_prefix(quant, expected):
    files = ["dflash-m-Q8_0.gguf", "dflash-m-BF16.gguf", "eagle3-m-F16.gguf", "m-Q8_0.gguf", "m-MTP-Q8_0.gguf"]
    assert GgufName.parse(f"some/repo:{quant}").choose(files) == expected
