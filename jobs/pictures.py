"""The data and the reward of the recipe in pictures.yaml. `python jobs/pictures.py` draws its pictures.

Each picture has one coloured shape, and the question asks for one word. Only the reward tells the model that the
word must be the colour.
"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "data" / "pictures"
QUESTION = "<image>What do you see? Answer in one word."
COLOURS = ("red", "green", "blue", "purple")
EDGE = 256


def correct(completions: list, answer: list[str], **_: Any) -> list[float]:
    """1 where a response starts with the answer."""
    words = [completion[-1]["content"].strip().lower() for completion in completions]
    return [float(word.startswith(wanted)) for word, wanted in zip(words, answer, strict=True)]


def draw_shape(colour: str, draws: random.Random) -> Image.Image:
    """A polygon of any size, place and angle, on a grey ground."""
    grey = draws.randrange(200, 256)
    picture = Image.new("RGB", (EDGE, EDGE), (grey, grey, grey))
    radius = draws.randrange(EDGE // 5, EDGE // 3)
    centre = (draws.randrange(radius, EDGE - radius), draws.randrange(radius, EDGE - radius))
    sides = draws.choice((3, 4, 6, 32))
    ImageDraw.Draw(picture).regular_polygon((centre, radius), sides, draws.randrange(360), fill=colour)
    return picture


def draw_rows(name: str, count: int, folder: Path) -> list[dict[str, Any]]:
    """All colours are equally common."""
    draws = random.Random(name)
    rows = []
    for number in range(count):
        answer = COLOURS[number % len(COLOURS)]
        file = f"{name}-{number}.png"
        draw_shape(answer, draws).save(folder / file)
        rows.append({"prompt": [{"role": "user", "content": QUESTION}], "images": [file], "answer": answer})
    return rows


def draw_sets(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    held_out = draw_rows("held_out", 64, folder)
    # The same rows, with their pictures in a random order.
    pictures = random.Random(0).sample([row["images"] for row in held_out], len(held_out))
    shuffled = [row | {"images": images} for row, images in zip(held_out, pictures, strict=True)]
    sets = {"train": draw_rows("train", 256, folder), "held_out": held_out, "shuffled": shuffled}
    for name, rows in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    draw_sets()
    print(f"The pictures are in {FOLDER}.")
