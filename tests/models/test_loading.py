import itertools
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from sdjax import LLM
from sdjax.models import Checkpoint, load_model
from sdjax.models.loading.tensors import unstored_floats
from sdjax.ops.quant.rounding import round_to_blocks, rounded_noise
from tests.support.helpers import copy_of, generate, greedy, ids, reference_model, small_llm, tiny, with_tokenizer

pytestmark = pytest.mark.quick

tensors_of = jax.jit(lambda model: model.tensors())


def edited(folder, destination, edit, **config_changes):
    copy = copy_of(folder, destination, **config_changes)
    tensors = load_file(f"{copy}/model.safetensors")
    edit(tensors)
    save_file(tensors, f"{copy}/model.safetensors")
    return copy


def test_shards_load_whole_and_a_missing_one_is_named(tmp_path):
    reference_model(tiny()).save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    np.testing.assert_equal(jax.device_get(tensors_of(load_model(tmp_path))), load_file(f"{tiny()}/model.safetensors"))
    shards[1].unlink()
    with pytest.raises(ValueError, match=shards[1].name):
        load_model(tmp_path)


def test_an_index_may_list_the_usual_file_beside_others_and_none_outside_the_folder(tmp_path):
    tensors = load_file(f"{tiny()}/model.safetensors")
    edited(tiny(), tmp_path, lambda kept: kept.pop("lm_head.weight"))
    (tmp_path / "more").mkdir()
    save_file({"lm_head.weight": tensors["lm_head.weight"]}, tmp_path / "more/head.safetensors")

    def load_with(head_file):
        files = dict.fromkeys(tensors, "model.safetensors") | {"lm_head.weight": head_file}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return load_model(tmp_path)

    np.testing.assert_equal(jax.device_get(tensors_of(load_with("more/head.safetensors"))), tensors)
    for outside in (f"../{tmp_path.name}/more/head.safetensors", str(tmp_path / "more/head.safetensors")):
        with pytest.raises(ValueError, match="lacks"):
            load_with(outside)


