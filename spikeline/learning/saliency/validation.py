"""Predicts and scores saliency maps for validation."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from spikeline.learning.evaluation.metrics.saliency import SaliencyScores
from spikeline.learning.saliency.batch import SaliencyDataset
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.networks.sota.saliency_net import SaliencyNet, resize_maps

BATCH_SIZE = 4
PRIOR_CLIP_COUNT = 64


def predict_saliency(network: nn.Module, rates: Tensor) -> Tensor:
    """Return the last step's maps, (batch, y, x) from 0 to 1, for `rates` (step, batch, 1, y, x)."""
    return torch.cat([network(batch)[0][-1, :, 0] for batch in rates.split(BATCH_SIZE, 1)]).sigmoid()


def predict_at_input_size(network: SaliencyNet, rates: Tensor) -> Tensor:
    """Predict as `predict_saliency` does, but resize square `rates` for the network, and resize its maps back."""
    maps = predict_saliency(network, torch.stack([resize_maps(step[:, 0], network.settings.size) for step in rates]))
    return resize_maps(maps, rates.shape[-1])[:, 0]


def compute_center_prior(dataset: SaliencyDataset) -> Tensor:
    """Return the mean training mask (y, x), scaled to a maximum of 1: a baseline that ignores the input."""
    mean = torch.stack(
        [dataset.sample_clip(RandomSampler(index), 1).masks[0, 0, 0] for index in range(PRIOR_CLIP_COUNT)]
    ).mean(0)
    return mean / mean.max().clamp_min(1e-6)


def score_saliency(maps: Tensor, masks: Tensor) -> dict[str, float]:
    """Return the MAE, maximum F, mean F and S-measure of `maps` against `masks`, both (batch, y, x) from 0 to 1."""
    return SaliencyScores().add_maps(maps.cpu().numpy(), (masks > 0.5).cpu().numpy()).get_means()


def compute_marked_fraction(maps: Tensor) -> float:
    """Return the fraction of the pixels of `maps` whose saliency exceeds 0.5."""
    return float((maps > 0.5).float().mean())


def score_conditions(maps: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each condition's S-measure, or its marked fraction if it has no object. All are (batch, y, x)."""
    scores = {}
    for condition, condition_maps in maps.items():
        if masks[condition].any():
            scores[f"{condition}/s_measure"] = score_saliency(condition_maps, masks[condition])["s_measure"]
        else:
            scores[f"{condition}/marked"] = compute_marked_fraction(condition_maps)
    return scores
