"""How an image stands among tokens.

Where a model reads an image's features, a sequence has negative ids, which are drawn from the hash of its file. So
whatever compares ids also compares images, and neither a sampler nor a text can make an image's place. An image's
first id is even, and its others are odd.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .files import FileSpan, ImageFile

_HEADER_BYTES = 8
_ALIGNMENT = 8


@dataclass(frozen=True)
class ImageInput:
    """An image as one model's processor sizes it."""

    file: ImageFile
    tokens: int
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, where positions have those axes
    # uint8: the bytes of [tokens, width] in the run's type. On the driver it stands for such an array.
    features: Any = field(default=None, compare=False, repr=False)
    tower: str = field(default="", compare=False)  # names the frozen tower that gave those

    @property
    def ids(self) -> np.ndarray:
        """int32 [tokens]"""
        noise = np.frombuffer(hashlib.shake_128(self.file.digest.encode()).digest(4 * self.tokens), "<i4")
        ids = noise | np.int32(-(2**31)) | np.int32(1)
        ids[0] -= 1
        return ids


class PlacedImage(NamedTuple):
    image: ImageInput
    positions: np.ndarray  # of its tokens in a sequence, which need not be one run


class ImageIndex:
    """Finds images by their ids."""

    def __init__(self, images: Iterable[ImageInput]) -> None:
        self._by_first_id: dict[int, list[ImageInput]] = {}
        for image in images:
            self._by_first_id.setdefault(int(image.ids[0]), []).append(image)

    def locate(self, tokens: np.ndarray) -> list[PlacedImage]:
        """A sequence's images in order. Raises ValueError if it has one that is not here, or is not whole."""
        placed = []
        for positions in image_positions(tokens):
            ids = tokens[positions]
            candidates = self._by_first_id.get(int(ids[0]), ())
            image = next((each for each in candidates if np.array_equal(each.ids, ids)), None)
            if image is None:
                raise ValueError("A sequence has an image that did not come with it.")
            placed.append(PlacedImage(image, positions))
        return placed


def image_positions(tokens: np.ndarray) -> list[np.ndarray]:
    """For each image of a sequence, the positions of its tokens."""
    positions = np.flatnonzero(tokens < 0)
    if not len(positions):
        return []
    return np.split(positions, np.flatnonzero(tokens[positions[1:]] % 2 == 0) + 1)


def keep_whole_images(tokens: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The rising positions to `keep`, without what is left of any image that they would cut."""
    for positions in image_positions(tokens):
        if not np.isin(positions, keep).all():
            keep = keep[(keep < positions[0]) | (keep > positions[-1])]
    return keep


def axis_positions(length: int, placed: Sequence[PlacedImage]) -> np.ndarray:
    """int64 [3, length]: each token's time, row and column. After an image, text goes on from its largest."""
    axes = np.tile(np.arange(length), (3, 1))
    for image, positions in placed:
        if image.grid:
            cells = np.indices((1, *image.grid)).reshape(3, -1)
            axes[:, positions] = axes[0, positions[0]] + cells
            axes[:, positions[-1] + 1 :] += position_shift(image)
    return axes


def position_shift(image: ImageInput) -> int:
    """What it adds to the rotary positions of all that follows it."""
    return max(image.grid) - image.tokens if image.grid else 0


def pack_images(images: Sequence[ImageInput]) -> np.ndarray:
    """uint8: one array for a column or a checkpoint. It is empty if there are no images."""
    if not images:
        return np.zeros(0, np.uint8)
    body = bytearray()

    def stored(value: Any) -> Any:
        if value is None or isinstance(value, FileSpan):
            return value
        start = len(body)
        body.extend(memoryview(value))
        stop = len(body)
        body.extend(bytes(-stop % _ALIGNMENT))
        return {"start": start, "stop": stop}

    entries = []
    for image in images:
        file = image.file
        described = [file.digest, file.width, file.height, stored(file.content), stored(file.thumbnail)]
        entries.append([described, image.tokens, image.grid, stored(image.features), image.tower])
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    return np.frombuffer(len(header).to_bytes(_HEADER_BYTES, "little") + header + body, np.uint8)


def unpack_images(packed: np.ndarray) -> list[ImageInput]:
    """The reverse. Features are views of the array."""
    if not len(packed):
        return []
    body_start = _HEADER_BYTES + int.from_bytes(packed[:_HEADER_BYTES].tobytes(), "little")
    body = packed[body_start:]

    def view(place: dict[str, int]) -> np.ndarray:
        return body[place["start"] : place["stop"]]

    def blob(place: Any) -> bytes | FileSpan:
        return view(place).tobytes() if isinstance(place, dict) else FileSpan(*place)

    images = []
    for described, tokens, grid, features, tower in json.loads(packed[_HEADER_BYTES:body_start].tobytes()):
        digest, width, height, content, thumbnail = described
        file = ImageFile(digest, width, height, blob(content), blob(thumbnail))
        images.append(ImageInput(file, tokens, grid and tuple(grid), features and view(features), tower))
    return images
