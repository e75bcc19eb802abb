"""GGUF files, against the gguf package's decoder and against files that llama.cpp's converter wrote."""

import io
import json
import shutil
import struct

import gguf
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

from sdjax.models import Checkpoint, load_model
from sdjax.models.families import known_families
from sdjax.models.loading.gguf.header import read_header
from sdjax.models.loading.gguf.lattices import LATTICES
from sdjax.models.loading.gguf.names import GgufName
from sdjax.models.loading.gguf.quants import _QUANTIZED, read_tensor
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend
from sdjax.ops.quant.block_matrix import make_concatenated
from tests.gguf_files import STORED, TOKENS, quantized, read, write
from tests.support.helpers import (
    SMOL,
    backend_or_skip,
    core_of,
    generate,
    greedy,
    quick_among,
    small_llm,
    within_memory,
)
from tests.support.tokenizer_kinds import byte_tokenizer

quick = pytest.mark.quick
FAMILIES = sorted(file.stem for file in STORED.glob("*.gguf"))
LLAMA = STORED / "llama.gguf"


def logits_of(file):
    model = load_model(file, dtype="float32")
    return np.asarray(jax.jit(type(model).__call__)(model, np.array([TOKENS]))[0])


@quick
@pytest.mark.parametrize("kind", _QUANTIZED)
def test_each_type_decodes_as_the_gguf_package_does(tmp_path, kind):
    """The bytes are random. Rows whose factors are not finite, or nearly so, are left out."""
    number = gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[number]
    rows = np.random.default_rng(0).integers(0, 256, (200, 512 // size * block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, number)
    if kind == "MXFP4":  # Its smallest exponent is below the range of a normal float.
        expected[(rows[:, ::block_bytes] == 0).any(1)] = np.nan
    if kind == "NVFP4":  # The package reads a NaN with a sign as 480, which no quantiser writes.
        expected[(rows.reshape(200, -1, block_bytes)[..., :4] == 0xFF).any((1, 2))] = np.nan
    sound = np.isfinite(expected).all(1)
    assert sound.sum() > 20
    write(tmp_path / "one.gguf", {"general.architecture": "llama"}, {"weight": (rows[sound], kind)})
    got = read_tensor(read_header([tmp_path / "one.gguf"]).tensor("weight")).decoded()
    np.testing.assert_allclose(got, expected[sound], rtol=1e-6)


@pytest.mark.parametrize("kind", [*LATTICES, "TQ1_0"])
@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.matrix_except("auto-IQ3_S")
def test_the_kernels_multiply_by_a_lattices_weights(tmp_path, kernels, kind):
    number = gguf.GGMLQuantizationType[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (32, 2, gguf.GGML_QUANT_SIZES[number][1]), np.uint8)
    if kind == "IQ1_M":
        blocks[..., -1] = blocks[..., -1] & 15 | 0x10  # These bits are the highest of its factor.
    else:
        blocks[..., slice(-2, None) if kind == "TQ1_0" else slice(2)] = np.array([0.001], np.float16).view(np.uint8)
    rows = blocks.reshape(32, -1)
    write(tmp_path / "one.gguf", {"general.architecture": "llama"}, {"weight": (rows, kind)})
    weight = read_tensor(read_header([tmp_path / "one.gguf"]).tensor("weight"))
    x = np.random.default_rng(1).normal(size=(3, 512)).astype(jnp.bfloat16).astype(np.float32)
    got = jax.jit(lambda matrix: matrix.apply(x))(
        make_concatenated([weight], jnp.dtype("bfloat16"), backend_or_skip(kernels))
    )
    expected = x @ gguf.dequantize(rows, number).T
    np.testing.assert_allclose(got, expected, atol=0.02 * np.abs(expected).max())


@quick
def test_every_family_that_gguf_has_is_stored():
    stored = {Checkpoint(STORED / f"{family}.gguf").gguf.architecture for family in FAMILIES}
    assert stored == {family.gguf.architecture for family in known_families() if family.gguf}


@pytest.mark.parametrize("family", quick_among(FAMILIES, "llama"))
def test_a_converted_model_has_the_logits_of_its_original(family):
    expected = np.load(STORED / f"{family}.npz")["logits"]
    np.testing.assert_allclose(logits_of(STORED / f"{family}.gguf"), expected, atol=3e-4)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma4_e", "gemma4_moe", "qwen3_5_moe"])
def test_mixed_types_give_the_logits_of_their_decoded_values_and_the_header_gives_their_shapes(family):
    packed, decoded = quantized(family)
    np.testing.assert_allclose(logits_of(packed), logits_of(decoded), atol=3e-4)
    checkpoint = Checkpoint(packed)
    given = checkpoint, checkpoint.config(), jnp.dtype("bfloat16"), Backend("gpu", "reference")
    model, abstract = (load_decoder(*given, form) for form in ("auto", SHAPES_ONLY))
    shapes = [[(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(one)] for one in (model, abstract)]
    assert shapes[0] == shapes[1]
    assert model.prequantized_tensors()


def test_auto_finds_the_mtp_head_in_the_file():
    llm = small_llm(str(STORED / "qwen3_5.gguf"), {"method": "auto", "quantization": "none"})
    weights = core_of(llm).runner.drafter
    got = weights.part(weights.abstract)().tensors()
    expected = {name: values for name, values in np.load(STORED / "qwen3_5.npz").items() if name != "logits"}
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, atol=1e-6, err_msg=name)


def edited(tmp_path, metadata=None, **tensors):
    usual_metadata, usual = read(LLAMA)
    changed = usual | {name.replace("__", "."): values for name, values in tensors.items()}
    kept = {name: values for name, values in changed.items() if values is not None}
    return write(tmp_path / "model.gguf", usual_metadata | (metadata or {}), kept)


@quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk__1__attn_k__weight": None}, r"lacks the tensor blk\.1\.attn_k\.weight"),
        ({"blk__1__attn_k__weight": np.ones((8, 32), np.float32)}, r"blk\.1\.attn_k\.weight .* has shape"),
        ({"blk__2__attn_k__weight": np.ones((8, 32), np.float32)}, r"no use for.*blk\.2\.attn_k\.weight"),
        ({"blk__0__ffn_up__weight": (np.full((32, 34), 255, np.uint8), "Q8_0")}, r"ffn_up\.weight .* not finite"),
        ({"blk__0__ffn_up__weight": (np.ones((32, 292), np.uint8), "Q8_K")}, r"ffn_up\.weight is stored as Q8_K"),
        ({"token_embd__weight": None}, r"token_embd\.weight is missing"),
        ({"rope_freqs__weight": np.full(4, 3, np.float32)}, r"rope_freqs\.weight"),
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba' is not supported"),
        ({"metadata": {"llama.block_count": None}}, r"llama\.block_count is missing"),
        ({"metadata": {"llama.block_count": "two"}}, "invalid value"),
        ({"metadata": {"llama.expert_count": 8}}, "Mixtral"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 2.0}}, "attn_factor"),
        ({"metadata": {"llama.rope.dimension_count": 2}}, "dimension_count"),
    ],
)
def test_an_inconsistent_file_names_the_tensor_or_the_key(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_model(edited(tmp_path, **changes), kernels="reference")


@quick
@pytest.mark.parametrize(
    ("keep", "message"), [(0, "not a GGUF file"), (300, "within its header"), (-100, r"before the tensor \S+\.weight")]
)
def test_a_cut_file_is_refused_before_any_weights_are_read(tmp_path, keep, message):
    (tmp_path / "cut.gguf").write_bytes(LLAMA.read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        Checkpoint(tmp_path / "cut.gguf").config()


@quick
def test_a_damaged_header_is_read_or_refused_and_never_a_crash(tmp_path):
    whole, rng, refused = LLAMA.read_bytes(), np.random.default_rng(0), 0
    end = min(tensor.start for tensor in read_header([LLAMA]).tensors.values())
    for index in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(end)] = rng.integers(256)
        (tmp_path / f"{index}.gguf").write_bytes(damaged)
        try:
            Checkpoint(tmp_path / f"{index}.gguf").config()
        except ValueError as error:
            refused += f"{index}.gguf" in str(error)
    assert refused > 30


def stream_from(folder, monkeypatch):
    """Has the hub's file system open the files of some/repo in this folder."""

    def open_file(hub, path, revision):
        data = (folder / path.removeprefix("some/repo/")).read_bytes()
        return type("File", (io.BytesIO,), {"size": len(data)})(data)

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", open_file)


@quick
def test_a_file_on_the_hub_is_refused_by_its_header_before_any_part_is_downloaded(tmp_path, monkeypatch):
    metadata, tensors = read(LLAMA)
    last = {"blk.1.ffn_up.weight": (np.ones((32, 292), np.uint8), "Q8_K")}
    write(tmp_path / "m-Q4_K.gguf", metadata, tensors | last, split_max_tensors=9)
    stream_from(tmp_path, monkeypatch)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda repo, **options: [one.name for one in tmp_path.iterdir()]
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **options: pytest.fail("it was downloaded"))
    with pytest.raises(ValueError, match="stored as Q8_K"):
        Checkpoint("some/repo:Q4_K").config()


