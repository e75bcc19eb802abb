"""Finds a checkpoint's files, in a folder or on the hub, and reads its JSON. No code from it is ever run."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sdjax.config import Options, SpeculativeConfig
from sdjax.models.config import DecoderConfig
from sdjax.models.families import read_config
from sdjax.models.loading.fingerprints import fingerprint, model_files_in
from sdjax.models.loading.formats import read_scheme
from sdjax.models.loading.formats.scheme import Scheme
from sdjax.models.loading.gguf.config import check_header, config_fields, generation_fields
from sdjax.models.loading.gguf.drafters import check_drafter_header, drafter_fields, is_drafter
from sdjax.models.loading.gguf.header import Header, read_header, read_streamed_header
from sdjax.models.loading.gguf.names import GgufName, all_parts, mtp_file_for, name_for
from sdjax.models.loading.gguf.tokenizer import has_tokenizer, read_tokenizer

_WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model's files, in a folder or on the hub.

    Files are fetched only when asked for, so a model can be refused before its weights are downloaded.

    Args:
        name: A folder, a hub id, a GGUF file or repo:QUANT.
        revision: A branch, tag or commit on the hub.
        token: The hub's token. By default its library finds one.
        download_dir: Where the hub's files are kept. By default it is its library's cache.
        overrides: Values that replace those of config.json.

    Example:
        tokenizer = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer()
    """

    name: str | os.PathLike[str]
    revision: str | None = None
    _: dataclasses.KW_ONLY
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    download_dir: str | os.PathLike[str] | None = None
    overrides: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, options: Options) -> "Checkpoint":
        """Returns the target that an engine's options name."""
        return cls(
            options.model,
            options.revision,
            token=options.hf_token,
            download_dir=options.download_dir,
            overrides=options.hf_overrides,
        )

    def beside(self, name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Returns another checkpoint, which is fetched with the same token and into the same folder."""
        return Checkpoint(name, revision, token=self.token, download_dir=self.download_dir)

    def __str__(self) -> str:
        return os.fspath(self.name)

    def fields(self) -> dict[str, Any]:
        """Returns the fields of config.json, or their equivalents in a GGUF file."""
        fields = self._json("config.json")
        if fields is None:
            raise ValueError(f"{self} has no config.json; give a Hugging Face checkpoint, a .gguf file or repo:QUANT")
        return fields

    def config(self) -> DecoderConfig:
        """Returns the model's architecture. Raises ValueError if sdjax cannot run it, or cannot read its weights."""
        fields = self.fields()
        with self._naming_config():
            config = read_config(fields)
        _ = self.scheme  # A format that cannot be read is refused now.
        return config

    @property
    def config_name(self) -> str:
        """What errors call the source of its config."""
        return "metadata" if self.gguf else "config.json"

    @functools.cached_property
    def scheme(self) -> Scheme | None:
        """How its safetensors are quantised, if they are."""
        stated = self._quantization_config()
        with self._naming_config():
            return read_scheme(stated) if stated else None

    @property
    def is_prequantized(self) -> bool:
        return bool(self.gguf or self.scheme)

    @property
    def gguf(self) -> Header | None:
        """The header of its GGUF file, if its name means one. It is read again if the file has changed."""
        return read_header(self._gguf_parts) if self._gguf_parts else None

    @functools.cached_property
    def _gguf_parts(self) -> list[Path]:
        name = GgufName.parse(self.name)
        if name and name.is_place_alone:
            name = name.with_default(self._list_files())
        return self.beside(name.place, self.revision).gguf_files(name) if name else []

    def gguf_files(self, name: GgufName) -> list[Path]:
        """Returns the parts of the GGUF model that the name means. This checkpoint must be the name's `place`."""
        parts = all_parts(name.file or name.choose(self._list_files()))
        for header in filter(None, map(self._header_on_hub, parts)):
            (check_drafter_header if is_drafter(header) else check_header)(header)
        files = []
        for part in parts:
            if not (file := self._file(part)):
                raise ValueError(f"{self} lacks {part}, which is a part of the model")
            files.append(file)
        return files

    def mtp_sibling(self) -> "Checkpoint | None":
        """Returns the `mtp-` file that was published beside its GGUF file, if any. That file is not yet fetched."""
        if (name := GgufName.parse(self.name)) is None or not self._gguf_parts:
            return None
        place, own = self.beside(name.place, self.revision), self._gguf_parts[0]
        if folder := place._folder:  # noqa: SLF001
            files = os.listdir(folder) if name.file else place._list_files()  # noqa: SLF001
            found = mtp_file_for(own.name, files, is_only_model=False)
            return self.beside(folder / found) if found else None
        found = mtp_file_for(own.name, place._list_files(), is_only_model=True)  # noqa: SLF001
        return self.beside(name_for(name.place, found), self.revision) if found else None

    def generation_config(self, required: bool = False) -> dict[str, Any]:
        """Returns the fields of generation_config.json, with config.json's EOS ids if it names none."""
        fields = self._json("generation_config.json")
        if fields is None and required:
            raise ValueError(f"{self} has no generation_config.json")
        fields = fields or {}
        if fields.get("eos_token_id") is None:
            config = self._json("config.json") or {}
            own = config.get("eos_token_id")
            fields["eos_token_id"] = _text_config(config).get("eos_token_id") if own is None else own
        return fields

    def eos_ids(self) -> frozenset[int]:
        """Returns the ids that end a text, by the generation config."""
        eos = self.generation_config()["eos_token_id"]
        ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
        if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
            raise ValueError(f"eos_token_id={eos!r} in the generation config must be a token id or a list of them")
        return frozenset(ids)

    def suppressed_tokens(self, vocab_size: int) -> tuple[int, ...]:
        """Returns the ids that the generation config bans. As in transformers, one past the vocabulary is skipped."""
        ids = self.generation_config().get("suppress_tokens") or []
        if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
            raise ValueError(
                f"suppress_tokens={reprlib.repr(ids)} in the generation config must be a list of token ids"
            )
        return tuple(sorted({token for token in ids if token < vocab_size}))

    def weight_files(self, others: Sequence[str] = ()) -> list[Path]:
        """Returns its safetensors, or else the first of `others` that it has. An index stands for its shards."""
        names = (_WEIGHTS, INDEX, *others)
        if file := self._first_of(names):
            if file.name == _WEIGHTS and self._is_one_of_several(_WEIGHTS):
                return self._shards(INDEX)
            return self._shards(file.name) if file.name.endswith(".index.json") else [file]
        advice = "" if others else "; only safetensors weights are read"
        raise ValueError(f"{self} has neither {' nor '.join(names)}{advice}")

    def weight_map(self, index: str = INDEX) -> dict[str, str] | None:
        """Returns the name of each tensor's file, or None if there is no such index. No weights are fetched."""
        if (fields := self._json(index)) is None:
            return None
        shards = fields.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ValueError(f"{index} of {self} has no weight_map from tensor names to files")
        return shards

    def adapter_files(self) -> tuple[dict[str, Any], Path, Path]:
        """Returns a PEFT adapter's config, the file of that, and the file of its tensors."""
        names = "adapter_config.json", "adapter_model.safetensors"
        config, tensors = map(self._file, names)
        if not config or not tensors:
            place = "" if self._folder else "is no folder, and on the hub it "
            raise ValueError(f"{self} {place}has no {names[bool(config)]}; give a folder that PEFT has saved")
        return self._json(names[0]) or {}, config, tensors

    def has_file(self, name: str) -> bool:
        """Whether it has this file, which few checkpoints do. If the hub fails, it is taken to have none."""
        with contextlib.suppress(ValueError):
            return self._file(name) is not None
        return False

    def has_tokenizer(self) -> bool:
        header = self._tokenizer_header
        return has_tokenizer(header) if header else bool(self._first_of(_TOKENIZER_FILES))

    @property
    def _tokenizer_header(self) -> Header | None:
        """The header that has its tokenizer. A place that is named alone may have files for that beside its GGUF."""
        name = GgufName.parse(self.name)
        return None if name and name.is_place_alone and self._first_of(_TOKENIZER_FILES) else self.gguf

    def has_tokenizer_file_of(self, other: "Checkpoint") -> bool:
        """Whether both have the very same tokenizer.json, which is quicker to tell than to load either."""
        ours, theirs = (None if one.gguf else one._file("tokenizer.json") for one in (self, other))  # noqa: SLF001
        return bool(ours and theirs and ours.read_bytes() == theirs.read_bytes())

    def commit(self) -> str | None:
        """Returns the commit from which its files come, or None if they are not on the hub."""
        gguf = GgufName.parse(self.name)
        if self.beside(gguf.place if gguf else self.name)._folder:  # noqa: SLF001
            return None
        file = self._gguf_parts[0] if self._gguf_parts else self._file("config.json")
        assert file
        return next(folder.name for folder in file.parents if folder.parent.name == "snapshots")

    def fingerprint(self) -> str:
        """Returns a short text that changes when the model does. A folder keeps it when it is moved or copied."""
        if commit := self.commit():
            return f"{self}@{commit}"
        return f"files:{fingerprint(self._gguf_parts or model_files_in(Path(self.name).expanduser()))}"

    def tokenizer(self) -> Any:
        """Loads its tokenizer, which is one of transformers'."""
        from transformers import AutoTokenizer

        if not self.has_tokenizer():
            raise ValueError(f"{self} has no tokenizer; name one with tokenizer=, or pass skip_tokenizer_init=True")
        try:
            if header := self._tokenizer_header:
                return read_tokenizer(header)
            return AutoTokenizer.from_pretrained(
                self._folder or str(self), **self._hub_options, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ValueError(f"the tokenizer of {self} cannot be loaded: {error}") from error

    @property
    def _hub_options(self) -> dict[str, Any]:
        cache_dir = os.path.expanduser(self.download_dir) if self.download_dir else None
        return {"revision": self._commit or self.revision, "token": self.token, "cache_dir": cache_dir}

    @property
    def _commit(self) -> str | None:
        """The commit of config.json, once that is fetched. Later files come from it, so cached ones need no request."""
        config = self._fetched.get("config.json")
        return config.parent.name if config else None

    @functools.cached_property
    def _folder(self) -> Path | None:
        path = os.path.expanduser(self.name)  # `Path` raises at an unknown user, or a name that is too long.
        return Path(path).absolute() if os.path.isdir(path) else None

    @functools.cached_property
    def _fetched(self) -> dict[str, Path | None]:
        """Each file that the hub was asked for. Weights that are read again thus stay the same, whatever it has now."""
        return {}

    @contextlib.contextmanager
    def _naming_config(self) -> Iterator[None]:
        """Names the config's source in any ValueError that passes."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.config_name} of {self}: {error}") from error

    def _quantization_config(self) -> Any:
        """Returns the stated quantisation, if any. Older exports of ModelOpt and AutoGPTQ have files for it."""
        fields = self.fields()
        for holder, key in itertools.product((fields, _text_config(fields)), _QUANTIZATION_KEYS):
            if holder.get(key):
                return holder[key]
        for name, method in _QUANTIZATION_FILES.items():
            if self.has_file(name) and (own := self._json(name)):
                return {"quant_method": method} | own
        return None

    def _list_files(self) -> list[str]:
        """Returns the names of all its files. Offline, the hub's cache answers with those that it holds."""
        import huggingface_hub

        folder = self._folder
        if folder is None:
            try:
                return huggingface_hub.list_repo_files(str(self), revision=self.revision, token=self.token)
            except Exception as error:  # Its HTTP client has errors of its own.
                try:
                    cached = huggingface_hub.snapshot_download(str(self), local_files_only=True, **self._hub_options)
                except (OSError, ValueError):
                    raise ValueError(f"{str(self)!r} is no folder, and the hub cannot list it: {error}") from error
                folder = Path(cached)
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*")]

    def _header_on_hub(self, name: str) -> Header | None:
        """Fetches only the header of a GGUF file that is not cached. If that fails, the download will say why."""
        import huggingface_hub

        options = self._hub_options
        if self._folder or huggingface_hub.try_to_load_from_cache(str(self), name, options["cache_dir"], self.revision):
            return None
        try:
            with huggingface_hub.HfFileSystem(token=self.token).open(f"{self}/{name}", revision=self.revision) as file:
                return read_streamed_header(file, name, file.size)
        except ValueError:
            raise
        except Exception:  # Its HTTP client has errors of its own.
            return None

    def _gguf_json(self, header: Header, name: str) -> dict[str, Any] | None:
        """Returns what such a file beside the original checkpoint would hold."""
        with self._naming_config():
            try:
                if name == "config.json":
                    fields = drafter_fields(header) if is_drafter(header) else config_fields(header)
                    return _overridden(fields, self.overrides or {})
                return generation_fields(header) if name == "generation_config.json" else None
            except (ArithmeticError, LookupError, TypeError) as error:
                raise ValueError(f"a key has an invalid value: {error}") from error

    def _is_one_of_several(self, name: str) -> bool:
        """Whether the index lists this file. Quantisers keep its name when they put an MTP head in a second one."""
        try:
            return name in (self.weight_map() or {}).values()
        except ValueError:  # The hub has failed, or the index is a damaged leftover. A missing tensor would be named.
            return False

    def _shards(self, index: str) -> list[Path]:
        """Fetches the files that an index lists."""
        files = []
        for name in sorted(set((self.weight_map(index) or {}).values())):
            if index == INDEX and not name.endswith(".safetensors"):
                raise ValueError(f"{index} of {self} lists {name}, which is no safetensors file")
            is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if not is_inside or not (file := self._file(name)):
                raise ValueError(f"{self} lacks {name}, which its {index} lists; download the checkpoint again")
            files.append(file)
        return files

    def _json(self, name: str) -> dict[str, Any] | None:
        """Returns the object in a JSON file, or None if there is no such file."""
        if self.gguf:
            return self._gguf_json(self.gguf, name)
        if not (file := self._file(name)):
            return None
        try:
            fields = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} of {self} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{name} of {self} must hold a JSON object")
        return _overridden(fields, self.overrides or {}) if name == "config.json" else fields

    def _first_of(self, names: Sequence[str]) -> Path | None:
        """Returns the first of these files that it has. A hub that fails on one is no obstacle if another is cached."""
        failures = []
        for name in names:
            try:
                if file := self._file(name):
                    return file
            except ValueError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return None

    def _file(self, name: str) -> Path | None:
        """Returns a file's path, fetched if need be, or None if there is no such file."""
        if folder := self._folder:
            return folder / name if (folder / name).is_file() else None
        if name not in self._fetched:
            self._fetched[name] = self._fetch(name)
        return self._fetched[name]

    def _fetch(self, name: str) -> Path | None:
        """Downloads a file, or returns None if the hub lacks it.

        `snapshot_download` would not do: when the connection fails, it can pass off a partly cached model as whole.
        """
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(str(self), name, **self._hub_options))
        except errors.HFValidationError as error:
            raise ValueError(f"{str(self)!r} is neither a folder nor a hub id") from error
        except (errors.EntryNotFoundError, OSError) as error:
            if name != "config.json" and self._is_absent(name, error):
                return None
            cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
            advice = " With HF_HUB_OFFLINE=1, a file that is not cached is absent." if name != "config.json" else ""
            raise ValueError(
                f"{str(self)!r} is no folder, and its {name} cannot be had from the hub: {cause}{advice}"
            ) from error

    def _is_absent(self, name: str, error: Exception) -> bool:
        """Whether an error of the hub means that there is no such file.

        A connection that fails says nothing about the file. Only in offline mode does the cache answer for it.
        """
        import huggingface_hub
        from huggingface_hub import errors

        if isinstance(error, errors.RemoteEntryNotFoundError):
            return True
        if not isinstance(error, errors.LocalEntryNotFoundError):
            return False
        if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return True  # A mirror says so without the hub's own error code.
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            return True
        # The hub may have said on an earlier day that there is no such file.
        options = self._hub_options
        known = huggingface_hub.try_to_load_from_cache(str(self), name, options["cache_dir"], options["revision"])
        return known is not None and not isinstance(known, str)


