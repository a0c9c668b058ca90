"""Image and flow losses. Predictions are (example, clip, channel, y, x), in spikes per read-out or in pixels."""

from __future__ import annotations

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.learning.evaluation.metrics import image as image_metrics
from spikeline.learning.simulator.sensor import DEFAULT_GAIN
from spikeline.learning.ssmt.batch import SSMTBatch

MIN_SQUARED_ERROR = 2e-6  # relative to white; the log loss saturates near 57 dB


class ImageTargets(Protocol):
    """The fields of `SSMTBatch` that the image losses read."""

    @property
    def images(self) -> Tensor: ...
    @property
    def gain(self) -> Tensor: ...
    @property
    def loss_weights(self) -> Tensor: ...


def _select_labeled_clips(images: Tensor, batch: ImageTargets) -> Tensor:
    """Return the last clips of `images`, which are those that have ground truth."""
    return images[:, -batch.images.shape[1] :]


def _average_images(losses: Tensor, batch: ImageTargets) -> Tensor:
    """Return the mean of `losses`, (example, clip), weighted by `batch.loss_weights`."""
    return (losses * batch.loss_weights).sum() / batch.loss_weights.sum()


def compute_l1_loss(images: Tensor, batch: ImageTargets) -> Tensor:
    """Return the mean absolute error of `images` against `batch.images`."""
    return _average_images((_select_labeled_clips(images, batch) - batch.images).abs().flatten(2).mean(2), batch)


def compute_balanced_loss(images: Tensor, batch: ImageTargets) -> Tensor:
    """Return the mean of the absolute and the RMS error, divided by sqrt(gain) so that dark scenes count too."""
    error = (
        (_select_labeled_clips(images, batch) - batch.images) / (DEFAULT_GAIN * batch.gain[..., None]).sqrt()
    ).flatten(2)
    return _average_images(error.abs().mean(2) + (error.square().mean(2) + 1e-8).sqrt(), batch) / 2


def compute_log_mse_loss(images: Tensor, batch: ImageTargets) -> Tensor:
    """Return the mean log MSE, which weights clean and noisy scenes equally, as PSNR does."""
    error = (_select_labeled_clips(images, batch) - batch.images) / batch.gain[..., None]
    return _average_images(compute_log_mse(error), batch)


def compute_log_mse(error: Tensor) -> Tensor:
    """Return the log of the mean square of each image of `error`, (..., 1, y, x), which is relative to white."""
    return (error.square().flatten(-3).mean(-1) + MIN_SQUARED_ERROR).log()


IMAGE_LOSSES = {"balanced": compute_balanced_loss, "l1": compute_l1_loss, "log": compute_log_mse_loss}


def compute_batch_psnr(images: Tensor, batch: ImageTargets) -> Tensor:
    """Return the PSNR (example, clip) in dB of the labeled `images`, after division by the gain and clipping."""
    pair = (_select_labeled_clips(images, batch), batch.images)
    return image_metrics.compute_psnr(*(image_metrics.normalize_rates(rates[:, :, 0], batch.gain) for rates in pair))


def compute_flow_loss(flow: Tensor, batch: SSMTBatch, flow_scale: float = 1) -> Tensor:
    """Return the mean end-point error in full-resolution pixels.

    The first clip of a new scene is excluded, because it has no previous image.

    Args:
        flow: (example, clip, component, y, x), in pixels of its own resolution, which may be lower than the batch's.
        batch: Holds the true flow, which is average-pooled to the size of `flow`.
        flow_scale: The factor on the true flow.
    """
    assert batch.flows is not None
    cell_size = batch.flows.shape[-1] // flow.shape[-1]
    target = F.avg_pool2d(batch.flows.flatten(0, 1), cell_size).view_as(flow)
    distance = image_metrics.compute_end_point_error(flow * cell_size, flow_scale * target, epsilon=0.01)
    valid_mask = torch.ones_like(distance)
    valid_mask[:, 0] = batch.is_continuation.flatten()
    return (distance * valid_mask).sum() / valid_mask.sum().clamp(min=1)