@quick
def test_a_name_picks_its_file_from_a_folder_or_a_repo_and_finds_all_its_parts(tmp_path, monkeypatch):
    stream_from(tmp_path, monkeypatch)
    (tmp_path / "Q4_K_M").mkdir()
    write(tmp_path / "Q4_K_M" / "tiny-Q4_K_M.gguf", *read(LLAMA), split_max_tensors=9)
    for name in ("tiny-Q4_K.gguf", "mmproj-Q4_K_M.gguf", "tiny-BF16.gguf", "checksum"):
        shutil.copy(STORED / "qwen2.gguf", tmp_path / name)
    files = [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.gguf")]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, **options: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, **options: tmp_path / name)

    first, second, _ = sorted((tmp_path / "Q4_K_M").iterdir())
    for name in (f"{tmp_path}:Q4_K_M", "some/repo:q4_k_m", first, second):
        assert Checkpoint(name).gguf.tensors.keys() == read_header([LLAMA]).tensors.keys()
    assert Checkpoint(tmp_path / "checksum").gguf.architecture == "qwen2"
    with pytest.raises(ValueError, match=r"no GGUF file for F16; it has .*tiny-BF16\.gguf"):
        Checkpoint("some/repo:F16").config()
    with pytest.raises(ValueError, match=r"there is no file .*gone\.gguf"):
        Checkpoint(tmp_path / "gone.gguf").config()
    files += ["tiny-UD-Q4_K.gguf", "v1.2-BF16.gguf"]
    assert Checkpoint("some/repo:Q4_K").gguf.architecture == Checkpoint("some/repo:tiny-BF16.gguf").gguf.architecture
    with pytest.raises(ValueError, match=r"several GGUF files for BF16: tiny-BF16\.gguf, v1\.2-BF16\.gguf"):
        Checkpoint("some/repo:BF16").config()
    second.unlink()
    with pytest.raises(ValueError, match=f"lacks {second.name}"):
        Checkpoint(first).config()


@quick
@pytest.mark.parametrize("key", ["scale_linear", "scaling.factor"])
def test_a_rope_factor_with_no_type_is_linear(tmp_path, key):
    _, tensors = read(LLAMA)
    file = edited(tmp_path, {f"llama.rope.{key}": 4.0}, **dict.fromkeys(tensors.keys() & {"rope_freqs.weight"}))
    assert {"rope_type": "linear", "factor": 4.0}.items() <= Checkpoint(file).fields()["rope_parameters"].items()


def test_a_file_that_changes_during_sleep_is_read_afresh(tmp_path):
    llm = small_llm(edited(tmp_path))
    expected = generate(llm, [TOKENS], greedy())
    llm.sleep(2)
    edited(tmp_path, {"general.description": "This moves every tensor. " * 9})
    llm.wake_up()
    assert generate(llm, [TOKENS], greedy()) == expected
    llm.sleep(2)
    (tmp_path / "model.gguf").unlink()
    with pytest.raises(ValueError, match=r"cannot read .*model\.gguf"):
        llm.wake_up()


@quick
def test_rounding_a_quantised_file_is_logged(caplog):
    load_model(quantized("llama")[0], quantization="int4", kernels="reference")
    assert "is quantised already" in caplog.text


@quick
@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["dflash-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "dspark-m-Q8_0.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["imatrix-Q8_0.gguf", "m-Q8_0_XL.gguf", "m-Q8_0-imat.gguf"], "m-Q8_0-imat.gguf"),
        (["m-Q8_0-imat.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
    ],
)
def test_a_name_passes_over_drafters_and_finds_its_type_within_a_files_name(files, chosen):
    assert GgufName.parse("some/repo:Q8_0").choose(files) == chosen


@quick
def test_towers_in_the_models_file_are_not_read(tmp_path):
    tower = np.ones((8, 32), np.float32)
    file = edited(tmp_path, v__blk__0__attn_q__weight=tower, a__conv1d__weight=tower, mm__0__weight=tower)
    np.testing.assert_array_equal(logits_of(file), logits_of(LLAMA))


@quick
def test_every_type_that_the_package_decodes_stays_packed_and_a_newer_one_is_held_as_floats(monkeypatch, caplog):
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} == _QUANTIZED.keys()
    packed, decoded = quantized("llama")
    monkeypatch.delitem(_QUANTIZED, "Q5_1")
    np.testing.assert_allclose(logits_of(packed), logits_of(decoded), atol=3e-4)
    assert "Q5_1, so tensors of it are held unquantised" in caplog.text


