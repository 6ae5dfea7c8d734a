"""The request bodies and their limits. A field that the server cannot honour is rejected, never ignored."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

MAX_BODY_BYTES = 4 * 2**20
MAX_REQUEST_SEQUENCES = 256  # prompts x n, or candidates
MAX_RESPONSE_LOGPROBS = 2_000_000


class ApiError(Exception):
    """An error response. `param` is the field of the request that caused it."""

    def __init__(self, status_code: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status_code, self.param = status_code, param


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class RequestBody(_StrictModel):
    """The fields that every endpoint accepts. A field that is null has its default."""

    model: str | None = None
    user: str | None = None  # does not affect the result

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        """Validate a decoded JSON value. Raises `ApiError` for the first invalid field."""
        if not isinstance(fields, dict):
            raise ApiError(400, "the request body must be a JSON object")
        known_names = [field.alias or name for name, field in cls.model_fields.items()]
        fields = {name: value for name, value in fields.items() if value is not None}
        if (name := next((name for name in fields if name not in known_names), None)) is not None:
            raise ApiError(400, f"unknown field {name!r:.60}; the fields are {', '.join(known_names)}", name[:60])
        try:
            return cls.model_validate(fields)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            name = str(error["loc"][0])
            value = f"; got {error['input']!r:.60}" if name in fields else ""
            raise ApiError(400, f"{name}: {error['msg'].removeprefix('Value error, ')}{value}", name) from None


class StreamOptions(_StrictModel):
    include_usage: bool = False


class CompletionBody(RequestBody):
    """The body of `/v1/completions`, with OpenAI's defaults. The bounds keep values finite in the sampler's dtypes."""

    prompt: list[Any] = Field(min_length=1)  # after validation, each item is a text or a list of token ids
    max_tokens: int = Field(16, ge=0, lt=2**31)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, ge=0, lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16, fail_fast=True)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # vLLM's extensions.
    top_k: int | None = Field(None, ge=1, lt=2**31)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    # Accepted only with the values that have no effect, which many clients always send.
    best_of: int | None = None
    suffix: str = ""
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[str, Any] = {}

    @field_validator("prompt", mode="before")
    @classmethod
    def _normalize_prompts(cls, value: Any) -> Any:
        prompts = value if isinstance(value, list) and not (value and _is_token_id_list(value)) else [value]
        if not all(isinstance(prompt, str) or _is_token_id_list(prompt) for prompt in prompts):
            raise ValueError("must be a text, a list of token ids, or a list of either")
        return prompts

    @field_validator("stop", mode="before")
    @classmethod
    def _normalize_stop_strings(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _reject_unsupported_values(self) -> Self:
        for name, is_used, hint in [
            ("best_of", self.best_of not in (None, self.n), "request n samples with logprobs, or use /v1/rerank"),
            ("suffix", self.suffix, "a reverse model's prompt is already the text that follows the completion"),
            ("frequency_penalty", self.frequency_penalty, "use repetition_penalty"),
            ("presence_penalty", self.presence_penalty, "use repetition_penalty"),
            ("logit_bias", self.logit_bias, "omit it"),
        ]:
            if is_used:
                raise ApiError(400, f"{name}={getattr(self, name)!r:.60} is not supported; {hint}", name)
        if self.min_tokens > self.max_tokens:
            raise ApiError(400, f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}", "min_tokens")
        return self

    @property
    def sequence_count(self) -> int:
        return len(self.prompt) * self.n


class RerankBody(RequestBody):
    """The body of `/v1/rerank`: a row of `ledom rerank`, which `parse_candidate_row` validates further."""

    prompt: Any
    candidates: list[str] = Field(min_length=1, fail_fast=True)
    forward_logprob: list[Any] | None = None
    finished: list[Any] | None = None
    reverse_weight: float | None = Field(None, ge=0, le=1, alias="lambda")

    @property
    def sequence_count(self) -> int:
        return len(self.candidates)


def _is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
