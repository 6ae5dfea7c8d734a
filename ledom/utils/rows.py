"""Looks up the fields of an input row despite spelling variants, and writes rows as JSON Lines."""

import base64
import json
import math
import re
from collections.abc import Collection, Mapping
from datetime import date, time
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from ledom.errors import add_path_to_errors

Row = dict[str, Any]
_MIN_SIMILARITY = 0.8


def add_standard_keys(row: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return a copy of `row` plus each of `names` that it has only in another case, or with spaces or hyphens."""
    keys = {_fold_key(key): key for key in row}
    return {
        **row,
        **{name: row[keys[_fold_key(name)]] for name in names if name not in row and _fold_key(name) in keys},
    }


def is_null(value: Any) -> bool:
    """Return whether `value` is None or NaN, which is how pandas writes a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    """Return whether `value` is null or an empty string, which is how CSV stores null."""
    return is_null(value) or (isinstance(value, str) and not value)


def find_similar_key(keys: Collection[str], name: str, synonyms: Collection[str] = ()) -> str | None:
    """Return the first of `keys` that is a misspelling of `name`, or whose last word is `name` or in `synonyms`."""
    for key in keys:
        normalized = _normalize_key(key).removesuffix("_text")
        if normalized.rpartition("_")[2] in {name, *synonyms} or get_close_matches(
            normalized, [name], 1, _MIN_SIMILARITY
        ):
            return key
    return None


def format_row(row: Mapping[str, Any]) -> str:
    """Return `row` as one line of JSON, without a newline."""
    return json.dumps(row, default=_to_json_string)


def print_row(row: Mapping[str, Any]) -> None:
    """Print `row` as one JSON line, and flush."""
    with add_path_to_errors("standard output"):
        print(format_row(row), flush=True)


def _to_json_string(value: object) -> str:
    """Serialize a Parquet or Arrow value that JSON has no type for: bytes as base64, dates and times as ISO 8601."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


@lru_cache(1024)
def _fold_key(key: str) -> str:
    return _normalize_key(key).replace("_", "")


def _normalize_key(key: str) -> str:
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", " ", str(key)).lower().split())
