"""What the model reads of an MCP tool's result."""

from collections.abc import Mapping, Sequence
from typing import Any

from .observed_images import content_with_images
from .results import ToolResult, as_text


def read_result(result: Mapping[str, Any]) -> ToolResult:
    plain = ToolResult(result_text(result), error=bool(result["isError"]))
    return attach_images(plain, result["content"], list(map(_part_text, result["content"])))


def attach_images(plain: ToolResult, parts: Sequence[Mapping[str, Any]], texts: Sequence[str]) -> ToolResult:
    """A server is not written for one model, so one that reads no images still gets the `plain` text."""
    pieces: list[Any] = []
    for part, text in zip(parts, texts, strict=True):
        pieces += ["\n" * bool(pieces), part if part.get("type") == "image" else text]
    try:
        content = content_with_images(pieces)
    except ValueError:
        return plain
    if content is None:
        return plain
    return plain._replace(text=as_text(content.text), images=content.images, text_alone=plain.text)


def result_text(result: Mapping[str, Any]) -> str:
    """Its parts as lines, with a note for each that is no text. Without any, its structured content."""
    text = "\n".join(_part_text(part) for part in result["content"])
    structured = result.get("structuredContent")
    if not text and structured is not None:
        return as_text(structured)
    return as_text(text)


def _part_text(part: Mapping[str, Any]) -> str:
    if part["type"] == "text":
        return part["text"]
    if part["type"] == "resource_link":
        link = f"[{part['name']}]({part['uri']})"
        return f"{link}: {part['description']}" if part.get("description") else link
    if part["type"] == "resource":
        resource = part["resource"]
        if resource.get("text") is not None:
            return resource["text"]
        return f"[{resource['uri']}: {resource.get('mimeType') or 'binary data'}, not shown]"
    return f"[{part.get('mimeType') or part['type']}, not shown]"
