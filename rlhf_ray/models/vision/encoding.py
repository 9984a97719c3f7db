"""Gives images their features, as arrays that can go to any process."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from planner.estimator.tower_costs import PREPARING_THREADS

from ...images.tokens import ImageInput
from ...util.progress import note_progress
from ..spec import ModelSpec
from .tower import PixelInputs, VisionTower

RECENT_BYTES = 2**28  # of host memory, for the features of the images that were encoded last


class ImageEncoder:
    """A tower without gradients. Samples of one row reach it one by one, so it remembers recent images."""

    def __init__(self, tower: VisionTower) -> None:
        self.tower = tower
        self._recent: OrderedDict[str, np.ndarray] = OrderedDict()  # by the file's hash
        self._recent_bytes = 0

    @torch.no_grad()
    def encode(self, images: Sequence[ImageInput]) -> list[ImageInput]:
        """The same images, each with this tower's features."""
        spec = self.tower.spec
        done: dict[str, np.ndarray] = {}
        for image in images:
            if has_features_for(spec, self.tower.dtype, image):
                done[image.file.digest] = image.features
            elif image.file.digest in self._recent:
                done[image.file.digest] = self._recent[image.file.digest]
        lacking = list(
            {image.file.digest: image for image in images if image.file.digest not in done}.values()
        )
        for image, pixels in zip(lacking, self._prepared(lacking), strict=True):
            features = self.tower(image, pixels).cpu().view(torch.uint8).numpy().ravel()
            done[image.file.digest] = features
            self._remember(image.file.digest, features)
            note_progress("images", 1)
        return [replace(image, features=done[image.file.digest], tower=spec.frozen_tower) for image in images]

    def forget_features(self) -> None:
        """For when the tower's weights have changed."""
        self._recent.clear()
        self._recent_bytes = 0

    def _prepared(self, images: Sequence[ImageInput]) -> Iterator[PixelInputs]:
        """Threads decode and resize a few images ahead of the tower."""
        if not images:
            return
        # The first alone, as transformers' lazy imports are not safe in several threads.
        yield self.tower.prepare_pixels(images[0])
        with ThreadPoolExecutor(PREPARING_THREADS) as threads:
            ahead: deque = deque()
            for image in images[1:]:
                ahead.append(threads.submit(self.tower.prepare_pixels, image))
                if len(ahead) > PREPARING_THREADS:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _remember(self, digest: str, features: np.ndarray) -> None:
        self._recent[digest] = features
        self._recent_bytes += features.nbytes
        while self._recent_bytes > RECENT_BYTES:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= oldest.nbytes


# The frozen towers that this process has loaded for images that no tower's call has seen, by their names.
FROZEN_ENCODERS: dict[tuple, ImageEncoder] = {}


def encode_frozen(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, images: Sequence[ImageInput]
) -> Sequence[ImageInput]:
    """The tower is loaded when an image first lacks its features, once for all models that have it."""
    if all(has_features_for(spec, dtype, image) for image in images):
        return images
    key = (spec.frozen_tower, spec.processor, dtype, device)
    if key not in FROZEN_ENCODERS:
        FROZEN_ENCODERS[key] = ImageEncoder(load_tower(spec, dtype, device))
    return FROZEN_ENCODERS[key].encode(images)


def load_tower(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> VisionTower:
    with torch.inference_mode(False):
        tower = VisionTower(spec, dtype).to_empty(device=device)
        tower.load_weights()
    return tower


def has_features_for(spec: ModelSpec, dtype: torch.dtype, image: ImageInput) -> bool:
    """Whether it brings the features that this model's own tower would give. A checkpoint's may be of another type."""
    if image.features is None or not image.tower or image.tower != spec.frozen_tower:
        return False
    assert spec.shape.tower
    return image.features.nbytes == image.tokens * spec.shape.tower.feature_width * dtype.itemsize


def feature_tensor(image: ImageInput, dtype: torch.dtype) -> Tensor:
    """[tokens, width] on the host. It is a copy, as the object store's arrays cannot be written to."""
    return torch.from_numpy(np.array(image.features)).view(dtype).view(image.tokens, -1)
