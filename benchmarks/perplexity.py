"""A model's perplexity on a text, under each of several engine options.

It scores as llama.cpp's llama-perplexity does: the text is cut into chunks, and the second half of each counts.
"""

import argparse
import json
import math
from pathlib import Path

from sdjax import LLM, SamplingParams


def perplexity(llm: LLM, text: str, length: int, most_chunks: int) -> tuple[float, int]:
    tokens = llm.get_tokenizer().encode(text)
    starts = range(0, len(tokens) - length + 1, length)[:most_chunks]
    chunks = [{"prompt_token_ids": tokens[start : start + length]} for start in starts]
    logprobs = [
        result.prompt_logprobs[place][result.prompt_token_ids[place]].logprob
        for result in llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        for place in range(length // 2 + 1, length)
    ]
    return math.exp(-sum(logprobs) / len(logprobs)), len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--engine", type=json.loads, action="append", metavar="JSON", help="keywords of an LLM")
    parser.add_argument("--length", type=int, default=512, help="the tokens of a chunk")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")
    for options in args.engine or [{}]:
        with LLM(**{"model": args.model, "max_model_len": args.length + 1, "max_num_seqs": 1} | options) as llm:
            value, count = perplexity(llm, text, args.length, args.chunks)
        print(f"{json.dumps(options)}: {value:.4f} over {count} tokens", flush=True)


if __name__ == "__main__":
    main()
