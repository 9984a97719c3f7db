"""User code of the jobs with images."""

from types import SimpleNamespace

import numpy as np

from .seeing import picture


def by_brightness(completions, images, **_):
    """It needs each row's pixels, and differs within a group."""
    rewards = []
    for completion, own in zip(completions, images, strict=True):
        brightness = np.asarray(own[0].convert("L")).mean() if own else 0.0
        rewards.append((sum(completion[-1]["content"].encode()) + brightness) % 7 / 7)
    return rewards


def by_length(completions, **_):
    return [len(str(completion)) % 7 / 7 for completion in completions]


class Viewer:
    """Written for Gymnasium. What it shows next depends on what the model has said."""

    def reset(self, seed=None):
        return picture(seed % 100, (24, 24)), {}

    def step(self, action):
        number = sum(action.encode()) % 5
        return {"view": picture(number, (16, 32)), "note": "go on"}, number / 5, False, False, {}


class Rewriter:
    """Written for OpenRLHF. It adds to the rendered prompt."""

    def reset(self, states):
        return {"observation": states["observation"] + "go"}

    def step(self, states):
        return {"rewards": len(states["action_text"]) % 3, "done": True}


def zoom(side: int) -> list:
    """Shows a part of the picture.

    Args:
        side: Its size.
    """
    return [{"type": "image", "image": picture(7, (side, side))}, {"type": "text", "text": "closer"}]


class Halver:
    """A tool in verl's manner, which is given its image as it is created."""

    def __init__(self, config, tool_schema):
        self.tool_schema = tool_schema

    async def create(self, create_kwargs):
        self._image = create_kwargs["image"]
        return "the one"

    async def execute(self, instance, arguments):
        return SimpleNamespace(image=[self._image.reduce(2)], text="halved"), 0.0, {}

    async def release(self, instance):
        del self._image


def count_shown(completions, prompts, **_):
    """The width of every image that the model was shown, in hundreds."""
    totals = []
    for prompt, completion in zip(prompts, completions, strict=True):
        parts = [
            part
            for each in prompt + completion
            if isinstance(each["content"], list)
            for part in each["content"]
        ]
        totals.append(sum(part["image"].width for part in parts if part["type"] == "image") / 100)
    return totals


def look_twice(row, base_url, api_key, model):
    """An agent that forwards its row's image, and then shows one of its own."""
    import base64

    import openai

    from .seeing import as_bytes

    def shown(url):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [shown(row["images"][0])]
        first = (
            client.chat.completions.create(model=model, messages=messages, max_tokens=4).choices[0].message
        )
        own = "data:image/png;base64," + base64.b64encode(as_bytes(picture(9, (16, 16)))).decode()
        messages += [{"role": "assistant", "content": first.content}, shown(own)]
        second = (
            client.chat.completions.create(model=model, messages=messages, max_tokens=4).choices[0].message
        )
    return sum(second.content.encode()) % 3
