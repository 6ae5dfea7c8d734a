"""Splits documents into the passages that retrieval ranks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ledom.applications.options import PassageUnit

_BLANK_LINE = r"\n[^\S\n]*\n"
_BOUNDARY_PATTERNS = {
    PassageUnit.document: r"\Z",
    PassageUnit.paragraph: rf"{_BLANK_LINE}|\Z",
    PassageUnit.sentence: rf"""[.!?]["'”’)]*(?=\s)|[。！？]+[」』”]*|{_BLANK_LINE}|\Z""",
}


class Passage(NamedTuple):
    """`documents[document][start:end]`, which is `text`."""

    document: int
    start: int
    end: int
    text: str


def split_passages(documents: Sequence[str], unit: PassageUnit) -> Iterator[Passage]:
    """Yield the non-blank passages of `documents`, without their leading and trailing whitespace."""
    for index, document in enumerate(documents):
        start = 0
        for boundary in re.finditer(_BOUNDARY_PATTERNS[unit], document):
            remainder = document[start : boundary.end()].lstrip()
            if text := remainder.rstrip():
                start = boundary.end() - len(remainder)
                yield Passage(index, start, start + len(text), text)
            start = boundary.end()
