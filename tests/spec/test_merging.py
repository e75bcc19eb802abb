import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.spec import Draft
from sdjax.spec.proposers.merged import trees
from sdjax.spec.proposers.merged.calibration import Calibration, Evidence
from tests.support.drafts import paths_of

pytestmark = pytest.mark.quick


def random_draft(rng, rows, nodes, chain):
    parents = np.stack(
        [rng.integers(-1, node, rows) if not chain else np.full(rows, node - 1) for node in range(nodes)], 1
    )
    probs = rng.uniform(0.01, 1 if chain else 1 / nodes, (rows, nodes)).astype(np.float32)
    return Draft(rng.integers(0, 3, (rows, nodes)), probs, rng.integers(0, nodes + 1, rows), None if chain else parents)


def merged_by_hand(drafts, row, size):
    odds = collections.Counter()
    for draft in drafts:
        paths, rest = [()], collections.defaultdict(lambda: 1.0)
        for node in range(draft.count[row]):
            parent = paths[node if draft.parents is None else draft.parents[row, node] + 1]
            paths.append((*parent, draft.tokens[row, node].item()))
            rest[parent] -= draft.probs[row, node]
        for path, prob in zip(paths[1:], draft.probs[row], strict=False):
            odds[path] += prob / max(rest[path[:-1]], 1e-3)
    scores = {(): 0.0}
    for path in sorted(odds, key=len):
        siblings = sum(value for other, value in odds.items() if other[:-1] == path[:-1])
        scores[path] = scores[path[:-1]] + math.log(odds[path] / (1 + siblings))
    return dict(sorted(scores.items(), key=lambda item: -item[1])[1 : size + 1])


@pytest.mark.parametrize("size", [5, 63])
def test_drafts_become_one_tree_of_the_likeliest_paths(size):
    rng = np.random.default_rng(size)
    drafts = [random_draft(rng, 60, 40, False), random_draft(rng, 60, 6, True), random_draft(rng, 60, 9, False)]

    @jax.jit
    def merge(drafts):
        nodes = trees.pool(drafts)
        return trees.best(nodes, nodes.odds.sum(2), size)[:2]

    tree, chances = jax.device_get(merge(drafts))
    for row in range(60):
        found = paths_of(tree, row)
        assert len(found) == tree.count[row]  # so no path is there twice
        assert found == pytest.approx(merged_by_hand(drafts, row, size), abs=1e-2)
        assert chances[row, : len(found)] == pytest.approx(np.exp(list(found.values())), rel=1e-2)
        assert not chances[row, len(found) :].any()


def test_calibration_learns_whom_to_believe_for_greedy_and_sampled_requests_apart():
    """Two sources each claim 0.4 for a token of their own. The first is right far more often, but only when greedy."""
    random, truth = jnp.arange(8) // 4, np.array([[0.8, 0.05, 0.15], [0.2, 0.5, 0.3]])
    nodes = trees.pool([Draft(jnp.full((8, 1), token), jnp.full((8, 1), 0.4), jnp.ones(8, int)) for token in (0, 1)])
    evidence, rng = Evidence(jnp.zeros(8, int), nodes.path, nodes.parent, nodes.odds), np.random.default_rng(0)
    calibration, learn, late = Calibration.neutral(2, 2), jax.jit(Calibration.learn), []
    for _ in range(300):
        sampled = np.array([[rng.choice(3, p=truth[row // 4])] for row in range(8)])
        calibration = learn(calibration, evidence, random, sampled, jnp.ones(8, int))
        late.append(calibration.values)
    odds = calibration.replace(values=np.mean(late[100:], axis=0)).odds(evidence, random)
    np.testing.assert_allclose(trees.normalize(odds, nodes.parent)[::4], truth[:, :2], atol=0.04)
