"""How many real JSON schemas compile, and whether their grammars take the instances that they should.

FOLDER has a JSON file for each: its `schema`, and `tests` that each have `data` and say whether it is `valid`.
"""

import argparse
import collections
import json
import random
from pathlib import Path

import transformers

from sdjax import StructuredOutputsParams
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its tokenizer is read")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    compiled = 0
    counts: collections.Counter[tuple[bool, bool]] = collections.Counter()  # These are by validity and verdict.
    for path in random.Random(args.seed).sample(sorted(args.folder.glob("*.json")), args.count):
        case = json.loads(path.read_text())
        try:
            grammar = compiler.submit(GrammarSource.of(StructuredOutputsParams(json=case["schema"]))).result()
        except ValueError as error:
            print(f"{path.name}: {str(error).splitlines()[0]}")
            continue
        compiled += 1
        for test in case.get("tests", ()):
            tokens = tokenizer.encode(json.dumps(test["data"], ensure_ascii=False), add_special_tokens=False)
            matcher = grammar.start.deep_copy()
            counts[test["valid"], matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()] += 1
    print(f"{compiled} of {args.count} schemas compile")
    for is_valid, noun in ((True, "valid"), (False, "invalid")):
        print(f"{noun} instances: {counts[is_valid, True]} accepted, {counts[is_valid, False]} refused")


if __name__ == "__main__":
    main()
