"""Puts images' features where a first stage has its tokens' embeddings."""

import torch
from torch import Tensor, nn

from ...images.tokens import ImageInput
from ..devices import upload
from ..parallel.collectives import CommGroup
from ..spec import ModelSpec
from .encoding import encode_frozen, feature_tensor
from .rows import PassImages
from .tower import VisionTower


class ImageEmbedder(nn.Module):
    """It holds the tower if that is trained. A frozen one's features mostly come with the images."""

    def __init__(self, spec: ModelSpec, tp: CommGroup, dtype: torch.dtype) -> None:
        super().__init__()
        self._spec = spec
        self._tp = tp
        self._dtype = dtype
        self.tower = VisionTower(spec, dtype) if spec.shape.trains_tower else None

    def forward(self, embeddings: Tensor, images: PassImages | None) -> Tensor:
        """From one TP rank's term of the embeddings to its term of the first layer's input.

        The ranks take turns at the images. Features for later layers follow in further columns.
        """
        assert self._spec.shape.tower
        if self.tower and torch.is_grad_enabled():
            # Without this, a rank that has no image would leave the tower out of FSDP's reduction.
            embeddings = embeddings + sum(weight.flatten()[:0].sum() for weight in self.tower.parameters())
        if images is None:
            return embeddings
        further = self._spec.shape.tower.feature_width - embeddings.shape[1]
        embeddings = nn.functional.pad(embeddings * images.is_text, (0, further))
        rows = []
        features = []
        for image, own_rows, tokens in images.image_rows[self._tp.rank :: self._tp.size]:
            rows.append(upload(own_rows, embeddings.device))
            whole = self._features_of(image, embeddings.device)
            features.append(whole.index_select(0, upload(tokens, embeddings.device)))
        if not rows:
            return embeddings
        return embeddings.index_add(0, torch.cat(rows), torch.cat(features))

    def _features_of(self, image: ImageInput, device: torch.device) -> Tensor:
        if self.tower:
            return self.tower(image)
        (image,) = encode_frozen(self._spec, self._dtype, device, [image])
        return upload(feature_tensor(image, self._dtype), device)
