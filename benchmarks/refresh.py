"""How much of a stale drafter's lost acceptance `refresh` wins back, on prompts that it has not seen.

The policy moves by a few steps of supervised training towards replies in capital letters.
"""

import argparse
import time

import jax
import numpy as np
import optax

from sdjax import LLM, RequestOutput, SamplingParams
from sdjax.models import Decoder, load_model
from sdjax.train import refresh

SUBJECTS = (
    *("rivers", "bread", "the moon", "chess", "bees", "trains", "winter", "libraries", "volcanoes", "coffee"),
    *("sleep", "bridges", "whales", "painting", "money", "forests", "radio", "football", "deserts", "clocks"),
    *("gardens", "ships", "music", "owls", "paper", "cities", "tea", "storms", "schools", "glass"),
    *("horses", "maps", "salt", "islands", "bicycles", "cheese"),
)
FORMS = (
    "Tell me about {}.",
    "Why do people care about {}?",
    "Give me a surprising fact about {}.",
    "Explain {} to a child.",
)
WIDTH = 96


def replies(llm: LLM, subjects: tuple[str, ...], choices: int) -> list[RequestOutput]:
    chats = [[{"role": "user", "content": form.format(subject)}] for subject in subjects for form in FORMS]
    params = [SamplingParams(n=choices, temperature=0.8, seed=seed, max_tokens=64) for seed in range(len(chats))]
    return llm.chat(chats, params, use_tqdm=False)


def measure(llm: LLM, name: str) -> list[str]:
    llm.spec_stats(reset=True)
    texts = [result.outputs[0].text for result in replies(llm, SUBJECTS[:8], 1)]
    print(f"{name}: acceptance {llm.spec_stats().draft_acceptance_rate:.3f}, as in {texts[0][:80]!r}", flush=True)
    return texts


def moved_policy(llm: LLM, model: str, steps: int) -> Decoder:
    optimizer = optax.adam(1e-4)

    @jax.jit
    def update(policy: Decoder, state: optax.OptState, tokens: jax.Array, learned: jax.Array) -> tuple:
        gradient = jax.grad(lambda policy: -(policy.logprobs(tokens) * learned).mean())(policy)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(policy, updates), state

    policy = load_model(model, dtype="float32", kernels="reference")
    state = jax.device_put(optimizer.init(policy), jax.devices()[0])
    examples = replies(llm, SUBJECTS[8 : 8 + steps], 1)
    for step in range(steps):
        tokens, learned = np.zeros((2, len(FORMS), WIDTH), np.int32)
        for row, result in enumerate(examples[step * len(FORMS) :][: len(FORMS)]):
            text = (result.prompt_token_ids + llm.get_tokenizer().encode(result.outputs[0].text.upper()))[:WIDTH]
            tokens[row, : len(text)] = text
            learned[row, len(result.prompt_token_ids) : len(text)] = 1
        policy, state = update(policy, state, tokens, learned)
    return policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--policy-steps", type=int, default=6)
    args = parser.parse_args()
    config = {"model": args.drafter, "num_speculative_tokens": 3}
    llm = LLM(args.model, dtype="float32", speculative_config=config, max_model_len=128)
    measure(llm, "Fresh")
    llm.update_weights(moved_policy(llm, args.model, args.policy_steps))
    texts = measure(llm, "Stale")
    rollouts = replies(llm, SUBJECTS[8:], 1)
    llm.llm_engine.finish_compiling()
    started = time.perf_counter()
    print(refresh(llm, rollouts), f"in {time.perf_counter() - started:.0f} s")
    print("Same texts:", measure(llm, "Refreshed") == texts)


if __name__ == "__main__":
    main()
