"""How much of their speed eight free requests keep while eight others in their batch follow grammars.

The others are asked for JSON, with a schema each or with none, in turns. One that ends is replaced, so the batch always
has 16. The figure is the median over the rounds of the ratio of the free requests' speeds.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

from sdjax import LLM, RequestOutputKind, SamplingParams

_HALF = 8
_TOPICS = ("rivers", "bread", "chess", "bees", "trains", "volcanoes", "violins", "comets")


def schema_of(topic: str) -> dict[str, Any]:
    """Returns a schema with free text, bounded text, numbers, a choice and an array of objects."""
    fact = {
        "title": {"type": "string", "maxLength": 40},
        "year": {"type": "integer", "minimum": 0, "maximum": 2100},
        "kind": {"enum": ["history", "science", "culture"]},
        "text": {"type": "string"},
    }
    item = {"type": "object", "properties": fact, "required": list(fact), "additionalProperties": False}
    facts = {"type": "array", "items": item, "minItems": 8}
    return {"type": "object", "properties": {topic: facts}, "required": [topic], "additionalProperties": False}


class Batch:
    """Runs the 16 requests on one engine."""

    def __init__(self, llm: LLM, tokens: int) -> None:
        self._llm = llm
        self._engine = llm.llm_engine
        self._tokens = tokens
        self._ids = itertools.count()

    def free_speed(self, has_grammars: bool, seed: int) -> float:
        """Returns the tokens per second of a free request, from when all 16 have begun until one of those ends."""
        self._llm.reset_draft_history()
        others = {self._add_other(topic, has_grammars, seed): topic for topic in _TOPICS}
        free = [self._add(f"Write an essay about {topic}.", seed, self._tokens, ignore_eos=True) for topic in _TOPICS]
        unbegun = {*others, *free}
        began, count, has_ended = 0.0, 0, False
        while not has_ended:
            is_timed = not unbegun
            for result in self._engine.step():
                unbegun.discard(result.request_id)
                if result.request_id in free:
                    count += len(result.outputs[0].token_ids) * is_timed
                    has_ended |= result.finished
                elif result.finished:
                    topic = others.pop(result.request_id)
                    others[self._add_other(topic, has_grammars, seed + 1)] = topic
            if not is_timed:
                began = time.perf_counter()
        seconds = time.perf_counter() - began
        self._engine.abort_request([*others, *free])
        return count / _HALF / seconds

    def _add_other(self, topic: str, has_grammar: bool, seed: int) -> str:
        keywords = {"structured_outputs": {"json": schema_of(topic)}} if has_grammar else {"ignore_eos": True}
        return self._add(f"List facts about {topic} as JSON.", seed, 8 * self._tokens, **keywords)

    def _add(self, question: str, seed: int, max_tokens: int, **keywords: Any) -> str:
        messages = [{"role": "user", "content": question}]
        prompt = self._llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        delta = RequestOutputKind.DELTA
        params = SamplingParams(temperature=0.7, seed=seed, max_tokens=max_tokens, output_kind=delta, **keywords)
        request_id = str(next(self._ids))
        self._engine.add_request(request_id, prompt, params)
        return request_id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--speculative-config", help='such as "auto"')
    parser.add_argument("--tokens", type=int, default=48, help="of each free request")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    sizes = {"max_model_len": 8 * args.tokens + 128, "max_num_seqs": 2 * _HALF}
    llm = LLM(args.model, speculative_config=args.speculative_config, **sizes)
    batch = Batch(llm, args.tokens)
    for has_grammars in (False, True):  # These compile the programs and the grammars.
        batch.free_speed(has_grammars, seed=args.rounds)
        llm.llm_engine.finish_compiling()

    ratios = []
    for seed in range(args.rounds):
        order = (False, True) if seed % 2 else (True, False)
        speeds = {has_grammars: batch.free_speed(has_grammars, seed) for has_grammars in order}
        ratios.append(speeds[True] / speeds[False])
        print(f"{speeds[False]:.1f} tokens/s beside free requests, {speeds[True]:.1f} beside grammars", flush=True)
    print(f"they keep {statistics.median(ratios):.0%} of their speed ({min(ratios):.0%} to {max(ratios):.0%})")


if __name__ == "__main__":
    main()
