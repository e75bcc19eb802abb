"""Which files a model's name means: a path to a GGUF file, or a repository or a folder with or without `:QUANT`."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".index.json")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# These hold a vision tower, a drafter alone, or the statistics by which the weights were rounded.
_NOT_THE_MODEL = re.compile(r"mmproj|^(mtp|dflash|eagle3|dspark)-|^imatrix", re.IGNORECASE)
_DRAFTER = re.compile(r"(mtp|dflash|eagle3|dspark)(-|$)", re.IGNORECASE)
# A file's name ends in its type, such as UD-Q4_K_M.
_TYPE = re.compile(
    r"([-._](?:UD|i1))?[-._](?P<type>(?:I?Q|TQ|B?F|MXFP|NVFP|FP)(?P<bits>\d+)\w*)(-imat)?$", re.IGNORECASE
)


class GgufName(NamedTuple):
    place: str  # This is a folder or a hub id.
    file: str | None
    quant: str | None

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> "GgufName | None":
        """Parses a model's name. Returns None for that of any other kind of checkpoint."""
        path = Path(name).expanduser()
        if os.path.isdir(path):
            return cls(os.fspath(name), None, None) if any(path.glob("*.gguf")) else None
        if os.path.isfile(path):
            return cls(str(path.absolute().parent), path.name, None) if _is_gguf(path) else None
        if found := re.fullmatch(r"(.+):([\w.-]+)", os.fspath(name)):
            return cls(found[1], None, found[2].removesuffix(".gguf"))
        # A hub id may end so too, but it has two parts.
        may_be_hub_id = len(path.parts) == 2 and not path.is_absolute() and not os.path.isdir(path.parent)
        if path.suffix.lower() == ".gguf" and not may_be_hub_id:
            raise ValueError(f"there is no file {name}; a GGUF file on the hub is named as repo:QUANT")
        is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]*gguf[\w.-]*", os.fspath(name), re.IGNORECASE)
        return cls(os.fspath(name), None, None) if is_repository else None

    @property
    def is_place_alone(self) -> bool:
        return self.file is None and self.quant is None

    def with_default(self, files: Sequence[str]) -> "GgufName | None":
        """Returns the name that a place alone means: as in llama.cpp its Q4_K_M, its Q8_0, or else its only model.

        Returns None if the place has other weights, or no GGUF files.
        """
        models = [one for one in files if one.lower().endswith(".gguf")]
        models = [one for one in models if not _NOT_THE_MODEL.search(PurePosixPath(one).name)]
        if not models or any(one.endswith(_OTHER_WEIGHTS) for one in files):
            return None
        for quant in _DEFAULT_QUANTS:
            if any(re.search(rf"(^|[-._/]){quant}[-.][^/]*$", one, re.IGNORECASE) for one in models):
                return self._replace(quant=quant)
        if len(names := sorted({_PART.sub("", one) for one in models})) > 1:
            raise ValueError(f"{self.place} has several GGUF files: {', '.join(names)}; name one as {self.place}:QUANT")
        return self._replace(file=min(models))

    def choose(self, files: Iterable[str]) -> str:
        """Picks the one that ends in the quantisation's name, or else has it within, from those that the place has.

        A drafter's file is meant if the name begins as that does, as in dflash-Q8_0, or if there is no other.
        """
        ggufs = {one: PurePosixPath(one).name for one in files if one.lower().endswith(".gguf")}
        drafters = {one: kind[1].lower() for one, name in ggufs.items() if (kind := _DRAFTER.match(name))}
        models = [one for one, name in ggufs.items() if not _NOT_THE_MODEL.search(name)] or list(drafters)
        quant = self.quant or ""
        if (kind := _DRAFTER.match(quant)) and kind[1].lower() in drafters.values():
            models = [one for one, its_kind in drafters.items() if its_kind == kind[1].lower()]
            quant = quant[kind.end() :]
        for rest in ("", r"[-.][^/]*"):
            wanted = rf"(^|[-._/]){re.escape(quant)}{rest}" if quant else ""
            ending = re.compile(rf"{wanted}\.gguf$", re.IGNORECASE)
            if not (found := [one for one in models if ending.search(_PART.sub("", one))]):
                continue
            names = {_PART.sub("", one) for one in found}
            # A publisher's own variant of a type has a tag before its name, as in UD-Q4_K_M.
            plain = min(names, key=len)
            stem = PurePosixPath(ending.sub("", plain)).name
            variant = re.compile(rf"{re.escape(stem)}[-._](UD|i1)", re.IGNORECASE)
            if not all(variant.fullmatch(PurePosixPath(ending.sub("", one)).name) for one in names - {plain}):
                raise ValueError(
                    f"{self.place} has several GGUF files for {self.quant}: {', '.join(sorted(names))}; "
                    "put more of the file's name after the colon"
                )
            return min(one for one in found if _PART.sub("", one) == plain)
        others = ", ".join(sorted({_PART.sub("", one) for one in models})) or "none"
        raise ValueError(f"{self.place} has no GGUF file for {self.quant}; it has {others}")


def name_for(place: str, file: str) -> str:
    """Returns the name that means this file of a repository."""
    return f"{place}:{_stem(file)}"


def mtp_file_for(model: str, files: Iterable[str], is_only_model: bool) -> str | None:
    """Picks the `mtp-` file for a model's file: the one of its type, or else of the nearest width.

    It has to be named after the model, unless the files are known to be for one model, as a repository's are.
    """
    name, kind, bits = _name_and_type(_stem(model))
    ggufs = [one for one in files if one.lower().endswith(".gguf")]
    heads = {one: _name_and_type(_stem(one)) for one in ggufs if _stem(one).lower().startswith("mtp-")}
    own = [one for one, (its_name, _, _) in heads.items() if its_name == f"mtp-{name}"]

    def distance(one: str) -> tuple[bool, int, str]:
        _, its_kind, its_bits = heads[one]
        return its_kind != kind, abs(its_bits - bits), one

    return min(own or (heads if is_only_model else ()), key=distance, default=None)


def _stem(file: str) -> str:
    return PurePosixPath(_PART.sub("", file)).stem


def _name_and_type(stem: str) -> tuple[str, str, int]:
    """Splits a file's name into the model's, its type and that type's bits. One with no type counts as 8 bits."""
    if found := _TYPE.search(stem):
        return stem[: found.start()].lower(), found["type"].lower(), int(found["bits"])
    return stem.lower(), "", 8


def all_parts(file: str) -> list[str]:
    """Returns the names of all the numbered files into which this one's model is split."""
    if not (found := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{index + 1:05}-of-{found[1]}", file) for index in range(max(1, int(found[1])))]


def _is_gguf(file: Path) -> bool:
    """Returns whether the suffix or the contents say so. Some programs name their files by a checksum alone."""
    with file.open("rb") as stream:
        return file.suffix.lower() == ".gguf" or stream.read(4) == b"GGUF"
