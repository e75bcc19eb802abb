"""Requests that a target seldom thinks of by itself: those that come with a text to work on.

Each is a lead, which the target continues as the user, and a tail that ends the user's turn.
"""

from typing import NamedTuple

import numpy as np

_LANGUAGES = {
    "German": ("Die", "Der", "Das", "Im", "Nach", "Wir", "Es", "Am", "Ein", "Seit"),
    "French": ("Le", "La", "Les", "Il", "Nous", "Depuis", "Une", "Dans"),
    "Spanish": ("El", "La", "Los", "En", "Una", "Desde", "Para"),
    "Italian": ("Il", "La", "Nel", "Dopo", "Una", "Gli"),
}
_FROM_LANGUAGE = ("Translate from {0} into English: ", "What does this {0} text say?\n\n", "{0} to English:\n")
_INTO_LANGUAGE = ("Translate into {0}: ", "How do you say this in {0}?\n\n")
_SOURCES = ("this news report", "this article", "the following story", "this encyclopedia entry", "the text below")
_SUMMARY_LEADS = ("Give me a summary of {0}.\n\n", "Sum up {0}:\n\n", "What are the main points of {0}?\n\n")
_SUMMARY_TAILS = ("", "", "\n\nKeep it short.", "\n\nSummarize it.")
_PASSAGE_LEADS = ("Here is {0}.\n\n", "Use {0} to answer.\n\n", "Search results:\n\n", "Context: ", "")
_QUESTIONS = (
    *("Who is this about?", "When did this happen?", "Where did it take place?", "What is it known for?"),
    *("What happened first?", "How many were there?", "Why does it matter?", "Which names does the text mention?"),
)
_PASSAGE_STARTS = ("The {0}", "{0}", "In 19", "On ", "A {0}", "{0} (born", "(AP) {0}", "The {0} is a", "{0} was")


class Task(NamedTuple):
    lead: str
    tail: str
    least_tokens: int  # The user's turn does not end before the target has written so many,
    most_tokens: int  # or go on after so many.


def random_task(rng: np.random.Generator, word: str) -> Task:
    """Returns a translation, a summary or a question about a passage. The text may start with `word`."""

    def one_of(choices: tuple[str, ...], value: str = "") -> str:
        return choices[rng.integers(len(choices))].format(value)

    kind = rng.integers(5)
    language = one_of(tuple(_LANGUAGES))
    if kind == 0:
        return Task(one_of(_INTO_LANGUAGE, language) + word, "", 8, 40)
    if kind in (1, 2):
        return Task(one_of(_FROM_LANGUAGE, language) + one_of(_LANGUAGES[language]), "", 12, 48)
    start = one_of(_PASSAGE_STARTS, word).rstrip()
    length = int(rng.integers(100, 280))
    if kind == 3:
        return Task(one_of(_SUMMARY_LEADS, one_of(_SOURCES)) + start, one_of(_SUMMARY_TAILS), length, length + 40)
    return Task(one_of(_PASSAGE_LEADS, one_of(_SOURCES)) + start, "\n\n" + one_of(_QUESTIONS), length, length + 40)
