"""A new kind of mixer, with a state of its own, that is added from outside the package.

It keeps a decaying sum: h = DECAY * h + in_proj(x), and its output is out_proj(tanh(h)).
"""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx, struct
from safetensors.torch import save_file

from sdjax.cache.batch import NO_ROW, put_rows, take_rows
from sdjax.cache.paged import Paging
from sdjax.cache.recurrent import Places, RecurrentState
from sdjax.models import family, load_model
from sdjax.models.families import known_families, register_family
from sdjax.models.layers.mixers import mixer_for, register_mixer
from sdjax.models.layers.weights import Linear
from sdjax.models.specs import AttentionSpec, MixerSpec
from tests.support.helpers import FOLDER, assert_idle, draft, greedy, ids, run, small_llm, tiny

DECAY = 0.9


@dataclasses.dataclass(frozen=True)
class SumSpec(MixerSpec):
    size: int


class SumState(struct.PyTreeNode, RecurrentState):
    sums: jax.Array  # [rows, size]: each row's h after its last committed token. It is the history of `Places`.
    node_inputs: jax.Array  # [pending nodes, size]: `replay` takes the accepted ones in.
    node_sums: jax.Array  # [pending nodes, size]: a node's children go on from its h.

    history = 1

    def extend(self, places, inputs):
        """Returns each token's h, and the new state. Only committed tokens reach `sums`."""
        no_nodes = jnp.full(len(inputs), NO_ROW)
        own, parent = (places.nodes.own, places.nodes.before[:, 0]) if places.nodes else (no_nodes, no_nodes)
        from_history = take_rows(self.sums, places.in_history[:, 0])

        def add_token(token, carry):
            in_batch, of_nodes = carry
            # The token before it is in just one of these places. The others give zeros.
            before = take_rows(in_batch, places.in_batch[token, 0]) + take_rows(of_nodes, parent[token])
            h = DECAY * (before + from_history[token]) + inputs[token]
            return in_batch.at[token].set(h), put_rows(of_nodes, own[token, None], h[None])

        h, node_sums = jax.lax.fori_loop(0, len(inputs), add_token, (jnp.zeros_like(inputs), self.node_sums))
        sums = put_rows(self.sums, places.to_history, h)
        return h, SumState(sums, put_rows(self.node_inputs, own, inputs), node_sums)

    def replay(self, places, accepted):
        return self.extend(places, take_rows(self.node_inputs, accepted))[1]

    def copy_row(self, source, destination):
        return self.replace(sums=self.sums.at[destination].set(self.sums[source]))


class DecayingSum(nnx.Module):
    name = "self_attn"

    def __init__(self, spec, hidden_size, eps, source):
        self.in_proj = Linear(source, hidden_size, {"in_proj": spec.size})
        self.out_proj = Linear(source, spec.size, {"out_proj": hidden_size})

    @staticmethod
    def empty_state(spec, dtype, backend, paging):
        counts = paging.state_rows, paging.pending_nodes, paging.pending_nodes
        return SumState(*(jnp.zeros((count, spec.size), jnp.float32) for count in counts))

    @staticmethod
    def paged_view(spec, cache, state, batch):
        return Places.of(batch, state.history)

    @staticmethod
    def whole_view(spec, positions):
        return positions.reshape(-1)

    def __call__(self, x, view, state, live, backend):
        inputs = self.in_proj.in_float32(x, live)
        if state is None:
            _, h = jax.lax.scan(add_to_sum, jnp.zeros_like(inputs[0]), (inputs, view))
        else:
            h, state = state.extend(view, inputs)
        return self.out_proj.update(jnp.tanh(h).astype(x.dtype), live, backend), state


def add_to_sum(h, token):
    inputs, position = token
    h = jnp.where(position == 0, 0, DECAY * h) + inputs
    return h, h


def read_summing_llama(hf):
    """Its first layer has the new mixer, and its second has attention."""
    layer = family.llama_layer(hf)
    return family.decoder_config(hf, [dataclasses.replace(layer, mixer=SumSpec(hf.sum_size)), layer])


@pytest.fixture(scope="module", autouse=True)
def registered():
    register_mixer(SumSpec, DecayingSum)
    register_family(family.Family("llama", ("SummingLlamaForCausalLM",), read_summing_llama))
    yield
    known_families.cache_clear()


class TorchSum(torch.nn.Module):
    """The reference, in closed form and with no state."""

    def __init__(self):
        super().__init__()
        self.in_proj, self.out_proj = torch.nn.Linear(64, 24, bias=False), torch.nn.Linear(24, 64, bias=False)
        rng = np.random.default_rng(0)
        for weight in self.parameters():
            weight.data = torch.tensor(rng.normal(0, 0.15, weight.shape), dtype=torch.float32)

    def forward(self, hidden_states, **unused):
        position = torch.arange(hidden_states.shape[1])
        weights = torch.tril(DECAY ** (position[:, None] - position[None, :]))
        return self.out_proj(torch.tanh(weights @ self.in_proj(hidden_states))), None


@functools.cache
def summing_llama(noise=0.0):
    """Returns a checkpoint's folder, and a function from tokens to the reference's logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(noise=noise))
    model.model.layers[0].self_attn = TorchSum()
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    fields = model.config.to_dict() | {"architectures": ["SummingLlamaForCausalLM"], "sum_size": 24}
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(model.state_dict(), folder / "model.safetensors")
    return str(folder), lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy()


def test_a_new_mixer_writes_the_references_text_through_trees_chunks_and_the_prefix_cache():
    folder, logits_of = summing_llama()
    drafter, _ = summing_llama(noise=0.1)
    llm = small_llm(folder, draft(drafter, num_tree_nodes=7), max_model_len=192, block_size=8)
    prompts = [ids(1), ids(9), ids(46)]
    results = run(llm, prompts, greedy(20)) + run(llm, prompts[-1:], greedy(20))
    for result in results:
        prompt, text = result.prompt_token_ids, result.outputs[0].token_ids
        assert logits_of(prompt + text)[len(prompt) - 1 : -1].argmax(1).tolist() == text
    assert results[-1].num_cached_tokens == 40
    stats = llm.spec_stats()
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert_idle(llm)


def test_a_new_mixer_gives_the_references_logits_with_no_cache():
    folder, logits_of = summing_llama()
    logits = jax.jit(lambda model: model(np.array([ids(12), ids(12, 1)])))(load_model(folder))
    np.testing.assert_allclose(logits, [logits_of(ids(12)), logits_of(ids(12, 1))], atol=1e-4)


def test_a_mixer_that_is_unknown_or_taken_or_has_a_bare_state_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"MixerSpec has no mixer.*register_mixer"):
        mixer_for(MixerSpec())
    with pytest.raises(ValueError, match="AttentionSpec has the mixer Attention already"):
        register_mixer(AttentionSpec, DecayingSum)
    monkeypatch.setattr(DecayingSum, "empty_state", lambda *arguments: np.zeros(3))
    with pytest.raises(TypeError, match="RecurrentState, not ndarray"):
        load_model(summing_llama()[0]).make_cache(Paging(1, 1))
