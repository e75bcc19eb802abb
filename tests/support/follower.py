"""Follows texts through the grammar that the engine compiles for a chat request."""

import numpy as np

from sdjax import SamplingParams
from sdjax.text.grammar import GrammarMatcher
from tests.support.chats import USER, VOCAB_SIZE, scripted


class Follower:
    """It has the grammar that the engine would follow for such a request."""

    def __init__(self, form, has_markers=True, structured_outputs=None, **keywords):
        self.llm, self.script = scripted(form, has_markers, stride=999)
        self.params = SamplingParams(max_tokens=3000, structured_outputs=structured_outputs)
        self.keywords = keywords
        self.read("")
        self.grammar = self.llm.llm_engine.inputs.grammars.submit(self.script.sequence.grammar).result()

    def read(self, reply):
        self.script.reply = reply
        return self.llm.chat(USER, self.params, use_tqdm=False, **self.keywords)[0].outputs[0]

    def allowed(self, matcher, tokens):
        masks = np.empty((1, VOCAB_SIZE // 32), np.uint32)
        matcher.fill(masks, tokens)
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))

    def takes(self, text):
        tokens, matcher = [*self.script.encode(text), 1], GrammarMatcher(self.grammar)
        return all(token in self.allowed(matcher, tokens[:place]) for place, token in enumerate(tokens))

    def walk(self, seed):
        """Writes at random. Now and then it writes a closing mark, where it can, so that it comes to an end."""
        rng, matcher, tokens = np.random.default_rng(seed), GrammarMatcher(self.grammar), []
        texts = [
            '"',
            "}",
            "]",
            ":",
            "</think>",
            "<channel|>",
            "<|eom|>",
            '<|"|>',
            "\n</parameter>",
            "</atem:parameter>",
            "</param>",
            "<|end|>",
        ]
        closings, pending = [[1], *map(self.script.encode, texts)], []
        while tokens[-1:] != [1]:
            allowed = self.allowed(matcher, tokens)
            if not pending and len(allowed) > 40 and rng.random() < 0.5:
                pending = list(closings[rng.integers(len(closings))])
            pending = pending if pending and pending[0] in allowed else [int(rng.choice(allowed))]
            tokens.append(pending.pop(0))
        return tokens[:-1]
