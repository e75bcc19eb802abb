"""The proposer that follows a prediction, and how its guesses join a drafter's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.cache.paged import Paging
from sdjax.spec import Draft
from sdjax.spec.proposers.prediction import Prediction, merge
from sdjax.spec.row_format import RowFormat
from tests.support.drafts import paths_of
from tests.support.helpers import ids

pytestmark = pytest.mark.quick

WIDTH = 128
PROPOSER = Prediction(8, WIDTH)
PROPOSE = jax.jit(PROPOSER.propose)
FIRST, SECOND, THIRD = list(range(10, 20)), list(range(20, 30)), list(range(30, 40))


class Follower:
    """One request, in the second of two rows."""

    def __init__(self, prediction, state=None, limit=WIDTH):
        tokens = np.array([[*prediction, *[-1] * (WIDTH - len(prediction))]])
        self.state = PROPOSER.put(state or PROPOSER.init(None, Paging(2, 1)), jnp.array([1]), tokens)
        self.limit = limit

    def draft_after(self, output, prompt=(5, 6)):
        form = RowFormat(WIDTH, 16, 256, None)
        requests = form.row([*prompt, *output], len(prompt), self.limit, SamplingParams(), (0, 0), ())
        requests.row[0] = 1
        draft, self.state = PROPOSE(None, self.state, requests)
        return draft.tokens[0, : draft.count[0]].tolist()

    def decode(self, output):
        """Writes the output with as many drafted tokens as are right. Returns the steps' tokens."""
        steps, length = [output[:1]], 1
        while length < len(output):
            right = np.cumprod(
                [a == b for a, b in zip(self.draft_after(output[:length]), output[length:], strict=False)]
            )
            steps.append(output[length : length + int(right.sum()) + 1])
            length += len(steps[-1])
        return steps


def test_a_prediction_is_found_again_at_the_right_one_of_equal_passages():
    line, first, second = ids(12), ids(9, 1), ids(9, 2)
    follower, output = Follower([*line, *first, *line, *second]), [*line, *first, *line[:5], 0, 0, line[6]]
    follower.decode(output)
    assert follower.draft_after(output) == [*line[7:], *second[:3]]


@pytest.mark.parametrize(("old", "new"), [([1], [2, 3]), ([1, 2, 3], [4])])
def test_a_replacement_that_was_made_once_is_guessed_again(old, new):
    follower, output = Follower([*FIRST, *old, *SECOND, *old, *THIRD]), [*FIRST, *new, *SECOND[:7]]
    follower.decode(output[:-4])
    follower.draft_after(output[:-4])
    assert follower.draft_after(output) == [*SECOND[7:], *new, *THIRD][:8]


@pytest.mark.parametrize(
    ("output", "steps"),
    [
        ([*FIRST, *SECOND, *THIRD], 5),
        ([1, 2, *FIRST, *SECOND, *THIRD], 6),
        ([*FIRST, 1, *SECOND[1:], *THIRD], 6),
        ([*FIRST, 1, 2, 3, 4, 7, 8, *SECOND, *THIRD], 11),
        ([*FIRST, *THIRD], 4),
        ([*THIRD, *FIRST, *SECOND], 6),
    ],
    ids=["same", "preamble", "replaced", "inserted", "deleted", "moved"],
)
def test_an_edit_costs_only_the_steps_of_its_own_tokens(output, steps):
    assert len(Follower([*FIRST, *SECOND, *THIRD]).decode(output)) == steps


def test_a_draft_ends_with_the_prediction_or_before_the_requests_limit():
    assert Follower(FIRST).draft_after(FIRST[:7]) == FIRST[7:]
    assert Follower(FIRST).draft_after(FIRST) == []
    assert Follower(FIRST, limit=7).draft_after(FIRST[:2]) == FIRST[2:4]


def test_a_request_that_comes_back_finds_its_place_and_the_prompt_is_no_output():
    assert Follower([*FIRST, *SECOND, *THIRD]).draft_after([*FIRST, 1, *SECOND]) == THIRD[:8]
    assert Follower([*FIRST, 1, *SECOND, 1, *THIRD]).draft_after([1], prompt=SECOND) == SECOND[:8]


def test_nothing_is_left_of_a_rows_last_prediction():
    earlier = Follower([*FIRST, 1, *SECOND, *THIRD])
    earlier.decode([*FIRST, 2, *SECOND, *THIRD])
    assert Follower([7, 8, 1, 9], earlier.state).draft_after([7]) == [8, 1, 9]


def test_a_long_run_of_accepted_tokens_is_no_replacement():
    text = list(range(100, 160))
    follower = Follower(text)
    for length in (10, 29, 49):
        follower.draft_after(text[:length])
    assert (follower.state.progress.old == -1).all()


def one_draft(tokens, probs, parents=None, width=4):
    tokens, probs, padded = (jnp.array([[*field, *[0] * width][:width]]) for field in (tokens, probs, parents or []))
    return Draft(tokens, probs, (probs > 0).sum(1), padded if parents else None)


def merged(draft, guess):
    """Returns each path's chance, and who has it."""
    result, sources = jax.device_get(jax.jit(merge)(draft, guess))
    assert (result.parents is None) == (draft.parents is None)
    chances = {path: np.exp(score) for path, score in paths_of(result, 0).items()}
    return chances, dict(zip(chances, sources[0].tolist(), strict=False))


def test_a_tree_takes_the_likeliest_nodes_of_both():
    draft = one_draft([1, 2, 3], [0.6, 0.3, 0.5], parents=[-1, -1, 0])
    chances, sources = merged(draft, one_draft([1, 4], [0.8, 0.7]))
    assert chances == pytest.approx({(1,): 0.8, (1, 4): 0.56, (1, 3): 0.8 * 0.3 * 0.5, (2,): 0.2 * 0.3}, abs=1e-4)
    assert sources == {(1,): [True, True], (1, 4): [False, True], (1, 3): [True, False], (2,): [True, False]}


@pytest.mark.parametrize(("sure", "chain"), [(0.9, (1, 7, 8)), (0.2, (1, 2, 3))])
def test_a_chain_follows_the_likelier_even_if_the_drafter_claims_certainty(sure, chain):
    chances, _ = merged(one_draft([1, 2, 3], [1.0, 1.0, 1.0]), one_draft([1, 7, 8], [0.9, sure, 0.9]))
    assert list(chances) == [chain[:1], chain[:2], chain]
