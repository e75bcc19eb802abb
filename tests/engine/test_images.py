"""Prompts with images, against transformers: in chunks, under speculation, from the prefix cache, and through sleep."""

import dataclasses
import itertools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax import SamplingParams
from sdjax.core.runner.sizing import size_engine
from sdjax.platform.memory import Room
from tests.support.heads import head
from tests.support.helpers import assert_idle, copy_of, core_of, draft, greedy, ngram, shared_llm, small_llm, tiny
from tests.support.vision import (
    PLACEHOLDERS,
    VOCAB_SIZE,
    drawn,
    reference_greedy_with_images,
    reference_inputs,
    reference_logits_with_images,
    tiny_vision,
)

MODELS = {
    "smolvlm": ("idefics3", {}),
    "qwen": ("qwen3_5", {}),
    "gemma e": ("gemma4_e", {}),
    "gemma bidirectional": ("gemma4", {"bidirectional": True}),
}
IMAGES = [drawn(40, 24), drawn(16, 32)]
SMALL = {"block_size": 4, "max_num_batched_tokens": 16, "max_model_len": 160}


def text_for(family, question="Which is red?"):
    return f"See {PLACEHOLDERS[family]} and then{PLACEHOLDERS[family]}{question}"


def ask(llm, family, images=IMAGES, params=None, question="Which is red?"):
    prompt = {"prompt": text_for(family, question), "multi_modal_data": {"image": images}}
    return llm.generate(prompt, params or greedy(12, ignore_eos=True), use_tqdm=False)[0]


def engine_for(name, drafts=True):
    family, options = MODELS[name]
    config = draft(tiny_vision(family, noise=0.03, **options), num_tree_nodes=7) if drafts else None
    folder = tiny_vision(family, **options)
    return shared_llm(folder, config, **SMALL), folder, family


def chunk_ends(llm, monkeypatch):
    """Returns a list that gets the end of each chunk that the target reads with images."""
    runner, ends = core_of(llm).runner, []
    execute = runner.execute_model

    def recording(plan, *arguments):
        ends.extend((stretch.end, stretch.images) for stretch in plan.images)
        return execute(plan, *arguments)

    monkeypatch.setattr(runner, "execute_model", recording)
    return ends


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "tree"])
@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_the_text_are_those_of_transformers_cold_and_from_the_cache(name, drafts, monkeypatch):
    llm, folder, family = engine_for(name, drafts)
    ends = chunk_ends(llm, monkeypatch)
    expected = reference_greedy_with_images(folder, text_for(family), IMAGES, 12)
    logits = reference_logits_with_images(folder, text_for(family), IMAGES).astype(np.float64)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    cold = ask(llm, family, params=greedy(12, ignore_eos=True, prompt_logprobs=0))
    tokens = cold.prompt_token_ids
    assert tokens == reference_inputs(folder, text_for(family), IMAGES)["input_ids"][0].tolist()
    got = [entry[token].logprob for entry, token in zip(cold.prompt_logprobs[1:], tokens[1:], strict=True)]
    np.testing.assert_allclose(got, logprobs[np.arange(len(got)), tokens[1:]], atol=2e-4)
    assert cold.outputs[0].token_ids == expected
    cuts_an_image = any(placed.start < end < placed.end for end, images in ends for placed in images)
    assert cuts_an_image == ("bidirectional" not in name)

    warm = ask(llm, family)
    assert warm.num_cached_tokens > len(tokens) / 2
    assert warm.outputs[0].token_ids == expected
    assert bool(llm.spec_stats().num_accepted_tokens) == drafts


@pytest.mark.parametrize("name", MODELS)
def test_different_images_with_the_same_text_share_no_page_from_the_first_that_differs(name):
    llm, folder, family = engine_for(name)
    first = ask(llm, family)
    places = np.flatnonzero(
        np.array(first.prompt_token_ids) == core_of(llm).runner.programs.target.config.vision.image_token_id
    )
    second_start = places[-1] - np.flatnonzero(np.diff(places)[::-1] > 6)[0] if name != "smolvlm" else None
    for changed in (0, 1):
        images = list(IMAGES)
        images[changed] = drawn(*images[changed].size, seed=1)
        other = ask(llm, family, images)
        assert other.prompt_token_ids == first.prompt_token_ids
        assert other.outputs[0].token_ids == reference_greedy_with_images(folder, text_for(family), images, 12)
        if changed == 0:
            assert other.num_cached_tokens <= places[0]
        elif name != "qwen":  # A recurrent state is not saved at every page.
            assert places[0] < other.num_cached_tokens <= (second_start or places[-1])


@pytest.mark.parametrize("name", ["smolvlm", "qwen", "gemma bidirectional"])
def test_a_draft_model_that_equals_the_target_sees_what_it_sees_even_after_a_pause(name):
    family, options = MODELS[name]
    folder = tiny_vision(family, **options)
    llm = small_llm(folder, draft(folder, 3, disable_bonus_tokens=True), like_gpu=name == "qwen", **SMALL)
    params = greedy(20, ignore_eos=True)
    expected = ask(llm, family, params=params).outputs[0].token_ids
    assert llm.spec_stats(reset=True).draft_acceptance_rate == 1
    if "bidirectional" in name:  # Catching up may cut an image, which the target never does.
        return

    # The pages are then cached for the target alone, so the draft model reads the images while the target decodes.
    llm.reset_prefix_cache()
    ask(llm, family, params=dataclasses.replace(params, speculate=False))
    late = ask(llm, family, params=params)
    assert late.num_cached_tokens and late.outputs[0].token_ids == expected
    assert llm.spec_stats().draft_acceptance_rate == 1