def test_nvfp4_has_a_scale_for_each_tensor_or_expert(tmp_path):
    metadata, tensors = read(STORED / "qwen3_moe.gguf")
    rng, packed, decoded = np.random.default_rng(0), {}, {}
    for name, values in tensors.items():  # The type needs rows of 64, so the experts get wider.
        if "_exps" not in name:
            continue
        experts, hidden = len(values), metadata["qwen3moe.embedding_length"]
        shape = (experts, hidden, 64) if "down" in name else (experts, 64, hidden)
        packed[name] = decoded[name] = rng.normal(0, 0.1, shape).astype(np.float32)
        if shape[2] == 64:
            blocks = rng.integers(0, 256, (*shape[:2], 36), np.uint8)
            blocks[..., :4] = blocks[..., :4] % 16 + 48
            scales = rng.uniform(0.02, 0.1, experts).astype(np.float32)
            stem = name.removesuffix("weight")
            packed |= {name: (blocks, "NVFP4"), f"{stem}scale": scales, f"{stem}input_scale": scales}
            decoded[name] = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4) * scales[:, None, None]
    metadata["qwen3moe.expert_feed_forward_length"] = 64
    files = [write(tmp_path / f"{index}.gguf", metadata, tensors | own) for index, own in enumerate((packed, decoded))]
    np.testing.assert_allclose(*map(logits_of, files), atol=3e-4)
    assert load_model(files[0]).prequantized_tensors()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.matrix_except("qwen3_5")
