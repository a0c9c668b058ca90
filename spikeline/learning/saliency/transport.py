"""SOTA's global debiasing loss: a distance between predicted maps and masks, both (batch, 1, y, x) from 0 to 1."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call

CRITIC_WIDTHS = (1, 16, 32, 64)
GRADIENT_PENALTY_WEIGHT = 10  # as in Gulrajani et al. 2017
EPSILON = 1e-6  # keeps the logarithms and square roots of empty maps finite


class Critic(nn.Module):
    """F-Net, the potential of the Kantorovich dual (eq. 12). Its mean difference between two sets is their distance."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [(nn.Conv2d(*widths, 4, 2, 1), nn.LeakyReLU(0.2)) for widths in pairwise(CRITIC_WIDTHS)]
        layers = [layer for block in blocks for layer in block]
        self.potential = nn.Sequential(*layers, nn.Conv2d(CRITIC_WIDTHS[-1], 1, 1, bias=False), nn.AdaptiveAvgPool2d(1))

    def compute_distance(self, maps: Tensor, masks: Tensor) -> Tensor:
        """Return the distance that the saliency network minimizes (eq. 13). The critic receives no gradient."""
        detached_weights = {name: weight.detach() for name, weight in self.potential.named_parameters()}
        return (
            functional_call(self.potential, detached_weights, masks)
            - functional_call(self.potential, detached_weights, maps)
        ).mean()

    def compute_loss(self, maps: Tensor, masks: Tensor) -> Tensor:
        """Return the critic's loss (eq. 14), with a penalty that keeps its gradient norm near 1. `maps` is detached."""
        maps = maps.detach()
        interpolated = maps.lerp(masks, torch.rand_like(maps[:, :1, :1, :1])).requires_grad_()
        (gradient,) = torch.autograd.grad(self.potential(interpolated).sum(), interpolated, create_graph=True)
        # The transport cost is the RMS difference, so the distance has the scale of the other terms at any size.
        penalty = (gradient.flatten(1).norm(dim=1) * gradient[0].numel() ** 0.5 - 1).square().mean()
        return (self.potential(maps) - self.potential(masks)).mean() + GRADIENT_PENALTY_WEIGHT * penalty


def compute_euclidean_distance(maps: Tensor, masks: Tensor) -> Tensor:
    """Return the mean RMS difference, which unlike the Euclidean norm does not grow with the pixel count."""
    return ((maps - masks).square().mean((1, 2, 3)) + EPSILON).sqrt().mean()


def compute_kl_divergence(maps: Tensor, masks: Tensor) -> Tensor:
    """Return the mean Kullback-Leibler divergence KL(masks || maps), with each normalized over its pixels."""
    return _compute_relative_entropy(_to_distribution(masks), _to_distribution(maps))


def compute_js_divergence(maps: Tensor, masks: Tensor) -> Tensor:
    """Return the mean Jensen-Shannon divergence of `maps` and `masks`, each normalized over its pixels."""
    predicted, target = _to_distribution(maps), _to_distribution(masks)
    mixture = (predicted + target) / 2
    return (_compute_relative_entropy(predicted, mixture) + _compute_relative_entropy(target, mixture)) / 2


def _to_distribution(maps: Tensor) -> Tensor:
    mass = maps.flatten(1) + EPSILON
    return mass / mass.sum(1, keepdim=True)


def _compute_relative_entropy(first: Tensor, second: Tensor) -> Tensor:
    return (first * (first / second).log()).sum(1).mean()


FIXED_DISTANCES = {"euclidean": compute_euclidean_distance, "kl": compute_kl_divergence, "js": compute_js_divergence}
