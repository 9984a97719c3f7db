"""The keys of an entry of `rewards`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..errors import JobError
from .base import Fraction, StrictSettings, Tokens, as_path, parse_settings
from .generation import StopTexts


def _by_lower_case(given: Any) -> Any:
    """YAML reads `yes` and `true` alike, so either stands for both."""
    if not isinstance(given, Mapping):
        return given
    scores = {}
    for word, score in given.items():
        if isinstance(word, bool):
            scores["yes" if word else "no"] = score
        scores[str(word).lower()] = score
    return scores


class JudgeSampling(StrictSettings):
    """The `parameters` of a judge on the cluster, under the names that a server takes."""

    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    stop: StopTexts = []
    chat_template_kwargs: dict[str, Any] = {}


class JudgeSettings(StrictSettings):
    """A language model that [scores responses](rewards.md#a-judge), on the cluster or behind an endpoint.
    A bare string is short for `model`."""

    model: Annotated[str, BeforeValidator(as_path)]
    """A folder or a Hub name. With a `url`, the model's name there."""
    url: str | None = None
    """The base of an OpenAI-compatible endpoint, such as `http://127.0.0.1:8000/v1`. Without one, the model runs
    [on the cluster](rewards.md#on-the-cluster)."""
    prompt: str | None = None
    """The question, with `{prompt}`, `{response}`, `{ground_truth}` or a column's name in braces, such as
    `{extra_info.rubric}`. The default asks for a score from 0 to 10."""
    system_prompt: str | None = None
    """A system message before the question."""
    images: bool = True
    """Whether the judge is shown a sample's [images](images.md#rewards-and-judges). Set it to false for a `url` whose
    model reads only text."""
    pattern: str | None = None
    """A regular expression, whose last match in the answer is the score, or has it as its group. By default it is
    the number that the judge calls its score."""
    scores: Annotated[dict[str, float], BeforeValidator(_by_lower_case)] = {}
    """For a judge that answers with a word: what each counts for, such as `{A: 1, B: 0.5, C: 0}`. Case does not
    matter."""
    max_score: PositiveFloat | None = None
    """Scores are divided by this, and must lie between it and 0. With the default question it is 10."""
    parameters: dict[str, Any] = {}
    """Added to each request, such as `{max_tokens: 512}`. The temperature is 0 by default, where the model
    takes one. A judge on the cluster takes `max_tokens`, `temperature`, `top_p`, `top_k`, `stop` and
    `chat_template_kwargs`."""
    max_question_tokens: Tokens | None = None
    """Without a `url`: the longest question, within the judge's positions. By default it is twice the longest prompt
    and response, and 4,096 more."""
    concurrency: Annotated[int, Field(gt=0, le=1024)] = 32
    """With a `url`: the most requests in flight."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_model(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | cls) else {"model": given}

    @property
    def sampling(self) -> JudgeSampling:
        """How a judge on the cluster draws. Raises JobError for a parameter that only a server takes."""
        return parse_settings(JudgeSampling, self.parameters, "parameters")

    @pydantic.model_validator(mode="after")
    def _parameters_apply(self) -> Self:
        try:
            _ = self.url is not None or self.sampling
        except JobError as error:
            raise ValueError(f"without a url it runs on the cluster, and there {error}") from None
        return self

    @pydantic.field_validator("pattern")
    @classmethod
    def _compiles(cls, given: str | None) -> str | None:
        try:
            return given and re.compile(given).pattern
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None


class Reward(StrictSettings):
    """A reward has exactly one of `model`, `function`, `url` and `judge`. In Python, a bare function will do."""

    model: str | None = None
    """A sequence classifier, as a folder or a Hub name."""
    function: str | Callable | None = None
    """A Python function, as `path/file.py:name` or `package.module:name`."""
    url: str | None = None
    """An endpoint that speaks OpenRLHF's protocol."""
    judge: JudgeSettings | None = None
    """A language model that is asked for a score. With a `url` it takes the keys for a URL, but for `chunk_size`.
    Without one it takes `max_failure_rate`, and the keys for a model but for `label`."""
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """Its name in the metrics."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    label: int | str | None = None
    """For a model: the class that is scored, by name or index. Of two classes, the second is the default."""
    revision: str | None = None
    """For a model: as under `models`."""
    trust_remote_code: bool | None = None
    """For a model: as under `models`."""
    stock: bool | None = None
    """For a model: as under `models`."""
    timeout: PositiveFloat | None = None
    """For a function or URL: seconds for one call. The default is 120."""
    chunk_size: PositiveInt | None = None
    """For a function or URL: the most samples in one call. By default a call gets a whole step."""
    max_failure_rate: Fraction | None = None
    """For a function or URL: the share of samples that may fail before the run stops. The default is 0.25, and at 1
    the run never stops."""
    processes: Annotated[int, Field(gt=0, le=1024)] | None = None
    """For a function: how many processes run it. The default is 1, or one for each core (at most 8) if it has a
    `chunk_size` or takes one sample."""
    all_nodes: bool = False
    """For a function that has a `chunk_size` or takes one sample: whether it
    [runs on every node](rewards.md#on-several-nodes) of the plan, with `processes` on each."""
    kwargs: dict[str, Any] | None = None
    """For a function: further keyword arguments, the same in every call. For a
    [factory or a class](rewards.md#factories), the arguments with which it is called once."""
    retries: NonNegativeInt | None = None
    """For a URL: further tries of a failed request. The default is 5."""
    patience: NonNegativeFloat | None = None
    """For a URL: the most seconds to wait while the server answers 429 or sends `Retry-After`. The default is 600."""
    api_key_env: str | None = None
    """For a URL: the environment variable whose value is sent as `Authorization: Bearer KEY`."""

    _domains: frozenset[str] | None = pydantic.PrivateAttr(default=None)

    def for_domains(self, names: Sequence[str]) -> Self:
        """The same reward, which scores the samples of those domains alone."""
        limited = self.model_copy()
        limited._domains = frozenset(names)  # noqa: SLF001
        return limited

    @property
    def domains(self) -> frozenset[str] | None:
        """Those whose samples it scores. None stands for all samples."""
        return self._domains

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_function(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("model") is not None:
            return {**given, "model": as_path(given["model"])}
        return {"function": given} if callable(given) else given

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _REWARD_OPTIONS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(
                f"a reward takes exactly one of model, function, url and judge, and this has {kinds}"
            )
        if self.has_own_judge:
            if misplaced := self.options.keys() - _OWN_JUDGE_OPTIONS:
                raise ValueError(f"{min(misplaced)} does not apply to a judge without a url")
        elif misplaced := self.options.keys() - _REWARD_OPTIONS[kinds[0]]:
            raise ValueError(f"{min(misplaced)} does not apply to a {kinds[0]} reward")
        if self.all_nodes and self.function is None:
            raise ValueError(f"all_nodes does not apply to a {kinds[0]} reward")
        return self

    @property
    def kind(self) -> str:
        """The one of `model`, `function`, `url` and `judge` that it has."""
        return next(kind for kind in _REWARD_OPTIONS if getattr(self, kind) is not None)

    @property
    def has_own_judge(self) -> bool:
        """Whether it is a judge that runs on the cluster."""
        return self.judge is not None and self.judge.url is None

    @property
    def model_path(self) -> str | None:
        """Of the model that the run loads for it, if there is one."""
        return self.judge.model if self.judge and self.has_own_judge else self.model

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are set and particular to a kind of reward."""
        keys = set().union(*_REWARD_OPTIONS.values())
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}


_REWARD_OPTIONS = {
    "model": {"label", "revision", "trust_remote_code", "stock"},
    "function": {"timeout", "chunk_size", "max_failure_rate", "processes", "kwargs"},
    "url": {"timeout", "chunk_size", "max_failure_rate", "retries", "patience", "api_key_env"},
    "judge": {"timeout", "max_failure_rate", "retries", "patience", "api_key_env"},
}
_OWN_JUDGE_OPTIONS = {"max_failure_rate", "revision", "trust_remote_code", "stock"}
