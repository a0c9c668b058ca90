"""The architecture of each network, as stored in its weights file."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

# Time steps of the saliency network's neurons. Five steps span from the previous image's read-out to the current one.
MAX_SALIENCY_STEPS = 5


class NetworkSettings(BaseModel):
    """The base class of architectures. Field names are stored in weights files and training configs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    network: ClassVar[str]  # the name of the stage that runs the network


class FastSettings(NetworkSettings):
    """The architecture of the `fast` network."""

    network = "fast"

    width: PositiveInt = Field(32, description="channels at half size")
    coarse_width: PositiveInt = Field(64, description="channels at quarter size")
    coarse_blocks: NonNegativeInt = Field(1, description="residual blocks at quarter size, before the blend")
    blocks: NonNegativeInt = Field(1, description="residual blocks at half size, after the blend")


class ClipSettings(NetworkSettings):
    """The architecture of `ClipNet`, or with `fast` that of a `BlendNet`."""

    network = "initial"

    fast: FastSettings | None = Field(None, description="use the network of the stage `fast`; no other setting applies")
    width: int = Field(64, gt=0, multiple_of=4, description="feature channels")
    encoder_blocks: PositiveInt = 2
    decoder_blocks: PositiveInt = 6
    full_size: bool = Field(False, description="encode only the spikes, at full resolution, as published")
    split: bool = Field(True, description="split each clip into three subclips")
    alignment: Literal["warp", "sia", "dcn", "none"] = Field(
        "warp", description="sia is a deformable convolution guided by intervals; dcn is an unguided one"
    )
    normalize: bool = Field(False, description="repair isolated hot and dead pixels, and amplify dim regions")

    @model_validator(mode="after")
    def _check_alignment(self) -> Self:
        if self.alignment != "none" and not self.split:
            raise ValueError(f"split=false requires alignment=none, got {self.alignment}")
        if self.normalize and self.full_size:
            raise ValueError("normalize=true requires full_size=false")
        if (self.alignment == "warp") == self.full_size:
            raise ValueError(
                "full_size=false requires alignment=warp, and full_size=true requires sia, dcn or none; "
                f"got alignment={self.alignment}"
            )
        return self


class FlowSettings(NetworkSettings):
    """The architecture of `FlowNet`."""

    network = "flow"

    width: PositiveInt = Field(64, description="channels of the matching features, the context and the hidden state")
    radius: PositiveInt = Field(3, description="radius of the correlation window, in cells")
    levels: PositiveInt = Field(2, description="levels of the correlation pyramid")
    iterations: PositiveInt = Field(4, le=64, description="update iterations during training")
    design: Literal["small", "raft"] = Field("small", description="raft with width 128 is the published size")
    reads: Literal["intervals", "spikes"] = "intervals"
    motion_memory: bool = True


class MemorySettings(NetworkSettings):
    """The architecture of `MemoryNet` or `AdditiveMemory`."""

    network = "transfer"

    fusion: Literal["gated", "additive"] = Field("gated", description="additive is eq. 8 as published")
    width: PositiveInt = Field(64, description="feature channels: at half resolution if gated, at full if additive")
    blocks: PositiveInt = 6
    latent: PositiveInt = Field(3, description="learned channels of a gated memory, in addition to the last image")
    review: NonNegativeInt = Field(0, description="channels of a gated memory's review head; 0 for no head")
    look_ahead: bool = Field(
        False, description="also read the next image and long averages, with the inputs normalized as in `initial`"
    )
    exposure: Literal["centered", "preceding"] = Field(
        "centered", description="whether read-out t held the light around the instant t in training, or before it"
    )

    @model_validator(mode="after")
    def _check_look_ahead(self) -> Self:
        if self.look_ahead and (self.fusion != "gated" or not self.review):
            raise ValueError("look_ahead=true requires fusion=gated and a review head")
        return self


class MergeSettings(NetworkSettings):
    """The architecture of `MergeNet`."""

    network = "merge"

    width: PositiveInt = Field(32, description="feature channels, at half resolution")
    blocks: PositiveInt = 2


class SaliencySettings(NetworkSettings):
    """The architecture of `SaliencyNet`."""

    network = "saliency"

    size: int = Field(128, gt=0, multiple_of=32, description="height and width that frames are resized to")
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (32, 64, 128, 192, 256)
    pyramid_depths: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (2, 4, 3, 1)
    refine_depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    debias_blocks: PositiveInt = 2
    heads: PositiveInt = 8
    steps: int = Field(MAX_SALIENCY_STEPS, ge=1, le=MAX_SALIENCY_STEPS, description="interval maps for each output")
    motion: bool = Field(False, description="give the stem the change relative to the background as an extra input")
    motion_head: NonNegativeInt = Field(0, description="channels of the head that marks moving objects; 0 for no head")
    spiking_only: bool = Field(False, description="as published: layers read only spikes, after a full-resolution stem")
    decay: float = Field(0.5, ge=0, le=1, description="fraction of a neuron's potential that remains after one step")
    depthwise: Literal["shared", "separate", "none"] = Field(
        "shared", description="the depthwise convolution before the query, key and value"
    )
    fusion: Literal["add", "or", "project"] = Field(
        "add", description="how the attention's output is combined with its input"
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.widths[-1] % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the last width, {self.widths[-1]}")
        if (self.motion or self.motion_head) and self.spiking_only:
            raise ValueError("a `spiking_only` network has no `motion` input and no `motion_head`")
        return self
