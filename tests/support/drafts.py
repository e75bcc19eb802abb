"""Compares each draft that an engine makes with what a reference's logits lead to."""

from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from sdjax.sampling import noise
from tests.support.helpers import core_of, run

GUMBEL = jax.jit(noise.gumbel)


def expected_draft(reference, text, depth, width, nodes, key=None, expanded=None):
    """Each path of the draft with its log-probability, by a plain beam search. `key` samples at temperature 1.

    Each node has `width` children. Of a level, as many are `expanded`, unless that is stated.
    """
    seen, frontier = {}, {(): 0.0}
    for length in range(len(text), len(text) + depth):
        level, gumbel = {}, 0 if key is None else np.asarray(GUMBEL(key[None], np.array([length]), np.arange(256)))[0]
        for path, score in frontier.items():
            logits = reference(text, list(path))
            gumbel = gumbel if key is None else gumbel[: len(logits)]
            logprobs = log_softmax(logits + gumbel * (width > 1))
            level |= {
                (*path, token): score + logprobs[token] for token in np.argsort(-logits - gumbel)[:width].tolist()
            }
        seen, frontier = seen | level, dict(sorted(level.items(), key=lambda item: -item[1])[: expanded or width])
    return {path: score for path, score in sorted(seen.items(), key=lambda item: -item[1])[:nodes] if score > -np.inf}


def paths_of(drafts, row):
    paths, count = [((), 0.0)], drafts.count[row]
    for node in range(count):
        path, score = paths[node if drafts.parents is None else drafts.parents[row, node] + 1]
        paths.append(((*path, drafts.tokens[row, node].item()), score + np.log(drafts.probs[row, node])))
    return dict(paths[1:])


def run_checking_drafts(llm, reference, prompts, params, expanded=None):
    core, checked = core_of(llm), set()
    core.async_scheduling, step, proposer = False, core.step, core.runner.programs.proposer

    def step_and_check(show_compiling):
        updates = step(show_compiling)
        rows = jax.device_get(core.runner.state.rows).unpack(core.runner.programs.row_format)
        for sequence in [core.scheduler.sequences[update.id] for update in updates if not update.finish]:
            if core.scheduler.policy.sizes[sequence.row]:
                key = None if sequence.given.params.is_greedy else rows.sampling.key[sequence.row]
                shape = proposer.depth, proposer.width, proposer.nodes
                expected = expected_draft(reference, sequence.tokens, *shape, key, expanded)
                assert paths_of(rows.draft, sequence.row) == pytest.approx(expected, abs=2e-3)
                checked.add(sequence)
        return updates

    with mock.patch.object(core, "step", step_and_check):
        results = run(llm, prompts, params)
    assert len(checked) == len(prompts)
    return results
