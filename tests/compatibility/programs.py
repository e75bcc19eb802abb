"""Programs written against the release. Each returns plain data, which `record.py` stores and the tests compare.

They use nothing but the public interface, so that they can run on any version.
"""

import dataclasses
import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sdjax import LLM, SamplingParams, spec
from sdjax.models import load_model
from sdjax.train import train

STORED = Path(__file__).parent / "stored"
MODEL = str(STORED / "model")
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}
PROMPT = "abc abc abc abc"
METHODS = ("eagle3", "medusa", "mlp_speculator")
TRAINING = {"max_length": 32, "batch_size": 4, "depth": 2, "draft_vocab_size": 200, "use_tqdm": False}
STORED_STEPS = 40

SAMPLING = [
    {"temperature": 0},
    {"seed": 0},
    {"seed": -1},
    {"seed": 2**40 + 7, "n": 2, "temperature": 0.7},
    {"seed": 1, "top_k": 5},
    {"seed": 2, "top_p": 0.5},
    {"seed": 3, "min_p": 0.2},
    {"seed": 4, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"seed": 5, "logit_bias": {70: 4.0}, "allowed_token_ids": list(range(66, 90)), "bad_words": ["ee"]},
    {"seed": 6, "stop": ["a", "b", "c"], "min_tokens": 3},
    {"seed": 7, "structured_outputs": {"regex": "[a-f]{8}"}},
    {},  # The engine's own seed decides.
]


def texts(speculative_config=None):
    """Each request's choices, and how many draft tokens were accepted."""
    with LLM(MODEL, seed=11, speculative_config=speculative_config, **SMALL) as llm:
        params = [SamplingParams(max_tokens=20, **values) for values in SAMPLING]
        results = llm.generate([PROMPT] * len(params), params, use_tqdm=False)
        choices = [[[one.token_ids, one.text, one.finish_reason] for one in result.outputs] for result in results]
        return choices, llm.spec_stats().num_accepted_tokens


@dataclasses.dataclass(frozen=True)
class EveryHook(spec.Proposer):
    """Drafts a number that depends on all that the protocol gives a proposer."""

    feature_layers = (1,)

    def bind(self, weights, embedding, head):
        return head.apply(embedding.take(jnp.arange(1)))[0].argmax() + head.dense().shape[0]

    def init(self, weights, paging):
        return jnp.zeros((paging.rows, 2), jnp.int32)

    def reset(self, state, row, cached):
        return state.at[row].set(jnp.stack([cached, 0 * cached], 1), mode="drop")

    def observe(self, state, requests, accepted, logits):
        return state.at[requests.row, 1].add(accepted.count + accepted.depth, mode="drop")

    def absorb(self, weights, state, requests, news):
        runs = news.unabsorbed(requests, state.at[requests.row, 0].get(mode="clip"))
        last = news.features_at(jnp.arange(len(requests.row)), requests.computed - 1)
        return state.at[requests.row].add(jnp.stack([runs.counts, last.argmax(1)], 1), mode="drop")

    def propose(self, weights, state, requests):
        value = (weights + state.at[requests.row].get(mode="clip").sum(1)) % 256
        tokens = jnp.tile(value[:, None], (1, self.depth))
        return spec.Draft(tokens, jnp.ones(tokens.shape), jnp.full(len(tokens), self.depth)), state


def own_proposer():
    with LLM(MODEL, speculative_config={"proposer": EveryHook(2)}, **SMALL) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(seed=0, max_tokens=8, trace=True), use_tqdm=False)
    trace = result.outputs[0].trace
    return [list(trace.proposers), [[node.token_id for node in step.draft] for step in trace.steps]]


