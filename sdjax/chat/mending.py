"""Mends the slips that models make in a call's markup, and rewrites what transformers' parser would not take.

Only markup changes. Each value keeps the characters that the model wrote.
"""

import json
import re
from collections.abc import Collection

from sdjax.chat.formats import KEY, CallFormat

_BARE_KEY = re.compile(r'(?<=[{,])([^"{},]+):')


def mended(body: str, form: CallFormat, keys: Collection[str]) -> str:
    """Returns what follows a call's opening, mended. `keys` name the arguments of the tool that is called."""
    if form.arguments == "tags":
        return _with_closing_tags(body, form, keys)
    if form.arguments == "bare":
        return _with_quoted_keys(body, form.quote)
    return body


def _with_closing_tags(body: str, form: CallFormat, keys: Collection[str]) -> str:
    """Closes each argument that the model has left open, before the next one or before the call's end.

    A value may spell a tag. So an opening tag counts as the next argument only at the start of a line, and only if it
    names an argument of the tool that the call does not give in the proper way.
    """
    opening, closing = (tag.strip() for tag in form.tags)
    before_key, _, after_key = map(re.escape, opening.partition(KEY))
    tags = list(re.finditer(rf'{before_key}([^<>"\n]+){after_key}', body))
    if not tags:
        return body
    texts_before = [
        body[start : tag.start()] for start, tag in zip([0, *(tag.end() for tag in tags)], tags, strict=False)
    ]
    is_proper = [place == 0 or text.rstrip().endswith(closing) for place, text in enumerate(texts_before)]
    missing = set(keys) - {tag[1] for tag, proper in zip(tags, is_proper, strict=True) if proper}

    pieces = []
    for text, tag in zip(texts_before, tags, strict=True):
        if tag[1] in missing and text.endswith("\n"):
            missing.remove(tag[1])
            text = text.removesuffix("\n") + form.tags[1]
        pieces += [text, tag[0]]
    end = form.tail.split()[0]
    last_value, found_end, after = body[tags[-1].end() :].rpartition(end)
    if found_end and closing not in last_value:
        last_value = last_value.removesuffix("\n") + form.tags[1]
    return "".join([*pieces, last_value, found_end, after])


def _with_quoted_keys(arguments: str, quote: str) -> str:
    """Rewrites bare arguments. A template writes any key bare, such as `Due Date`, and null as Python's None."""
    pieces = arguments.split(quote)
    for index in range(0, len(pieces), 2):
        keyed = _BARE_KEY.sub(lambda key: json.dumps(key[1].strip(), ensure_ascii=False) + ":", pieces[index])
        pieces[index] = re.sub(r"(?<=[:,\[])None(?=\s*[,\]}])", "null", keyed)
    return quote.join(pieces)


def separated(body: str) -> list[str]:
    """Returns calls that are joined by semicolons one by one. Other text stays in one piece."""
    calls, place = [], 0
    while place < len(body):
        try:
            _, end = json.JSONDecoder().raw_decode(body, place)
        except (ValueError, RecursionError):
            return [body]
        calls.append(body[place:end])
        place = len(body) - len(body[end:].lstrip("; \n"))
    return calls or [body]
