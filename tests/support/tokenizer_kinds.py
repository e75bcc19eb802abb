"""Small tokenizers of each kind that models have. In each, ids 0 and 1 are <s> and </s>."""

import functools

import tokenizers
import transformers

KINDS = ["bytes", "sentencepiece", "added"]


@functools.cache
def tokenizer_of(kind):
    return {"bytes": byte_tokenizer, "sentencepiece": _sentencepiece, "added": _with_added_tokens}[kind]()


def byte_tokenizer(reverse=False):
    """It has one token for each byte, so that characters split over tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    vocab = {token: i for i, token in enumerate(["<s>", "</s>", *(c for c in alphabet if c not in "þÿ")])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.chat_template = "<s>" + turns + "{% if add_generation_prompt %}bot:{% endif %}"
    return tokenizer


def _sentencepiece():
    """As Llama 2's and Mistral's: a space is a mark on the next piece, and rare characters fall back to bytes."""
    pieces = ["<s>", "</s>", "▁", "a", "b", "t", "h", "e", "▁t", "▁th", "▁the", *(f"<0x{i:02X}>" for i in range(256))]
    merges, decoders = [("▁", "t"), ("▁t", "h"), ("▁th", "e")], tokenizers.decoders
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _with_added_tokens():
    """As Qwen's: some added tokens are special and some are text. As GPT-2's: spans leave out leading spaces."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "ab"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    return tokenizer
