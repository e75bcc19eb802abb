"""Prompts for vLLM's example of speculation: random tokens, a prompt file, or a data set from the hub."""

import argparse
import itertools
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from sdjax._utils.checks import check_int
from sdjax._utils.prompt_files import read_records


class SampleRequest(NamedTuple):
    """A prompt, after any chat template."""

    prompt: str
    multi_modal_data: None = None


def add_dataset_parser(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `get_samples` reads."""
    add = parser.add_argument_group("prompts").add_argument
    add("--dataset-name", choices=["random", "custom", "spec_bench", "hf"], default="random")
    add("--dataset-path", help="a prompt file, or for hf a data set whose rows have `turns` or a `prompt`")
    add("--hf-subset", help="the data set's configuration")
    add("--hf-split", default="train", help="the data set's split")
    add("--spec-bench-category", help="keeps only the prompts of this `category`")
    add("--num-prompts", type=int, default=1000, help="how many to run; too few are repeated")
    add("--no-oversample", action="store_true", help="repeats no prompt")
    add("--disable-shuffle", action="store_true", help="keeps the prompts in their order")
    add("--skip-chat-template", action="store_true", help="takes the prompts as they are")
    add("--random-input-len", type=int, default=1024, help="the tokens that a random prompt is made of")
    add("--seed", type=int, default=0, help="seeds the shuffling and the random prompts")


def get_samples(args: argparse.Namespace, tokenizer: Any) -> list[SampleRequest]:
    """Returns the prompts that the flags ask for."""
    count = check_int("--num-prompts", args.num_prompts, 1)
    rng = random.Random(args.seed)
    if args.dataset_name == "random":
        if args.dataset_path:
            raise ValueError("--dataset-path needs --dataset-name custom, spec_bench or hf")
        length = check_int("--random-input-len", args.random_input_len, 1)
        ordinary = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))
        return [SampleRequest(tokenizer.decode(rng.choices(ordinary, k=length))) for _ in range(count)]

    texts = _read_texts(args)
    if not args.disable_shuffle:
        rng.shuffle(texts)
    chosen = itertools.islice(texts if args.no_oversample else itertools.cycle(texts), count)
    return [SampleRequest(text if args.skip_chat_template else _as_turn(text, tokenizer)) for text in chosen]


def _read_texts(args: argparse.Namespace) -> list[str]:
    """Returns the text of each prompt in the file or the data set."""
    if not args.dataset_path:
        raise ValueError(f"--dataset-name {args.dataset_name} needs a --dataset-path")
    if args.dataset_name == "hf":
        import datasets

        rows = list(datasets.load_dataset(args.dataset_path, args.hf_subset, split=args.hf_split))
    else:
        rows = [record.fields | {"prompt": record.prompt} for record in read_records(args.dataset_path)]
    if category := args.spec_bench_category:
        rows = [row for row in rows if row.get("category") == category]
        if not rows:
            raise ValueError(f"{args.dataset_path} has no prompt of the category {category!r}")
    return [_first_turn(row, args.dataset_path) for row in rows]


def _first_turn(row: Mapping[str, Any], source: str) -> str:
    text = row["turns"][0] if row.get("turns") else row.get("prompt")
    if not isinstance(text, str):
        raise ValueError(f"each row of {source} needs `turns` or a `prompt` that is text, but one has {sorted(row)}")
    return text


def _as_turn(text: str, tokenizer: Any) -> str:
    messages = [{"role": "user", "content": text}]
    return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
