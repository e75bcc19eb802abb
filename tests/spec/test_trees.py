import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.models import load_model
from sdjax.spec import Draft, DraftModel, Proposer
from sdjax.spec.draft import Tree
from tests.support.drafts import run_checking_drafts
from tests.support.helpers import (
    assert_idle,
    core_of,
    generate,
    greedy,
    ids,
    reference_greedy,
    reference_logits,
    run,
    small_llm,
    tiny,
)


@dataclasses.dataclass(frozen=True)
class Hiding(Proposer):
    """For each known text and length, a random tree with the true continuation in one of its branches."""

    width: int
    texts: tuple[tuple[int, ...], ...]  # told apart by their first token
    branches: ClassVar[bool] = True

    @property
    def nodes(self):
        return self.width

    def propose(self, weights, state, requests):
        rng, longest = np.random.default_rng(0), max(map(len, self.texts))
        tokens, parents = np.zeros((2, len(self.texts), longest, self.width), np.int32)
        for t, text in enumerate(self.texts):
            for length in range(len(text) - self.depth):
                tokens[t, length], parents[t, length] = self._tree(rng, text[length : length + self.depth])
        which = jnp.argmax(requests.tokens[:, :1] == jnp.array([[text[0] for text in self.texts]]), axis=1)
        tokens, parents = (jnp.asarray(table)[which, requests.length] for table in (tokens, parents))
        return Draft(tokens, jnp.ones(tokens.shape), jnp.full(len(tokens), self.width), parents), state

    def _tree(self, rng, truth):
        hidden = sorted(rng.choice(self.width, self.depth, replace=False))
        tokens, parents, depths = [], [], {-1: 0}
        for node in range(self.width):
            if node in hidden:
                parents.append([-1, *hidden][hidden.index(node)])
            else:
                parents.append(rng.choice([other for other, depth in depths.items() if depth < self.depth]))
            depths[node] = depths[parents[-1]] + 1
            # Some decoys hold the right token too: as twins of a true node, or under a wrong one.
            tokens.append(truth[depths[node] - 1] if node in hidden or rng.random() < 0.2 else rng.integers(256))
        return tokens, parents


@pytest.mark.parametrize(
    ("family", "width", "steps", "options"),
    [
        ("llama", 63, 8, {}),
        ("mistral", 12, 8, {"like_gpu": True}),
        ("llama", 8, 3, {"kernels": "triton", "block_size": 4}),
    ],
)
@pytest.mark.matrix_except("llama-63-*")
def test_a_hidden_branch_is_accepted_to_its_full_depth(family, width, steps, options):
    folder, prompts, length = tiny(family), [ids(9), ids(30), ids(17)], 1 + 5 * steps
    expected = [reference_greedy(folder, prompt, 46) for prompt in prompts]
    proposer = Hiding(4, width, tuple(tuple(prompt + rest) for prompt, rest in zip(prompts, expected, strict=True)))
    llm = small_llm(folder, {"proposer": proposer}, max_num_batched_tokens=3 * (width + 1), **options)
    results = run(llm, prompts, greedy(length))
    assert [result.outputs[0].token_ids for result in results] == [tokens[:length] for tokens in expected]
    assert [result.metrics.spec_token_acceptance_counts for result in results] == [[steps] * 5] * 3
    assert_idle(llm)


def test_a_draft_model_that_expands_one_node_a_level_keeps_its_right_guesses_and_drafts_the_same():
    drafter = tiny(noise=0.05)
    llm = small_llm(tiny(), {"proposer": DraftModel(3, tree_nodes=6, level_nodes=4), "weights": load_model(drafter)})

    def reference(text, path):
        return reference_logits(drafter, text + path)[-1]

    run_checking_drafts(llm, reference, [ids(9), ids(5, seed=1)], greedy(16), expanded=1)
    assert llm.spec_stats().tokens_per_step > 2
    engine = llm.llm_engine
    engine.add_request("0", {"prompt_token_ids": ids(9)}, greedy(16))
    engine.step()
    (sequence,) = core_of(llm).scheduler.running
    guessed = core_of(llm).runner.state.proposer.guessed[sequence.row].tolist()
    assert guessed == [*reference_greedy(drafter, sequence.tokens, 2), -1]


def test_trees_under_sampling_with_no_bonus_token_and_a_short_budget():
    params, prompts = SamplingParams(seed=3, max_tokens=45), [ids(9), ids(30)]
    expected = generate(small_llm(tiny()), prompts, params)
    proposer = Hiding(4, 20, tuple(tuple(prompt + rest) for prompt, rest in zip(prompts, expected, strict=True)))
    llm = small_llm(tiny(), {"proposer": proposer, "disable_bonus_tokens": True})
    assert generate(llm, prompts, dataclasses.replace(params, max_tokens=40)) == [tokens[:40] for tokens in expected]
    assert 2.5 < llm.spec_stats().mean_acceptance_length <= 4


def test_ancestor_bits_and_depths_of_random_trees():
    rng = np.random.default_rng(0)
    parents = np.array([[rng.integers(max(-1, i - reach), i) for i in range(63)] for reach in (1, 2, 5, 63)])
    tree = jax.jit(Tree.of)(Draft(parents, parents, parents[:, 0], parents))
    for own, bits, depths in zip(parents, np.asarray(tree.bits).view("<u8")[..., 0], tree.depths.tolist(), strict=True):
        paths = [[0]]
        for node, parent in enumerate(own, 1):
            paths.append([*paths[parent + 1], node])
        assert bits.tolist() == [sum(1 << node for node in path) for path in paths]
        assert depths == [len(path) - 1 for path in paths]
