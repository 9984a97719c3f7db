"""What an ended episode leaves beside its tokens. Checkpoints hold it as JSON, so a field may only be added."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..data.example import Example, MaskedTokens, Messages
from ..data.responses.decoding import ResponseDecoder
from ..data.templates.image_markup import readable_ids
from ..data.templates.image_parts import as_text_alone, images_of
from ..images.files import ImageFile
from ..images.tokens import ImageInput
from ..rewards.replies import ScoreFailure
from ..rewards.scores import RewardSample, ScoredEpisode
from ..util.redaction import redact

# What has cut a sample, where that is no key of the job.
MODEL_POSITIONS = "max_position_embeddings"
OWN_LIMIT = "environment"
REQUEST_LIMIT = "agent"

MAX_ERROR_TEXTS = 16  # that are kept of one episode
MAX_ERROR_CHARACTERS = 500


@dataclass
class EpisodeSummary:
    messages: Messages = field(default_factory=list)  # an assistant's that was not sampled has the `weight` 0
    prompt_messages: int = 0  # those before the first turn
    texts: list[str] = field(default_factory=list)  # the model's turns
    tool_calls: int = 0
    tool_errors: int = 0
    tool_rewards: list[float] = field(default_factory=list)
    observations_cut: int = 0  # to max_observation_tokens
    reward: float | None = None  # from its environment or agent
    failure: str = ""  # why it can have no reward
    wait_seconds: float = 0.0  # for user code, between its turns
    at_fault: bool = False  # whether the model's own turns caused the failure
    # By a tool message's place in `messages`, as text for JSON: the literal of what TRL's rewards get for it.
    tool_values: dict[str, str] = field(default_factory=dict)
    turn_tokens: list[int] = field(default_factory=list)  # sampled in each turn; empty up to version 0.3
    # What its environment or agent paid at each turn. They sum to `reward`, unless a failure has taken that away.
    turn_rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # that its environment has measured
    # If its rubric scores whole groups: what `EpisodeHost.score_group` makes its reward of.
    group_state: str = ""
    rubric_error: str = ""  # as in AgentResult
    tool_error_texts: list[str] = field(default_factory=list)  # of the first errors; empty up to version 0.6
    cut_by: str = ""  # the limit that has truncated it; empty up to version 0.6

    @property
    def score_failure(self) -> ScoreFailure | None:
        return ScoreFailure(self.failure, outage=not self.at_fault) if self.failure else None

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def add_tool_error(self, text: str) -> None:
        self.tool_errors += 1
        if len(self.tool_error_texts) < MAX_ERROR_TEXTS:
            shown = redact(text)[:MAX_ERROR_CHARACTERS]
            self.tool_error_texts.append(shown.encode(errors="replace").decode())

    def to_json(self) -> str:
        """An image is only its digest there."""
        return json.dumps(
            vars(self), default=lambda value: value.digest if isinstance(value, ImageFile) else str(value)
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        summary = cls(**json.loads(text))
        if summary.texts and not summary.turn_rewards:
            # Up to version 0.3 only the sum was kept.
            summary.turn_rewards = [None] * len(summary.texts)
            summary.turn_rewards[-1] = summary.reward
        return summary


def response_texts(
    decoder: ResponseDecoder,
    examples: Sequence[Example],
    responses: Sequence[np.ndarray],
    summaries: Sequence[str],
) -> list[str]:
    """Each episode's own turns. Only a sample that is no episode, and so has an empty summary, is decoded."""
    texts = [EpisodeSummary.from_json(summary).text if summary else "" for summary in summaries]
    plain = [place for place, summary in enumerate(summaries) if not summary]
    decoded = decoder.texts([examples[place] for place in plain], [responses[place] for place in plain])
    for place, text in zip(plain, decoded, strict=True):
        texts[place] = text
    return texts


def split_episode(tokens: np.ndarray, trained: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its first prompt, all that follows, and which of that was sampled."""
    start = MaskedTokens(tokens, trained).prompt_length
    return tokens[:start], tokens[start:], trained[start:]


def _with_files(messages: Messages, files: Sequence[ImageFile]) -> Messages:
    """Stored messages, with each image again in the place of its digest."""
    by_digest = {file.digest: file for file in files}
    found = []
    for message in messages:
        if message.get("images"):
            own = [by_digest.get(digest) for digest in message["images"]]
            message = message | {"images": own} if all(own) else as_text_alone(message)
        found.append(message)
    return found


def episode_sample(
    decoder: ResponseDecoder,
    example: Example,
    tokens: np.ndarray,
    trained: np.ndarray,
    summary: str,
    copy: bytes,
    images: Sequence[ImageInput] = (),
    with_specials: bool = True,
) -> RewardSample:
    """Its `response` has the model's words alone, so that no reward takes a tool's output for an answer.

    `images` are those that the episode has brought.
    """
    episode = EpisodeSummary.from_json(summary)
    files = [*images_of(example.prompt), *(image.file for image in images)]
    episode.messages = _with_files(episode.messages, files)
    prompt, response, _ = split_episode(tokens, trained)
    first = episode.messages[: episode.prompt_messages]
    opening: Any = first
    if example.plain_prompt or isinstance(example.prompt, str) or not opening:
        opening = example.plain_prompt or example.prompt
    prompt_text = decoder.tokenizer.decode(readable_ids(decoder.tokenizer, prompt))
    example = Example(
        example.row,
        example.where,
        opening,
        prompt_text,
        example.sequences,
        example.columns,
        has_image_columns=example.has_image_columns,
    )
    later = episode.messages[episode.prompt_messages :]
    values = {int(place) - episode.prompt_messages: value for place, value in episode.tool_values.items()}
    scored = ScoredEpisode(later, episode.tool_rewards, copy, bool(episode.failure), values, first)
    whole_text = decoder.continuations([response])[0] if with_specials else ""
    return RewardSample(example, response, episode.text, whole_text, episode=scored)
