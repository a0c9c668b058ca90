"""The theoretical energy of a forward pass (SOTA's table 5), computed from the activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# For 32-bit floats at 45 nm (Horowitz 2014).
JOULES_PER_ADDITION = 0.9e-12
JOULES_PER_MULTIPLY_ADD = 4.6e-12


@dataclass
class OperationCounts:
    """Operations in convolutions and matrix products.

    By convention, neurons, normalization, pooling and memory traffic are not counted.
    """

    multiply_adds: float = 0  # in layers with real-valued inputs
    synapses: float = 0  # products in layers with binary inputs, with or without a spike
    additions: float = 0  # those of `synapses` whose input was a spike

    @property
    def firing_rate(self) -> float:
        return self.additions / max(self.synapses, 1)

    @property
    def joules(self) -> float:
        return JOULES_PER_ADDITION * self.additions + JOULES_PER_MULTIPLY_ADD * self.multiply_adds

    @property
    def joules_without_spikes(self) -> float:
        """The energy of the same layers in a non-spiking network."""
        return JOULES_PER_MULTIPLY_ADD * (self.synapses + self.multiply_adds)


def count_operations(network: nn.Module, rates: Tensor) -> OperationCounts:
    """Count the operations of `network(rates)`. A layer is spiking only if all its inputs are 0 or 1.

    `network` must not have fused convolutions, because those can bypass `torch.conv2d`.
    """
    with torch.no_grad(), _OperationCounter() as counter:
        network(rates)
    return counter.operations


class _OperationCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = OperationCounts()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.conv2d:
            self._count_products(result.numel() * args[1][0].numel(), args[0])
        elif func is Tensor.matmul:
            self._count_products(result.numel() * args[0].shape[-1], *args)
        return result

    def _count_products(self, product_count: int, *operands: Tensor) -> None:
        if firing_rates := [float(operand.mean()) for operand in operands if ((operand == 0) | (operand == 1)).all()]:
            self.operations.synapses += product_count
            self.operations.additions += product_count * min(firing_rates)
        else:
            self.operations.multiply_adds += product_count