def by_hand():
    model = load_model(MODEL, dtype="float32")
    proposer, weights = spec.load_drafter(model, model=MODEL, num_speculative_tokens=2)
    cache, requests, state = spec.start(model, [[5, 6, 7]], SamplingParams(seed=0, max_tokens=10), proposer, weights)

    @jax.jit
    def step(model, weights, cache, requests, state):
        batch = spec.make_batch(requests, size=8)
        logits, features, cache = spec.score(model, cache, batch, proposer.feature_layers)
        accepted = spec.accept(logits, batch.step, requests)
        cache, requests = spec.commit(cache, requests, accepted)
        requests, state = spec.propose(proposer, weights, state, requests, accepted, features, logits)
        return cache, requests, state, accepted

    steps = []
    while not requests.done.all():
        cache, requests, state, accepted = step(model, weights, cache, requests, state)
        steps.append(accepted.tokens[0, : accepted.count[0]].tolist())
    return steps


ROUTES = [
    ("/health", None),
    ("/version", None),
    ("/v1/models", None),
    ("/v1/models/tiny", None),
    ("/v1/completions", {"prompt": PROMPT, "seed": 0, "logprobs": 0, "echo": True, "return_token_ids": True}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "seed": 0, "max_tokens": 8}),
    ("/v1/completions", {"prompt": PROMPT, "temperature": -1}),
    ("/v1/completions", {"prompt": PROMPT, "model": "another"}),
    ("/tokenize", {"prompt": PROMPT, "return_token_strs": True}),
    ("/detokenize", {"tokens": [70, 71]}),
    ("/reset_prefix_cache", {}),
    ("/sleep?level=1", {}),
    ("/is_sleeping", None),
    ("/wake_up?tags=weights&tags=kv_cache", {}),
]
# Of these fields only the type is kept, since their values differ from run to run or may be improved.
VARYING = ("id", "created", "version", "message", "root", "token_logprobs", "top_logprobs", "text_offset")


def served():
    """The status and the JSON of each route, and the names of the metrics."""
    from sdjax.serve import Server

    config = {"model": MODEL, "num_speculative_tokens": 2}
    with (
        LLM(MODEL, speculative_config=config, enable_sleep_mode=True, **SMALL) as llm,
        Server(llm, port=0, warmup=False, served_model_name="tiny") as server,
    ):
        replies = [_ask(server.url + path, body) for path, body in ROUTES]
        with urllib.request.urlopen(f"{server.url}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return {
            "replies": replies,
            "prometheus": {line.split()[2]: line.split()[3] for line in lines if line.startswith("# TYPE vllm:")},
            "metrics": {one.name: type(one).__name__ for one in llm.get_metrics()},
            "model_config": [llm.llm_engine.model_config.model == MODEL, llm.llm_engine.model_config.max_model_len],
        }


def _ask(url, body):
    def steady(fields):
        return {name: type(value).__name__ if name in VARYING else value for name, value in fields.items()}

    try:
        reply = urllib.request.urlopen(url, None if body is None else json.dumps(body).encode())
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return [reply.status, json.loads(reply.read() or "null", object_hook=steady)]


def stored_drafter(method):
    """The first drafts of a drafter that the release trained, and their probabilities."""
    config = {"model": str(STORED / method), "num_speculative_tokens": 2}
    with LLM(MODEL, speculative_config=config, **SMALL) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=10, trace=True), use_tqdm=False)
    nodes = [node for step in result.outputs[0].trace.steps for node in step.draft]
    return {"tokens": [node.token_id for node in nodes], "probs": [node.prob for node in nodes]}


def resumed(method, folder, steps):
    """Goes on with a copy of the stored run until it has made this many steps."""
    for name in (method, "data"):
        shutil.copytree(STORED / name, folder / name, dirs_exist_ok=True)
    return train(MODEL, folder / method, method=method, steps=steps, passes=1000, data=folder / "data", **TRAINING)


def gradient():
    model = load_model(MODEL, dtype="float32", kernels="reference")
    tensors = jax.jit(jax.grad(lambda model: model(jnp.array([[5, 6, 7]]))[0, -1, 9]))(model).tensors()
    return {name: float(np.linalg.norm(value)) for name, value in tensors.items()}
