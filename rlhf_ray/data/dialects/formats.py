"""Recognises the row formats of TRL, verl, OpenRLHF, ReaLHF, Alpaca and ShareGPT."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import JobError
from ...images.files import ImageFile
from ..example import BrokenRow, DataKind, DataOptions, Messages, Row
from ..reading.text_files import plain_name
from ..templates.chat import common_length
from ..templates.image_parts import BrokenImage, images_of
from ..templates.messages import as_messages, from_json
from .context_columns import CONTEXT_NAMES, ContextColumns
from .media import MEDIA_NAMES, ImageColumns, place_images

Content = str | Messages

# Our name for each part of a row, and the columns that hold it, most specific first.
_NAMES = {
    "prompt": ("prompt", "question", "instruction", "problem", "query", "input"),
    "completion": ("completion", "response", "output", "answer", "solution"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "chosen": ("chosen", "pos_answers"),
    "rejected": ("rejected", "neg_answers"),
}
_PROMPT_NAMES = {name for part in ("prompt", "messages", "text", "chosen") for name in _NAMES[part]}
_NULLABLE = (*CONTEXT_NAMES, *MEDIA_NAMES)
_FORMATS: dict[DataKind, tuple[tuple[str, ...], ...]] = {
    "prompts": (("prompt",), ("messages",), ("chosen", "rejected"), ("text",)),
    "texts": (("prompt", "completion"), ("messages",), ("text",)),
    "pairs": (("prompt", "chosen", "rejected"), ("messages", "chosen", "rejected"), ("chosen", "rejected")),
}


@dataclass(frozen=True)
class RawExample:
    """An example before it is tokenized. Prompt and completions are all text or all messages."""

    prompt: Content
    completions: tuple[Content, ...]  # none, one, or chosen and rejected
    columns: Row
    template_kwargs: Mapping[str, Any]
    continues: bool = False  # whether the completions go on with the prompt's last message, a prefill
    has_context: bool = False  # whether the row's system prompt or history is in the prompt
    plain_prompt: str = ""  # as in Example


class RowParser:
    """Reads rows for one purpose. The format follows from a row's column names, so files may differ."""

    def __init__(self, kind: DataKind, options: DataOptions, takes_images: bool = False) -> None:
        if kind not in _FORMATS:
            raise JobError(f"The kind of data is {kind!r}; choose {', '.join(_FORMATS)}.")
        for ours, theirs in options.columns.items():
            if theirs is None and ours not in _NULLABLE:
                raise JobError(f"data.columns.{ours} is null, which only {', '.join(_NULLABLE)} may be.")
            near = difflib.get_close_matches(ours, _NAMES, n=1, cutoff=0.85)
            if near and near[0] != ours:
                raise JobError(f"data.columns has the key {ours!r}. Did you mean {near[0]!r}?")
        self._kind, self._options = kind, options
        self._why_blind = "" if takes_images else options.why_blind
        self._named = {ours: theirs for ours, theirs in options.columns.items() if theirs is not None}
        self._image_columns = ImageColumns(options.columns, self._why_blind)
        self._formats: dict[tuple[str, ...], dict[str, str]] = {}

    @property
    def header_names(self) -> set[str]:
        known = [name for names in _NAMES.values() for name in names]
        return {plain_name(name) for name in (*known, *self._named.values())}

    def parse(self, row: Row) -> list[RawExample]:
        """One draft, or one for each of the pairs in a ReaLHF row."""
        tools_of_row = self._options.tools_of_row
        tools = tools_of_row(row) if tools_of_row else None
        try:
            drafts = self._read_drafts(row)
        except BrokenImage:
            if self._why_blind:
                raise BrokenRow(f"its messages have an image, but {self._why_blind}") from None
            raise
        return drafts if tools is None else [_with_tools(draft, tools) for draft in drafts]

    def _read_drafts(self, row: Row) -> list[RawExample]:
        named = {ours: _look_up(row, theirs, ours) for ours, theirs in self._named.items()}
        row = {**row, **named}
        images = self._image_columns.of_row(row)
        if self._options.prompt_optional and not any(
            row[key] for key in row if plain_name(key) in _PROMPT_NAMES
        ):
            columns = {name: value for name, value in row.items() if plain_name(name) not in _PROMPT_NAMES}
            return [self._draft([{"role": "user", "content": ""}], [], columns, {}, images=None)]
        if (keys := tuple(row)) not in self._formats:
            self._formats[keys] = self._recognise(keys)
        parts = self._formats[keys]
        # A prompt that is cut out of a longer text leaves the whole in place, for rewards to compare with.
        whole = self._kind == "prompts" and "prompt" not in parts
        used = [] if whole else [*parts.values(), *(self._options.columns.get(part) for part in parts)]
        columns = {name: value for name, value in row.items() if name not in used}
        if self._kind == "pairs":
            found = [self._pair(row, parts, *pair) for pair in _pairs(row, parts)]
        else:
            found = [self._prompt(row, parts) if self._kind == "prompts" else self._text(row, parts)]
        drafts = [self._draft(prompt, completions, columns, parts, images) for prompt, *completions in found]
        if not any(images_of(part) for draft in drafts for part in (draft.prompt, *draft.completions)):
            self._image_columns.refuse_unread(columns)
        return drafts

    def _recognise(self, keys: tuple[str, ...]) -> dict[str, str]:
        """The column for each part of the best format: one that the user named, else the most standard."""
        plain: dict[str, list[str]] = {}
        for key in keys:
            plain.setdefault(plain_name(key), []).append(key)
        found = {}
        for part, names in _NAMES.items():
            if name := next((name for name in names if name in plain), None):
                if len(plain[name]) > 1 and name not in keys:
                    raise BrokenRow(f"both of {plain[name]} could be the {part}. Choose one in data.columns")
                found[part] = name if name in keys else plain[name][0]

        def rank(parts: tuple[str, ...]) -> tuple[int, bool]:
            standard = self._kind == "pairs" or all(plain_name(found[part]) == part for part in parts)
            return sum(part in self._options.columns for part in parts), standard and "text" not in parts

        possible = [parts for parts in _FORMATS[self._kind] if all(part in found for part in parts)]
        if not possible:
            wanted = ", or ".join(" + ".join(parts) for parts in _FORMATS[self._kind])
            raise BrokenRow(
                f"the row has the columns {_listing(keys)}, and this job needs {wanted}. "
                f"Name yours in data.columns, such as {{{_FORMATS[self._kind][0][-1]}: NAME}}"
            )
        chosen = {part: found[part] for part in max(possible, key=rank)}
        if plain_name(chosen.get("completion", "")) == "answer" and "solution" in plain:
            answer = chosen["completion"]
            solution = plain["solution"][0]
            raise JobError(
                f"The rows have both {answer!r} and {solution!r}, and either could be the text to train. Choose one, "
                f"as in data.columns: {{completion: {solution}}}."
            )
        if plain_name(chosen.get("prompt", "")) == "instruction" and "input" in plain:  # Alpaca
            chosen["input"] = plain["input"][0]
        return chosen

    def _prompt(self, row: Row, parts: dict[str, str]) -> tuple[Content, ...]:
        if "prompt" in parts:
            return (_stated_prompt(row, parts),)
        if "text" in parts:
            return (_content(row[parts["text"]], parts["text"]),)
        if "messages" not in parts:
            return self._pair(row, parts, *_pairs(row, parts)[0])[:1]
        messages = _conversation(row, parts["messages"])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return (messages,)

    def _text(self, row: Row, parts: dict[str, str]) -> tuple[Content, ...]:
        if "prompt" in parts:
            return _stated_prompt(row, parts), _completion(row[parts["completion"]], parts["completion"])
        column = parts.get("messages") or parts["text"]
        whole = _conversation(row, column) if "messages" in parts else _content(row[column], column)
        if isinstance(whole, str):
            return "", whole
        roles = [message["role"] for message in whole]
        if "assistant" not in roles:
            raise BrokenRow(f"{column!r} has no message from the assistant, so there is nothing to train")
        asked = next((index for index, role in enumerate(roles) if role not in ("assistant", "system")), 0)
        first = roles.index("assistant", asked) if "assistant" in roles[asked:] else 0  # not a greeting
        return whole[:first], whole[first:]

    def _pair(self, row: Row, parts: dict[str, str], chosen: Any, rejected: Any) -> tuple[Content, ...]:
        chosen, rejected = _completion(chosen, parts["chosen"]), _completion(rejected, parts["rejected"])
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise BrokenRow("one of chosen and rejected is text and the other is messages")
        shared = _shared_length(chosen, rejected)
        if "prompt" in parts or "messages" in parts:
            prompt = (
                _stated_prompt(row, parts) if "prompt" in parts else _conversation(row, parts["messages"])
            )
            # Some sets, such as UltraFeedback, state the prompt and repeat it in both conversations.
            repeated = isinstance(chosen, list) and shared > 0 and chosen[0]["role"] != "assistant"
            if not repeated:
                return prompt, chosen, rejected
            if isinstance(prompt, list) and prompt[-1] not in chosen[:shared]:
                return prompt + chosen[:shared], chosen[shared:], rejected[shared:]
            if isinstance(prompt, list) and prompt[0] not in chosen[:shared]:
                return prompt, chosen[shared:], rejected[shared:]
        elif shared == 0:
            raise BrokenRow(
                f"there is no prompt among the columns {_listing(tuple(row))}, and chosen and rejected "
                "do not start alike. Add one, or name yours in data.columns, such as {prompt: NAME}"
            )
        return chosen[:shared], chosen[shared:], rejected[shared:]

    def _draft(
        self,
        prompt: Content,
        completions: list[Content],
        columns: Row,
        parts: dict[str, str],
        images: list[ImageFile] | None,
    ) -> RawExample:
        """Make every part a list of messages if any is, if the job asks for chat, or if rows may have images."""
        options = self._options
        if prompt == []:
            raise BrokenRow("the prompt is empty: no message comes before the assistant's")
        context = ContextColumns(columns, options.columns.keys() - self._named.keys(), options.lenient)
        asked = (options.chat or options.system_prompt is not None or images is not None) and prompt != ""
        if images and prompt == "":
            raise BrokenImage("it has images, but is one text. Give messages, or a prompt and a completion")
        is_chat_anyway = options.chat or options.chat_implied or options.system_prompt is not None
        if isinstance(prompt, str) and prompt and not is_chat_anyway and "text" not in parts:
            self._image_columns.note_plain_prompt(images)
        plain = prompt if options.chat_implied and not asked and isinstance(prompt, str) else ""
        if not asked and not plain and all(isinstance(part, str) for part in (prompt, *completions)):
            text = prompt if "text" in parts else context.before(prompt)  # a `text` is complete as it is
            return RawExample(text, tuple(completions), columns, {}, has_context=text != prompt)
        given = _wrap(prompt, "user")
        if not options.prompt_optional and not any(message["content"].strip() for message in given):
            raise BrokenRow("the prompt is empty")
        messages = _wrap(context.before(given), "user")
        has_context = messages != given
        if options.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system_prompt}, *messages]
        replies = tuple(_wrap(completion, "assistant") for completion in completions)
        messages, replies = self._with_images(messages, replies, images)
        is_stated = "prompt" in parts or ("messages" in parts and self._kind == "pairs")
        continues = (
            is_stated
            and len(messages) > 1
            and not messages[-1].get("tool_calls")
            and all(each["role"] == "assistant" for each in (messages[-1], *(reply[0] for reply in replies)))
        )
        kwargs = {**options.chat_template_kwargs, **context.template_kwargs()}
        return RawExample(messages, replies, columns, kwargs, continues and bool(replies), has_context, plain)

    def _with_images(
        self, prompt: Messages, replies: tuple[Messages, ...], images: list[ImageFile] | None
    ) -> tuple[Messages, tuple[Messages, ...]]:
        """A later turn of the user's, among the replies, may have some of them."""
        wholes = [prompt + reply for reply in replies] or [prompt]
        if self._why_blind and any(map(images_of, wholes)):
            raise BrokenImage
        placed = [place_images(whole, images) for whole in wholes]
        return placed[0][: len(prompt)], tuple(whole[len(prompt) :] for whole in placed[: len(replies)])


