"""BM25 scores from bm25s, with English stop words and stemming."""

from collections.abc import Sequence

import bm25s
import numpy as np
from numpy.typing import NDArray
from Stemmer import Stemmer


class BM25Index:
    """An in-memory index of `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._text_count, self._stemmer = len(texts), Stemmer("english")
        terms = self._extract_terms(list(texts))
        self._index = bm25s.BM25() if any(terms) else None  # bm25s cannot index an empty vocabulary
        if self._index:
            self._index.index(terms, show_progress=False)

    def compute_scores(self, query: str) -> NDArray[np.float32]:
        """Return the score of each text, which is 0 if it shares no term with `query`."""
        [terms] = self._extract_terms([query])
        return self._index.get_scores(terms) if self._index and terms else np.zeros(self._text_count, np.float32)

    def _extract_terms(self, texts: list[str]) -> list[list[str]]:
        return bm25s.tokenize(texts, stemmer=self._stemmer, return_ids=False, show_progress=False)
