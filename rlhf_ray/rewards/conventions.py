"""The calling conventions of TRL, verl and OpenRLHF, recognised by a function's signature."""

import ast
import asyncio
import difflib
import inspect
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from ..data.reading.text_files import plain_name
from ..data.templates.image_parts import as_parts, trl_part
from ..errors import JobError, RunError
from ..images.files import ImageFile, map_images
from .replies import (
    ScoreFailure,
    ScoreReply,
    is_one_number,
    joined_replies,
    mean_metric,
    read_reply,
    sample_extras,
)
from .scores import RewardSample, ScoredEpisode
from .signatures import convention_of, convention_of_names

_LABEL_COLUMNS = ("ground_truth", "reward_model", "label", "labels", "answer", "solution", "reward_spec")
_HOLDING_LABELS = ("reward_model", "reward_spec")  # of verl and SkyRL, with a field `ground_truth`
_TRL = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
    "environments",
)
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_GEOMETRY_RESPONSE = "predict_str"  # what verl's reward for Geometry3K calls `solution_str`
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)


@dataclass(frozen=True)
class RewardInput:
    """What a reward may see of one sample."""

    prompt: Any
    prompt_text: str
    response: str
    query: str  # prompt and response, special tokens kept
    response_ids: NDArray[Any]
    columns: dict[str, Any]
    messages: list[dict[str, Any]]  # the response as turns of a conversation
    episode: ScoredEpisode | None = None

    has_image_columns: bool = False

    @classmethod
    def of(cls, sample: RewardSample) -> "RewardInput":
        example = sample.example
        message = sample.message or {"role": "assistant", "content": sample.response}
        messages = sample.episode.messages if sample.episode else [message]
        columns = example.columns
        if example.has_image_columns:
            columns = map_images(columns, ImageFile.within_reach)
        return cls(
            prompt=map_images(example.prompt, ImageFile.within_reach),
            prompt_text=example.prompt_text,
            response=sample.response,
            query=example.prompt_text + sample.response_with_specials,
            response_ids=sample.response_ids,
            columns=columns,
            messages=messages,
            episode=sample.episode,
            has_image_columns=example.has_image_columns,
        )

    def column(self, name: str) -> Any:
        """With its images as PIL's, as TRL gives them."""
        value = self.columns.get(name)
        return map_images(value, ImageFile.open) if self.has_image_columns else value


def label_columns(columns: Sequence[str], first: Sequence[str] = ()) -> list[str]:
    """The columns that can hold the right answer, best first."""
    found: list[str] = []
    for name in (*first, *_LABEL_COLUMNS):
        found += [column for column in columns if plain_name(column) == name]
    return found


def label(row: Mapping[str, Any], columns: Sequence[str], default: Any = None) -> Any:
    for column in columns:
        value = row.get(column)
        if plain_name(column) in _HOLDING_LABELS:
            value = value.get("ground_truth") if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return default


def openrlhf_label(row: Mapping[str, Any]) -> Any:
    """As in OpenRLHF, data without labels gives an empty string."""
    return label(row, label_columns(list(row), first=("label", "labels")), default="")


def openrlhf_arguments(calls: Sequence[RewardInput]) -> tuple[list[Any], ...]:
    """Queries, prompts and labels."""
    queries = [call.query for call in calls]
    prompts = [call.prompt_text for call in calls]
    labels = [openrlhf_label(call.columns) for call in calls]
    return queries, prompts, labels


