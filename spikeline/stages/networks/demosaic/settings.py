"""The architecture of the `demosaic` network. This module does not import torch."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, PositiveInt

from spikeline.stages.networks.settings import NetworkSettings


class DemosaicSettings(NetworkSettings):
    """The architecture of `DemosaicNet`."""

    network: ClassVar[str] = "demosaic"

    width: PositiveInt = Field(32, description="channels at half size")
    encoder_blocks: PositiveInt = Field(1, description="residual blocks that predict the weights of the samples")
    decoder_blocks: PositiveInt = Field(1, description="residual blocks after the samples are weighted")
