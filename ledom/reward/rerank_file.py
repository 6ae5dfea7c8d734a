"""Implements `ledom rerank`: ranks the candidates of each row of a file, with resumable output."""

import json
from functools import cache
from pathlib import Path

from ledom.data.corpus.row_reader import RowReader
from ledom.data.resumable_output import process_resumably
from ledom.errors import InputError
from ledom.reward.inputs.batch_requests import BatchRequests
from ledom.reward.inputs.candidates import parse_candidate_row
from ledom.reward.models import RewardModelConfig
from ledom.reward.reporting.summary import RerankSummary
from ledom.reward.rerank import ReverseReward
from ledom.utils.paths import expand_home

_BATCH_CANDIDATES = 1024


def rerank_file(
    file: Path,
    requests: Path | None,
    config: RewardModelConfig,
    reverse_weight: float,
    device: str | None,
    out: Path | None,
) -> RerankSummary:
    """Write the ranked rows of `file` to `out`, or print them, and return the summary of all rows."""
    add_request = BatchRequests(requests).add_request if requests else dict
    reader = RowReader(file, "prompt", lambda row: parse_candidate_row(add_request(row)))
    if next(reader.read_items(), None) is None:
        raise InputError(f"{file} contains no candidates")
    config, summary = config.resolve(device), RerankSummary()
    load_reward = cache(lambda: ReverseReward(config, reverse_weight, device))
    process_resumably(
        reader.read_items,
        lambda rows: summary.add_rows(load_reward().rank(rows)),
        out,
        {"command": "rerank", "lambda": reverse_weight, **config.compute_settings()} if out else {},
        _BATCH_CANDIDATES,
        get_item_size=lambda row: len(row["candidates"]),
    )
    if out:
        with expand_home(out).open() as lines:
            if summary.question_count < sum(1 for _ in lines):  # an earlier job ranked the first rows
                lines.seek(0)
                summary = RerankSummary()
                for line in lines:
                    summary.add_rows([json.loads(line)])
    return summary
