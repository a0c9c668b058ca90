"""Muon for wide layers, AdamW for the others, and the learning-rate schedule."""

from __future__ import annotations

import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeline.learning.training.config import OptimizerConfig

MIN_MUON_CHANNELS = 32  # output channels; a narrower layer is a head or a stem, whose scale matters


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum (Jordan et al. 2024), scaled to AdamW's step size (Liu et al. 2025).

    `torch.optim.Muon` rejects convolutions, computes in bfloat16 even on a CPU that only emulates it, and launches its
    kernels one layer at a time.
    """

    def __init__(self, weights: list[Tensor], *, rate: Tensor, weight_decay: float) -> None:
        super().__init__(weights, {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
        for weights in weights_by_shape.values():
            gradients, momenta = (
                [weight.grad for weight in weights],
                [self.state[weight]["momentum"] for weight in weights],
            )
            torch._foreach_lerp_(momenta, gradients, 0.05)
            # Channels last, which is the memory layout of the weights.
            updates = torch.stack([update.movedim(1, -1) for update in torch._foreach_lerp(gradients, momenta, 0.95)])
            direction = _orthogonalize_matrices(updates.flatten(2)) * (group["lr"] * 0.2 * updates[0, 0].numel() ** 0.5)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, direction.view(updates.shape).movedim(-1, 2).unbind())


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring all singular values of `matrices` (batch, row, column) near 1, by five Newton-Schulz iterations."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def build_optimizers(weights: list[Tensor], config: OptimizerConfig) -> list[torch.optim.Optimizer]:
    """Return the optimizers that `config` selects, which together cover `weights`.

    Each group's `lr` is a tensor, so that a CUDA graph reads its current value at each step. The trainer fills it with
    the scheduled rate, times the group's `lr_scale` if there is one.
    """
    rate = weights[0].new_zeros(())
    # A learning rate that is a tensor needs `capturable`, which warns outside a CUDA graph.
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    build_adam = partial(torch.optim.AdamW, lr=rate.clone(), betas=config.betas, capturable=rate.is_cuda)
    if config.type == "adam":
        return [build_adam(weights, weight_decay=config.weight_decay)]
    muon_weights: list[Tensor] = []
    adam_weights: list[Tensor] = []
    for weight in weights:
        (
            muon_weights if weight.ndim > 1 and MIN_MUON_CHANNELS <= len(weight) <= weight[0].numel() else adam_weights
        ).append(weight)
    optimizers: list[torch.optim.Optimizer] = []
    if muon_weights:
        optimizers.append(Muon(muon_weights, rate=rate, weight_decay=config.weight_decay))
    if adam_weights:
        optimizers.append(build_adam([{"params": adam_weights, "lr_scale": config.narrow}], weight_decay=0))
    return optimizers


def get_learning_rate(step: int, step_count: int, config: OptimizerConfig) -> float:
    """Return the rate at `step` of `step_count`: linear warm-up, hold and linear decay, times any step decay."""
    warmup_factor = (step + 1) / (config.warmup + 1)
    decay_factor = (1 - step / step_count) / (1 - config.hold) if config.hold < 1 else 1
    return config.rate * min(1, warmup_factor, decay_factor) * config.drop ** (step // config.drop_every)
