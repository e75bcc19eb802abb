"""DSpark in its authors' layouts. `test_speculators.py` compares it with that package's own model."""

import json
from pathlib import Path

import pytest

from sdjax import SamplingParams, spec
from sdjax.models import load_model
from tests.support.assistants import gemma_dspark, small_vocabulary
from tests.support.drafts import run_checking_drafts
from tests.support.heads import head
from tests.support.helpers import (
    assert_idle,
    copy_of,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    small_llm,
    timed_as_a_large_model,
    tiny,
)


def target():
    return tiny(vocab_size=8, num_hidden_layers=5)


def authors():
    return head("dspark", "authors", target())


def loaded(folder, **fields):
    return spec.load_drafter(load_model(target()), model=copy_of(authors().folder, folder, **fields))[0]


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
@pytest.mark.matrix_except("qwen3")
def test_trees_equal_the_references_and_are_accepted(family):
    model, folder, reference, depth = target(), authors().folder, authors().reference, 4
    if family == "gemma4":
        model, (folder, reference), depth = small_vocabulary(family), gemma_dspark(), 3
    llm = small_llm(model, draft(folder, depth, num_tree_nodes=9), family == "qwen3", max_model_len=64)
    prompts = [ids(35, vocab=8), ids(3, vocab=8)]
    results = run_checking_drafts(llm, reference, prompts, [greedy(14), SamplingParams(seed=1, max_tokens=20)])
    assert results[0].outputs[0].token_ids == reference_greedy(model, prompts[0], 14)
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats().num_draft_tokens
    assert_idle(llm)


@pytest.mark.matrix
def test_it_serves_auto():
    llm = timed_as_a_large_model(small_llm(target(), {"method": "auto", "model": authors().folder}, max_model_len=64))
    assert generate(llm, [ids(9, vocab=8)], greedy(40)) == [reference_greedy(target(), ids(9, vocab=8), 40)]
    assert "DSpark" in llm.llm_engine.info.proposers and llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
def test_specforges_nested_keys_mean_what_the_authors_do(tmp_path):
    fields = json.loads(Path(authors().folder, "config.json").read_text())
    nested = {name: fields[name] for name in ("markov_rank", "markov_head_type", "mask_token_id", "target_layer_ids")}
    changes = dict.fromkeys(nested) | {"dflash_config": nested | {"projector_type": "dspark", "attention_mode": "gqa"}}
    proposer = loaded(tmp_path / "nested", architectures=["DSparkDraftModel"], **changes)
    assert proposer == loaded(tmp_path / "flat")
    assert (proposer.depth, proposer.first_slot, proposer.feature_layers) == (4, 0, (1, -1))


@pytest.mark.quick
@pytest.mark.parametrize("fields", [{"sample_from_anchor": False}, {"dspark_bonus_anchor": True}], ids=str)
def test_a_block_whose_last_token_guesses_nothing_is_one_shallower(fields, tmp_path):
    proposer = loaded(tmp_path, **fields)
    assert (proposer.depth, proposer.first_slot) == (3, 1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"markov_head_type": "lstm"}, "markov_head_type='lstm'"),
        ({"markov_rank": -1}, "markov_rank"),
        ({"markov_rank": 16}, "markov_w1.weight .* has shape"),
        ({"markov_rank": 0}, "no use for.*markov_head"),
        ({"dflash_config": {"attention_mode": "mla"}}, "attention_mode='mla'"),
        ({"dflash_config": {"projector_type": "domino"}}, "projector_type='domino'"),
        ({"target_layer_ids": None}, "must list the target's layers"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused(fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, **fields)
