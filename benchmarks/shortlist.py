"""What share of a text's tokens a head's shortlist has. It only tokenizes. docs/drafters.md has the figures."""

import argparse
from pathlib import Path

import jax
import numpy as np

from sdjax.models import Checkpoint
from sdjax.ops.shortlist import LikelyTokens
from sdjax.spec.proposers.shortlist import likely_tokens, own_tokens

PROMPT = 512  # A file's first tokens stand for the prompt, and the next for the reply.
REPLY = 1024


def coverage(tokens: np.ndarray, likely: LikelyTokens, own: int) -> float:
    """Returns the share of the reply's tokens that are likely, or among the `own` of the text before them."""

    @jax.jit
    def is_own(position: int) -> jax.Array:
        text = jax.numpy.asarray(tokens)
        return (own_tokens(text[None], jax.numpy.array([position]), likely, own) == text[position]).any()

    is_likely = np.isin(tokens, likely.ids)
    return float(np.mean([is_likely[position] or is_own(position) for position in range(PROMPT, len(tokens))]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--size", type=int, help="as the speculative_config key shortlist_size")
    args = parser.parse_args()
    checkpoint = Checkpoint(args.model)
    likely = likely_tokens(checkpoint.config().vocab_size, args.size)
    if likely is None:
        parser.error("this model and size give no shortlist")

    tokenizer = checkpoint.tokenizer()
    print(f"{'file':24} {'likely':>7} {'+256':>7} {'+1024':>7}")
    for file in args.files:
        tokens = np.array(tokenizer.encode(file.read_text(), add_special_tokens=False)[: PROMPT + REPLY])
        if len(tokens) <= PROMPT:
            parser.error(f"{file} needs more than {PROMPT} tokens")
        shares = [np.isin(tokens[PROMPT:], likely.ids).mean(), *(coverage(tokens, likely, own) for own in (256, 1024))]
        print(f"{file.name:24}", *(f"{share:7.1%}" for share in shares))


if __name__ == "__main__":
    main()
