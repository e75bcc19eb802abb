"""Tokens a step when every draft is verified in full, as a GPU can afford. Prompts run in turn, from empty stores."""

import argparse
import json

from sdjax import LLM, SamplingParams, bench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("speculative_config", type=json.loads)
    parser.add_argument("--prompts", metavar="FILE")
    parser.add_argument("--max-tokens", type=int, default=100)
    args = parser.parse_args()
    config = args.speculative_config | {"adaptive": False}
    llm = LLM(args.model, speculative_config=config, max_model_len=2048, max_num_seqs=1, max_num_batched_tokens=64)
    llm.warmup()
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    for count, prompt in enumerate(bench.read_prompts(args.prompts), 1):
        llm.chat([{"role": "user", "content": prompt.text}], params, use_tqdm=False)
        print(f"{count} prompts: {llm.spec_stats().tokens_per_step:.3f} tokens a step", flush=True)


if __name__ == "__main__":
    main()
