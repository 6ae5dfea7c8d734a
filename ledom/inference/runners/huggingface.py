"""Runs a causal LM that Ledom's decoder does not implement through transformers, without `trust_remote_code`."""

import re
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ledom.direction import TokenIds
from ledom.errors import InputError
from ledom.inference.generation import MAX_BATCH_SIZE, Engine, GenerationOutput, GenerationRequest
from ledom.inference.kv_cache import get_cache_budget_bytes
from ledom.inference.runners.base import check_token_ids
from ledom.inference.sampler import Sampler, SamplingFeatures, record_samples
from ledom.inference.scoring import TokenScores, concatenate_scores, score_tokens
from ledom.model.attention.sdpa import disable_cudnn_attention

_MAX_SCORE_TOKENS = 4096
_MAX_PREFILL_TOKENS = 2**15
_MAX_LOGIT_COUNT = 2**29  # in one forward pass: 2 GiB in fp32
# Buffers that earlier releases of transformers stored, and that are now computed from the config.
_LEGACY_BUFFER = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|rotary|inv_freq")


class HuggingFaceRunner:
    """The `ModelRunner` of an `AutoModelForCausalLM`. `origin` names the model in error messages."""

    def __init__(
        self, directory: Path, origin: object, max_seq_len: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.model, self.max_seq_len, self._origin = _load_model(directory, origin, dtype, device), max_seq_len, origin
        self._vocab_size = len(self.model.get_input_embeddings().weight)
        # LongRoPE selects its frequencies by the length of the input, which padding or truncation would change.
        self._has_longrope = "longrope" in str(getattr(self.model.config.get_text_config(), "rope_parameters", ""))
        self._probe_ids = np.random.default_rng(0).integers(self._vocab_size // 2, size=min(16, max_seq_len // 2))
        self._check_causal()

    @cached_property
    def engine(self) -> Engine:
        return _StaticBatchEngine(weakref.proxy(self))  # a reference cycle would delay freeing the weights

    @torch.inference_mode()
    def score_batch(
        self, inputs: Sequence[TokenIds], targets: Sequence[list[int]], top_logprob_count: int = 0
    ) -> list[TokenScores]:
        self.check_token_ids([*inputs, *targets])
        # A target with too many logits for one forward pass is scored in chunks, each after its own prefix.
        chunk_size = self.max_seq_len if self._has_longrope else _MAX_LOGIT_COUNT // self._vocab_size
        chunks = [
            (index, sequence[: len(sequence) - len(target) + start + chunk_size], target[start : start + chunk_size])
            for index, (sequence, target) in enumerate(zip(inputs, targets, strict=True))
            for start in range(0, len(target), chunk_size)
        ]
        chunks.sort(key=lambda chunk: -len(chunk[1]))
        chunk_scores: list[list[TokenScores]] = [[] for _ in inputs]
        while chunks:
            length = len(chunks[0][1])
            batch = chunks[: max(1, min(_MAX_SCORE_TOKENS, chunk_size) // length)]
            batch = [chunk for chunk in batch if len(chunk[1]) == length or not self._has_longrope]
            position_count = length - min(len(sequence) - len(labels) for _, sequence, labels in batch)
            logits = self._compute_logits([sequence for _, sequence, _ in batch], position_count)
            for row, (index, sequence, labels) in enumerate(batch):
                row_logits = logits[row, : position_count - length + len(sequence)][-len(labels) :]
                scores = score_tokens(row_logits, np.arange(len(labels)), np.array(labels), top_logprob_count)
                chunk_scores[index].insert(0, scores)  # a target's last chunk comes first
            del chunks[: len(batch)], logits, row_logits
        return list(map(concatenate_scores, chunk_scores))

    @torch.inference_mode()
    def generate_batches(self, requests: Sequence[GenerationRequest]) -> dict[GenerationRequest, GenerationOutput]:
        """Run transformers' `generate` until all `requests` finish."""
        outputs = {request: GenerationOutput() for request in requests}
        for batch in self._split_requests(requests):
            adapter = _SamplerAdapter({request: outputs[request] for request in batch})
            self._run_generate(
                [request.prompt_token_ids for request in batch],
                max_new_tokens=adapter.max_new_tokens,
                logits_processor=[adapter.force_sampled_tokens],
                stopping_criteria=[adapter.get_finished_mask],
            )
        return outputs

    def check_token_ids(self, sequences: Sequence[TokenIds | list[int]]) -> None:
        """Raise `InputError` if the model has no embedding for an id in `sequences`."""
        check_token_ids(sequences, self._vocab_size, self._origin)

    def _split_requests(self, requests: Sequence[GenerationRequest]) -> Iterator[list[GenerationRequest]]:
        """Yield batches that fit in memory, and in which no sequence affects another."""
        limits = {request: limit for request in requests if (limit := request.sampling_params.max_new_tokens)}
        pending = sorted(limits, key=lambda request: -len(request.prompt_token_ids))
        while len(pending) > 1:
            length, (constant_bytes, token_bytes) = len(pending[0].prompt_token_ids), self._cache_bytes
            sequence_bytes = max(1, constant_bytes + token_bytes * (length + max(limits.values())))
            max_batch_size = min(
                get_cache_budget_bytes(self.model.device) // sequence_bytes, _MAX_PREFILL_TOKENS // length
            )
            batch = [
                request
                for request in pending
                # A finished sequence is decoded until its batch ends, and must stay within the context.
                if length + limits[request] - 1 <= self.max_seq_len
                and (len(request.prompt_token_ids) == length or self._supports_padding)
            ]
            yield (batch := batch[: max(1, max_batch_size) if self._supports_batches else 1])
            pending = [request for request in pending if request not in batch]
        if pending:
            yield pending

    @cached_property
    def _supports_batches(self) -> bool:
        return self._is_batch_invariant([self._probe_ids, self._probe_ids[::-1]])

    @cached_property
    def _supports_padding(self) -> bool:
        return not self._has_longrope and self._is_batch_invariant([self._probe_ids, self._probe_ids[-2:]])

    def _is_batch_invariant(self, prompts: list[TokenIds]) -> bool:
        """Return whether `generate` on the batch `prompts` gives the logits of each sequence alone, without a cache.

        No attribute of a model says so: some accept an attention mask and ignore it, and some mix the rows' states.
        """
        step_count = 3
        try:
            output = self._run_generate(
                prompts, max_new_tokens=step_count, return_dict_in_generate=True, output_logits=True
            )
        except (RuntimeError, ValueError, IndexError):  # any other cause recurs when the sequences run alone
            return False
        new_ids, batch_logits = output.sequences[:, -step_count:-1].cpu().numpy(), torch.stack(output.logits, 1)
        return not any(
            self._exceeds_rounding(logits, self._compute_logits([np.r_[prompt, token_ids]], step_count)[0])
            for prompt, token_ids, logits in zip(prompts, new_ids, batch_logits, strict=False)
        )

    @cached_property
    def _cache_bytes(self) -> tuple[int, int]:
        """One sequence's cache size as (constant bytes, bytes per token), which no config field gives in general."""
        input_ids = torch.from_numpy(self._probe_ids).to(self.model.device)[None]
        outputs = (self.model(input_ids[:, :length], use_cache=True, return_dict=True) for length in (1, 2))
        first, second = (_count_bytes({**output, "logits": None}) for output in outputs)
        return 2 * first - second, second - first

    def _run_generate(self, prompts: Sequence[TokenIds], **options: Any) -> Any:
        """Call transformers' greedy `generate` on the left-padded `prompts`."""
        tensors = [torch.tensor(prompt.tolist(), device=self.model.device) for prompt in prompts]
        input_ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side="left")
        with disable_cudnn_attention():
            return self.model.generate(input_ids.clamp(min=0), attention_mask=(input_ids >= 0).long(), **options)

    def _compute_logits(self, sequences: Sequence[TokenIds], position_count: int) -> Tensor:
        """Return the last logits of the right-padded `sequences`, (batch_size, position_count, vocab_size)."""
        input_ids = pad_sequence(list(map(torch.from_numpy, sequences)), batch_first=True).to(self.model.device)
        attention_mask = torch.ones_like(input_ids)  # a causal model never attends to right padding
        with disable_cudnn_attention():
            output = self.model(
                input_ids,
                attention_mask=attention_mask,
                logits_to_keep=position_count,
                use_cache=False,
                return_dict=True,
            )
        return output.logits[:, -position_count:]  # some architectures ignore `logits_to_keep`

    def _exceeds_rounding(self, actual: Tensor, expected: Tensor) -> bool:
        tolerance = max(torch.finfo(self.model.dtype).eps, 2e-5) * expected.abs().max()
        return bool((actual - expected).abs().mean() > tolerance)

    @torch.inference_mode()
    def _check_causal(self) -> None:
        """Raise `InputError` if a token changes earlier logits: `AutoModelForCausalLM` also loads encoders."""
        length = len(self._probe_ids)
        logits = self._compute_logits([self._probe_ids, self._probe_ids + (np.arange(length) > 0)], length)
        if self._exceeds_rounding(logits[0, 0], logits[1, 0]):
            raise InputError(f"{self._origin} attends to later tokens; log-probabilities require a causal model")


class _StaticBatchEngine:
    """An `Engine` whose step generates whole batches, because cache layouts differ by architecture."""

    def __init__(self, runner: HuggingFaceRunner) -> None:
        self._runner, self._waiting = runner, OrderedDict[GenerationRequest, None]()

    def add_request(self, request: GenerationRequest) -> None:
        request.check_length(self._runner.max_seq_len)
        self._runner.check_token_ids([request.prompt_token_ids])
        self._waiting[request] = None

    def abort_request(self, request: GenerationRequest) -> None:
        self._waiting.pop(request, None)

    def step(self) -> dict[GenerationRequest, GenerationOutput]:
        count = min(MAX_BATCH_SIZE, len(self._waiting))
        return self._runner.generate_batches([self._waiting.popitem(last=False)[0] for _ in range(count)])


class _SamplerAdapter:
    """Presents a `Sampler` to `generate`, as a logits processor and a stopping criterion. It fills in `outputs`."""

    def __init__(self, outputs: dict[GenerationRequest, GenerationOutput]) -> None:
        self.max_new_tokens = max(request.sampling_params.max_new_tokens for request in outputs)
        self._items, self._features = list(outputs.items()), SamplingFeatures.from_requests(outputs)
        self._unfinished_rows = list(range(len(outputs)))
        self._sampler: Sampler | None = None

    def force_sampled_tokens(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Sample from the logits `scores`, and return scores whose argmax is each unfinished row's token."""
        if self._sampler is None:  # the number of logits may differ from the number of embeddings
            self._sampler = Sampler(len(scores), scores.size(1), self.max_new_tokens, scores.device)
            for row, (request, _) in enumerate(self._items):
                self._sampler.assign_slot(row, request)
        if rows := self._unfinished_rows:
            samples = self._sampler.sample(scores[rows], input_ids.new_tensor(rows), self._features)
            are_finished = record_samples([samples], dict(self._items[row] for row in rows))
            scores[rows, samples[0][:, 0]] = torch.inf
            self._unfinished_rows = [
                row for row, is_finished in zip(rows, are_finished, strict=True) if not is_finished
            ]
        return scores

    def get_finished_mask(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        """Return whether each row has finished, (batch_size,)."""
        is_finished = input_ids.new_ones(len(input_ids), dtype=torch.bool)
        is_finished[self._unfinished_rows] = False
        return is_finished


def _load_model(directory: Path, origin: object, dtype: torch.dtype, device: torch.device) -> Any:
    """Return the model in eval mode. Raises `InputError` if the tensors in `directory` do not match its config."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    try:
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            directory, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises many exception types
        raise InputError(f"transformers cannot open {origin} as a causal model: {error}") from None
    if loading_info["missing_keys"]:  # transformers would initialize them randomly
        raise InputError(f"{origin} lacks the tensor {min(loading_info['missing_keys'])}")
    # Tensors outside the layers, such as a value head's, do not change the logits.
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    for name in sorted(loading_info["unexpected_keys"]):
        if name.startswith(prefixes) and not _LEGACY_BUFFER.search(name):
            raise InputError(f"{origin} has the tensor {name}, which its config does not use")
    # `generate` would merge the stored config into its arguments. `StoppingCriteria` has the fields that Ledom applies.
    model.generation_config = GenerationConfig()
    return model.to(device).eval()


def _count_bytes(value: Any) -> int:
    """Return the size of the batched tensors in a cache, or in a part of one."""
    if isinstance(value, Tensor):
        return value.nbytes if value.ndim > 1 else 0
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    attributes = value if isinstance(value, dict) else {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return sum(map(_count_bytes, attributes.values()))
