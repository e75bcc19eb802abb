"""What a trainer needs of a `Decoder`: padded and packed batches, logprobs, and saving."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from sdjax.models import Checkpoint, load_model
from tests.gguf_files import STORED
from tests.support.helpers import (
    FAMILIES,
    copy_of,
    generate,
    greedy,
    ids,
    quick_among,
    reference_greedy,
    reference_logits,
    reference_model,
    small_llm,
    tiny,
    with_tokenizer,
)

SEQUENCES = [ids(30), ids(3), ids(28, 1), ids(1)]


def batch():
    """Row 0 has two sequences and left padding. Row 1 has two, and padding within the first and at its end."""
    first, second, third, fourth = SEQUENCES
    tokens = np.array([[-100] * 2 + first + second, third[:9] + [7, 7] + third[9:] + fourth + [0] * 4])
    mask = np.array([[0] * 2 + [1] * 33, [1] * 9 + [0] * 2 + [1] * 20 + [0] * 4])
    segments = np.array([[1] * 32 + [2] * 3, [5] * 9 + [0] * 2 + [5] * 19 + [1] * 5])
    return tokens, mask, segments


@pytest.mark.parametrize("family", quick_among(["llama", "mistral", "granitemoe", "gemma4_e", "qwen3_5"], "llama"))
@pytest.mark.matrix_except("llama")
def test_each_sequence_of_a_batch_gets_its_own_logprobs_and_gradients(family):
    reference, expected = reference_model(tiny(family)), []
    reference.zero_grad()
    for sequence in map(torch.tensor, SEQUENCES[:3]):
        logprobs = (reference(sequence[None]).logits[0, :-1] / 0.7).log_softmax(1)[
            range(len(sequence) - 1), sequence[1:]
        ]
        logprobs.sum().backward()
        expected += [0, *logprobs.tolist()]

    def total(model, *arrays):
        logprobs = model.logprobs(*arrays, temperature=0.7)
        return logprobs.sum(), logprobs

    model = load_model(tiny(family), dtype="float32", kernels="reference")
    tokens, mask, segments = batch()
    gradients, got = jax.jit(jax.grad(total, has_aux=True))(model, tokens, mask, segments)
    np.testing.assert_allclose(got[mask > 0], [*expected, 0], atol=3e-4)
    assert not got[mask == 0].any()
    ours = gradients.tensors()
    theirs = {model.own_name(name): one.grad for name, one in reference.named_parameters() if one.grad is not None}
    assert len(ours.keys() & theirs.keys()) > 0.9 * len(theirs)
    for name in ours.keys() & theirs.keys():
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3 * theirs[name].abs().max().item(), err_msg=name)
    reference.zero_grad()


@pytest.mark.quick
def test_logits_stand_where_their_tokens_were_given():
    tokens, mask, segments = batch()
    logits = jax.jit(lambda model: model(jnp.array(tokens), mask, segments))(load_model(tiny(), dtype="float32"))
    expected = np.concatenate([reference_logits(tiny(), sequence) for sequence in SEQUENCES])
    np.testing.assert_allclose(logits[mask > 0], expected, atol=2e-4)


def test_the_memory_of_logprobs_and_their_gradient_does_not_grow_with_length_times_vocabulary():
    model = load_model(tiny(vocab_size=20_000), dtype="float32", kernels="reference")
    gradient = jax.jit(jax.grad(lambda model, tokens: model.logprobs(tokens).sum()))
    compiled = gradient.lower(model, np.ones((125, 33), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 125 * 33 * 20_000 * 4 / 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([1, 2],), r"shape \(batch, length\)"),
        (([[1, 2]], [[1]]), "attention_mask must have the shape"),
        (([[1, 256]],), "token id 256 is outside"),
    ],
)
def test_a_bad_batch_is_refused(arrays, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny()).logprobs(*map(np.array, arrays))


@pytest.mark.parametrize("family", quick_among(list(FAMILIES), "llama"))
def test_a_saved_model_opens_in_transformers_with_the_new_weights(family, tmp_path):
    model = load_model(tiny(family), dtype="float32", kernels="reference")
    trained = load_model(tiny(family, seed=1), dtype="float32", kernels="reference")
    jax.tree.map(lambda _, new: new, model, trained).save_pretrained(tmp_path)
    np.testing.assert_array_equal(
        reference_logits(str(tmp_path), ids(30)), reference_logits(tiny(family, seed=1), ids(30))
    )


def test_shards_and_the_tokenizer_are_saved_even_over_the_original(tmp_path):
    folder = copy_of(with_tokenizer(tiny()), tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    reference_model(tiny()).save_pretrained(folder, max_shard_size="100KB")
    model = jax.tree.map(lambda weight: weight / 2, load_model(folder, dtype="bfloat16", kernels="reference"))
    for place in (copy_of(tiny(), tmp_path / "earlier"), folder):
        model.save_pretrained(place)
        saved = load_model(place, kernels="reference")
        assert saved.dtype == jnp.bfloat16
        assert jax.tree.all(jax.tree.map(np.array_equal, saved.tensors(), model.tensors()))
        assert (
            Checkpoint(place).tokenizer().chat_template == Checkpoint(with_tokenizer(tiny())).tokenizer().chat_template
        )


@pytest.mark.quick
def test_the_checkpoint_to_copy_can_be_named(tmp_path):
    load_model(tiny(seed=1), kernels="reference").save_pretrained(tmp_path, like=with_tokenizer(tiny()))
    assert Checkpoint(tmp_path).has_tokenizer()
    np.testing.assert_array_equal(*(reference_logits(folder, ids(9)) for folder in (str(tmp_path), tiny(seed=1))))


@pytest.mark.parametrize(
    ("own", "like", "cause"),
    [
        ({"tie_word_embeddings": False}, {"tie_word_embeddings": True}, "no place for the model's lm_head.weight"),
        ({"num_hidden_layers": 2}, {"num_hidden_layers": 3}, "has 3 layers, but the model has 2"),
        ({"intermediate_size": 32}, {"intermediate_size": 64}, "has shape"),
    ],
)
def test_a_checkpoint_of_another_shape_is_not_copied(own, like, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_model(tiny(**own), kernels="reference").save_pretrained(tmp_path, like=tiny(**like))
    assert not any(tmp_path.iterdir())


def test_an_earlier_saves_shards_go_and_other_files_stay(tmp_path):
    reference_model(tiny()).save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "notes.safetensors").touch()
    load_model(tiny(seed=1), kernels="reference").save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.glob("*.safetensors*")} == {"model.safetensors", "notes.safetensors"}


def saved_in(folder, seed, is_sharded, **fields):
    reference_model(tiny(seed=seed, **fields)).save_pretrained(folder, max_shard_size="100KB" if is_sharded else "1GB")
    return load_model(folder, kernels="reference")


def fingerprint_of(folder):
    """Returns the config's epsilon and a sum over each tensor, as any reader finds them, or None for no checkpoint."""
    if not (folder / "config.json").exists():
        return None
    tensors = {name: one.sum() for file in Checkpoint(folder).weight_files() for name, one in load_file(file).items()}
    return Checkpoint(folder).config().norm_eps, tensors


