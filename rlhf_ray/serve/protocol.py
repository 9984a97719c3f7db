"""The requests of OpenAI's API, as far as we honour them. Any other parameter is refused."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

MAX_CHOICES = 128  # in one request, over all its prompts

# Parameters that we lack, at the value that asks for nothing. Client libraries send these unasked.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "parallel_tool_calls": False,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_prompts(given: Any, validate: Callable[[Any], Any]) -> Any:
    single = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    try:
        return validate([given] if single else given)
    except ValueError:
        message = f"Input should be a text, a list of token ids, or a list of 1 to {MAX_CHOICES} of those"
        raise PydanticCustomError("prompt", message) from None


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class SamplingFields(_Strict):
    """What both endpoints take."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # vLLM's addition; 0 and -1 are off
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16),
        BeforeValidator(_as_list),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # names the caller, and asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            # Under /completions, `logprobs: 0` does ask for something, so it must not pass as False.
            if value is not None and value != _NEUTRAL.get(key) and not (key == "logprobs" and value is False)
        }


class CompletionRequest(SamplingFields):
    prompt: Annotated[
        list[str | list[int]], Field(min_length=1, max_length=MAX_CHOICES), WrapValidator(_as_prompts)
    ]


class ChatCompletionRequest(SamplingFields):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, bool] = {}  # switches only: a text could replace the template, a program