def test_tied_embeddings_with_and_without_a_stored_head(tmp_path):
    folder = tiny(tie_word_embeddings=True)
    embedding = load_file(f"{folder}/model.safetensors")["model.embed_tokens.weight"]
    assert load_model(folder).lm_head is None
    assert (
        load_model(edited(folder, tmp_path / "same", lambda t: t.update({"lm_head.weight": embedding}))).lm_head is None
    )
    apart = load_model(edited(folder, tmp_path / "apart", lambda t: t.update({"lm_head.weight": -embedding})))
    np.testing.assert_array_equal(tensors_of(apart)["lm_head.weight"], -embedding)
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        load_model(copy_of(folder, tmp_path / "untied", tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        (lambda t: t.update({"model.norm.weight": np.ones(63, np.float32)}), r"model.norm.weight .* \(63,\).*\(64,\)"),
        (lambda t: t.update({"model.norm.weight": np.ones(64, np.int8)}), "stored as I8"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": np.ones(96, np.float32)}), "no use for.*up_proj.bias"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        load_model(edited(tiny(), tmp_path, edit))


@pytest.mark.parametrize("keep", [0, 100, -10])
def test_a_truncated_file_is_named(tmp_path, keep):
    file = Path(copy_of(tiny(), tmp_path)) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "pre-quantised.*bitsandbytes"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config_alone(tmp_path, changes, message):
    (Path(copy_of(tiny(), tmp_path, **changes)) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_folders_that_hold_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="neither a folder nor a hub id"):
        LLM(tmp_path / "missing")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        LLM(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        LLM(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        LLM(tiny())


def test_older_rope_fields_mean_the_same(tmp_path):
    folder = tiny(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500000.0})
    fields = json.loads(Path(folder, "config.json").read_text())
    del fields["rope_parameters"]
    fields |= {"rope_theta": 500000.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    assert Checkpoint(tmp_path).config() == Checkpoint(folder).config()


def test_dummy_weights_need_only_a_config(tmp_path):
    (Path(copy_of(tiny(), tmp_path)) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"neither model\.safetensors nor"):
        small_llm(tmp_path)
    assert len(generate(small_llm(tmp_path, load_format="dummy"), [ids(9)], greedy(5))[0]) == 5


def test_a_large_dummy_matrix_takes_no_memory_and_has_rows_that_differ():
    weight = unstored_floats("dummy").read("mlp.experts.down_proj", (4, 4096, 1024))
    start, end = np.lib.array_utils.byte_bounds(weight)
    assert end - start < weight.nbytes / 10
    assert len({row.tobytes() for expert in weight for row in expert}) == 4 * 4096
    assert weight[-1].astype(np.float32).std() == pytest.approx(0.02, rel=0.02)


def test_rounded_dummy_weights_have_the_form_and_the_spread_of_real_ones():
    weight = unstored_floats("dummy").read("mlp.experts.down_proj", (2, 1200, 2048))
    repeated, whole = rounded_noise(weight, "int4"), round_to_blocks(weight, "int4")
    assert (repeated.form, repeated.shape) == (whole.form, whole.shape)
    assert repeated[1].decoded().std() == pytest.approx(whole[1].decoded().std(), rel=0.02)


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path):
    path = Path(copy_of(with_tokenizer(tiny()), tmp_path)) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    tokenizer, unlabelled = Checkpoint(tmp_path).tokenizer(), Checkpoint(with_tokenizer(tiny())).tokenizer()
    assert tokenizer.encode("a b  c") == unlabelled.encode("a b  c")
    assert tokenizer.decode(tokenizer.encode("a b  c"), skip_special_tokens=True) == "a b  c"


@pytest.mark.parametrize("name", [["FSDPLlamaForCausalLM"], ["LLaMAForCausalLM"], "LlamaForCausalLM", []], ids=str)
def test_a_training_tools_name_for_the_architecture_means_the_same(name, tmp_path):
    assert Checkpoint(copy_of(tiny(), tmp_path, architectures=name)).config() == Checkpoint(tiny()).config()


@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights_load_as_safetensors_do(shards, tmp_path):
    (Path(copy_of(tiny("qwen2"), tmp_path)) / "model.safetensors").unlink()
    state = reference_model(tiny("qwen2")).state_dict()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{i}.bin" for i in range(shards)]
    weight_map = dict(zip(state, itertools.cycle(files)))
    for file in files:
        torch.save({name: state[name] for name in state if weight_map[name] == file}, tmp_path / file)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    np.testing.assert_equal(*(jax.device_get(tensors_of(load_model(folder))) for folder in (tmp_path, tiny("qwen2"))))
    with pytest.raises(ValueError, match="only safetensors"):
        load_model(tmp_path, load_format="safetensors")


def replaced(*pairs):
    def rename(name):
        for pattern, replacement in pairs:
            name = re.sub(pattern, replacement, name)
        return name

    return rename


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("llama", replaced(("^", "module._orig_mod."))),
        ("llama", replaced((r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module._orig_mod."))),
        ("llama", replaced(("^", "base_model.model."), ("_proj", "_proj.base_layer"))),
        ("qwen2", replaced((r"^model\.", ""))),
        ("qwen2", replaced(("model.embed_tokens", "lm_head"))),
        ("gemma4_e", replaced(("model.language_model", "language_model.model"), ("model.(?=vision|embed_vi)", ""))),
        ("muse_glimmer", replaced(("model.language_model", "language_model.model.model"))),
        ("gemma4_moe", replaced((r"(experts\.\w+_proj)$", r"\1.weight"))),
        (
            "qwen3_5_moe",
            replaced(("language_model.", "language_model." * 3), ("model.visual", "model.language_model.visual")),
        ),
    ],
    ids=["compiled", "checkpointed", "peft", "bare", "head_alone", "older", "twice", "suffix", "thrice"],
)
def test_other_tools_names_mean_the_same_and_are_saved_again(tmp_path, family, rename):
    def edit(tensors):
        renamed = {rename(name): tensors.pop(name) for name in list(tensors)}
        assert renamed.keys() != load_file(f"{tiny(family)}/model.safetensors").keys()
        buffers = (f"model.layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached"))
        tensors.update(renamed | dict.fromkeys(buffers, np.ones(8, np.float32)))

    folder = edited(tiny(family), tmp_path / "theirs", edit)
    model, expected = (load_model(one, kernels="reference") for one in (folder, tiny(family)))
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(model), jax.tree.leaves(expected)]))
    model.save_pretrained(tmp_path / "ours")
    np.testing.assert_equal(*(load_file(f"{one}/model.safetensors") for one in (folder, tmp_path / "ours")))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "qwen3_5", "qwen3_5_moe"])
def test_transformers_may_save_its_modules_own_names(tmp_path, family):
    reference_model(tiny(family)).save_pretrained(tmp_path, save_original_format=False)
    models = (load_model(one, kernels="reference") for one in (tmp_path, tiny(family)))
    np.testing.assert_equal(*jax.device_get(list(map(jax.tree.leaves, models))))
