"""The `accurate_saliency` stage: salient regions from a frozen DINOv2 backbone, the image and its flow."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from spikeline.core.hashing import hash_file
from spikeline.core.series import FLOW, IMAGE, SALIENCY, Kind
from spikeline.core.units import MAX_FRAME_SIDE
from spikeline.errors import InputError
from spikeline.stages.data.frames import Frames
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks import weights
from spikeline.stages.networks.accurate_saliency.backbone_files import (
    FILE_NAMES,
    REPOSITORY,
    WEIGHTS_FILE,
    find_backbone,
)
from spikeline.stages.networks.accurate_saliency.settings import AccurateSaliencySettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from spikeline.stages.networks.accurate_saliency.decoder import SaliencyDecoder

# GPU memory, estimated from the tensors' sizes: of the backbone's weights, and for each image as in `Saliency`.
BACKBONE_GPU_BYTES, NETWORK_GPU_BYTES, FRAME_GPU_BYTES_PER_PIXEL = 100_000_000, 30_000_000, 40


class AccurateSaliency(NetworkStage):
    """Estimates each pixel's saliency, 0 to 1, from appearance and motion. The shipped weights are for research only.

    It needs the extra `saliency`. It has never run on a GPU.
    """

    inputs: ClassVar[dict[str, Kind]] = {"image": IMAGE, "flow": FLOW}
    output = SALIENCY
    architecture = AccurateSaliencySettings
    spatial_context = MAX_FRAME_SIDE  # an object is salient relative to the whole frame
    # Both costs are for 400x250 frames. The network's own cost does not depend on the frame size.
    seconds_per_pixel = 1.7e-6
    scratch_per_pixel = 4000

    backbone: Path | None = Field(
        None,
        description=f"a directory with the backbone's {' and '.join(FILE_NAMES)}; by default, {REPOSITORY} is "
        "downloaded on first use",
    )

    _network: SaliencyDecoder
    _backbone: nn.Module

    def build(self, settings: AccurateSaliencySettings) -> SaliencyDecoder:
        from spikeline.stages.networks.accurate_saliency.decoder import SaliencyDecoder

        return SaliencyDecoder(settings)

    def identity(self) -> dict[str, Any]:
        """Return the parameters, with the hashes of the weights and of the backbone's files, wherever those are."""
        parameters = NetworkStage.identity(self.model_copy(update={"backbone": None}))
        directory = self._find_matching_backbone()
        return parameters | {"backbone": {name: hash_file(directory / name) for name in FILE_NAMES}}

    def setup(self, device: str) -> dict[str, Any]:
        from spikeline.stages.networks.accurate_saliency.backbone import load_backbone

        self._backbone = load_backbone(self._find_matching_backbone()).to(device)
        return super().setup(device)

    def estimate_gpu_bytes(self, pixel_count: int, batch_size: int) -> int:
        return BACKBONE_GPU_BYTES + batch_size * (NETWORK_GPU_BYTES + FRAME_GPU_BYTES_PER_PIXEL * pixel_count)

    def run(self, readouts: range, image: Frames, flow: Frames) -> Frames:
        return self.collect_frames(readouts, image.shape, self._iterate_batches(readouts, image, flow))

    def _find_matching_backbone(self) -> Path:
        """Return the backbone's directory. Another backbone than the decoder's would give meaningless maps."""
        directory = find_backbone(self.backbone)
        expected_hash = weights.read_settings(self.weights_file, AccurateSaliencySettings).backbone_hash
        if hash_file(directory / WEIGHTS_FILE) != expected_hash:
            raise InputError(
                f"{directory / WEIGHTS_FILE} is damaged, or is not the backbone that {self.weights_file} was trained "
                f"on, whose hash is {expected_hash}; the shipped weights need {REPOSITORY}"
            )
        return directory

    def _iterate_batches(self, readouts: range, image: Frames, flow: Frames) -> Iterator[Tensor]:
        import torch.nn.functional as F

        from spikeline.stages.networks.accurate_saliency.backbone import compute_tokens, normalize_exposure
        from spikeline.stages.networks.accurate_saliency.decoder import resize_decoder_inputs
        from spikeline.stages.networks.sota.saliency_net import resize_maps

        settings = self._network.settings
        for batch in self.split_batches(readouts, (settings.size, settings.size)):
            images, flows = (frames.between(batch[0], batch[-1]).tensor(self._device) for frames in (image, flow))
            images = normalize_exposure(resize_maps(images, settings.size))
            flows = (flows / flows.new_tensor(image.shape[::-1])).movedim(3, 1)
            logits, _ = self._network(
                compute_tokens(self._backbone, images), *resize_decoder_inputs(images, flows, settings)
            )
            yield F.interpolate(logits, image.shape, mode="bilinear")[:, 0].sigmoid()
