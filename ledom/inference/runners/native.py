"""Runs Ledom's decoder: scoring on prefix trees, and generation on `NativeEngine`."""

from collections.abc import Sequence

import numpy as np
import torch

from ledom.direction import TokenIds
from ledom.inference.engine import NativeEngine
from ledom.inference.runners.base import check_token_ids
from ledom.inference.scoring import TokenScores, concatenate_scores, score_tokens
from ledom.model.attention.prefix_tree import PrefixTreeBatch
from ledom.model.decoder import Decoder
from ledom.model.parameters import get_loss_chunk_size


class NativeRunner:
    """The `ModelRunner` of an unsharded `Decoder`, whose weights must not change once it has generated."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.max_seq_len, self.engine = decoder, decoder.max_seq_len, NativeEngine(decoder)

    @torch.inference_mode()
    def score_batch(
        self, inputs: Sequence[TokenIds], targets: Sequence[list[int]], top_logprob_count: int = 0
    ) -> list[TokenScores]:
        decoder, embedding = self.decoder, self.decoder.embedding.weight
        check_token_ids([*inputs, *targets], len(embedding))
        tree = PrefixTreeBatch(inputs, embedding.device)
        attention_fns = [tree.attend] * decoder.model_config.layers
        hidden_states = decoder.compute_hidden_states(tree.input_ids, tree.position_ids, attention_fns)[0]

        # Logits are computed only for tokens that have a label, and once for all labels that follow a shared prefix.
        labeled_indices = np.concatenate(
            [indices[-len(target) :] for indices, target in zip(tree.token_indices, targets, strict=True)]
        )
        unique_indices, label_rows = np.unique(labeled_indices, return_inverse=True)
        labels, chunk_size = np.concatenate(targets), get_loss_chunk_size(decoder.model_config.hidden)
        chunk_indices, chunks = label_rows // chunk_size, []
        for chunk_index, start in enumerate(range(0, len(unique_indices), chunk_size)):
            logits = decoder.compute_logits(hidden_states[torch.from_numpy(unique_indices[start : start + chunk_size])])
            in_chunk = chunk_indices == chunk_index
            chunks.append(score_tokens(logits, label_rows[in_chunk] - start, labels[in_chunk], top_logprob_count))
        scores, score_indices = concatenate_scores(chunks), chunk_indices.argsort(stable=True).argsort()
        offsets = np.cumsum([len(target) for target in targets[:-1]], dtype=np.int64)
        return [scores.select_tokens(indices) for indices in np.split(score_indices, offsets)]
