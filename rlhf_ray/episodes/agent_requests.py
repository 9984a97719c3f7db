"""Reads the conversations of one agent's requests.

An agent sends its whole history with each request. Invariants:

- The result is what reading the whole request would give.
- What a request repeats of the one before is only compared with its bytes, and not parsed again.
"""

import hashlib
from contextlib import suppress
from typing import Any, NamedTuple

from ..data.example import Messages
from ..data.templates.image_parts import images_of
from ..data.templates.messages import MAX_MESSAGES
from ..openai_api.app import ApiError, parse_body
from ..openai_api.protocol import ChatCompletionRequest
from ..openai_api.responses import ResponsesRequest
from .json_spans import find_list_end, find_list_start

AgentRequest = ChatCompletionRequest | ResponsesRequest


class AgentConversation(NamedTuple):
    """What one request asks for."""

    request: AgentRequest  # without its items, so that it is cheap to keep
    options: ChatCompletionRequest  # for its tools, limits and stop strings; it may lack earlier messages
    messages: Messages
    digests: list[bytes]  # for each message, what identifies the conversation up to and with it


class _RequestEnd(NamedTuple):
    """Where an earlier request ended, and so where the reading of a later one can start."""

    item_bytes: int
    message_count: int


class RequestReader:
    """Remembers the last request of an agent. Its items are its messages, or the input of /v1/responses."""

    def __init__(self, reasoning_closing: str) -> None:
        """`reasoning_closing` is the tag with which the model ends its reasoning."""
        self._reasoning_closing = reasoning_closing
        self._last: AgentConversation | None = None
        # The last request's items as it wrote them, without the brackets of their list.
        self._items = memoryview(b"")
        self._ends: list[_RequestEnd] = []

    def read_request(self, kind: type[AgentRequest], body: bytes) -> AgentConversation:
        """Raises ApiError if it is malformed."""
        start = find_list_start(body, _items_key(kind))
        new_body = None if start is None else self._without_known_items(body, start)
        conversation = None if new_body is None else self._read_new_items(kind, new_body)
        if new_body is None or conversation is None:
            self._ends = []
            new_body = body
            request = parse_body(kind, body)
            options = _as_chat(request)
            conversation = self._join_messages(request, options, options.conversation(), kept=0)

        self._last = conversation
        # Later items could become part of a last message by the assistant, so no reading starts after one.
        if start is None or conversation.messages[-1]["role"] == "assistant":
            return conversation
        end = find_list_end(new_body, start) + len(body) - len(new_body)
        self._items = memoryview(body)[start:end]
        self._ends.append(_RequestEnd(end - start, len(conversation.messages)))
        return conversation

    def digest_after(self, before: bytes, message: dict[str, Any]) -> bytes:
        """What identifies a conversation that has the digest `before`, and then this message.

        Clients drop the reasoning of our answers, and spell their calls in their own way, but keep the calls' ids.
        """
        role = message["role"]
        call_ids = [call.get("id") for call in message.get("tool_calls") or ()]
        content = "" if call_ids else message["content"]
        if role == "assistant":
            content = content.rpartition(self._reasoning_closing)[2]
        identity = f"{role} {call_ids!r} {images_of([message])!r} {content.strip()}"
        return hashlib.sha256(before + identity.encode(errors="replace")).digest()

    def _without_known_items(self, body: bytes, start: int) -> bytes | None:
        """The body with only the items after the last end that it repeats, or None. Forgets any later ends."""
        while self._ends:
            known_bytes = self._ends[-1].item_bytes
            after = start + known_bytes
            if body.startswith(b",", after) and body.startswith(self._items[:known_bytes], start):
                return body[:start] + body[after + 1 :]
            self._ends.pop()
        return None

    def _read_new_items(self, kind: type[AgentRequest], new_body: bytes) -> AgentConversation | None:
        """None if the request must be read as a whole. That also words any refusal, with the right numbers."""
        assert self._last is not None
        kept = self._ends[-1].message_count
        with suppress(ApiError):
            request = parse_body(kind, new_body)
            if _heading(request) != _heading(self._last.request):
                return None
            without_instructions = request
            if isinstance(request, ResponsesRequest):
                without_instructions = request.model_copy(update={"instructions": None})
            options = _as_chat(without_instructions)
            new = options.conversation()
            # System messages at the start of a request are joined, and these are not at its start.
            if new[0]["role"] != "system" and kept + len(new) <= MAX_MESSAGES:
                return self._join_messages(request, options, new, kept)
        return None

    def _join_messages(
        self, request: AgentRequest, options: ChatCompletionRequest, new: Messages, kept: int
    ) -> AgentConversation:
        """The first `kept` messages of the last request, and then the `new` ones."""
        earlier = self._last.messages[:kept] if self._last else []
        digests = self._last.digests[:kept] if self._last else []
        for message in new:
            if message["role"] == "tool" and "name" not in message:
                _name_tool_result(message, earlier)
            before = digests[-1] if digests else b""
            digests.append(self.digest_after(before, message))
        bare_request = request.model_copy(update={_items_key(type(request)): []})
        return AgentConversation(bare_request, options, earlier + new, digests)


def _items_key(kind: type[AgentRequest]) -> str:
    return "messages" if kind is ChatCompletionRequest else "input"


def _heading(request: AgentRequest) -> tuple[type, str | None]:
    """What, beside its items, decides a request's messages."""
    instructions = request.instructions if isinstance(request, ResponsesRequest) else None
    return type(request), instructions


def _as_chat(request: AgentRequest) -> ChatCompletionRequest:
    if request.n != 1:
        raise ApiError("n must be 1. Set generation.samples_per_prompt instead.", "n")
    return request if isinstance(request, ChatCompletionRequest) else request.as_chat()


def _name_tool_result(result: dict[str, Any], earlier: Messages) -> None:
    """Gives it the name of its tool, if one of the `earlier` messages has its call."""
    call_id = str(result.get("tool_call_id"))
    for message in reversed(earlier):
        for call in reversed(message.get("tool_calls") or ()):
            if str(call.get("id")) != call_id:
                continue
            name = call.get("function", call)["name"]
            if name:
                result["name"] = name
            return
