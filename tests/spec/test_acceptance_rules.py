"""Acceptance rules by hand. The target and the drafter are tables of bigrams, so that all outcomes can be listed."""

import collections
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sdjax import SamplingParams, spec
from sdjax.config import SpeculativeConfig
from sdjax.models import load_model
from sdjax.platform.control import gpu_branches
from sdjax.spec.proposers.expansion import AutoregressiveProposer, Expansion
from tests.support.helpers import draft, tiny

pytestmark = pytest.mark.quick

# Row i is the distribution after token i.
TARGET = np.array([[0.15, 0.6, 0.25], [0.7, 0.1, 0.2], [0.3, 0.0, 0.7]])
DRAFTER = np.array([[0.6, 0.2, 0.2], [0.2, 0.6, 0.2], [0.5, 0.25, 0.25]])
DEPTH, LENGTH, ROWS, BATCHES = 3, 5, 100, 200


@dataclasses.dataclass(frozen=True)
class Table(AutoregressiveProposer):
    def propose(self, weights, state, requests):
        expansion = Expansion(
            requests.last_token,
            logits=lambda token, depth, live: jnp.log(DRAFTER)[token],
            advance=lambda carry, parents, level: (carry, level.batch.tokens),
        )
        return self.grow(requests, expansion)[0], state


def table_for(rule):
    is_random = rule in ("standard", "block")
    return Table(DEPTH, vocab_size=3, independent=is_random, fresh_noise=rule == "block")


def many_requests(vocab_size, proposer, count, **values):
    """Returns requests whose text is the token 0."""
    params = SamplingParams(seed=0, max_tokens=LENGTH * (1 + DEPTH) + 1, **values)
    _, one, _ = spec.start(load_model(tiny(vocab_size=vocab_size), load_format="dummy"), [[0]], params, proposer)
    return one.take(jnp.zeros(count, int))


@functools.cache
def simulated(method, temperature=1.0, **keys):
    """Returns each request's output, and what its first step accepted."""
    proposer = table_for(method)
    rule = spec.load_rule(proposer, rejection_sample_method=method, **keys)

    start = many_requests(3, proposer, ROWS, temperature=temperature).with_filters(False)

    def step(requests, _):
        requests = requests.replace(draft=proposer.propose(None, (), requests)[0])
        batch = spec.make_batch(requests, ROWS * (1 + DEPTH))
        accepted = spec.accept(jnp.log(TARGET)[batch.tokens.tokens], batch.step, requests, rule=rule)
        return spec.commit(None, requests, accepted)[1], accepted

    def generate(keys):
        requests, steps = jax.lax.scan(step, start.replace(sampling=start.sampling.replace(key=keys)), length=LENGTH)
        return requests.tokens[:, 1 : 1 + LENGTH], jax.tree.map(lambda field: field[0], steps)

    keys = np.random.default_rng(0).integers(2**32, size=(BATCHES, ROWS, 2), dtype=np.uint32)
    with gpu_branches(True):  # They take all rows at once, which is far quicker for so small a vocabulary.
        return jax.tree.map(np.concatenate, jax.device_get(jax.jit(lambda keys: jax.lax.map(generate, keys))(keys)))


def chance_of(table, tokens):
    return np.prod([table[pair] for pair in itertools.pairwise((0, *tokens))])


def assert_fits(outcomes, exact):
    """Holds outcomes to their exact chances. Rare ones are pooled, as the test of chi-squared needs."""
    counts = collections.Counter(outcomes)
    assert sum(exact.values()) == pytest.approx(1)
    assert all(exact.get(outcome, 0) > 0 for outcome in counts)
    pooled = collections.defaultdict(lambda: np.zeros(2))
    for outcome, chance in exact.items():
        if expected := chance * len(outcomes):
            pooled[outcome if expected >= 10 else None] += counts[outcome], expected
    assert stats.chisquare(*np.transpose(list(pooled.values()))).pvalue > 1e-3


def steps_of_block_verification():
    """Returns the exact chance of each step's tokens, by Algorithm 2 of Sun et al. over every draft."""
    chances = collections.defaultdict(float)
    for tokens in itertools.product(range(3), repeat=DEPTH):
        text, weights = (0, *tokens), [1.0]
        for pair in itertools.pairwise(text):
            weights.append(min(1, weights[-1] * TARGET[pair] / DRAFTER[pair]))
        left = chance_of(DRAFTER, tokens)
        for depth in range(DEPTH, -1, -1):
            if depth == DEPTH:
                following, passes = TARGET[text[depth]], weights[depth]
            else:
                following = np.maximum(weights[depth] * TARGET[text[depth]] - DRAFTER[text[depth]], 0)
                passes = following.sum() / (following.sum() + 1 - weights[depth])
            for token in np.flatnonzero(following):
                chances[*tokens[:depth], token] += left * passes * following[token] / following.sum()
            left *= 1 - passes
    return chances


@pytest.mark.parametrize("rule", ["standard", "block"])
def test_whole_texts_have_the_targets_exact_distribution(rule):
    """They take several steps, so noise that one step has seen and the next used again would show."""
    texts, first = simulated(rule)
    exact = {text: chance_of(TARGET, text) for text in itertools.product(range(3), repeat=LENGTH)}
    assert_fits(list(map(tuple, texts)), exact)
    assert set(first.depth) == {0, 1, 2, 3}


