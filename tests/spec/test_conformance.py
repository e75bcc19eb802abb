"""The check passes what ships, and names each kind of fault."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from sdjax import SamplingParams, spec
from sdjax.models import load_model
from sdjax.spec import conformance
from tests.support.heads import head
from tests.support.helpers import draft, generate, ids, ngram, plain_llm, small_llm, tiny
from tests.support.proposers import Bigram, Bushy


def folder():
    return tiny(vocab_size=8, num_hidden_layers=5)


@functools.cache
def target():
    return load_model(folder())


SMALL_TREE = {"num_speculative_tokens": 3, "num_tree_nodes": 12}
CONFIGS = {
    "ngram": lambda: ngram(prompt_lookup_max=3),
    "auto": lambda: {"method": "auto", "model": tiny(vocab_size=8, num_hidden_layers=5, noise=0.3), **SMALL_TREE},
    "standard": lambda: draft(folder(), rejection_sample_method="standard"),
    "eagle3": lambda: draft(head("eagle3", "speculators", folder()).folder, num_tree_nodes=7),
    "dflash": lambda: draft(head("dflash", "speculators", folder()).folder),
    "dspark": lambda: draft(head("dspark", "speculators", folder()).folder, num_tree_nodes=7),
    "medusa": lambda: draft(head("medusa", "vllm", folder()).folder),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.matrix_except("ngram")
def test_the_proposers_that_ship_conform(name):
    proposer, weights = spec.load_drafter(target(), **CONFIGS[name]())
    stats = spec.check_proposer(proposer, target(), [ids(7, vocab=8) * 3], weights, max_tokens=14)
    assert 0 < stats.num_accepted_tokens <= stats.num_draft_tokens
    assert stats.num_emitted_tokens == stats.num_accepted_tokens + stats.num_drafts


@pytest.mark.matrix
def test_it_loads_a_folder_and_takes_prompts_of_any_length():
    stats = spec.check_proposer(Bushy(2), folder(), [[3], [1, 2, 3] * 30], max_tokens=12)
    assert stats.tokens_per_step > 1


@dataclasses.dataclass(frozen=True)
class Tally(spec.Proposer):
    """Drafts the sum of what it has absorbed, with one fault or none."""

    fault: str = ""

    @property
    def branches(self):
        return self.fault in ("late parent", "too deep")

    @property
    def nodes(self):
        return self.depth + self.branches

    def init(self, weights, paging):
        if self.fault == "reads weights":
            weights + 1
        return {"absorbed": jnp.zeros(paging.rows, int), "sum": jnp.zeros(paging.rows, int)}

    def reset(self, state, row, cached):
        total = state["sum"] if self.fault == "no reset" else state["sum"].at[row].set(0)
        return {"absorbed": state["absorbed"].at[row].set(cached), "sum": total}

    def absorb(self, weights, state, requests, news):
        absorbed, total = (state[key].at[requests.row].get(mode="clip") for key in ("absorbed", "sum"))
        runs = news.unabsorbed(requests, absorbed)
        tokens = requests.tokens.at[runs.row, absorbed[runs.row] + runs.index].get(mode="clip")
        total = total.at[runs.row].add(jnp.where(runs.live, tokens, 0)) + (self.fault == "counts steps")
        mode = "clip" if self.fault == "clips writes" else "drop"
        return {
            "absorbed": state["absorbed"].at[requests.row].set(absorbed + runs.counts, mode="drop"),
            "sum": state["sum"].at[requests.row].set(total + (self.fault == "clips writes"), mode=mode),
        }

    def observe(self, state, requests, accepted, logits):
        if self.fault != "logits by row":
            return state
        best = jnp.where(accepted.count > 0, logits[: requests.num_rows].argmax(1), 0)
        return state | {"sum": state["sum"].at[requests.row].add(best, mode="drop")}

    def propose(self, weights, state, requests):
        rows, fault = requests.num_rows, self.fault
        value = state["sum"][:rows] if fault == "by place" else state["sum"].at[requests.row].get(mode="clip")
        if fault == "reads ahead":
            value += requests.tokens_at(requests.length[:, None])[:, 0]
        if fault == "whole batch":
            value += requests.tokens[:, :3].sum()
        if fault == "first row":
            value += requests.tokens_at(requests.length[:, None] - 1)[0]
        if fault == "squeezes":
            value = value.squeeze()
        if fault == "python if" and value[0] > 0:
            value += 1
        if fault == "retypes":
            state = state | {"sum": state["sum"] * 0.5}
        shape = (rows, self.nodes + (fault == "too wide"))
        tokens = jnp.broadcast_to(value[:, None] % 8 + 8 * (fault == "big token"), shape)
        probs = jnp.full(shape, jnp.nan if fault == "nan" else 0.5)
        parents = jnp.broadcast_to(jnp.arange(self.nodes) - (fault == "too deep"), shape) if self.branches else None
        return spec.Draft(tokens, probs, jnp.full(rows, self.nodes * (fault != "silent")), parents), state


@pytest.mark.matrix
def test_a_proposer_with_state_conforms():
    assert spec.check_proposer(Tally(2), target(), max_tokens=12).num_accepted_tokens


@dataclasses.dataclass(frozen=True)
class Unusual(spec.Proposer):
    """It computes in `bind`, reads a window, and keeps keys and a shared array that only seems to have rows."""

    def bind(self, weights, embedding, head):
        return embedding.dense().argmax(1) % 8

    def init(self, weights, paging):
        return jax.random.split(jax.random.key(0), paging.rows), jnp.zeros(conformance._ROWS, weights.dtype)

    def observe(self, state, requests, accepted, logits):
        return state[0], state[1] + accepted.count.sum()

    def propose(self, weights, state, requests):
        window = jax.lax.dynamic_slice_in_dim(requests.tokens, 0, 200, axis=1)
        tokens = weights[window[:, : self.depth]]
        return spec.Draft(tokens, jnp.ones(tokens.shape), jnp.full(requests.num_rows, self.depth)), state


@pytest.mark.matrix
def test_what_the_check_passes_the_engine_runs():
    assert spec.check_proposer(Unusual(2), target(), max_tokens=8).num_drafts
    llm, prompt = small_llm(folder(), {"proposer": Unusual(2)}), ids(9, vocab=8)
    params = SamplingParams(temperature=5, seed=0, max_tokens=60)
    assert generate(llm, [prompt], params) == generate(plain_llm(folder()), [prompt], params)
    assert llm.spec_stats().num_accepted_tokens


FAULTS = {
    "reads weights": "init, given only its weights' shapes, fails",
    "python if": "fails under jit: Attempted boolean conversion",
    "retypes": r"keep the state's form.*int32\[6\].*float32\[6\]",
    "too wide": "declares nodes=2",
    "big token": "outside the vocabulary of 8",
    "nan": "between 0 and 1",
    "late parent": "-1 or an earlier node",
    "too deep": "declares depth=2, but drafted 3 deep",
    "reads ahead": "past `requests.length`",
    "by place": "row or its neighbours",
    "whole batch": "row or its neighbours",
    "first row": "row or its neighbours",
    "logits by row": "row or its neighbours",
    "squeezes": "fails under jit",
    "clips writes": r"another request's row of state\['sum'\]",
    "counts steps": "split over steps",
    "no reset": "had the row before",
    "silent": "never drafted",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault):
    weights = jnp.zeros(3) if fault == "reads weights" else None
    with pytest.raises(spec.ConformanceError, match=FAULTS[fault]):
        spec.check_proposer(Tally(2, fault), target(), weights=weights, max_tokens=8)


@pytest.mark.parametrize(
    ("proposer", "message"),
    [(Tally, "an instance"), (Tally(2.0), "depth must be an integer"), (Tally(64), "nodes <= 63")],
)
def test_bad_settings_are_named(proposer, message):
    with pytest.raises(spec.ConformanceError, match=message):
        spec.check_proposer(proposer, target())


@pytest.mark.parametrize(
    ("begin_scope", "message"),
    [
        (lambda self, state, initial, scope: state, "its scope's last holder"),
        (lambda self, state, initial, scope: initial, "the text of another scope"),
    ],
    ids=["forgets nothing", "one table for all"],
)
def test_a_false_promise_to_keep_scopes_apart_is_named(begin_scope, message):
    promising = type("Promising", (Bigram,), {"begin_scope": begin_scope})
    with pytest.raises(spec.ConformanceError, match=message):
        spec.check_proposer(promising(2, 8), target(), max_tokens=8)


@pytest.mark.quick
def test_only_a_state_that_is_known_to_keep_scopes_apart_is_trusted():
    def init(self, weights, paging):
        return jnp.zeros(8)

    init.__module__ = "sdjax.spec.proposers.new"
    assert all(kind(2).keeps_scopes_apart for kind in (spec.Ngram, spec.DraftModel, spec.Suffix, spec.Recycle))
    assert type("Narrower", (spec.DraftModel,), {})(2).keeps_scopes_apart
    assert not type("Learning", (spec.DraftModel,), {"init": init})(2).keeps_scopes_apart
