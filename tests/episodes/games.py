"""Deterministic user code that a random model can play."""

import json
import random
import time
import urllib.request
from pathlib import Path


class Echo:
    """Its observations, its rewards and its length all depend on what the model has written."""

    def reset(self, seed=None, options=None):
        self.total, self.row = seed % 7, options
        if options.get("broken"):
            raise OSError("no board")
        return f"start {self.total}" * (self.total % 3), {}

    def step(self, text):
        self.total += sum(map(ord, text))
        time.sleep(self.total % 3 / 200)
        return "ab" * (self.total % 23), self.total % 5 / 5, self.total % 4 == 0, False, {}


class Gate:
    """The slow row's first step returns only once another row has had all its turns."""

    def __init__(self, folder):
        self.done, self.turns = Path(folder, "done"), 0

    def reset(self, seed=None, options=None):
        self.slow = options["answer"] == 0
        return "", {}

    def step(self, text):
        self.turns += 1
        while self.slow and not self.done.exists():
            time.sleep(0.01)
        if self.turns == 3:
            self.done.touch()
        return "on", 1.0, self.turns == 3, False, {}


class Secret:
    """Written for TRL. Only its copy tells a reward its number. A file `mood` changes what it shows."""

    def __init__(self, folder):
        self._mood = Path(folder, "mood")

    def reset(self, **row):
        self.number = random.randrange(2, 9) + row["answer"]
        return self._mood.read_text() if self._mood.exists() else None


def secret_reward(completions, environments, **_):
    return [len(text) % each.number for text, each in zip(completions, environments, strict=True)]


def agent(row, base_url, api_key, model):
    """Two turns of one conversation, and between them at times a question of its own."""

    def ask(*texts, **more):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        body = json.dumps({"messages": messages, "temperature": 0, **more}).encode()
        request = urllib.request.Request(
            f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}
        )
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

    first = ask(row["prompt"])
    aside = ask("aside", stop=list("efghijklmnopqrst")) if len(first) % 2 else ""
    return sum(map(ord, ask(row["prompt"], first, f"and {len(aside)}?"))) % 7 / 7
