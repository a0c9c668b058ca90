"""Examples and batches for the reconstruction networks: consecutive clips with their ground truth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.stages.data.frames import to_tensor
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.networks.fast.features import iterate_features
from spikeline.stages.networks.static_means import compute_static_means


class SSMTExample(NamedTuple):
    """Consecutive clips of one scene, with their ground truth."""

    intervals: Intervals  # of all read-outs of the clips
    images: Tensor  # float32 (clip, y, x), in spikes per read-out; of all clips, or only the last ones
    flows: Tensor | None  # float32 (clip, component, y, x), in pixels
    gain: float  # the firing rate of white
    is_continuation: bool  # whether it continues the previous example at the same batch index
    loss_weights: Tensor | None = None  # float32 (clip,): of each of `images`; by default all are 1

    @property
    def image_readouts(self) -> range:
        """The read-out at the center of each clip."""
        return self.intervals.readouts[CLIP_LENGTH // 2 : -(CLIP_LENGTH // 2) : CLIP_STRIDE]


class SSMTBatch(NamedTuple):
    """Examples of equal shape, stacked on one device.

    Attributes:
        spikes: (example, read-out, y, x), 0 or 1.
        rates: (example, read-out, y, x): reciprocal intervals, in spikes per read-out.
        static_means: (example, clip, 3, y, x): the result of `compute_static_means`.
        features: (example, clip, plane, y, x): the concatenated `Features` of a `BlendNet`, or no planes.
        images: float32 (example, clip, 1, y, x): the true firing rates of all clips, or only of the last ones.
        flows: float32 (example, clip, component, y, x): the true flow in pixels, if it is known.
        gain: float32 (example, 1, 1, 1): the firing rate of white.
        is_continuation: float32 (example, 1, 1, 1): 1 where an example continues that of the previous batch, else 0.
        loss_weights: float32 (example, clip): the weight of each of `images` in the loss.
    """

    spikes: Tensor
    rates: Tensor
    static_means: Tensor
    features: Tensor
    images: Tensor
    flows: Tensor | None
    gain: Tensor
    is_continuation: Tensor
    loss_weights: Tensor

    @staticmethod
    def from_examples(examples: Sequence[SSMTExample], device: str, *, with_features: bool = True) -> SSMTBatch:
        """Stack `examples` on `device`. Only a `BlendNet` needs `with_features`."""
        intervals, images, flows, gain, is_continuation, loss_weights = zip(*examples, strict=True)
        device_intervals = [item.on(device) for item in intervals]
        contexts = [
            (Intervals(item.spikes.readouts, item.spikes), example.image_readouts, device)
            for item, example in zip(device_intervals, examples, strict=True)
        ]
        static_means = torch.stack([compute_static_means(*context) for context in contexts])
        features = static_means[:, :, :0]
        if with_features:
            features = torch.stack([_compute_feature_planes(*context) for context in contexts])

        def stack_on_device(tensors: Sequence[Tensor]) -> Tensor:
            return torch.stack([to_tensor(tensor.numpy() if tensor.is_cpu else tensor, device) for tensor in tensors])

        def stack_scalars(values: Sequence[float]) -> Tensor:
            return to_tensor(np.array(values, np.float32), device).view(-1, 1, 1, 1)

        return SSMTBatch(
            torch.stack(
                [item.spikes.between(item.readouts[0], item.readouts[-1]).tensor(device) for item in device_intervals]
            ),
            torch.stack([item.rates(device) for item in device_intervals]),
            static_means,
            features,
            stack_on_device(images)[:, :, None],
            None if flows[0] is None else stack_on_device(flows),
            stack_scalars(gain),
            stack_scalars(is_continuation),
            stack_on_device([torch.ones(len(images[0])) if weights is None else weights for weights in loss_weights]),
        )

    @staticmethod
    def concatenate(batches: Sequence[SSMTBatch]) -> SSMTBatch:
        """Concatenate `batches`, which must have true flow, along the example axis."""
        return SSMTBatch(*map(torch.cat, zip(*batches, strict=True)))


@torch.inference_mode()  # selects the kernels
def _compute_feature_planes(intervals: Intervals, readouts: range, device: str) -> Tensor:
    return torch.cat([torch.cat(features, 1) for features in iterate_features(intervals, readouts, device)])


class SSMTDataset(Protocol):
    """A source of training and validation examples."""

    def sample_examples(self, step: int) -> list[SSMTExample]:
        """Return the examples of one batch. They depend only on `step` and the dataset's seed."""

    def get_validation_examples(self) -> dict[str, list[SSMTExample]]:
        """Return one batch of examples for each named validation condition."""
