import subprocess
import sys
import weakref

import numpy as np
import pytest

from sdjax import StructuredOutputsParams
from sdjax.text.grammar import GrammarMatcher
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

pytestmark = pytest.mark.quick


@pytest.fixture
def compiled():
    tokenizer = tokenizer_of(next(iter(KINDS)))
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    return lambda **wanted: compiler.submit(GrammarSource.of(StructuredOutputsParams(**wanted))).result(60)


def test_only_equal_constraints_share_a_grammar(compiled):
    kinds = [
        {"json": "{}"},
        {"json": "{}", "disable_any_whitespace": True},
        {"json": "{}", "whitespace_pattern": " "},
        {"grammar": 'start: "a"'},
        {"regex": 'start: "a"'},
    ]
    grammars = [compiled(**kind) for kind in kinds]
    assert len(set(grammars)) == len(kinds)
    assert [compiled(**kind) for kind in kinds] == grammars


def test_the_grammar_used_longest_ago_is_forgotten_unless_a_request_holds_it(compiled):
    held, used, unused = compiled(regex="h"), weakref.ref(compiled(regex="a")), weakref.ref(compiled(regex="b"))
    for count in range(1, 33):
        assert compiled(regex="a") is used()
        compiled(regex="c" * count)
    assert (compiled(regex="h"), compiled(regex="a"), None) == (held, used(), unused())


def test_a_constraint_that_fails_does_not_stop_the_next(compiled):
    with pytest.raises(ValueError, match="cannot be used"):
        compiled(regex="(")
    assert compiled(regex="a").allows_drafts


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "minLength": 10**9, "pattern": "a"}, "it is too complex for llguidance's lexer"),
        ({"type": "integer", "multipleOf": 123456789}, "it has too many digits"),
        ({"oneOf": [{"type": "null"}, {"const": None}]}, "no value fits the schema"),
    ],
)
def test_a_schemas_error_ends_with_its_cause(compiled, schema, cause):
    with pytest.raises(ValueError, match=rf"{cause}\Z"):
        compiled(json=schema)


def test_the_process_ends_while_a_constraint_compiles():
    script = """
import threading
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

begun = threading.Event()
GrammarCompiler._compile = lambda self, source: (begun.set(), threading.Event().wait())
tokenizer = tokenizer_of(next(iter(KINDS)))
GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id]).submit(GrammarSource("regex", "a"))
begun.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.matrix
def test_the_log_says_when_a_grammar_is_too_ambiguous_to_follow(compiled, caplog):
    tokenizer = tokenizer_of(next(iter(KINDS)))
    matcher = GrammarMatcher(compiled(grammar="start: e\ne: e e | e e e | /[a-z]/"))
    masks = np.ones((1, -(-len(tokenizer) // 32)), np.uint32)
    matcher.fill(masks, [tokenizer.convert_tokens_to_ids("a")] * 2000)
    assert not masks.any()
    assert "cannot be followed any further" in caplog.text and "aaa" not in caplog.text