@pytest.mark.parametrize("kind", ["lookup", "blind draft model", "head"])
def test_drafters_without_a_tower_draft_too(kind):
    folder = tiny_vision()
    text_model = tiny(vocab_size=VOCAB_SIZE)
    config = {
        "lookup": lambda: ngram(),
        "blind draft model": lambda: draft(text_model, 2, num_tree_nodes=15),
        "head": lambda: draft(head("eagle3", "speculators", text_model).folder, 2, num_tree_nodes=15),
    }[kind]()
    llm = small_llm(folder, config, **SMALL)
    params = SamplingParams(seed=1, max_tokens=40, allowed_token_ids=[70, 71, 72])
    assert (
        ask(llm, "idefics3", params=params).outputs
        == ask(engine_for("smolvlm", False)[0], "idefics3", params=params).outputs
    )
    assert llm.spec_stats().num_accepted_tokens
    assert len(core_of(llm).runner.encoders) == 1


def test_an_image_that_no_step_can_take_whole_is_refused_by_name():
    llm, _, family = engine_for("gemma bidirectional", drafts=False)
    with pytest.raises(ValueError, match=r"image 2 of 2 .* 20 tokens in one step.* raise max_num_batched_tokens"):
        ask(llm, family, [drawn(16, 16), drawn(40, 32)])


def test_a_tower_is_loaded_for_the_first_image_and_each_tile_is_encoded_once():
    llm = small_llm(tiny_vision(), enable_prefix_caching=False, **SMALL)
    (encoder,) = core_of(llm).runner.encoders
    llm.generate("no image", greedy(2), use_tqdm=False)
    assert encoder.weights is None
    ask(llm, "idefics3", params=SamplingParams(n=3, max_tokens=2))
    ask(llm, "idefics3", question="And blue?")
    assert encoder.tiles_encoded == 5 + 3


@pytest.mark.parametrize("level", [1, 2])
def test_a_tower_sleeps_with_the_rest(level):
    llm, _, family = engine_for("smolvlm")
    expected = ask(llm, family).outputs
    arrays = [array for encoder in core_of(llm).runner.encoders for array in encoder.weights.arrays]
    llm.sleep(level=level)
    try:
        assert arrays and all(array.is_deleted() for array in arrays)
    finally:
        llm.wake_up()
    assert ask(llm, family).outputs == expected


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4_e"])
def test_new_weights_reach_the_tower_even_before_its_first_image(family):
    llm, new = small_llm(tiny_vision(family), **SMALL), tiny_vision(family, seed=1)
    llm.update_weights(load_file(f"{new}/model.safetensors"))
    expected = reference_greedy_with_images(new, text_for(family), IMAGES, 8)
    assert ask(llm, family).outputs[0].token_ids[:8] == expected
    llm.collective_rpc("reload_weights")
    old = reference_greedy_with_images(tiny_vision(family), text_for(family), IMAGES, 12)
    assert ask(llm, family).outputs[0].token_ids == old


def test_a_tower_that_cannot_be_loaded_fails_only_the_requests_with_images(tmp_path, caplog):
    folder = copy_of(tiny_vision(), tmp_path)
    tensors = load_file(f"{folder}/model.safetensors")
    save_file(
        {name: value for name, value in tensors.items() if "connector" not in name}, f"{folder}/model.safetensors"
    )
    llm = small_llm(folder, **SMALL)
    engine = llm.llm_engine
    engine.add_request("image", {"prompt": text_for("idefics3"), "multi_modal_data": {"image": IMAGES}}, greedy(4))
    engine.add_request("text", "no image", greedy(4))
    steps = itertools.takewhile(lambda _: engine.has_unfinished_requests(), itertools.count())
    reasons = {output.request_id: output.outputs[0].finish_reason for _ in steps for output in engine.step()}
    assert reasons == {"image": "abort", "text": "length"}
    assert "the vision tower cannot be loaded" in caplog.text and "connector" in caplog.text
    assert_idle(llm)


def test_towers_count_in_the_memory_budget_unless_the_engine_takes_no_images():
    llm, folder, _ = engine_for("smolvlm")
    programs = core_of(llm).runner.programs

    def weight_bytes(**changes):
        options = dataclasses.replace(llm.llm_engine.options, **changes)
        room = Room(2**30, "the test", 2**30)
        return size_engine(options, programs.target, programs.drafter, programs.proposer, room).weight_bytes

    tensors = load_file(f"{folder}/model.safetensors")
    stored = sum(value.nbytes for name, value in tensors.items() if "vision" in name or "connector" in name)
    assert weight_bytes() - weight_bytes(language_model_only=True) == 2 * stored  # The draft model has one too.