class UserFunction:
    """A user's function behind one way of calling it. Raises JobError if its signature cannot be met."""

    def __init__(
        self,
        function: Any,
        columns: Sequence[str],
        kwargs: Mapping[str, Any],
        timeout: float,
        steps: int | None,
    ) -> None:
        if not callable(function):
            raise JobError(f"it is {function!r:.80}, not a function or a callable object.")
        self._function = function
        self._columns = columns
        self._kwargs = dict(kwargs)
        self._timeout = timeout
        self._steps = steps
        self._takes_any_keyword = False
        self._named: dict[str, inspect.Parameter] = {}
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_any_keyword = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self._named[parameter.name] = parameter
        self._convention = convention_of_names(list(self._named))
        self._labels = label_columns(columns)
        # A parameter takes the column of its own name, or of its name in another case.
        spelled = {plain_name(column): column for column in columns}
        self._sources = {
            name: spelled[plain_name(name)] for name in self._named if plain_name(name) in spelled
        }
        self._sources.update({column: column for column in columns})
        self.per_sample = self._convention == "verl"
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        # OpenRLHF calls a reward on each sample, and so many return one number.
        self._one_number = False
        self._check_signature()

    def __call__(self, calls: Sequence[RewardInput], step: int) -> ScoreReply:
        logged = ScoreReply([])
        returned: Any
        if self.per_sample and self.is_async:
            returned = self._call_concurrently(calls)
        elif self.per_sample:
            returned = [self._call_guarded(call) for call in calls]
        elif self._convention == "verl_batch":
            each = [self._verl_arguments(call) for call in calls]
            offered = {f"{key}s": [one[key] for one in each] for key in _VERL}
            returned = self._invoke(offered, if_named=self._column_lists(calls))
        elif self._convention == "openrlhf":
            returned = None if self._one_number else self._call_openrlhf(calls)
            self._one_number = self._one_number or (len(calls) > 1 and is_one_number(returned))
            if self._one_number:
                return joined_replies([read_reply(self._call_openrlhf([call]), 1) for call in calls])
        else:
            offered = self._column_lists(calls) | self._trl_arguments(calls, step, logged)
            returned = self._invoke(offered, if_named={})
        returned = self._await_result(returned)
        if callable(returned):
            raise RunError(
                "returned a function in the place of scores. If it is a factory of rewards, name each of its "
                "parameters: one with `**kwargs` could take the responses, and so is called as a reward."
            )
        reply = read_reply(returned, len(calls), nan_is_none=self._convention == "trl")
        return ScoreReply(reply.scores, reply.metrics + logged.metrics, reply.extras + logged.extras)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One serves all calls, since async clients bind themselves to it."""
        return asyncio.new_event_loop()

    def _call_openrlhf(self, calls: Sequence[RewardInput]) -> Any:
        lists = self._column_lists(calls)
        extra = {name: lists[name] for name in list(self._named)[3:] if name in lists}
        arguments = openrlhf_arguments(calls)
        return self._await_result(self._function(*arguments, **{**extra, **self._kwargs}))

    def _check_signature(self) -> None:
        names = list(self._named)
        by_convention = {"trl": _TRL, "verl": _VERL, "verl_batch": _VERL_BATCH, "openrlhf": names[:3]}
        given = by_convention[self._convention]
        if self._convention == "openrlhf" and len(names) < 3:
            raise JobError(
                f"it takes ({', '.join(names)}); OpenRLHF's convention is (queries, prompts, labels)."
            )
        for key in self._kwargs:
            if key not in self._named and not self._takes_any_keyword:
                raise JobError(
                    f"it has no parameter {key!r}, which its kwargs set. It takes {', '.join(names)}."
                )
        available = [*given, *self._sources, *self._kwargs, _GEOMETRY_RESPONSE]
        for name, parameter in self._named.items():
            if parameter.kind is parameter.POSITIONAL_ONLY and self._convention != "openrlhf":
                raise JobError(
                    f"it takes {name!r} by position only, but it is called with keyword arguments."
                )
            no_truth = name in ("ground_truth", "ground_truths") and name in given and not self._labels
            if parameter.default is parameter.empty and (name not in available or no_truth):
                near = [] if no_truth else difflib.get_close_matches(name, available, n=1)
                hint = f"Did you mean {near[0]!r}? " if near else ""
                raise JobError(
                    f"it needs {name!r}, which the data does not have. {hint}It can take {', '.join(given)}, "
                    f"and the columns {', '.join(self._columns) or '(none)'}. "
                    f"To rename a column, set data.columns: {{{name}: NAME}}."
                )
        if not convention_of(self._function):
            raise JobError(
                "it never sees the response. Write it as `def score(prompts, completions, **columns)`."
            )

    def _invoke(self, offered: dict[str, Any], if_named: dict[str, Any]) -> Any:
        arguments = {name: value for name, value in if_named.items() if name in self._named}
        for name, value in offered.items():
            if self._takes_any_keyword or name in self._named:
                arguments[name] = value
        return self._function(**(arguments | self._kwargs))

    def _await_result(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned

    def _column_lists(self, calls: Sequence[RewardInput]) -> dict[str, list[Any]]:
        lists = {}
        for name, column in self._sources.items():
            if self._takes_any_keyword or name in self._named:
                lists[name] = [call.column(column) for call in calls]
        return lists

    def _trl_arguments(self, calls: Sequence[RewardInput], step: int, logged: ScoreReply) -> dict[str, Any]:
        def log(name: str, value: Any) -> None:
            logged.metrics.extend(mean_metric(name, value))

        def log_extra(column: str, values: Any) -> None:
            log(column, values)
            logged.extras.extend(sample_extras(column, values, len(calls)))

        copies = [call.episode.environment if call.episode else b"" for call in calls]
        offered: dict[str, Any] = {}
        wants_environments = "environments" in self._named or (self._takes_any_keyword and any(copies))
        if wants_environments and "environments" not in self._sources:
            offered["environments"] = [pickle.loads(copy) if copy else None for copy in copies]
        if self._takes_any_keyword or "completion_ids" in self._named:
            offered["completion_ids"] = [call.response_ids.tolist() for call in calls]
        return offered | {
            "prompts": [as_parts(call.prompt, trl_part) for call in calls],
            "completions": [_trl_completion(call) for call in calls],
            # TRL counts the steps that are finished.
            "trainer_state": SimpleNamespace(global_step=max(step - 1, 0), max_steps=self._steps),
            "log_metric": log,
            "log_extra": log_extra,
        }

    def _verl_arguments(self, call: RewardInput) -> dict[str, Any]:
        extra_info = call.column(self._sources.get("extra_info", "")) or {}
        if isinstance(extra_info, Mapping):
            # verl adds these, and counts the prompt as a turn.
            extra_info = {"num_turns": 2, "rollout_reward_scores": {}, **extra_info}
            if call.episode:
                # The results of one turn's calls count as one turn.
                turns = groupby(message["role"] == "assistant" for message in call.messages)
                extra_info.setdefault("messages", as_parts(call.messages, trl_part))
                extra_info["num_turns"] = 1 + len(list(turns))
                extra_info["tool_rewards"] = call.episode.tool_rewards
                extra_info["turn_scores"] = []
        return {
            "data_source": call.columns.get(self._sources.get("data_source", "")),
            "solution_str": call.response,
            "ground_truth": label(call.columns, self._labels),
            "extra_info": extra_info,
        }

    def _call_on_sample(self, call: RewardInput) -> Any:
        columns = {name: call.column(column) for name, column in self._sources.items() if name in self._named}
        return self._invoke(self._verl_arguments(call), columns | {_GEOMETRY_RESPONSE: call.response})

    def _call_guarded(self, call: RewardInput) -> Any:
        try:
            return self._await_result(self._call_on_sample(call))
        except Exception as error:
            return ScoreFailure.of_error(error)

    async def _call_concurrently(self, calls: Sequence[RewardInput]) -> list[Any]:
        async def guarded(call: RewardInput) -> Any:
            limit = asyncio.timeout(self._timeout)
            try:
                async with limit:
                    return await self._call_on_sample(call)
            except Exception as error:
                if limit.expired():
                    return ScoreFailure(timed_out(self._timeout))
                return ScoreFailure.of_error(error)

        return await asyncio.gather(*map(guarded, calls))


def timed_out(seconds: float) -> str:
    return f"It timed out after {seconds:g} s. If it needs longer, raise its timeout."


def _trl_completion(call: RewardInput) -> str | list[dict[str, Any]]:
    """A tool's message has what TRL would put there, which need not be the text that the model has read."""
    if isinstance(call.prompt, str):
        return call.response
    messages = as_parts(call.messages, trl_part)
    if call.episode:
        for place, literal in call.episode.tool_values.items():
            messages[place] = messages[place] | {"content": ast.literal_eval(literal)}
    return messages
