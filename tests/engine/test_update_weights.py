from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from sdjax import SamplingParams
from sdjax.models import load_model
from sdjax.ops import linear
from tests.support.helpers import (
    copy_of,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    joined,
    reference_greedy,
    run,
    small_llm,
    tiny,
)

PROMPT = ids(40)


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")


def text(llm):
    return generate(llm, [PROMPT], greedy())[0]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_updated_weights_equal_loaded_ones(dtype, kernels):
    """With biases, a tied head, and joined parts that do not start on a panel."""
    sizes = {"hidden_size": 24, "intermediate_size": 37, "vocab_size": 70}
    old, new = tiny("qwen2", **sizes), tiny("qwen2", seed=1, **sizes)
    llm = small_llm(old, dtype=dtype, kernels=kernels)
    given = {name: jnp.asarray(value) if i % 2 else value for i, (name, value) in enumerate(tensors(new).items())}
    given["lm_head.weight"] = given.pop("model.embed_tokens.weight")
    llm.update_weights(iter(list(given.items())[:9]))
    llm.update_weights(dict(list(given.items())[9:]))
    for value in given.values():  # the caller's arrays are neither deleted nor aliased
        value.fill(0) if isinstance(value, np.ndarray) else (value.block_until_ready(), value.delete())
    expected = jax.tree.leaves(load_model(new, dtype=dtype, kernels=kernels))
    for got, want in zip(core_of(llm).runner.target.arrays, expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_target_and_drafter_are_updated_apart_and_the_prefix_cache_is_cleared():
    llm, other = small_llm(tiny(), draft(tiny())), tiny(seed=1)
    text(llm)
    for drafter in (False, True):
        llm.update_weights(tensors(other), draft=drafter)
        llm.spec_stats(reset=True)
        (result,) = run(llm, [PROMPT], greedy())
        assert (result.outputs[0].token_ids, result.num_cached_tokens) == (reference_greedy(other, PROMPT, 24), 0)
        assert llm.spec_stats().draft_acceptance_rate == (1 if drafter else pytest.approx(0, abs=0.2))


def test_a_running_request_goes_on_with_the_new_weights_alone():
    llm = small_llm(tiny(), async_scheduling=True)
    stream = llm.stream({"prompt_token_ids": PROMPT}, greedy(20))
    chunks = [next(stream) for _ in range(4)]
    llm.update_weights(tensors(tiny(seed=1)))
    before = reference_greedy(tiny(), PROMPT, 4)  # The step that was under way is dropped.
    assert joined([*chunks, *stream]).token_ids == before + reference_greedy(tiny(seed=1), PROMPT + before, 16)


def test_a_bad_update_changes_nothing():
    llm, new, name = small_llm(tiny()), list(tensors(tiny(seed=1)).items()), "model.layers.0.mlp.up_proj.weight"
    deleted = jnp.zeros((96, 64))
    deleted.delete()
    for last, message in [
        (("model.layers.0.mlp.upproj.weight", np.zeros((96, 64))), f"did you mean '{name}'"),
        ((name, np.zeros((64, 96))), r"\(64, 96\).*\(96, 64\)"),
        ((name, np.zeros((96, 64), int)), "floating"),
        ((name, [[0.0]]), "JAX or NumPy"),
        ((name, deleted), "deleted"),
        *(
            ((name, kind(np.pad([[value]], ((40, 55), (30, 33))))), "not finite")
            for kind in (np.asarray, jnp.asarray, jnp.bfloat16, lambda array: array.astype(jnp.bfloat16))
            for value in (np.nan, np.inf, -np.inf)
        ),
        (name, "pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights([*new, last])
    with pytest.raises(ValueError, match="drafter"):
        llm.update_weights(new, draft=True)
    llm.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        llm.update_weights(new)
    llm.wake_up()
    assert text(llm) == reference_greedy(tiny(), PROMPT, 24)


def test_tied_names_must_agree_and_values_must_fit_the_models_type():
    llm, embedding = small_llm(tiny("qwen2"), dtype="float16"), np.ones((256, 64), np.float32)
    before = [np.array(array) for array in core_of(llm).runner.target.arrays]
    with pytest.raises(ValueError, match=r"embed_tokens\.weight and lm_head\.weight differ"):
        llm.update_weights({"model.embed_tokens.weight": embedding, "lm_head.weight": 2 * embedding})
    with pytest.raises(ValueError, match="not finite in float16"):
        llm.update_weights({"lm_head.weight": 1e5 * embedding})
    assert all(map(np.array_equal, core_of(llm).runner.target.arrays, before))
    llm.update_weights({"model.embed_tokens.weight": embedding, "lm_head.weight": jnp.asarray(embedding)})
    assert not all(map(np.array_equal, core_of(llm).runner.target.arrays, before))


def test_updated_weights_survive_level_1_and_are_awaited_after_level_2():
    llm, new = small_llm(tiny(), draft(tiny())), tensors(tiny(seed=1))
    llm.update_weights(new)
    llm.sleep(level=1)
    llm.wake_up()
    assert text(llm) == reference_greedy(tiny(seed=1), PROMPT, 24)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights({name: value for name, value in new.items() if name != "model.norm.weight"})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"model\.norm\.weight"):
            text(llm)
        llm.sleep(level=1)
        llm.wake_up()
    llm.update_weights({"model.norm.weight": new["model.norm.weight"]})
    assert text(llm) == reference_greedy(tiny(seed=1), PROMPT, 24)
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up(["kv_cache"])
    llm.spec_stats(reset=True)
    assert text(llm) == reference_greedy(tiny(), PROMPT, 24)
    assert llm.spec_stats().draft_acceptance_rate == 1


@pytest.mark.parametrize("donated", [False, True])
def test_an_interrupted_update_is_never_generated_from_and_can_be_repeated(donated):
    llm, new, write = small_llm(tiny(), kernels="reference"), tensors(tiny(seed=1)), linear._overwrite

    def interrupted(*args):
        if donated:
            write(*args)
        raise KeyboardInterrupt

    with mock.patch.object(linear, "_overwrite", interrupted), pytest.raises(KeyboardInterrupt):
        llm.update_weights(new)
    with pytest.raises(RuntimeError, match="interrupted update"):
        text(llm)
    llm.update_weights(new)
    assert text(llm) == reference_greedy(tiny(seed=1), PROMPT, 24)


def test_a_relative_folder_is_found_again_from_another_directory(tmp_path, monkeypatch):
    copy_of(tiny(), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    llm = small_llm("./model")
    llm.sleep(level=2)
    monkeypatch.chdir(tmp_path / "model")
    llm.wake_up()
    assert text(llm) == reference_greedy(tiny(), PROMPT, 24)


def test_a_checkpoint_that_cannot_be_reloaded_leaves_the_engine_asleep(tmp_path):
    llm = small_llm(copy_of(tiny(), tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    for call in (lambda: llm.collective_rpc("reload_weights"), llm.wake_up):
        with pytest.raises(ValueError, match="truncated"):
            call()
        assert llm.is_sleeping()
    copy_of(tiny(seed=1), tmp_path)
    llm.wake_up()
    assert text(llm) == reference_greedy(tiny(seed=1), PROMPT, 24)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_training_and_generation_alternate_with_no_recompilation(kernels, compilations):
    llm, model = small_llm(tiny(), kernels=kernels), load_model(tiny(), kernels="reference")
    wanted = jnp.array([PROMPT + ids(24, 5)])

    @jax.jit
    def train(model):
        def loss(model):
            return -jnp.take_along_axis(jax.nn.log_softmax(model(wanted[:, :-1])), wanted[:, 1:, None], 2).mean()

        model = jax.tree.map(lambda weight, slope: weight - 0.5 * slope, model, jax.grad(loss)(model))
        return model, model.tensors()

    texts = []
    for turn in range(4):
        texts.append(text(llm))
        llm.sleep(level=2)
        for _ in range(20):
            model, weights = train(model)
        llm.wake_up(["weights"])
        llm.update_weights(weights)
        llm.wake_up(["kv_cache"])
        if turn == 0:
            compilations.clear()
    assert texts[0] != texts[-1] == ids(24, 5)
    assert compilations == []


@pytest.mark.parametrize("like_gpu", [False, True])
def test_a_paused_request_has_for_each_token_the_logprob_of_the_weights_that_made_it(like_gpu):
    policies = [load_model(tiny(noise=noise), dtype="float32", kernels="reference") for noise in (0.0, 0.1, 0.2)]
    llm, prompt = small_llm(tiny(), draft(tiny()), like_gpu), ids(20)
    stream = llm.stream({"prompt_token_ids": prompt}, SamplingParams(seed=0, max_tokens=60, logprobs=0))
    chunks = []
    for policy in policies[1:]:
        chunks += [next(stream) for _ in range(3)]
        llm.sleep(mode="keep")
        llm.wake_up(["weights"])
        llm.update_weights(policy)
        llm.wake_up()
    chunks += stream
    output = joined(chunks)
    versions = [version for chunk in chunks for version in chunk.outputs[0].weight_versions]
    assert versions == sorted(versions) and set(versions) == {0, 1, llm.llm_engine.weight_version}
    by_version = np.array([policy.logprobs(np.array([prompt + output.token_ids]))[0, 20:] for policy in policies])
    got = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    np.testing.assert_allclose(got, by_version[versions, range(60)], atol=2e-4)
    assert np.abs(got - by_version[0]).max() > 0.05
    assert llm.spec_stats().num_accepted_tokens


def test_a_call_with_one_tensor_puts_only_its_layer_together():
    """Trainers send tensors one by one, so work on the whole model in each call would grow with its square."""
    llm = small_llm(tiny())
    first, *others = tensors(tiny(seed=1)).items()
    llm.update_weights([first])
    with (
        mock.patch.object(nnx, "iter_modules", side_effect=AssertionError("the model was searched")),
        mock.patch.object(jax.tree, "unflatten", wraps=jax.tree.unflatten) as unflatten,
    ):
        for pair in others:
            llm.update_weights([pair])
    assert max(call.args[0].num_leaves for call in unflatten.call_args_list) <= 2
    assert text(llm) == reference_greedy(tiny(seed=1), PROMPT, 24)
