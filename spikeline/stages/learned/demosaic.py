"""The `demosaic` stage: RGB images from a reconstructed mosaic and the rates along the motion."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from spikeline.core.bayer import get_red_position
from spikeline.core.series import COLOR_IMAGE, IMAGE, INTERVALS, Kind
from spikeline.stages.base import Context
from spikeline.stages.color.linear_demosaic import DemosaicStage
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.fast import MAX_CONCURRENT_IMAGES, iterate_in_parallel
from spikeline.stages.networks.demosaic.settings import DemosaicSettings
from spikeline.stages.networks.fast.settings import INTERVAL_SPAN

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.demosaic.demosaic_net import DemosaicNet


class Demosaic(NetworkStage, DemosaicStage):
    """RGB images from the images of a Bayer mosaic, and from the other colors that the motion brings to each pixel."""

    inputs: ClassVar[dict[str, Kind]] = {"image": IMAGE, "intervals": INTERVALS}
    output = COLOR_IMAGE
    architecture = DemosaicSettings
    supports_any_stride = True
    seconds_per_pixel = 5e-7
    scratch_per_pixel = 800 * MAX_CONCURRENT_IMAGES
    gpu_bytes_per_pixel = 1400, 1500  # estimated from the tensors of the plain torch path

    _network: DemosaicNet

    def build(self, settings: DemosaicSettings) -> DemosaicNet:
        from spikeline.stages.networks.demosaic.demosaic_net import DemosaicNet

        return DemosaicNet(settings)

    def context(self) -> dict[str, Context]:
        return {"intervals": INTERVAL_SPAN}

    def estimate_gpu_bytes(self, pixel_count: int, batch_size: int) -> int:
        return super().estimate_gpu_bytes(pixel_count, 1)  # it computes one image at a time

    def run(self, readouts: range, image: Frames, intervals: Intervals) -> Frames:
        from spikeline.stages.networks.demosaic.features import iterate_features, merge_cells

        top, left = get_red_position(self.pattern)

        def iterate_images(part: range) -> Iterator[Tensor]:
            for features in iterate_features(image, intervals.on(self._device), part, self.pattern, self._device):
                yield merge_cells(self._network(features))[:, top:, left:]

        return self.collect_frames(readouts, image.shape, iterate_in_parallel(iterate_images, readouts, self._device))
