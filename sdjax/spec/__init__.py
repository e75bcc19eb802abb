"""Speculative decoding as pure functions. Read `step.py` first: it holds the algorithm. One step is:

    batch = make_batch(requests, size)
    logits, features, cache = score(model, cache, batch)
    accepted = accept(logits, batch.step, requests)
    cache, requests = commit(cache, requests, accepted)
    requests, state = propose(proposer, weights, state, requests, accepted, features, logits)

`draft.py`, `requests.py` and `batch.py` have the types that it works on, and `proposer.py` the protocol of drafters.
`rules/` has the acceptance rules other than the default.
`row_format.py`, `by_hand.py`, `conformance.py` and the loading of proposers run on the host, and are not pure.
"""

from sdjax.errors import ProposerError
from sdjax.host_proposer import HostProposer
from sdjax.spec.batch import Accepted, Batch, Step
from sdjax.spec.by_hand import start
from sdjax.spec.conformance import ConformanceError, check_proposer
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import News, Proposer
from sdjax.spec.proposers.draft_model import DraftModel
from sdjax.spec.proposers.merged import Merged
from sdjax.spec.proposers.ngram import Ngram
from sdjax.spec.proposers.recycle import Recycle
from sdjax.spec.proposers.registry import load_drafter
from sdjax.spec.proposers.suffix import Suffix
from sdjax.spec.requests import Requests
from sdjax.spec.rules.choice import load_rule
from sdjax.spec.rules.lenient import Guess
from sdjax.spec.step import accept, commit, make_batch, propose, score

__all__ = [
    "Accepted",
    "Batch",
    "ConformanceError",
    "Draft",
    "DraftModel",
    "Guess",
    "HostProposer",
    "Merged",
    "News",
    "Ngram",
    "Proposer",
    "ProposerError",
    "Recycle",
    "Requests",
    "Step",
    "Suffix",
    "accept",
    "check_proposer",
    "commit",
    "load_drafter",
    "load_rule",
    "make_batch",
    "propose",
    "score",
    "start",
]
