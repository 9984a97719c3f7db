"""A language model behind OpenAI's chat API as a reward."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..data.templates.image_parts import as_parts, openai_part
from .conventions import RewardInput
from .http import HttpReward
from .judge_question import JudgeQuestion
from .replies import MAX_EXTRA_CHARACTERS, ScoreReply
from .transport import Answer

# Each reward process imports this package, and the settings would bring pydantic along.
if TYPE_CHECKING:
    from ..settings import JudgeSettings

_ABOUT_THE_TEXT = re.compile(
    rb"context|too (long|large|many tokens)|length|content.(filter|policy)|flagged", re.I
)


class JudgeReward(HttpReward):
    """Asks about one sample a request, and reads the score from the answer's text."""

    wanted = "a chat completion"
    sample_can_hang = False

    def __init__(self, judge: "JudgeSettings", columns: Sequence[str], *, name: str, **options: Any) -> None:
        super().__init__(_chat_url(str(judge.url)), name=name, chunk_size=1, **options)
        self.connections = judge.concurrency
        self._judge = judge
        self._question = JudgeQuestion(judge)
        self._question.check_placeholders(name, columns)
        self._sampling = {"temperature": 0}  # until the server refuses it

    def request_for(self, calls: list[RewardInput]) -> dict[str, Any]:
        (call,) = calls
        return {
            "model": self._judge.model,
            "messages": as_parts(self._question.messages_for(call), openai_part),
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
        score = self._question.score_of(text, cut)
        return ScoreReply([score], extras=[(0, "verdict", text[-MAX_EXTRA_CHARACTERS:])])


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
