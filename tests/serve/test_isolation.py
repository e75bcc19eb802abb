"""No client of a server learns anything of another from its own drafts, chunks or usage."""

import json
from unittest import mock

import pytest

from sdjax import SamplingParams
from sdjax.core.speculation.cost_model import CostModel
from sdjax.serve import Server
from tests.support.fake_core import fake_llm
from tests.support.helpers import core_of, ids, run, small_llm, tiny, with_tokenizer
from tests.support.proposers import Bigram
from tests.support.serving import ask

KEYS = ["first", "second"]
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


class KnownMachine(CostModel):
    """The planner's clock, fixed: a step costs what this says, and no timing changes that."""

    def __init__(self):
        super().__init__()
        self.steps = 1000

    def seconds(self, load):
        return 1 + 0.04 * load.tokens + 0.02 * load.passes + 0.01 * load.drafts

    def record(self, load, seconds):
        pass


def on_a_known_machine(llm):
    core = core_of(llm)
    if planner := getattr(core.scheduler.policy, "planner", None):
        planner.costs, planner.random = KnownMachine(), lambda: 0.5
        planner._timed_steps = 1000
        core._timer.read = lambda *_: 1.0
    return llm


def conversation(server, llm, prompt, key="first", **fields):
    """Returns all that can be seen of one request: each step's draft, verified nodes and tokens, and the usage."""
    core, steps = core_of(llm), []
    take_tokens = core.scheduler.take_tokens

    def noting(*result):
        plan, _ = core.scheduler._in_flight[0]
        drafts = core.runner.read_drafts()
        updates = take_tokens(*result)
        steps.extend((drafts.of(work.row), work.tokens) for work in plan.scheduled if work.logits)
        steps.extend(one.tokens for one in updates)
        return updates

    body = {"prompt": prompt, "max_tokens": 120, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | fields
    with mock.patch.object(core.scheduler, "take_tokens", noting):
        status, text = ask(server, "/v1/completions", body, **{"x-api-key": key})
    *chunks, last = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    sent = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert status == 200
    assert sent == [token for step in steps if isinstance(step, list) for token in step]
    return steps, last["usage"]


DRAFTERS = {
    "auto": lambda: {"method": "auto", "num_speculative_tokens": 4, "num_tree_nodes": 7},
    "auto with a draft model": lambda: {"method": "auto", "model": tiny(noise=0.1), "num_speculative_tokens": 3},
    "a user's proposer": lambda: {"proposer": Bigram(3, 256)},
}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.matrix_except("auto", "a user's proposer")
def test_a_clients_drafts_chunks_and_usage_are_the_same_whatever_another_wrote_before(drafter):
    llm = on_a_known_machine(small_llm(with_tokenizer(tiny()), DRAFTERS[drafter]()))
    topic, other_topic = ids(40), ids(47, seed=1)
    clients = [
        ({"key": "first", "cache_salt": "same"}, {"key": "second", "cache_salt": "same"}),
        ({"cache_salt": "hers"}, {"cache_salt": "his"}),
        ({"user": "her"}, {"user": "him"}),
    ]
    with Server(llm, port=0, api_key=KEYS, warmup=False) as server:
        for her, him in clients:
            seen = []
            for number, (hers, length) in enumerate([(topic, 120), (other_topic, 25)]):
                his = {name: value + str(number) * (name == "cache_salt") for name, value in him.items()}
                own = her | {"cache_salt": his["cache_salt"]} if her.get("key") else her
                llm.reset_prefix_cache()
                conversation(server, llm, hers, **own, max_tokens=length)
                llm.spec_stats(reset=True)
                seen.append(conversation(server, llm, topic, **his))
            assert seen[0] == seen[1], her
            assert llm.spec_stats().num_accepted_tokens  # He still drafts from his own text.

        # The same comparison does show what a client has written itself.
        first, again = (conversation(server, llm, topic, cache_salt="own") for _ in range(2))
        assert len(again[0]) < len(first[0])
        assert [usage["prompt_tokens_details"]["cached_tokens"] for _, usage in (first, again)] == [0, 32]


@pytest.mark.parametrize(
    "config", [{"method": "suffix", "num_speculative_tokens": 4}, {"proposer": Bigram(3, 256)}], ids=["suffix", "own"]
)
def test_requests_that_run_together_learn_only_within_their_salts(config):
    llm = small_llm(tiny(), config)
    params = SamplingParams(seed=0, max_tokens=48, trace=True)

    def steps_of_the_later(first_salt, later_salt):
        """It follows the first through the same text, at a distance."""
        first = llm.stream(
            {"prompt_token_ids": ids(9), "cache_salt": first_salt}, SamplingParams(seed=0, max_tokens=300)
        )
        for _ in range(50):
            next(first)
        (result,) = llm.generate({"prompt_token_ids": ids(9), "cache_salt": later_salt}, params, use_tqdm=False)
        first.close()
        return len(result.outputs[0].trace.steps)

    assert steps_of_the_later("a", "a") < 30
    assert steps_of_the_later("b", "c") > 40


def test_the_index_of_a_scope_that_is_gone_carries_nothing_over():
    llm = small_llm(tiny(), {"method": "recycle", "num_speculative_tokens": 4, "share_between_requests": False})
    steps = []
    for _ in range(3):
        run(llm, [ids(9)], SamplingParams(seed=0, max_tokens=60))
        steps.append(llm.spec_stats(reset=True))
    assert steps[0] == steps[1] == steps[2]


def shares(first, second, **speculation):
    """Returns whether two requests to one server share pages, and whether they share what drafters learn."""
    llm = fake_llm(options={"speculative_config": {"method": "auto", **speculation}})
    core, added = core_of(llm), []
    core.script = lambda sequence: added.append(sequence) or [5] * sequence.limit
    with Server(llm, port=0, api_key=KEYS) as server:
        for fields in (dict(first), dict(second)):
            path, key = fields.pop("path", "/v1/chat/completions"), fields.pop("key", "first")
            body = {"input": "Hello", "max_output_tokens": 1} if path == "/v1/responses" else CHAT
            assert ask(server, path, body | fields, **{"x-api-key": key})[0] == 200
    return added[0].salt == added[1].salt, added[0].scope == added[1].scope


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, (True, False)),
        ({"cache_salt": "s"}, {"cache_salt": "s"}, (True, True)),
        ({"cache_salt": "s"}, {}, (False, False)),
        ({}, {"key": "second"}, (False, False)),
        ({"cache_salt": "s"}, {"cache_salt": "s", "key": "second"}, (False, False)),
        ({"user": "a"}, {"user": "b"}, (False, False)),
        ({"user": "a", "cache_salt": "s"}, {"user": "b", "cache_salt": "s"}, (False, True)),
        ({"user": "a"}, {"cache_salt": "a"}, (False, False)),
        ({"user": "a"}, {"path": "/v1/responses", "safety_identifier": "a"}, (True, False)),
        ({}, {"path": "/v1/responses", "user": "a"}, (False, False)),
        ({"user": "a"}, {"path": "/v1/messages", "metadata": {"user_id": "a"}}, (True, False)),
        ({"user": "a"}, {"path": "/v1/messages", "metadata": {"user_id": "b"}}, (False, False)),
        ({"cache_salt": "s"}, {"path": "/v1/messages", "cache_salt": "s"}, (True, True)),
    ],
    ids=str,
)
def test_who_shares_what(first, second, expected):
    assert shares(first, second) == expected


@pytest.mark.quick
def test_drafters_share_as_pages_do_or_not_at_all_if_that_is_stated():
    assert shares({}, {}, share_between_requests=True) == (True, True)
    assert shares({"user": "a"}, {"user": "b"}, share_between_requests=True) == (False, False)
    assert shares({"cache_salt": "s"}, {"cache_salt": "s"}, share_between_requests=False) == (True, False)


@pytest.mark.quick
def test_the_engines_owner_shares_nothing_with_its_servers_clients():
    llm, added = fake_llm(), []
    core_of(llm).script = lambda sequence: added.append(sequence) or [5] * sequence.limit
    llm.generate(["a", "b"], use_tqdm=False)
    with Server(llm, port=0) as server:
        assert ask(server, "/v1/completions", {"prompt": "a"})[0] == 200
    assert [(one.salt == added[0].salt, one.scope == added[0].scope) for one in added[1:]] == [
        (True, True),
        (False, False),
    ]
