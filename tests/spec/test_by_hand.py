import jax
import numpy as np
import pytest
import torch

from sdjax import spec
from sdjax.models import load_model
from tests.support.helpers import greedy, ids, reference_greedy, reference_logits, reference_model, tiny

pytestmark = pytest.mark.quick


def stepper(proposer, size):
    @jax.jit
    def step(model, weights, cache, requests, state):
        batch = spec.make_batch(requests, size)
        logits, features, cache = spec.score(model, cache, batch)
        accepted = spec.accept(logits, batch.step, requests)
        cache, requests = spec.commit(cache, requests, accepted)
        requests, state = spec.propose(proposer, weights, state, requests, accepted, features)
        return cache, requests, state

    return step


def test_every_draft_is_what_the_draft_model_would_write_afresh():
    """After rejections, full acceptances and split prompts alike, so its cache has no hole and no stale entry."""
    target, drafter, prompts = tiny(), tiny(noise=0.1), [ids(21), ids(5)]
    model, weights, proposer = load_model(target), load_model(drafter), spec.DraftModel(3)
    cache, requests, state = spec.start(model, prompts, greedy(40), proposer, weights)
    step, gains = stepper(proposer, 16), set()
    while not requests.done.all():
        before = jax.device_get(requests)
        cache, requests, state = step(model, weights, cache, requests, state)
        now = jax.device_get(requests)
        gains |= set((now.length - before.length)[before.draft.count > 0])
        for row in np.flatnonzero(now.draft.count):
            text, drafted = now.tokens[row, : now.length[row]].tolist(), now.draft.tokens[row].tolist()
            logits = torch.tensor(reference_logits(drafter, text + drafted[:-1])[-3:])
            assert drafted == logits.argmax(1).tolist()
            np.testing.assert_allclose(now.draft.probs[row], logits.softmax(1).amax(1), atol=1e-4)
    assert gains == {1, 2, 3, 4}
    for row, prompt in enumerate(prompts):
        assert now.tokens[row, len(prompt) : now.length[row]].tolist() == reference_greedy(target, prompt, 40)


def test_features_are_the_layers_inputs():
    model, prompt = load_model(tiny()), ids(12)
    cache, requests, _ = spec.start(model, [prompt], greedy())
    _, features, _ = jax.jit(lambda m, c, r: spec.score(m, c, spec.make_batch(r, 12), (1, 2)))(model, cache, requests)
    with torch.no_grad():
        states = reference_model(tiny())(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(features, torch.cat(states[1:], -1)[0], atol=1e-4)


@pytest.mark.parametrize(("shortest", "longest"), [(1, 4), (3, 3)])
def test_ngram_drafts_what_followed_the_longest_latest_match(shortest, longest):
    rng, proposer = np.random.default_rng(0), spec.Ngram(4, shortest, longest)
    texts = [rng.integers(0, 3, length).tolist() for length in [1, 2, 3, *rng.integers(4, 40, 60)]]
    _, requests, _ = spec.start(load_model(tiny()), texts, greedy(), proposer)
    draft, _ = jax.device_get(jax.jit(proposer.propose)(None, (), requests))
    expected = []
    for text in texts:
        sizes = range(shortest, longest + 1)
        matches = [(n, end) for n in sizes for end in range(n, len(text)) if text[end - n : end] == text[-n:]]
        expected.append((text[max(matches)[1] :] * 4)[:4] if matches else [])
    assert [tokens[:count].tolist() for tokens, count in zip(draft.tokens, draft.count, strict=True)] == expected
    assert 0 < expected.count([]) < 50


def test_what_would_be_inexact_or_ignored_is_refused():
    model = load_model(tiny())
    with pytest.raises(ValueError, match="sliding window"):
        spec.start(load_model(tiny("mistral", sliding_window=2)), [ids(5)], greedy(), spec.DraftModel(4, tree_nodes=6))
    with pytest.raises(ValueError, match="nodes <= 63"):
        spec.start(model, [ids(5)], greedy(), spec.Ngram(64))
    with pytest.raises(ValueError, match="thinking_token_budget"):
        spec.start(model, [ids(5)], greedy(thinking_token_budget=0))

    proposer = spec.DraftModel(3)
    cache, requests, state = spec.start(model, [ids(5)], greedy(), proposer, model)

    def step_without_features():
        batch = spec.make_batch(requests, 8)
        accepted = spec.accept(spec.score(model, cache, batch)[0], batch.step, requests)
        return spec.propose(proposer, model, state, requests, accepted, None)

    with pytest.raises(ValueError, match="pass those of `score`"):
        jax.eval_shape(step_without_features)
