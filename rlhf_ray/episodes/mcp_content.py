"""What the model reads of an MCP tool's result."""

from collections.abc import Mapping
from typing import Any

from .results import as_text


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
