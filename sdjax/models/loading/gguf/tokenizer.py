"""The tokenizer and the chat template of a GGUF file. transformers builds the model, and this adds what it omits."""

import json
from typing import Any

from sdjax.models.loading.gguf.header import Header

_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# These are values of tokenizer.ggml.pre, which names the way in which text is split before its pieces are merged.
_LIKE_GPT2 = (None, "default", "gpt-2")
_DIGITS_APART = ("smollm", "refact", "starcoder")
_WITH_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")  # The file need not say so.
_WHOLE_WORDS_FIRST = (*_WITH_BOS, "smaug-bpe", "llama4", "gpt-4o")
_IN_NFC = ("qwen2", "deepseek-r1-qwen", "qwen35")


def has_tokenizer(header: Header) -> bool:
    return "tokenizer.ggml.tokens" in header.metadata


def read_tokenizer(header: Header) -> Any:
    from transformers import PreTrainedTokenizerFast

    def field(key: str, default: Any = None) -> Any:
        return header.metadata.get(f"tokenizer.{key}", default)

    tokens = field("ggml.tokens")
    ids = {name: field(f"ggml.{kind}_token_id") for name, kind in _SPECIAL.items()}
    special = {name: tokens[index] for name, index in ids.items() if index is not None and 0 <= index < len(tokens)}
    usually_adds_bos = field("ggml.model") in ("llama", "gemma4") or field("ggml.pre") in _WITH_BOS
    adds_bos = field("ggml.add_bos_token", usually_adds_bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=_backend(header),
        chat_template=_chat_templates(header),
        add_bos_token=adds_bos and "bos_token" in special,
        add_eos_token=field("ggml.add_eos_token", False) and "eos_token" in special,
        clean_up_tokenization_spaces=False,
        **special,
    )


def _chat_templates(header: Header) -> str | dict[str, str] | None:
    """Returns the chat template, or a dict of them if the model has further ones, such as "tool_use"."""
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): text for name, text in header.metadata.items() if name.startswith(f"{key}.")}
    default = header.metadata.get(key)
    return {"default": default} | named if named and default else default


def _prepends_space(fields: dict[str, Any]) -> bool:
    """Returns whether a tokenizer.json is SentencePiece's, as transformers builds it whatever the file says."""
    return (fields["pre_tokenizer"] or {}).get("prepend_scheme") in ("first", "always")


def _backend(header: Header) -> Any:
    from tokenizers import Tokenizer, normalizers, pre_tokenizers
    from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    names = {f"tokenizer.{key}": name for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items()}
    described = {name: header.metadata[key] for key, name in names.items() if key in header.metadata}
    split = described.get("pre_tokenizer_type")
    is_byte_level = described.get("tokenizer_type") == "gpt2"
    if is_byte_level and split not in (*_LIKE_GPT2, *_DIGITS_APART, *GGUF_PRE_TOKENIZER_SPLITS):
        raise ValueError(f"its pre-tokenizer {split!r} is not supported; name the original model with tokenizer=")
    fields = json.loads(convert_gguf_tokenizer(header.architecture, described)[0].to_str())

    # transformers' classes add special tokens of their own, which the model may not have.
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] < len(described["tokens"])]
    if split in _WHOLE_WORDS_FIRST:
        fields["model"]["ignore_merges"] = True
    if header.metadata.get("tokenizer.ggml.add_space_prefix") is False and _prepends_space(fields):
        fields["pre_tokenizer"]["prepend_scheme"] = "never"
        fields["decoder"]["decoders"] = [step for step in fields["decoder"]["decoders"] if step["type"] != "Strip"]
    backend = Tokenizer.from_str(json.dumps(fields))
    if split in _DIGITS_APART:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if split in _IN_NFC:
        backend.normalizer = normalizers.NFC()
    return backend