def test_ollamas_form_of_qwen3_5_means_the_same(tmp_path, family):
    """It counts KV heads by layer, and has names of its own for the bias of the time step and for the MTP head."""
    metadata, tensors = read(STORED / f"{family}.gguf")
    own = metadata["general.architecture"]
    layers = metadata[f"{own}.block_count"] - metadata.pop(f"{own}.nextn_predict_layers")
    heads = metadata[f"{own}.attention.head_count_kv"]
    metadata.pop(f"{own}.attention.recurrent_layers", None)
    metadata[f"{own}.attention.head_count_kv"] = [heads * (f"blk.{i}.ssm_a" not in tensors) for i in range(layers)]
    metadata |= {f"{own}.block_count": layers, f"{own}.ssm.v_head_reordered": True}
    if own == "qwen35moe":
        metadata[f"{own}.feed_forward_length"] = 0
    names = [name.replace("ssm_dt.bias", "ssm_dt").replace(f"blk.{layers}.", "mtp.layers.0.") for name in tensors]
    file = write(tmp_path / "sha256-0", metadata, dict(zip(names, tensors.values(), strict=True)))
    np.testing.assert_allclose(logits_of(file), np.load(STORED / f"{family}.npz")["logits"], atol=3e-4)


@quick
@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "config.json"], "m-Q4_K_M.gguf"),
        (["m-Q8_0.gguf", "m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf"], "m-Q8_0.gguf"),
        (["m-F16.gguf", "mmproj-F16.gguf"], "m-F16.gguf"),
        (["m-Q4_K_M.gguf", "model.safetensors.index.json"], None),
    ],
)
def test_a_repository_or_a_folder_alone_means_its_q4_k_m(tmp_path, monkeypatch, files, chosen):
    for name in files:
        shutil.copy(LLAMA, tmp_path / name)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", lambda *_, **options: 1 / 0)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, **options: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, **options: tmp_path / name)
    for place in (tmp_path, "some/model-GGUF"):
        header = Checkpoint(place).gguf
        assert (header and header.tensor("token_embd.weight").file.name) == chosen


@quick
def test_a_folder_with_several_types_and_no_default_asks_for_one_but_still_lends_its_tokenizer(tmp_path):
    for name in ("m-Q4_0.gguf", "m-F16.gguf"):
        shutil.copy(LLAMA, tmp_path / name)
    with pytest.raises(ValueError, match=r"several GGUF files: m-F16\.gguf, m-Q4_0\.gguf; name one as .*:QUANT"):
        Checkpoint(tmp_path).config()
    byte_tokenizer().save_pretrained(tmp_path)
    assert Checkpoint(tmp_path).tokenizer().encode("ab") == byte_tokenizer().encode("ab")