def _text_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a multimodal config, which is empty for any other."""
    return fields["text_config"] if isinstance(fields.get("text_config"), dict) else {}


def _overridden(fields: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns config.json's fields with the overrides applied.

    A wrapper's `text_config` is changed field by field, also by those that the wrapper itself does not have.
    """
    text, nested = fields.get("text_config"), overrides.get("text_config", {})
    if not isinstance(text, dict) or not isinstance(nested, Mapping):
        return fields | dict(overrides)
    for_text = {name: value for name, value in overrides.items() if name not in fields}
    return fields | dict(overrides) | {"text_config": text | for_text | dict(nested)}


def with_stated_target(options: Options) -> Options:
    """Returns options in which a `speculators` checkpoint, given as the model, drafts for the target that it names."""
    checkpoint = Checkpoint.of(options)
    stated = checkpoint.fields().get("speculators_config")
    if not isinstance(stated, dict):
        return options
    verifier = stated.get("verifier")
    target = verifier.get("name_or_path") if isinstance(verifier, dict) else None
    if not isinstance(target, str) or not target:
        raise ValueError(f"{checkpoint} is a drafter that names no target; give it as speculative_config's model")
    given = options.speculative_config
    if given and (given.model or given.proposer or not given.is_auto):
        raise ValueError(f"{checkpoint} is a drafter, so speculative_config can only be 'auto'; its target is {target}")
    own: dict[str, Any] = {"model": options.model, "revision": options.revision}
    speculative = dataclasses.replace(given, **own) if given else SpeculativeConfig(**own)
    return dataclasses.replace(options, model=target, revision=None, speculative_config=speculative)