def test_a_step_of_block_verification_equals_the_enumeration_and_accepts_more_than_the_standard_rule():
    exact = steps_of_block_verification()
    (_, block), (_, standard) = simulated("block"), simulated("standard")
    assert_fits([tuple(tokens[:count]) for tokens, count in zip(block.tokens, block.count, strict=True)], exact)
    overlap = np.minimum(TARGET, DRAFTER)
    by_token = sum(np.linalg.matrix_power(overlap, depth)[0].sum() for depth in range(1, 1 + DEPTH))
    by_block = sum(chance * (len(tokens) - 1) for tokens, chance in exact.items())
    assert [standard.depth.mean(), block.depth.mean()] == pytest.approx([by_token, by_block], abs=0.03)
    assert by_block > by_token + 0.1


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"synthetic_acceptance_rates": (0.9, 0.45, 0.3)}, [0.9, 0.45, 0.3]),
        ({"synthetic_acceptance_length": 2.25}, [1, 0.25, 0]),
    ],
)
def test_synthetic_acceptance_has_the_stated_rates_though_the_drafter_is_wrong(keys, rates):
    _, first = simulated("synthetic", temperature=0, **keys)
    assert [(first.depth > depth).mean() for depth in range(DEPTH)] == pytest.approx(rates, abs=0.015)


def medusas_path(logits, tokens, parents, threshold, alpha):
    """Returns the longest candidate's accepted tokens, and of several the likeliest, in float64."""
    probs = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    bars = np.minimum(threshold, alpha * np.exp(-stats.entropy(probs, axis=1)))
    paths = {0: ([], 0.0)}
    for node, (token, parent) in enumerate(zip(tokens, parents + 1, strict=True), 1):
        if parent in paths and probs[parent, token] > bars[parent]:
            path, score = paths[parent]
            paths[node] = [*path, token], score + np.log(probs[parent, token])
    return max(paths.values(), key=lambda found: (len(found[0]), found[1]))[0]


@pytest.mark.parametrize(
    ("nodes", "keys"), [(4, {}), (12, {"posterior_threshold": 0.2, "posterior_alpha": 0.6})], ids=["chain", "tree"]
)
def test_typical_acceptance_equals_medusas_rule(nodes, keys):
    rows, random = 300, np.random.default_rng(0)
    proposer = Table(4, tree_nodes=nodes)
    tokens, counts = random.integers(8, size=(rows, nodes)), random.integers(nodes + 1, size=rows)
    parents = random.integers(-1, np.arange(nodes), (rows, nodes)) if proposer.branches else None
    drafts = spec.Draft(*jax.device_put((tokens, np.ones(tokens.shape), counts, parents)))
    requests = many_requests(8, proposer, rows, temperature=0.8).replace(draft=drafts)
    logits = random.normal(size=(counts.sum() + rows, 8)) * random.uniform(0.2, 2, (counts.sum() + rows, 1))

    @functools.partial(jax.jit, static_argnames="rule")
    def accept(logits, requests, rule):
        return spec.accept(logits, spec.make_batch(requests, len(logits)).step, requests, rule=rule)

    rule = spec.load_rule(proposer, rejection_sample_method="typical", **keys)
    got = jax.device_get(accept(logits, requests, rule))
    for row, own in enumerate(np.split(logits, np.cumsum(counts + 1)[:-1])):
        shape = (np.arange(nodes) - 1 if parents is None else parents[row])[: counts[row]]
        settings = keys.get("posterior_threshold", 0.09), keys.get("posterior_alpha", 0.3)
        expected = medusas_path(own / 0.8, tokens[row, : counts[row]], shape, *settings)
        assert got.tokens[row, : got.count[row] - 1].tolist() == expected
    assert {0, 1, 2, 3} <= set(got.depth)


def test_a_function_can_state_the_default_rule():
    own, _ = simulated(lambda guess: guess.token == guess.sample)
    default, first = simulated("coupled")
    assert (own == default).all()
    assert first.depth.any()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rejection_sample_method": "fly"}, "one of 'coupled', .* or a function, not 'fly'"),
        ({"rejection_sample_method": "typical", "adaptive": True}, "fixed length"),
        ({"rejection_sample_method": "typical", "posterior_threshold": 2}, "at most 1"),
        ({"posterior_alpha": 0.1}, "no meaning unless rejection_sample_method is 'typical'"),
        ({"rejection_sample_method": "synthetic"}, "exactly one of"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.5, 0.6, 0.1]}, "must not rise"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.5]}, "each of 3 depths"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 5}, "at most 4"),
        ({"rejection_sample_method": "block", "num_tree_nodes": 6}, "is for chains"),
        ({"rejection_sample_method": lambda guess: guess.prob}, "must return one bool"),
        ({"rejection_sample_method": lambda guess: guess.probs > 0.1}, "must return one bool"),
    ],
)
def test_a_bad_rule_is_refused_before_any_weights_are_read(keys, message):
    with pytest.raises(ValueError, match=message):
        spec.load_drafter(load_model(tiny(), load_format="dummy"), **draft(tiny(), **keys))


@pytest.mark.parametrize("loaded_for", ["coupled", "standard"])
def test_block_verification_refuses_a_draft_model_that_was_loaded_for_another_rule(loaded_for):
    proposer, _ = spec.load_drafter(load_model(tiny()), **draft(tiny(), rejection_sample_method=loaded_for))
    with pytest.raises(ValueError, match="loaded with rejection_sample_method='block'"):
        spec.load_rule(proposer, rejection_sample_method="block")


def test_only_the_default_rule_keeps_the_text_and_only_two_more_the_distribution():
    configs = [
        SpeculativeConfig(method="ngram", rejection_sample_method=rule)
        for rule in (None, "standard", "block", "typical", lambda guess: True)
    ]
    assert [config.drafts_shape_text for config in configs] == [False, True, True, True, True]
    assert [config.changes_distribution for config in configs] == [False, False, False, True, True]