def _with_tools(draft: RawExample, tools: Sequence[Mapping[str, Any]]) -> RawExample:
    kwargs = {**draft.template_kwargs, "tools": list(tools)}
    if not tools:
        del kwargs["tools"]
    return replace(draft, template_kwargs=kwargs)


def _look_up(row: Row, column: str, ours: str) -> Any:
    """A column by its name, by its name in another case, or by a path such as `extra_info.question`."""
    value: Any = row
    path = [column] if column in row else column.split(".")
    for key in path:
        keys = value if isinstance(value, dict) else {}
        matches = [key] if key in keys else [name for name in keys if plain_name(name) == plain_name(key)]
        if len(matches) != 1:
            raise BrokenRow(f"data.columns.{ours} is {column!r}, but the row has {_listing(tuple(row))}")
        value = value[matches[0]]
    return value


def _listing(keys: tuple[str, ...]) -> str:
    return ", ".join(f"{key!r:.40}" for key in keys[:20]) or "(none)"


def _content(value: Any, column: str) -> Content:
    if isinstance(value, list):
        return as_messages(value, column)
    if isinstance(value, dict) and ("role" in value or "from" in value):
        return as_messages([value], column)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise BrokenRow(f"{column!r} is empty")
    if not isinstance(value, str):
        raise BrokenRow(f"{column!r} is {value!r:.60}, not text or a list of messages")
    return value


