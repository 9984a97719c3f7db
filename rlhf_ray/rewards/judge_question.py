"""What a judge is asked about a sample, and what its answer counts for. Where the judge runs makes no difference.

A verdict without a usable score is a failure, and never a low score. Nothing in the judge's reasoning counts.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..data.example import Messages
from ..data.syntax.reasoning import text_after_reasoning
from ..data.templates.image_parts import IMAGE_MARK, images_of
from ..data.templates.messages import message_text
from ..errors import JobError
from .conventions import RewardInput, label, label_columns
from .judge_prompt import MISSING, JudgePrompt
from .replies import ScoreFailure
from .verdicts import Rating, agreed, bare_ratings, stated_rating, verdict_words

# Each reward process imports this package, and the settings would bring pydantic along.
if TYPE_CHECKING:
    from ..settings import JudgeSettings

_QUESTION = (
    "Rate how well the response answers the prompt.\n\n"
    "<prompt>\n{prompt}\n</prompt>\n\n<response>\n{response}\n</response>\n\n"
)
_REFERENCE = "The right answer is: {ground_truth}\n\n"
_SCALE = "Give your reasons briefly. End with a line such as `Score: 7`, on a scale from 0 to 10."
_WITH_ANSWER = JudgePrompt(_QUESTION + _REFERENCE + _SCALE)
_WITHOUT_ANSWER = JudgePrompt(_QUESTION + _SCALE)
_WORDS = {"yes": True, "true": True, "correct": True, "no": False, "false": False, "incorrect": False}


class JudgeQuestion:
    def __init__(self, judge: "JudgeSettings") -> None:
        self._judge = judge
        self._own_prompt = JudgePrompt(judge.prompt) if judge.prompt else None
        self._top = judge.max_score or (None if judge.prompt else 10.0)
        self._pattern = re.compile(judge.pattern) if judge.pattern else None

    @property
    def own_characters(self) -> int:
        """Its length without what is put into it."""
        return len(self._prompt_for(has_answer=True).text) + len(self._judge.system_prompt or "")

    @property
    def shows_columns(self) -> bool:
        """Whether the user's own question has more of a row than its prompt."""
        used = self._own_prompt.placeholders if self._own_prompt else []
        return any(placeholder.name not in ("prompt", "response") for placeholder in used)

    def check_placeholders(
        self, name: str, columns: Sequence[str], row: Mapping[str, Any] | None = None
    ) -> None:
        """Raises JobError if the reward of that name cannot ask it of rows with these columns, such as `row`."""
        from ..settings import unknown_name

        has_answer = bool(label_columns(columns))
        known = ["prompt", "question", "response", *columns]
        if has_answer:
            known.insert(3, "ground_truth")
        used = self._prompt_for(has_answer).placeholders
        for placeholder in used:
            if placeholder.is_bare and placeholder.name not in known:
                problem = unknown_name("placeholder", placeholder.name, known)
                raise JobError(f"Reward {name}: its prompt has an {problem}")
            if row and row.get(placeholder.name) is not None and placeholder.value_in(row) is MISSING:
                raise JobError(
                    f"Reward {name}: its prompt asks for {'.'.join(placeholder.fields)} in the column "
                    f"{placeholder.name}, but the first row has {row[placeholder.name]!r:.200} there."
                )
        if not any(placeholder.name == "response" for placeholder in used):
            raise JobError(f"Reward {name}: its prompt never shows the response. Put {{response}} in it.")

    def messages_for(self, call: RewardInput, sees: bool = True) -> Messages:
        """The sample's images come before the question, in the order of their placeholders in it."""
        shown = call.episode.opening if call.episode and call.episode.opening else call.prompt
        prompt = shown if isinstance(shown, str) else _transcript(shown)
        response = _transcript(call.messages) if len(call.messages) > 1 else call.response
        answer = label(call.columns, label_columns(list(call.columns)))
        values = {
            "question": prompt,
            **call.columns,
            "ground_truth": answer,
            "prompt": prompt,
            "response": response,
        }
        text = self._prompt_for(has_answer=answer is not None).filled(values)
        messages: Messages = [{"role": "user", "content": text}]
        images = [*images_of(shown), *images_of(call.messages)]
        if images and self._judge.images and sees:
            messages[0] |= {
                "content": IMAGE_MARK * len(images) + text.replace(IMAGE_MARK, ""),
                "images": images,
            }
        if self._judge.system_prompt:
            messages.insert(0, {"role": "system", "content": self._judge.system_prompt})
        return messages

    def score_of(self, text: str, cut: bool) -> float | ScoreFailure:
        """Of the judge's answer, which its own limit on tokens may have `cut`."""
        if cut:
            return ScoreFailure(
                f"The judge's answer was cut off: {text[-200:]!r}. Raise its parameters.max_tokens.",
                outage=True,
            )
        verdict = text_after_reasoning(text)
        if not verdict:
            return ScoreFailure(f"The judge gave no verdict: {text[-200:]!r}", outage=True)
        rating = self._find_rating(verdict)
        if rating is None:
            return ScoreFailure(
                f"The judge's answer has no score, or several: {text[-200:]!r}. A `pattern` can say where it is, "
                "and `scores` what a word counts for."
            )
        if not math.isfinite(rating.score):
            return ScoreFailure(f"The judge's score is {rating.score}.")
        top = self._top and (rating.top or self._top)
        if top and not 0 <= rating.score <= top:
            return ScoreFailure(f"The judge's score of {rating.score:g} is not between 0 and {top:g}.")
        return rating.score / (top or 1)

    def _find_rating(self, verdict: str) -> Rating | None:
        """Our own question asks for a labelled score, so under it no other number or word is taken for one."""
        if self._pattern:
            matches = list(self._pattern.finditer(verdict))
            said = matches[-1][min(1, self._pattern.groups)] if matches else None
            try:
                return self._rating_of_word(said) or Rating(float(said or ""))
            except ValueError:
                return None
        worded = [rating for rating in map(self._rating_of_word, verdict_words(verdict)) if rating]
        if self._judge.scores:
            return agreed(worded)
        stated = stated_rating(verdict, self._top, has_word=bool(worded))
        if stated or not self._judge.prompt:
            return stated
        bare = bare_ratings(verdict, self._top)
        if not worded:
            return agreed(bare)
        # On a longer scale, a number beside a word may be a score or a part of the answer.
        if (self._top or 1) > 1:
            return agreed([*bare, *worded])
        return agreed(worded)

    def _rating_of_word(self, word: str | None) -> Rating | None:
        scores = self._judge.scores or {name: (self._top or 1) * right for name, right in _WORDS.items()}
        score = scores.get((word or "").strip().lower())
        return None if score is None else Rating(score)

    def _prompt_for(self, has_answer: bool) -> JudgePrompt:
        return self._own_prompt or (_WITH_ANSWER if has_answer else _WITHOUT_ANSWER)


def _transcript(messages: Sequence[dict[str, Any]]) -> str:
    if len(messages) == 1:
        return message_text(messages[0])
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in messages)
