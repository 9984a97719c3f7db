"""A vision tower: what turns an image into features, which stand in a sequence in the place of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .layers import Dims

TOWER_PREFIX = "tower."  # of a trained tower's logical tensors, before their names in a checkpoint


class VisionFamily(NamedTuple):
    """How a family's decoder reads images."""

    kind: Literal["qwen", "gemma", "idefics"]
    # The tower's modules in transformers' base model, and how their tensors' names start in a checkpoint.
    modules: Mapping[str, str]
    # How the rotary frequencies are dealt to time, height and width, if they are, and how many each gets by default.
    axes: Literal["blocks", "interleaved"] | None = None
    sections: tuple[int, ...] = ()
    bidirectional: bool = False  # an image's tokens all see each other


@dataclass(frozen=True)
class TowerShape:
    """A stack of plain layers over an image's patches, and a projection to the decoder's width."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    gated: bool
    patches_per_token: int
    output: int  # the decoder's width
    tile_patches: int = 0  # those that attend to each other; 0 is the whole image
    windowed_layers: int = 0  # that attend in small windows alone
    deep_layers: int = 0  # the decoder's first layers, after each of which further features are added
    trained: bool = False
    tensors: tuple[tuple[str, Dims], ...] = field(default=(), hash=False)  # if a known family's is trained

    @classmethod
    def from_config(cls, config: Mapping[str, Any], output: int) -> "TowerShape | None":
        """None unless the config describes a tower."""
        vision = config.get("vision_config")
        if not isinstance(vision, Mapping):
            return None
        layers = vision.get("depth") or vision.get("num_hidden_layers") or 24
        hidden = vision.get("embed_dim") or vision.get("hidden_size") or 1024
        tile_patches = 0
        patches_per_token = vision.get("spatial_merge_size", 2) ** 2
        if "depth" not in vision and isinstance(vision.get("image_size"), int):
            tile_patches = (vision["image_size"] // vision.get("patch_size", 14)) ** 2
            tile_tokens = (
                config.get("mm_tokens_per_image") or tile_patches // config.get("scale_factor", 1) ** 2
            )
            patches_per_token = max(1, tile_patches // max(1, tile_tokens))
        full_layers = vision.get("fullatt_block_indexes")
        deep = vision.get("deepstack_visual_indexes") if "qwen3_vl" in config.get("model_type", "") else None
        return cls(
            layers=layers,
            hidden=hidden,
            heads=vision.get("num_heads") or vision.get("num_attention_heads") or 16,
            ffn=vision.get("intermediate_size") or 4 * hidden,
            gated=full_layers is not None,
            patches_per_token=patches_per_token,
            output=output,
            tile_patches=tile_patches,
            windowed_layers=0 if full_layers is None else max(0, layers - len(full_layers)),
            deep_layers=len(deep or ()),
        )

    @property
    def feature_width(self) -> int:
        """Of one token's features."""
        return self.output * (1 + self.deep_layers)

    @property
    def layer_weights(self) -> int:
        return self.hidden * (4 * self.hidden + (3 if self.gated else 2) * self.ffn)

    @property
    def weights(self) -> int:
        """Roughly."""
        merged = self.hidden * self.patches_per_token
        projection = self.hidden * self.output if self.tile_patches else merged * (merged + self.output)
        return self.layers * self.layer_weights + (1 + self.deep_layers) * projection
