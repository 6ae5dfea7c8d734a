"""Builds the output rows of `ledom score` for the documents of shard sets."""

import math
from dataclasses import asdict

from ledom.applications.document_scores import DocumentScores, score_documents
from ledom.applications.shard_documents import Document
from ledom.inference.language_model import LanguageModel
from ledom.utils.logging import log
from ledom.utils.rows import Row


def score_document_rows(lm: LanguageModel, documents: list[Document], per_token: bool) -> list[Row]:
    """Return one row for each document. Its scores include the EOS token, and are null if the tokenizer changes it."""
    results = score_documents([lm], [document.text for document in documents])
    if null_count := results.count(None):
        log.warning(f"the model's tokenizer does not reproduce {null_count:,} document(s); logprob is null")
    return [
        _build_row(lm, document, scores[0] if scores else None, per_token)
        for document, scores in zip(documents, results, strict=True)
    ]


def _build_row(lm: LanguageModel, document: Document, scores: DocumentScores | None, per_token: bool) -> Row:
    byte_count = len(document.text.encode())
    row: Row = {"source": document.source, "document": document.number, "text": document.text, "bytes": byte_count}
    row |= dict.fromkeys(["logprob", "tokens", "bits_per_byte", *(["per_token"] if per_token else [])])
    if scores is None:
        return row
    row |= {"logprob": scores.total_logprob, "tokens": len(scores.token_ids) + 1}
    row["bits_per_byte"] = -scores.total_logprob / math.log(2) / byte_count if byte_count else None
    if per_token:
        token_ids = [*lm.to_model_order(scores.token_ids), lm.tokenizer.eos_token_id]
        logprobs = [*lm.to_model_order(scores.logprobs.tolist()), scores.eos_logprob]
        row["per_token"] = list(map(asdict, lm.build_tokens(token_ids, logprobs)))
    return row
