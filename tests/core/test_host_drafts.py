"""How a constraint revises a draft, and how its nodes are then counted."""

import types

import pytest

from sdjax.core.host_drafts import attribute_nodes, revise
from sdjax.core.messages import DraftRecord, SequenceUpdate
from sdjax.core.scheduler_output import FROM_DRAFTER, FROM_PREDICTION, HostDraft

pytestmark = pytest.mark.quick

BOTH = FROM_DRAFTER | FROM_PREDICTION
# Its paths are 1, 1 2, 3, 1 4, 3 5 and 1 2 6.
TREE = HostDraft(
    tokens=[1, 2, 3, 4, 5, 6],
    parents=[-1, 0, -1, 0, 2, 1],
    probs=[0.6, 0.6, 0.3, 0.4, 0.5, 0.2],
    origins=[BOTH, FROM_PREDICTION, FROM_DRAFTER, FROM_DRAFTER, FROM_DRAFTER, FROM_PREDICTION],
)


def constraint(banned=(), forced=()):
    return types.SimpleNamespace(allows=lambda path: path[-1] not in banned, forced_after=dict(forced).get)


def test_a_draft_that_is_all_allowed_stays_as_it_is():
    assert revise(TREE, constraint(), nodes=6, depth=3) == TREE


def test_a_banned_node_takes_its_descendants_along():
    assert revise(TREE, constraint(banned=[2, 3]), nodes=6, depth=3).paths() == [(), (1,), (1, 4)]


def test_a_forced_token_is_certain_and_keeps_its_origin_and_the_limits_hold():
    revised = revise(TREE, constraint(forced={(): 1, (1,): 9, (1, 9): 8}), nodes=6, depth=2)
    assert revised == HostDraft([1, 9], [-1, 0], [1.0, 1.0], [BOTH, 0])
    assert revise(TREE, constraint(), nodes=2, depth=3).paths() == [(), (1,), (1, 2)]


def test_only_verified_nodes_of_the_prediction_are_counted_and_no_drafter_gets_credit_for_them():
    update = SequenceUpdate(0, [1, 4, 7], nodes=5, accepted=2, draft=DraftRecord(odds=[[1.0]] * 6))
    attribute_nodes(update, TREE)
    assert (update.accepted_predicted, update.rejected_predicted) == (1, 1)
    assert update.draft.odds == [[1.0], [0.0], [1.0], [1.0], [1.0], [0.0]]
