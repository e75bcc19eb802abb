"""vLLM's syntax for command lines, rewritten as the plain flags that argparse reads."""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

_CONFIG = "--config"
_NUMBER = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser that also takes `--max_num_seqs`, `--switch True`, `--json-flag.key value` and `--config FILE`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(self._plain(args), namespace)

    def parse_known_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_intermixed_args(self._plain(args), namespace)

    def _plain(self, given: Sequence[str] | None) -> list[str]:
        """Returns the arguments in argparse's own syntax. Those that are already in it stay as they are."""
        words = list(sys.argv[1:] if given is None else given)
        end = words.index("--") if "--" in words else len(words)
        try:
            flags = self._with_config(self._with_known_names(words[:end]))
            return [*self._with_plain_switches(self._with_joined_keys(flags)), *words[end:]]
        except ValueError as error:
            self.error(str(error))

    def _with_known_names(self, words: list[str]) -> list[str]:
        """Returns the words with hyphens for the underscores in the names of flags."""
        renamed = []
        for word in words:
            name, *rest = re.split(r"([.=])", word, maxsplit=1)
            hyphenated = name.replace("_", "-")
            is_other_spelling = name not in self._option_string_actions and hyphenated in self._option_string_actions
            renamed.append("".join([hyphenated, *rest]) if is_other_spelling else word)
        return renamed

    def _with_config(self, words: list[str]) -> list[str]:
        """Replaces `--config FILE` by the file's flags, but for those that the command line gives too."""
        if _CONFIG in self._option_string_actions:
            return words
        others, paths = [], []
        remaining = iter(words)
        for word in remaining:
            if word.partition("=")[0] == _CONFIG:
                paths.append(_value_of(word, remaining))
            else:
                others.append(word)
        if len(paths) > 1:
            raise ValueError(f"give {_CONFIG} only once")
        given = {self._option_string_actions.get(word.partition("=")[0]) for word in others}
        from_file = []
        for key, value in _read_config(paths[0]).items() if paths else ():
            (flag,) = self._with_known_names([f"--{key}"])
            action = self._option_string_actions.get(flag.partition(".")[0])
            if action is None:
                raise ValueError(f"{paths[0]} has the key {key!r}, which is no flag of this command")
            if value is not None and (action not in given or "." in flag):
                from_file += _as_words(flag, value, takes_several=action.nargs in ("+", "*"))
        return from_file + others

    def _with_joined_keys(self, words: list[str]) -> list[str]:
        """Gathers each `--flag.key value` into the JSON of its flag."""
        others = []
        keys: dict[str, list[tuple[list[str], str]]] = {}
        remaining = iter(words)
        for word in remaining:
            flag, *path = word.partition("=")[0].split(".")
            if path and flag in self._option_string_actions:
                keys.setdefault(flag, []).append((path, _value_of(word, remaining)))
            else:
                others.append(word)
        joined = []
        for flag, entries in keys.items():
            whole = self._pop_last_value(self._option_string_actions[flag], others)
            for path, text in entries:
                whole = _with_key(whole, path, json_or_text(text), flag)
            joined.append(f"{flag}={json.dumps(whole)}")
        return others + joined

    def _pop_last_value(self, action: argparse.Action, words: list[str]) -> Any:
        """Takes the last JSON that a flag is given as a whole out of the words. With none, it is an empty object."""
        places = [place for place, word in enumerate(words) if word.partition("=")[0] in action.option_strings]
        if not places:
            return {}
        start = places[-1]
        value = _value_of(words[start], iter(words[start + 1 :]))
        del words[start : start + (1 if "=" in words[start] else 2)]
        return json_or_text(value)

    def _with_plain_switches(self, words: list[str]) -> Iterator[str]:
        """Yields the words with `--switch True` as `--switch`, and `--switch False` as `--no-switch`."""
        place = 0
        while place < len(words):
            word = words[place]
            place += 1
            flag, has_value, value = word.partition("=")
            action = self._option_string_actions.get(flag)
            if not has_value and place < len(words):
                value = words[place]
            if action is None or action.nargs != 0 or value.lower() not in ("true", "false"):
                yield word
                continue
            place += not has_value
            if value.lower() == "true":
                yield flag
            elif isinstance(action, argparse.BooleanOptionalAction):
                yield f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"


def integer(text: str) -> int:
    """Reads a whole number, which may have a suffix: `32k` is 32,000, and `32K` is 32,768. So for m, g and t."""
    found = _NUMBER.fullmatch(text)
    if not found:
        return int(text)
    digits, suffix = found.groups()
    number = Decimal(digits) * (1000 if suffix.islower() else 1024) ** (1 + "kmgt".index(suffix.lower()))
    if number != int(number):
        raise ValueError(f"{text} is no whole number")
    return int(number)


def json_or_text(text: str) -> Any:
    """Returns what the text means as JSON, or else the text. Python's `True` and `False` count as JSON's."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _value_of(word: str, remaining: Iterator[str]) -> str:
    """Returns a flag's value, which follows its `=` or is the next word."""
    value = word.partition("=")[2] if "=" in word else next(remaining, None)
    if value is None:
        raise ValueError(f"{word} needs a value")
    return value


def _read_config(path: str) -> dict[Any, Any]:
    try:
        config = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read the config {path}: {error}") from error
    if not isinstance(config, dict | None):
        raise ValueError(f"{path} must hold lines such as `max-num-seqs: 32`")
    return config or {}


def _as_words(flag: str, value: Any, takes_several: bool) -> list[str]:
    """Returns a config's entry as flags. Each holds its value, so that it cannot take in a word that follows."""
    values = value if takes_several and isinstance(value, list) else [value]
    texts = [json.dumps(one, default=str) if isinstance(one, dict | list) else str(one) for one in values]
    return [f"{flag}={text}" for text in texts]


def _with_key(whole: Any, path: list[str], value: Any, flag: str) -> Any:
    """Returns the JSON with the value at this path of keys."""
    if not path:
        return value
    if not isinstance(whole, dict):
        raise ValueError(f"{flag} cannot take the key {path[0]!r}, since {whole!r} is no JSON object")
    return whole | {path[0]: _with_key(whole.get(path[0], {}), path[1:], value, flag)}
