"""A model's perplexity on the texts of a prompt file, with its own weights and with int8."""

import argparse
import math

from sdjax import LLM, SamplingParams, bench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", metavar="FILE")
    parser.add_argument("--limit", type=int, metavar="N")
    args = parser.parse_args()
    texts = [prompt.text for prompt in bench.read_prompts(args.prompts, args.limit)]
    for quantization in ("none", "int8"):
        with LLM(args.model, quantization=quantization, max_model_len=2048, max_num_seqs=4) as llm:
            results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        logprobs = [
            entry[token].logprob
            for result in results
            for token, entry in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        ]
        print(f"{quantization}: {math.exp(-sum(logprobs) / len(logprobs)):.4f} over {len(logprobs)} tokens", flush=True)


if __name__ == "__main__":
    main()
