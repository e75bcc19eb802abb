"""Speculative decoding as pure functions. One step is:

    batch = make_batch(requests, size)
    logits, features, cache = score(model, cache, batch)
    accepted = accept(logits, batch.step, requests)
    cache, requests = commit(cache, requests, accepted)
    requests, state = propose(proposer, weights, state, requests, accepted, features, logits)

Plain decoding is the same step with empty drafts, and without the last line.
"""

from sdjax.spec.accepting import Accepted, accept, commit
from sdjax.spec.conformance import ConformanceError, check_proposer
from sdjax.spec.methods import load_drafter
from sdjax.spec.proposers.draft_model import DraftModel
from sdjax.spec.proposers.merged import Merged
from sdjax.spec.proposers.ngram import Ngram
from sdjax.spec.proposers.recycle import Recycle
from sdjax.spec.proposers.suffix import Suffix
from sdjax.spec.proposing import News, Proposer, propose
from sdjax.spec.requests import Requests
from sdjax.spec.scoring import Batch, Step, make_batch, score
from sdjax.spec.setup import start
from sdjax.spec.tree import Draft

__all__ = [
    "Accepted",
    "Batch",
    "ConformanceError",
    "Draft",
    "DraftModel",
    "Merged",
    "News",
    "Ngram",
    "Proposer",
    "Recycle",
    "Requests",
    "Step",
    "Suffix",
    "accept",
    "check_proposer",
    "commit",
    "load_drafter",
    "make_batch",
    "propose",
    "score",
    "start",
]
