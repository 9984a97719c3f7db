"""The user code of `long_episodes`: an environment, a tool and two agents, which go on until the model says so."""

import json
import random
import urllib.request
from typing import Any

LAST_TURN = "Done."
WORDS = ("red", "green", "north", "south", "door", "key", "lamp", "room", "open", "dark")
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"words": {"type": "integer"}}}}


def look(words: int) -> str:
    """Describes the room.

    Args:
        words: The length of the description.
    """
    return " ".join(random.choices(WORDS, k=words))


class Corridor:
    def reset(self, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        self._words = options["words"]
        return "", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        return look(self._words), 0.0, text == LAST_TURN, False, {}


def chat_agent(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    messages = [{"role": "user", "content": row["prompt"]}]
    body = {"messages": messages, "tools": [{"type": "function", "function": LOOK}]}
    while True:
        answer = _post(f"{base_url}/chat/completions", api_key, body)["choices"][0]["message"]
        if not answer.get("tool_calls"):
            return 1.0
        call_id = answer["tool_calls"][0]["id"]
        messages += [answer, {"role": "tool", "tool_call_id": call_id, "content": look(row["words"])}]


def responses_agent(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    items = [{"role": "user", "content": row["prompt"]}]
    body = {"input": items, "tools": [{"type": "function", **LOOK}]}
    while True:
        output = _post(f"{base_url}/responses", api_key, body)["output"]
        if output[-1]["type"] != "function_call":
            return 1.0
        call_id = output[-1]["call_id"]
        items += [*output, {"type": "function_call_output", "call_id": call_id, "output": look(row["words"])}]


def _post(url: str, api_key: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)
