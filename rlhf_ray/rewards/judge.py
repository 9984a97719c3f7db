"""A language model behind OpenAI's chat API as a reward.

A verdict without a usable score is a failure, and never a low score. Nothing in the judge's reasoning counts.
"""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..data.syntax.reasoning import text_after_reasoning
from ..data.templates.messages import message_text
from ..errors import JobError
from .conventions import RewardInput, label, label_columns
from .http import HttpReward
from .replies import MAX_EXTRA_CHARACTERS, ScoreFailure, ScoreReply
from .transport import Answer
from .verdicts import Rating, bare_rating, stated_rating

# Each reward process imports this package, and the settings would bring pydantic along.
if TYPE_CHECKING:
    from ..settings import JudgeSettings

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_ABOUT_THE_TEXT = re.compile(
    rb"context|too (long|large|many tokens)|length|content.(filter|policy)|flagged", re.I
)
_QUESTION = (
    "Rate how well the response answers the prompt.\n\n"
    "<prompt>\n{prompt}\n</prompt>\n\n<response>\n{response}\n</response>\n\n"
)
_REFERENCE = "The right answer is: {ground_truth}\n\n"
_SCALE = "Give your reasons briefly. End with a line such as `Score: 7`, on a scale from 0 to 10."


class JudgeReward(HttpReward):
    """Asks about one sample a request, and reads the score from the answer's text."""

    wanted = "a chat completion"
    sample_can_hang = False

    def __init__(self, judge: "JudgeSettings", columns: Sequence[str], *, name: str, **options: Any) -> None:
        super().__init__(_chat_url(judge.url), name=name, chunk_size=1, **options)
        self.connections = judge.concurrency
        self._judge = judge
        self._labels = label_columns(columns)
        self._prompt = judge.prompt or _default_prompt(has_answer=bool(self._labels))
        self._top = judge.max_score or (None if judge.prompt else 10.0)
        self._pattern = re.compile(judge.pattern) if judge.pattern else None
        self._sampling = {"temperature": 0}  # until the server refuses it
        self._check_placeholders(columns)

    def _check_placeholders(self, columns: Sequence[str]) -> None:
        from ..settings import unknown_name

        known = ["prompt", "response", *columns]
        if self._labels:
            known.insert(2, "ground_truth")
        used = _PLACEHOLDER.findall(self._prompt)
        for placeholder in used:
            if placeholder not in known:
                problem = unknown_name("placeholder", placeholder, known)
                raise JobError(f"Reward {self.name}: its prompt has an {problem}")
        if "response" not in used:
            raise JobError(
                f"Reward {self.name}: its prompt never shows the response. Put {{response}} in it."
            )

    def request_for(self, calls: list[RewardInput]) -> dict[str, Any]:
        (call,) = calls
        shown = call.episode.opening if call.episode and call.episode.opening else call.prompt
        prompt = shown if isinstance(shown, str) else _transcript(shown)
        response = _transcript(call.messages) if len(call.messages) > 1 else call.response
        values = {
            **call.columns,
            "ground_truth": label(call.columns, self._labels),
            "prompt": prompt,
            "response": response,
        }
        # In one pass, so that a placeholder inside a response stays text.
        text = _PLACEHOLDER.sub(lambda match: str(values.get(match[1])), self._prompt)
        return {
            "model": self._judge.model,
            "messages": [{"role": "user", "content": text}],
            **self._sampling,
            **self._judge.parameters,
        }

    def post(self, calls: list[RewardInput]) -> Answer:
        """Reasoning models take no temperature but their own."""
        is_ours = bool(self._sampling) and "temperature" not in self._judge.parameters
        answer = super().post(calls)
        if not (is_ours and answer.status in (400, 422) and b"temperature" in answer.content):
            return answer
        self._sampling = {}
        return super().post(calls)

    def blames_samples(self, answer: Answer) -> bool:
        """Providers answer 400 also for a spent balance, or a wrong parameter."""
        return answer.status == 413 or (
            answer.status in (400, 422) and bool(_ABOUT_THE_TEXT.search(answer.content))
        )

    def reply_from(self, returned: Any, count: int) -> ScoreReply | None:
        try:
            choice = returned["choices"][0]
            text = _text_of(choice["message"].get("content"))
            cut = choice.get("finish_reason") == "length"
        except (LookupError, TypeError, AttributeError):
            return None
        score = self._read_score(text)
        if cut:  # by the judge's own limit
            score = ScoreFailure(f"The judge's answer was cut off: {text[-200:]!r}", outage=True)
        return ScoreReply([score], extras=[(0, "verdict", text[-MAX_EXTRA_CHARACTERS:])])

    def _read_score(self, text: str) -> float | ScoreFailure:
        verdict = text_after_reasoning(text)
        if not verdict:
            return ScoreFailure(f"The judge gave no verdict: {text[-200:]!r}", outage=True)
        rating = self._find_rating(verdict)
        if rating is None:
            return ScoreFailure(
                f"The judge's answer has no score, or several: {text[-200:]!r}. A `pattern` can say where it is."
            )
        if not math.isfinite(rating.score):
            return ScoreFailure(f"The judge's score is {rating.score}.")
        top = self._top and (rating.top or self._top)
        if top and not 0 <= rating.score <= top:
            return ScoreFailure(f"The judge's score of {rating.score:g} is not between 0 and {top:g}.")
        return rating.score / (top or 1)

    def _find_rating(self, verdict: str) -> Rating | None:
        """Our own question asks for a labelled score, so under it no other number is taken for one."""
        if self._pattern:
            matches = list(self._pattern.finditer(verdict))
            try:
                return Rating(float(matches[-1][min(1, self._pattern.groups)]))
            except (IndexError, ValueError, TypeError):
                return None
        rating = stated_rating(verdict, self._top)
        if rating is None and self._judge.prompt:
            return bare_rating(verdict, self._top)
        return rating


def _default_prompt(has_answer: bool) -> str:
    if has_answer:
        return _QUESTION + _REFERENCE + _SCALE
    return _QUESTION + _SCALE


def _text_of(content: Any) -> str:
    """Mistral's API gives a list of parts, of which some are thinking."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")


def _chat_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return url  # which is refused as any other
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return parts._replace(path=f"{path}/chat/completions").geturl()


def _transcript(messages: Sequence[dict[str, Any]]) -> str:
    if len(messages) == 1:
        return message_text(messages[0])
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in messages)
