"""`/v1/rerank`, which returns the row that `ledom rerank` would print."""

import asyncio
from functools import partial

from ledom.reward.formula import rank_candidates
from ledom.reward.inputs.prompts import extract_question, normalize_prompt
from ledom.serve.schemas import ApiError, RerankBody
from ledom.serve.served_model import ServedModel
from ledom.utils.rows import Row


async def rerank_candidates(model: ServedModel, body: RerankBody) -> Row:
    """Return the request's row with its log-probabilities, `score` and `best`."""
    if not (reward := model.reward):
        raise ApiError(400, f"Reverse Reward needs a reverse model, but {model.name!r} runs forward")
    if reward.forward_generator and body.forward_logprob is not None:
        raise ApiError(400, "omit forward_logprob: this server's --forward model computes it", "forward_logprob")
    await asyncio.to_thread(_check_question_length, model, body.prompt)
    row = body.model_dump(exclude={"model", "user", "reverse_weight"}, exclude_none=True)
    (row,) = await model.thread.run_scoring_job(partial(reward.rank, [row]))
    if body.reverse_weight not in (None, 1) and "forward_logprob" not in row:
        message = f"lambda={body.reverse_weight} needs forward_logprob in the request, or a server with --forward"
        raise ApiError(400, message, "lambda")
    return row if body.reverse_weight is None else rank_candidates(row, body.reverse_weight)


def _check_question_length(model: ServedModel, prompt: object) -> None:
    """The question's ids are copied for each candidate, so an oversized one must not reach the scorer."""
    model.check_prompt_size(question := extract_question(normalize_prompt(prompt)))
    if not model.lm.can_score([question], [""])[0]:
        raise ApiError(400, f"the question exceeds the model's context of {model.lm.context} tokens", "prompt")
