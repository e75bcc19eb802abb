import dataclasses
import html.parser

import pytest

from sdjax import SamplingParams, StructuredOutputsParams, spec
from sdjax.core.messages import DraftRecord
from sdjax.frontend.tracer import Tracer
from sdjax.outputs import CompletionOutput, RequestMetrics, RequestOutput
from sdjax.tracing import Trace, TracedStep, TracedToken
from tests.support.helpers import (
    core_of,
    draft,
    generate,
    greedy,
    ids,
    metric,
    ngram,
    plain_llm,
    reference_greedy,
    repetitive,
    run,
    shared_llm,
    small_llm,
    timed_as_a_large_model,
    tiny,
    with_tokenizer,
)


def assert_adds_up(result):
    """The trace tells the same story as the tokens and the counters, which come by another way."""
    counts = [0] * len(result.metrics.spec_token_acceptance_counts)
    for output in result.outputs:
        assert [token.token_id for token in output.trace.tokens] == output.token_ids
        for step in output.trace.steps:
            assert [one.token_id for one in step.tokens] == output.token_ids[step.start :][: len(step.tokens)]
            path = [index for index, node in enumerate(step.draft) if node.accepted]
            assert [step.draft[index].parent for index in path] == [-1, *path][:-1]
            drafted = [token.token_id for token in step.tokens if token.origin == "draft"]
            assert drafted == [step.draft[index].token_id for index in path][: len(step.tokens)]
            assert all(node.proposers for node in step.draft)
            for depth in range(len(path) + any(node.verified for node in step.draft)):
                counts[depth] += 1
    assert counts == result.metrics.spec_token_acceptance_counts
    steps = [step for output in result.outputs for step in output.trace.steps]
    rejected = [depth for step in steps if (depth := depth_of_rejection(step.draft))]
    assert [rejected.count(depth) for depth in range(len(counts))] == result.metrics.spec_token_rejection_counts


def depth_of_rejection(draft):
    """The depth of the verified nodes under the last accepted one, if there are any."""
    last = max((index for index, node in enumerate(draft) if node.accepted), default=-1)
    return next((node.depth for node in draft if node.verified and node.parent == last), None)


@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.matrix_except("False")
def test_a_trace_holds_the_draft_models_own_continuations_through_preemption(like_gpu):
    drafter, prompts = tiny(noise=0.1), [ids(21), ids(5), ids(40)]
    llm = small_llm(tiny(), draft(drafter), like_gpu, block_size=4, num_gpu_blocks_override=24, max_model_len=80)
    results = run(llm, prompts, [greedy(30, trace=True), greedy(30), greedy(30, trace=True)])
    assert metric(llm, "num_preemptions")
    assert results[1].outputs[0].trace is None
    origins = set()
    for prompt, result in zip(prompts[::2], results[::2], strict=True):
        output = result.outputs[0]
        assert output.token_ids == reference_greedy(tiny(), prompt, 30)
        assert_adds_up(result)
        for step in output.trace.steps:
            expected = reference_greedy(drafter, prompt + output.token_ids[: step.start], 3)
            assert [node.token_id for node in step.draft] in ([], expected)
            verified, accepted = (sum(getattr(node, name) for node in step.draft) for name in ("verified", "accepted"))
            own = "plain" if not verified else "bonus" if accepted == verified else "correction"
            assert [token.origin for token in step.tokens] == ([*["draft"] * accepted, own])[: len(step.tokens)]
            origins |= {token.source for token in step.tokens}
    assert origins == {"DraftModel", "correction", "bonus", "plain"}


@dataclasses.dataclass(frozen=True)
class Sevens(spec.Proposer):
    def propose(self, weights, state, requests):
        empty = spec.Draft.empty(requests.num_rows, self.depth, branches=False)
        return spec.Draft(empty.tokens + 7, empty.probs + 0.6, empty.count + self.depth), state


@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.matrix
def test_each_node_of_a_merged_tree_names_those_that_drafted_it(like_gpu):
    target, prompt = tiny(vocab_size=8), ids(12, vocab=8)
    llm = timed_as_a_large_model(small_llm(target, {"method": "auto", "proposer": Sevens(2)}, like_gpu))
    params = SamplingParams(temperature=0.7, seed=1, max_tokens=60, n=2)
    (result,) = run(llm, [prompt], dataclasses.replace(params, trace=True))
    assert result.outputs[0].token_ids == generate(plain_llm(target), [prompt], params)[0]
    assert_adds_up(result)
    trace, sevens = result.outputs[0].trace, 0
    assert trace.proposers == ("Suffix", "Recycle", "Sevens")
    for step in trace.steps:
        paths = []
        for node in step.draft:
            paths.append([*(paths[node.parent] if node.parent >= 0 else []), node.token_id])
            assert node.depth == len(paths[-1])
            assert ("Sevens" in node.proposers) == (paths[-1] in ([7], [7, 7]))
            sevens += "Sevens" in node.proposers
    assert sevens
    assert {"Suffix", "Recycle"} <= {name for token in trace.tokens for name in token.proposers}
    assert sum(trace.counts().values()) == 60


