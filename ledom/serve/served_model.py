"""The models that a server runs, and the thread that runs them."""

from functools import cached_property

from ledom.inference.executors import LocalExecutor
from ledom.inference.language_model import LanguageModel
from ledom.reward.models import ReverseScorer
from ledom.reward.rerank import ReverseReward
from ledom.serve.model_thread import InterleavingExecutor, ModelThread
from ledom.serve.schemas import ApiError
from ledom.tokenizer.special_tokens import get_special_tokens


class ServedModel:
    """`lm` under the id `name`. It becomes the reverse model of `reward`, which is None for a forward model."""

    def __init__(self, name: str, lm: LanguageModel, reward: ReverseReward | None) -> None:
        assert isinstance(lm.executor, LocalExecutor)
        self.name, self.lm, self.reward, self.thread = name, lm, reward, ModelThread(lm.executor.model.engine)
        self._lms = [lm, reward.forward_generator.lm] if reward and reward.forward_generator else [lm]
        for each_lm in self._lms:
            each_lm.executor = InterleavingExecutor(each_lm.executor, self.thread)
        if reward:
            reward.reverse_scorer = ReverseScorer(lm)
        self._max_prompt_characters = lm.context * max(map(len, lm.tokenizer.token_bytes))

    @cached_property
    def token_labels(self) -> list[str]:
        """The key of each token id in `top_logprobs`: its text, or as in OpenAI's API "bytes:" and escapes."""
        labels = [_format_token_bytes(token_bytes) for token_bytes in self.lm.tokenizer.token_bytes]
        for token_id, text in get_special_tokens(self.lm.tokenizer).items():
            labels[token_id] = text
        return labels

    def check_name(self, name: str | None) -> None:
        """Raise `ApiError` if a request names another model."""
        if name not in (None, self.name):
            raise ApiError(404, f"the model {name!r:.200} does not exist; this server runs {self.name!r}", "model")

    def check_prompt_size(self, prompt: str | list[int]) -> None:
        """Raise `ApiError` if `prompt` cannot fit the context, before seconds are spent tokenizing it."""
        if len(prompt) > self._max_prompt_characters:
            message = f"a prompt of length {len(prompt):,} exceeds the model's context of {self.lm.context} tokens"
            raise ApiError(400, message, "prompt")

    def close(self) -> None:
        """Stop the thread and release the models."""
        self.thread.stop()
        for lm in self._lms:
            lm.close()


def _format_token_bytes(token_bytes: bytes) -> str:
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
