"""Reads what the front end needs of a checkpoint: its tokenizer, its EOS ids and its sampling defaults."""

import dataclasses
import functools
from typing import Any, NamedTuple

from sdjax._utils.checks import note_no_effect
from sdjax.chat.dialect import check_parser_names, reply_end_ids
from sdjax.config import Options
from sdjax.core.messages import CoreInfo
from sdjax.models import Checkpoint, DecoderConfig
from sdjax.sampling_params import SamplingParams
from sdjax.text.conversations import read_template
from sdjax.text.image_processing import ImageProcessor
from sdjax.text.image_reader import ImageReader
from sdjax.text.image_sources import MediaAccess

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class ModelFiles(NamedTuple):
    """What the front end has read of the target's checkpoint."""

    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Any  # It is None with skip_tokenizer_init.
    chat_template: str | None  # It replaces the tokenizer's.
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]

    @classmethod
    def read(cls, options: Options) -> "ModelFiles":
        """Fetches and reads the files that the options name. No weights are among them."""
        check_parser_names(options.tool_call_parser, options.reasoning_parser)
        chat_template = read_template(options.chat_template)
        checkpoint = Checkpoint.of(options)
        config = checkpoint.config()
        is_own = options.generation_config in ("auto", "vllm")
        chosen = checkpoint if is_own else checkpoint.beside(options.generation_config)
        eos_ids, defaults = _read_generation_config(checkpoint, chosen, options)
        suppressed = chosen.suppressed_tokens(config.vocab_size) or checkpoint.suppressed_tokens(config.vocab_size)
        config = dataclasses.replace(config, suppressed_tokens=suppressed)
        tokenizer = None
        if not options.skip_tokenizer_init:
            revision = options.tokenizer_revision or (None if options.tokenizer else options.revision)
            is_own = not options.tokenizer and revision == options.revision
            source = checkpoint if is_own else checkpoint.beside(options.tokenizer or options.model, revision)
            tokenizer = source.tokenizer()
            eos_ids |= reply_end_ids(tokenizer)
        return cls(checkpoint, config, tokenizer, chat_template, eos_ids, defaults)

    def image_reader(self, options: Options, core: CoreInfo) -> ImageReader:
        """Returns the reader of prompts' images, for a core that takes them or not."""
        if options.language_model_only:
            return ImageReader.blind("language_model_only is set")
        if not options.max_images:
            return ImageReader.blind("limit_mm_per_prompt allows no image")
        if not core.takes_images:
            note_no_effect({"mm_processor_kwargs": options.mm_processor_kwargs}, "on a model that takes no images")
            return ImageReader.blind()
        if self.tokenizer is None:
            return ImageReader.blind("images need a tokenizer, but skip_tokenizer_init=True")
        files = self.checkpoint
        hub = {"revision": files.revision, "token": files.token, "cache_dir": files.download_dir}
        settings = options.mm_processor_kwargs
        load = functools.partial(ImageProcessor.load, files.name, self.tokenizer, settings, files.fields(), **hub)
        access = MediaAccess(tuple(options.allowed_media_domains or ()), options.allowed_local_media_path)
        reader = ImageReader(load, options.max_images, access, max_tokens=core.max_image_tokens)
        if options.mm_processor_kwargs:  # A bad setting should fail now, and not at the first image.
            _ = reader.processor
        return reader


def _read_generation_config(
    checkpoint: Checkpoint, chosen: Checkpoint, options: Options
) -> tuple[frozenset[int], dict[str, Any]]:
    """Returns the EOS ids and the default sampling values. "vllm" keeps only the former. A folder replaces both."""
    fields = chosen.generation_config(required=chosen is not checkpoint)
    eos_ids = (checkpoint if fields["eos_token_id"] is None else chosen).eos_ids()
    defaults = {} if options.generation_config == "vllm" else _sampling_values(fields)

    overrides = dict(options.override_generation_config or {})
    unused = {name: value for name, value in overrides.items() if name not in _SAMPLING_NAMES}
    note_no_effect(unused, "in override_generation_config")
    try:
        SamplingParams(**_sampling_values(overrides))
    except ValueError as error:
        raise ValueError(f"in override_generation_config, {error}") from error
    return eos_ids, defaults | _sampling_values(overrides)


def _sampling_values(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a generation config's sampling values, under the names of `SamplingParams`."""
    return {ours: fields[theirs] for theirs, ours in _SAMPLING_NAMES.items() if fields.get(theirs) is not None}