@quick
@pytest.mark.parametrize("adds_space", [None, False])
def test_sentencepiece_puts_a_space_first_as_transformers_does_unless_the_file_says_not_to(tmp_path, adds_space):
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "\u2581a"]
    fields = {"model": "llama", "tokens": tokens, "scores": [0.0] * 6, "token_type": [2, 3, 3, 1, 1, 1]}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in (fields | {"add_space_prefix": adds_space}).items()}
    ours = Checkpoint(edited(tmp_path, metadata)).tokenizer()
    vocab = {token: index for index, token in enumerate(tokens)}
    theirs = transformers.LlamaTokenizer(vocab=vocab, merges=[("\u2581", "a")], add_prefix_space=adds_space)
    for text in ("a", " a", "  a a"):
        ids = ours.encode(text, add_special_tokens=False)
        assert ids == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids)


def tokenizer_metadata(tokenizer, pre):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    fields = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": [" ".join(pair) for pair in model["merges"]]}
    fields["token_type"] = [3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))]
    fields |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    named = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    return named | {"tokenizer.chat_template": tokenizer.chat_template}


@pytest.mark.download
@pytest.mark.full
def test_the_tokenizer_and_the_chat_template_are_the_originals(tmp_path):
    """AutoTokenizer would drop the rule of tokenizer.json that sets digits apart, which llama.cpp keeps."""
    original = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    checkpoint = Checkpoint(edited(tmp_path, tokenizer_metadata(original, "smollm")))
    tokenizer = checkpoint.tokenizer()
    for text in (
        "In 2026,  1234.5 km\n\n\tof  road",
        "naïve 日本語 🙂<|im_end|> it's",
        "  def f(x):\n      return x  ",
    ):
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text
        messages = [{"role": "user", "content": text}]
        assert tokenizer.apply_chat_template(messages) == original.apply_chat_template(messages)
    assert (len(tokenizer), checkpoint.eos_ids()) == (len(original), {0, 2})
    for_tools = tokenizer_metadata(original, "smollm") | {"tokenizer.chat_template.tool_use": "tools"}
    assert Checkpoint(edited(tmp_path, for_tools)).tokenizer().get_chat_template(tools=[{}]) == "tools"
    like_llama = Checkpoint(edited(tmp_path, tokenizer_metadata(original, "llama-bpe"))).tokenizer()
    assert like_llama.encode("a") == [original.bos_token_id, *original.encode("a")]
    with pytest.raises(ValueError, match=r"pre-tokenizer 'unheard-of'.*tokenizer="):
        Checkpoint(edited(tmp_path, tokenizer_metadata(original, "unheard-of"))).tokenizer()


@pytest.mark.matrix
def test_one_gguf_drafts_for_another():
    packed, decoded = quantized("llama")
    llm = small_llm(packed, {"model": quantized("llama", ("Q8_0",))[0], "num_speculative_tokens": 3})
    assert generate(llm, [TOKENS], greedy()) == generate(small_llm(decoded), [TOKENS], greedy())
    assert llm.spec_stats().num_accepted_tokens


@quick
@pytest.mark.parametrize("kind", ["keys", "tensors", "numbers", "texts", "text"])
def test_a_wrong_count_in_a_large_file_is_refused_with_no_memory_spent(tmp_path, kind):
    count, key = 190_000_000, struct.pack("<Q", 1) + b"k"
    header = {
        "keys": struct.pack("<QQ", 0, count),
        "tensors": struct.pack("<QQ", count, 0),
        "numbers": struct.pack("<QQ", 0, 1) + key + struct.pack("<IIQ", 9, 0, count),
        "texts": struct.pack("<QQ", 0, 1) + key + struct.pack("<IIQ", 9, 8, count),
        "text": struct.pack("<QQ", 0, 1) + key + struct.pack("<IQ", 8, count),
    }[kind]
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<I", 3) + header)
        file.truncate(200_000_000)
    with within_memory(2**20), pytest.raises(ValueError, match=f"a count of {count} is past the limit"):
        Checkpoint(tmp_path / "large.gguf").config()


@quick
def test_the_file_says_which_tokens_are_suppressed(tmp_path):
    assert Checkpoint(edited(tmp_path, {"tokenizer.ggml.suppress_tokens": [7, 5]})).suppressed_tokens(256) == (5, 7)