@pytest.mark.parametrize("shards", [(True, True), (True, False), (False, True), (False, False)], ids=str)
@pytest.mark.parametrize("is_another_model", [False, True])
def test_a_save_that_is_killed_at_any_moment_leaves_no_mixture(tmp_path, monkeypatch, shards, is_another_model):
    """The folder is looked at before every rename and every removal, which is where a kill could leave it."""
    folder, seen = tmp_path / "saved", []
    saved_in(tmp_path / "old", 0, shards[0]).save_pretrained(folder)
    model = saved_in(tmp_path / "new", 1, shards[1], **({"rms_norm_eps": 0.1} if is_another_model else {}))
    old = fingerprint_of(folder)
    for name in ("replace", "unlink"):
        real = getattr(Path, name)
        monkeypatch.setattr(
            Path, name, lambda *args, real=real, **keys: seen.append(fingerprint_of(folder)) or real(*args, **keys)
        )
    model.save_pretrained(folder)
    monkeypatch.undo()
    new = fingerprint_of(tmp_path / "new")
    assert seen[0] == old != new == fingerprint_of(folder)
    assert all(one in (old, new) or (one is None and is_another_model) for one in seen)
    assert len(list(folder.iterdir())) == len(list((tmp_path / "new").iterdir()))
    np.testing.assert_array_equal(*(reference_logits(str(one), ids(9)) for one in (folder, tmp_path / "new")))


def test_a_greedy_rollouts_temperature_gives_the_plain_logprobs():
    model, tokens = load_model(tiny(), kernels="reference"), np.array([ids(9)])
    np.testing.assert_array_equal(model.logprobs(tokens, temperature=0), model.logprobs(tokens))


@pytest.mark.quick
def test_a_gguf_model_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="not quantised"):
        load_model(STORED / "llama.gguf", kernels="reference").save_pretrained(tmp_path)


def test_an_engine_takes_a_decoder_or_torchs_tensors():
    llm = small_llm(tiny())
    llm.update_weights(load_model(tiny(seed=1), dtype="float32", kernels="reference"))
    assert generate(llm, [ids(9)], greedy()) == [reference_greedy(tiny(seed=1), ids(9), 24)]
    llm.update_weights(reference_model(tiny(seed=2)).named_parameters())
    assert generate(llm, [ids(9)], greedy()) == [reference_greedy(tiny(seed=2), ids(9), 24)]
    narrow = reference_model(tiny(), torch.bfloat16).state_dict()
    llm.update_weights(narrow)
    got = generate(llm, [ids(9)], greedy())
    llm.update_weights({name: tensor.float().numpy() for name, tensor in narrow.items()})
    assert got == generate(llm, [ids(9)], greedy())
