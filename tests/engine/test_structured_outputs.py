import json
import math
import re

import jsonschema
import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.sampling_params import StructuredOutputsParams
from tests.support.helpers import (
    assert_idle,
    assert_same_output,
    draft,
    greedy,
    joined,
    metric,
    plain_llm,
    reference_logits,
    shared_llm,
    timed_as_a_large_model,
    tiny,
    with_tokenizer,
)

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "tags": {"enum": [[1, 2], "é", None]}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
# Each constraint, and an independent check of a finished text.
CASES = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"json": json.dumps(SCHEMA), "disable_any_whitespace": True}, lambda text: text.startswith('{"name":"')),
    ({"regex": r"[a-f]{12}-\d{2,9}"}, lambda text: re.fullmatch(r"[a-f]{12}-\d{2,9}", text)),
    ({"choice": ['say "yes"', "no 🙂", "no"]}, lambda text: text in ('say "yes"', "no 🙂", "no")),
    ({"grammar": 'start: "(" WORD ("," WORD)~3 ")"\nWORD: /[x-z]{3}/'}, re.compile(r"\((\w{3},){3}\w{3}\)").fullmatch),
    ({"grammar": 'root ::= "a" [0-9] [0-9] "b"'}, re.compile(r"a\d\db").fullmatch),
    ({"grammar": 'start: word "!"\nword[stop="b"]: /[a-c]*/'}, re.compile(r"[ac]*b!").fullmatch),
]


def folder():
    return with_tokenizer(tiny())


def mixed_params():
    constrained = [
        SamplingParams(structured_outputs=StructuredOutputsParams(**keys), max_tokens=220, logprobs=1, **values)
        for keys, _ in CASES
        for values in ({"temperature": 0}, {"seed": 3, "n": 2, "top_k": 20})
    ]
    return [greedy(60), *constrained, greedy(60)]


def test_a_text_fits_its_constraint():
    results = plain_llm(folder()).generate(["Say:"] * len(mixed_params()), mixed_params(), use_tqdm=False)
    for index, result in enumerate(results[1:-1]):
        for output in result.outputs:
            assert output.finish_reason == "stop"
            assert CASES[index // 2][1](output.text), output.text


def test_it_is_the_best_allowed_token_of_transformers_logits():
    llm = plain_llm(folder())
    (result,) = llm.generate("Say:", greedy(structured_outputs={"regex": "[a-f]{9}"}), use_tqdm=False)
    tokens, allowed = result.outputs[0].token_ids, np.array(llm.get_tokenizer().convert_tokens_to_ids(list("abcdef")))
    logits = reference_logits(folder(), result.prompt_token_ids + tokens)[len(result.prompt_token_ids) - 1 :]
    assert tokens == [*allowed[logits[:9, allowed].argmax(1)].tolist(), 1]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (lambda: draft(tiny(noise=0.1), num_tree_nodes=12), {"like_gpu": True, "num_gpu_blocks_override": 16}),
        (lambda: {"method": "auto", "adaptive": True}, {"num_gpu_blocks_override": 16}),
    ],
    ids=["async tree", "auto"],
)
@pytest.mark.matrix_except("auto")
def test_speculation_writes_the_text_of_plain_constrained_decoding(config, options):
    llm, params = shared_llm(folder(), config(), max_model_len=256, **options), mixed_params()
    if config().get("adaptive"):
        timed_as_a_large_model(llm)
    expected = plain_llm(folder()).generate(["Say:"] * len(params), params, use_tqdm=False)
    before = metric(llm, "generation_tokens")
    running = llm.stream("Say:", params[0])  # so that a step is in flight when the first constraint arrives
    chunks = [next(running), next(running)]
    results = llm.generate(["Say:"] * len(params), params, use_tqdm=False)
    assert_same_output(joined(chunks + list(running)), expected[0].outputs[0])
    for got, plain in zip(results, expected, strict=True):
        for pair in zip(got.outputs, plain.outputs, strict=True):
            assert_same_output(*pair)
    assert sum(sum(result.metrics.spec_token_acceptance_counts[1:]) for result in results[1:-1]) > 10
    written = [*expected[0].outputs, *(output for result in results for output in result.outputs)]
    assert metric(llm, "generation_tokens") - before == sum(len(output.token_ids) for output in written)
    assert_idle(llm)


@pytest.mark.quick
def test_processed_logprobs_are_those_of_the_allowed_tokens():
    llm = shared_llm(folder(), draft(tiny()), logprobs_mode="processed_logprobs")
    params = SamplingParams(
        structured_outputs={"regex": "([ab][^0-9])*"}, logprobs=2, seed=0, max_tokens=40, min_tokens=40
    )
    params.allowed_token_ids = llm.get_tokenizer().convert_tokens_to_ids(list("abcd"))
    (output,) = llm.generate("Say:", params, use_tqdm=False)[0].outputs
    shares = [sum(math.exp(one.logprob) for one in entry.values()) for entry in output.logprobs]
    assert shares[::2] == pytest.approx([1] * 20, abs=1e-4)
    assert max(shares[1::2]) < 0.9999
    assert llm.spec_stats().num_accepted_tokens > 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regx": "a"}, "did you mean 'regex'"),
        ({"regex": "(a"}, "cannot be used"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is"),
        ({"choice": []}, "choice must not be empty"),
        ({"choice": ["\ud800"]}, "valid string"),
        ({"json": "{"}, "JSON schema"),
        ({"json": {"type": "nonsense"}}, "cannot be used"),
        ({"json": {"$ref": "other.json"}}, "cannot be used"),
        ({"json": '{"items":' * 101 + "{}" + "}" * 101}, "nested more than"),
        ({"grammar": "start: missing"}, "cannot be used"),
    ],
)
def test_a_bad_constraint_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        plain_llm(folder()).generate("Say:", SamplingParams(structured_outputs=keys), use_tqdm=False)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    grammar = "start: A0\n" + "".join(f"A{i}: A{i + 1}\n" for i in range(50_000)) + 'A50000: "ok"'
    (result,) = plain_llm(folder()).generate("Say:", greedy(structured_outputs={"grammar": grammar}), use_tqdm=False)
    assert result.outputs[0].text == "ok"
    links = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}, {"type": "string"}]} for i in range(12_000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"12000": {}}}
    with pytest.raises(ValueError, match="cannot be used"):
        plain_llm(folder()).generate("Say:", greedy(structured_outputs={"json": schema}), use_tqdm=False)