def _completion(value: Any, column: str) -> Content:
    is_number = type(value) in (int, float) and value == value  # pandas writes a missing cell as NaN
    return _content(str(value) if is_number else value, column)


def _conversation(row: Row, column: str) -> Messages:
    value = _content(from_json(row[column]), column)
    if isinstance(value, str):
        raise BrokenRow(f"{column!r} is the text {value!r:.60}, not a list of messages")
    return value


def _stated_prompt(row: Row, parts: dict[str, str]) -> Content:
    prompt = _content(row[parts["prompt"]], parts["prompt"])
    detail = row[parts["input"]] if "input" in parts else None
    return f"{prompt}\n\n{detail}" if isinstance(prompt, str) and detail not in (None, "") else prompt


def _pairs(row: Row, parts: dict[str, str]) -> list[tuple[Any, Any]]:
    chosen, rejected = row[parts["chosen"]], row[parts["rejected"]]
    if not all(
        isinstance(side, list) and side and not isinstance(side[0], dict) for side in (chosen, rejected)
    ):
        return [(chosen, rejected)]
    if len(chosen) != len(rejected):
        raise BrokenRow(
            f"{parts['chosen']!r} has {len(chosen)} answers and {parts['rejected']!r} {len(rejected)}; "
            "they are read in pairs, so they must be equally many"
        )
    return list(zip(chosen, rejected, strict=True))


def _shared_length(chosen: Any, rejected: Any) -> int:
    """How much both start with, in whole messages or whole words, leaving each something to train."""
    if isinstance(chosen, str):
        shared = chosen[: common_length(chosen, rejected)]
        if all(re.match(r"\s|$", side[len(shared) : len(shared) + 1]) for side in (chosen, rejected)):
            return len(shared.rstrip())
        word = re.match(r"[A-Za-z0-9]*\s*", shared[::-1])  # backwards: a search for a suffix is quadratic
        return len(shared) - (word.end() if word else 0)
    return common_length(chosen[:-1], rejected[:-1])


def _wrap(content: Content, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