def test_tracing_adds_one_program_and_only_when_it_is_asked_for(compilations):
    llm, prompts = small_llm(tiny(), ngram()), [repetitive(20)]
    expected, programs = generate(llm, prompts, greedy()), len(core_of(llm).runner.compiler)
    assert not [name for name in compilations if "snapshot" in name]
    assert generate(llm, prompts, greedy(trace=True)) == expected
    assert len(core_of(llm).runner.compiler) == programs + 1
    assert [name for name in compilations if "snapshot" in name]


def test_tokens_texts_add_up_to_the_text_and_a_stream_has_each_step_once():
    llm, params = shared_llm(with_tokenizer(tiny()), draft(tiny(noise=0.1))), greedy(60, ignore_eos=True, trace=True)
    (whole,) = llm.generate("Grüße", params, use_tqdm=False)[0].outputs
    assert "".join(token.text for token in whole.trace.tokens) == whole.text
    assert any(not token.text for token in whole.trace.tokens)  # a part of a character
    chunks = [chunk.outputs[0] for chunk in llm.stream("Grüße", params)]
    assert [token for chunk in chunks for token in chunk.trace.tokens] == whole.trace.tokens
    assert all(len(chunk.trace.tokens) == len(chunk.token_ids) for chunk in chunks)

    stop = whole.text[20:22]
    (stopped,) = llm.generate("Grüße", dataclasses.replace(params, stop=[stop]), use_tqdm=False)[0].outputs
    assert "".join(token.text for token in stopped.trace.tokens).startswith(stopped.text + stop)


def test_nodes_that_a_grammar_rules_out_are_dropped_from_the_draft():
    llm = shared_llm(with_tokenizer(tiny()), draft(tiny(noise=0.1)))
    params = greedy(20, trace=True, structured_outputs=StructuredOutputsParams(regex="[a-z]{30}"))
    (result,) = llm.generate("a", params, use_tqdm=False)
    assert_adds_up(result)
    nodes = [node for step in result.outputs[0].trace.steps for node in step.draft]
    assert 0 < len(nodes) < 3 * (len(result.outputs[0].trace.steps) - 2)
    assert all(node.text.isascii() and node.text.islower() for node in nodes)


def test_without_a_drafter_every_token_is_plain():
    (result,) = run(plain_llm(tiny()), [ids(5)], greedy(4, trace=True))
    trace = result.outputs[0].trace
    assert (trace.proposers, trace.counts(), len(trace.steps)) == ((), {"plain": 4}, 4)
    assert trace.steps[0].root == f"[{ids(5)[-1]}]"


@pytest.mark.parametrize(
    ("verified", "path", "origin"),
    [(3, [1], "bonus"), (3, [0], "correction"), (2, [0], "bonus"), (3, [], "correction")],
)
def test_the_targets_token_is_a_bonus_where_no_child_was_verified(verified, path, origin):
    tracer, tokens = Tracer(("A",), None, [1], greedy()), [5, 6, 7]
    record = DraftRecord(tokens, [-1, -1, 0], [0.5] * 3, [[1]] * 3, verified, path)
    tracer.record(record, [*(tokens[node] for node in path), 9], 0, False)
    assert tracer.steps[0].tokens[-1].origin == origin


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.spans = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()
        self._last = dict(attributes)

    def handle_data(self, data):
        self.spans.append((data, self._last))


def test_text_stays_text_in_a_notebook_and_each_source_has_its_colour():
    name, texts = '<b onclick="x">', ["</pre><script>alert(1)</script>", "&amp; $x$", '"><img src=x>', "\x1b\u202e\n"]
    origins = [("draft", (name,)), ("draft", ("B", name)), ("correction", ()), ("bonus", ())]
    tokens = tuple(TracedToken(1, text, *origin) for text, origin in zip(texts, origins, strict=True))
    output = CompletionOutput(0, "", [], trace=Trace((name, "B"), (TracedStep(0, "", (), tokens),)))
    page = Page(RequestOutput("0", "<i>", [1], None, [output], True, RequestMetrics(0))._repr_html_())
    assert (set(page.tags), page.attributes) == ({"pre", "span"}, {"style", "title"})
    assert page.spans[0][0] == "<i>"
    shown = [(text, attributes["style"]) for text, attributes in page.spans if "title" in attributes]
    assert [text for text, _ in shown] == [*texts[:3], "\\x1b\\u202e\n"]
    assert len({style for _, style in shown}) == 4
    assert (f" {name}: 1 ", {"style": shown[0][1]}) in page.spans


def test_an_output_without_a_trace_has_no_html():
    (result,) = run(plain_llm(tiny()), [ids(5)], greedy(2))
    assert result._repr_html_() is result.outputs[0]._repr_html_() is None
