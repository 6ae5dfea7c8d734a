"""Parses the input rows of `ledom score` and `ledom generate`, and builds their output rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from ledom.errors import InputError
from ledom.inference.language_model import Text, Token, validate_text
from ledom.inference.lazy_model import LazyModel
from ledom.utils.logging import log
from ledom.utils.rows import Row, add_standard_keys, find_similar_key, is_null

# Words in the names that other tools and datasets give to a conditioning text.
_GIVEN_SYNONYMS = {"context", "ctx", "condition", "conditioning", "prompt", "instruction", "input", "query", "question"}
_GIVEN_SYNONYMS |= {"prefix", "suffix", "before", "after", "ending", "continuation", "completion", "response", "answer"}


class TextRow(NamedTuple):
    """An input row, with the text to score (None if null) and the conditioning text. Each may be token ids."""

    fields: Row
    text: Text | None
    given: Text


@dataclass
class TextRowProcessor:
    """Runs `model` on batches of rows. A row that exceeds the context or has a null text gets nulls, not an error."""

    model: LazyModel
    per_token: bool
    overlong_count: int = 0
    null_text_count: int = 0

    def validate_row(self, row: TextRow) -> TextRow:
        """Return `row` if the model can encode its texts. It needs no weights, so a file is checked before it runs."""
        for text in "" if row.text is None else row.text, row.given:
            validate_text(0, text, self.model.prompt_format.tokenizer.vocab_size)
        return row

    def score_rows(self, rows: list[TextRow]) -> list[Row]:
        """Return each row with `logprob`, `tokens` and, if requested, `per_token` added."""
        texts: list[Any] = ["" if row.text is None else row.text for row in rows]
        givens: list[Any] = [row.given for row in rows]
        fits = self.model.lm.can_score(texts, givens)
        results: Any = self.model.lm.token_logprobs(list(compress(texts, fits)), list(compress(givens, fits)))
        self.null_text_count += sum(row.text is None for row in rows)
        return [
            row.fields | self._build_score_fields(None if row.text is None else tokens)
            for row, tokens in zip(rows, self._insert_nulls(results, fits), strict=True)
        ]

    def generate_rows(self, rows: list[TextRow], *, samples: int, **options: Any) -> list[Row]:
        """Return `samples` output rows per input row. `options` are those of `LanguageModel.complete`."""
        givens = [row.given for row in rows]
        fits = self.model.lm.can_generate(givens)
        results = self.model.lm.complete(list(compress(givens, fits)), samples=samples, **options)
        return [
            row.fields
            | {"sample": index, "text": completion and completion.text, "finish": completion and completion.finish}
            | self._build_score_fields(completion and completion.tokens)
            for row, completions in zip(rows, self._insert_nulls(results, fits), strict=True)
            for index, completion in enumerate(completions or [None] * samples)
        ]

    def warn_of_null_results(self) -> None:
        """Log how many rows got null results, and why."""
        if count := self.null_text_count:
            log.warning(f"{count:,} line(s) have a null text; logprob is null")
        if count := self.overlong_count:
            log.warning(f"{count:,} line(s) exceed the context of {self.model.lm.context} tokens; logprob is null")

    def _insert_nulls(self, results: list[Any], fits: list[bool]) -> Iterator[Any]:
        """Return `results` with None inserted for each row that does not fit the context, and count those rows."""
        self.overlong_count += fits.count(False)
        remaining = iter(results)
        return (next(remaining) if does_fit else None for does_fit in fits)

    def _build_score_fields(self, tokens: list[Token] | None) -> Row:
        score_fields: Row = dict.fromkeys(["logprob", "tokens", *(["per_token"] if self.per_token else [])])
        if tokens is not None:
            score_fields |= {"logprob": sum((token.logprob for token in tokens), 0.0), "tokens": len(tokens)}
            if self.per_token:
                score_fields["per_token"] = [
                    {"id": token.id, "text": token.text, "logprob": token.logprob} for token in tokens
                ]
        return score_fields


def parse_score_row(row: Row, text_key: str, given_key: str | None) -> TextRow:
    """Extract the text and the conditioning text from `row`.

    `given_key` is "" for unconditional scores, and None if the user did not set it. In that case a row without `given`
    raises `InputError` if another field's name suggests a conditioning text.
    """
    text = get_field(row, text_key, "--text-key")
    given: Any
    if given_key is not None:
        given = get_field(row, given_key, "--given-key") if given_key else None
    elif "given" in (fields := add_standard_keys(row, ["given"])):
        given = fields["given"]
    else:
        given, other_keys = None, [key for key, value in row.items() if isinstance(value, str | list) and value != text]
        if key := find_similar_key(other_keys, "given", _GIVEN_SYNONYMS):
            raise InputError(
                f"there is no field 'given', but there is {key!r}; "
                f"pass --given-key {key!r} to condition on it, or --given-key '' for unconditional scores"
            )
    return TextRow(row, None if is_null(text) else text, "" if is_null(given) else given)


def parse_generate_row(row: Row, given_key: str) -> TextRow:
    """Extract the conditioning text from `row`, and copy it to `given` if an output field would overwrite it."""
    given = get_field(row, given_key, "--given-key")
    is_overwritten = given_key.strip().lower() in ("sample", "text", "finish", "logprob", "tokens", "per_token")
    return TextRow(row | {"given": given} if is_overwritten else row, "", given)


def get_field(row: Row, key: str, option: str) -> Any:
    """Return the field `key` of `row`, in any case, or raise an `InputError` that suggests `option`."""
    if key not in (fields := add_standard_keys(row, [key])):
        raise InputError(f"there is no field {key!r}, only {list(row)}; choose one with {option}")
    return fields[key]
