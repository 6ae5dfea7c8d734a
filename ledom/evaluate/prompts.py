"""Builds the prompts of the `paper` and `posterior` protocols, as ids in model order without start tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ledom.direction import reorder_list
from ledom.evaluate.examples import FewShotExample
from ledom.evaluate.registry import PromptMarkers
from ledom.tokenizer.base import Tokenizer


class PaperPromptBuilder:
    """The `paper` protocol: each question, steps and answer is reversed on its own, then followed by its marker.

    The markers are not reversed.
    """

    def __init__(self, tokenizer: Tokenizer, markers: PromptMarkers) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        self.stop_string = markers.answer.rstrip()  # trailing newlines have several tokenizations

    def build_prompt(self, question: str, fewshot_examples: Sequence[FewShotExample]) -> list[int]:
        """Return the ids of `fewshot_examples`, then of `question`."""
        markers, parts = self._markers, []
        for example in fewshot_examples:
            steps = [] if example.steps is None else [(example.steps, markers.steps)]
            parts += [(example.question, markers.question), *steps, (example.answer, markers.answer)]
        parts.append((question, markers.question))
        return [
            token_id
            for text, marker in parts
            for token_id in self._encode_reversed(text) + self._tokenizer.encode(marker, is_continuation=True)
        ]

    def build_pair(
        self, example: FewShotExample, fewshot_examples: Sequence[FewShotExample]
    ) -> tuple[list[int], list[int]]:
        """Return the (prompt, continuation) that scores the answer of `example`.

        Without a question or few-shot examples, the prompt is empty and the score is unconditional.
        """
        prompt = self.build_prompt(example.question, fewshot_examples) if example.question or fewshot_examples else []
        return prompt, self._encode_reversed(example.answer)

    def parse_output(self, token_ids: list[int], has_steps: bool) -> dict[str, str]:
        """Return the `steps` and the `answer` in generated ids, each as text in reading order."""
        steps, (answer, remainder) = list[int](), self._split_at_marker(token_ids, self._markers.answer)
        if has_steps:
            before, after = self._split_at_marker(answer, self._markers.steps)
            if after is not None or remainder is None:  # without either marker, the output is unfinished steps
                steps, answer = before, after or []
        parts = {"steps": steps, "answer": answer}
        return {name: self._tokenizer.decode(reorder_list(part, "reverse")) for name, part in parts.items()}

    def _encode_reversed(self, text: str) -> list[int]:
        return reorder_list(self._tokenizer.encode(text), "reverse")

    def _split_at_marker(self, token_ids: list[int], marker: str) -> tuple[list[int], list[int] | None]:
        """Return the ids before and after `marker`, in any tokenization of it, or (token_ids, None) if it is absent."""
        token_bytes = [self._tokenizer.token_bytes[token_id] for token_id in token_ids]
        text, end_offsets = b"".join(token_bytes), list(accumulate(map(len, token_bytes)))
        if (start := text.find(marker.rstrip().encode())) < 0:
            return token_ids, None
        length = len((marker if text.startswith(marker.encode(), start) else marker.rstrip()).encode())
        return token_ids[: bisect_right(end_offsets, start)], token_ids[bisect_left(end_offsets, start + length) + 1 :]


def build_posterior_pair(
    tokenizer: Tokenizer, example: FewShotExample, fewshot_examples: Sequence[FewShotExample]
) -> tuple[list[int], list[int]]:
    """Return the (prompt, continuation) that scores the question, given its answer and the few-shot examples after it.

    If the question is empty, the answer is scored instead.
    """
    suffix = "".join("\n\n" + " ".join(filter(None, (shot.question, shot.answer))) for shot in fewshot_examples)
    if example.question:
        continuation, prompt = tokenizer.encode_pair(example.question, f" {example.answer}{suffix}")
    else:
        continuation, prompt = tokenizer.encode_pair(example.answer, suffix)
    return reorder_list(prompt, "reverse"), reorder_list(continuation, "reverse")
