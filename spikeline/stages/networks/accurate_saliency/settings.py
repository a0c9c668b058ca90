"""The architecture of the `accurate_saliency` decoder, as stored in its weights file."""

from __future__ import annotations

from pydantic import Field, PositiveInt

from spikeline.stages.networks.settings import NetworkSettings

PATCH_SIDE = 14  # pixels of the backbone's input per token
DETAIL_FACTOR = 8  # pixels of the decoder's output per token, along each side


class AccurateSaliencySettings(NetworkSettings):
    """The architecture of `SaliencyDecoder`, and the backbone that it was trained on."""

    network = "accurate_saliency"

    size: int = Field(224, gt=0, multiple_of=PATCH_SIDE, description="height and width of the backbone's input")
    width: int = Field(96, gt=0, multiple_of=24, description="channels of the decoder's tokens")
    blocks: PositiveInt = Field(2, description="transformer blocks")
    backbone_width: PositiveInt = Field(384, description="channels of the backbone's tokens; training sets it")
    backbone_hash: str = Field("", description="hash of the backbone's model.safetensors; training sets it")

    @property
    def grid_side(self) -> int:
        """The number of patches along each side of the input."""
        return self.size // PATCH_SIDE

    @property
    def output_side(self) -> int:
        """The height and width of the decoder's output, in pixels."""
        return self.grid_side * DETAIL_FACTOR
