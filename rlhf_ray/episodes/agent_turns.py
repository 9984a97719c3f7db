"""Turns an agent's conversations into turns of its episode, on exact tokens.

Invariants:

- A request that sends back an earlier conversation with our answer to it goes on from the tokens that were sampled
  then. Any other opens a fresh context in the same sample.
- An exchange is found by one digest, and names its tokens by their places. So it takes the same time and memory
  however long its history is.
"""

from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..data.responses.dialogue import MAX_TOKEN_CHARACTERS
from ..data.templates.messages import message_text
from ..openai_api.chat import FinishedTurn, TokenUsage
from ..openai_api.protocol import refusal_of
from .agent_requests import AgentConversation, RequestReader
from .episode import Episode, EpisodeFailure


@dataclass(frozen=True)
class _Exchange:
    """A request and our answer, from which a later request may go on."""

    prompt: Messages  # with which its context was opened
    template_kwargs: dict[str, Any]
    message_count: int  # with the answer
    context: range  # its places in the episode's tokens, with the answer


class AgentTurns:
    """The exchanges of one agent's episode."""

    def __init__(self, episode: Episode, reader: RequestReader) -> None:
        self._episode = episode
        self._reader = reader
        # By the digest of a conversation that ends with our answer. The newest is last.
        self._exchanges: dict[bytes, list[_Exchange]] = {}
        self._newest: _Exchange | None = None

    async def take_turn(self, conversation: AgentConversation) -> tuple[FinishedTurn, TokenUsage] | None:
        """The model's answer, or None if the episode has no turn or room left. Raises ApiError for a wrong request."""
        episode = self._episode
        options = conversation.options
        schemas = options.schemas
        template_kwargs = dict(episode.example.template_kwargs)
        template_kwargs.pop("tools", None)
        template_kwargs |= options.template_kwargs
        try:
            if schemas:
                # This raises for a model that has no way to call tools.
                _ = episode.dialogue.reader.call_format
            if episode.exhausted:
                return None
            prompt = self._show_conversation(conversation, template_kwargs)
        except BrokenRow as error:
            raise refusal_of(error, "messages") from None
        if prompt is None:
            return None

        sampled = await episode.sample_turn(schemas, max_tokens=options.token_limit, stop=options.stop)
        episode.summary.cut_by = sampled.cut_by
        turn = FinishedTurn.of(sampled.reply, bool(sampled.cut_by))
        context = episode.tokens.context
        self._newest = _Exchange(prompt, template_kwargs, len(conversation.messages) + 1, context)
        digest = self._reader.digest_after(conversation.digests[-1], turn.message)
        self._exchanges.setdefault(digest, []).append(self._newest)
        return turn, TokenUsage(len(context) - sampled.token_count, sampled.token_count)

    def _find_exchange(self, digests: list[bytes], template_kwargs: dict[str, Any]) -> _Exchange | None:
        """The longest with which a conversation starts. Of equals, the newest."""
        for digest in reversed(digests):
            for exchange in reversed(self._exchanges.get(digest, ())):
                if exchange.template_kwargs == template_kwargs:
                    return exchange
        return None

    def _show_conversation(
        self, conversation: AgentConversation, template_kwargs: dict[str, Any]
    ) -> Messages | None:
        """Gives the model what is new in it. Returns what opened its context, or None if it does not fit."""
        episode = self._episode
        messages = conversation.messages
        earlier = self._find_exchange(conversation.digests, template_kwargs)
        if earlier is None or messages[-1]["role"] == "assistant":
            return self._show_fresh(self._shorten_results(messages), template_kwargs)

        new = self._shorten_results(messages[earlier.message_count :])
        if self._cannot_fit(new):
            return None
        last_token = episode.tokens.ids[earlier.context[-1]]
        try:
            ids = episode.dialogue.observation(earlier.prompt, template_kwargs, last_token, new)
        except BrokenRow:
            if not any(message["role"] == "system" for message in new):
                raise
            # The template takes a system message only at the start, so the context changes from there.
            known = self._shorten_results(messages[: earlier.message_count])
            return self._show_fresh(known + new, template_kwargs)

        if earlier is self._newest:
            fits = episode.show_messages(ids, new)
        else:
            known = self._shorten_results(messages[: earlier.message_count])
            known_ids = episode.tokens.ids[earlier.context.start : earlier.context.stop].tolist()
            fits = episode.show_messages(known_ids + ids, known + new, fresh=True)
        return earlier.prompt if fits else None

    def _show_fresh(self, messages: Messages, template_kwargs: dict[str, Any]) -> Messages | None:
        """As `_show_conversation`, in a context of its own."""
        episode = self._episode
        is_first = self._newest is None
        if self._cannot_fit(messages):
            if is_first:
                limit = episode.limits.context
                raise EpisodeFailure(f"Its first prompt is far longer than the model's {limit:,} tokens.")
            return None
        ids = episode.dialogue.opening(messages, template_kwargs)
        if is_first:
            episode.show_prompt(ids, messages)
            return messages
        return messages if episode.show_messages(ids, messages, fresh=True) else None

    def _shorten_results(self, messages: Messages) -> Messages:
        shortened = []
        for message in messages:
            if message["role"] == "tool":
                message = self._episode.shorten_observation(message)
            shortened.append(message)
        return shortened

    def _cannot_fit(self, messages: Messages) -> bool:
        """Judges by characters alone, so that a huge text is never tokenized."""
        characters = sum(len(message_text(message)) for message in messages)
        return characters > MAX_TOKEN_CHARACTERS * self._episode.limits.context
