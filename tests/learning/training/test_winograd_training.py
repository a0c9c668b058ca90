"""The Winograd convolution that CPU training uses, against torch's convolution."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from spikeline.learning.training.winograd_training import enable_winograd_training
from spikeline.stages.networks.layers import Conv


@pytest.mark.parametrize(("shape", "dilation", "relu"), [((1, 1), 1, False), ((13, 10), 2, True), ((45, 38), 1, False)])
def test_output_and_gradients_equal_those_of_torch(shape, dilation, relu):
    torch.manual_seed(0)
    reference = Conv(32, 48, dilation=dilation, relu=relu)
    enable_winograd_training(conv := deepcopy(reference))
    x, shortcut, gradient = (torch.randn(3, channels, *shape, requires_grad=True) for channels in (32, 48, 48))
    expected, actual = (
        (y := module(x, shortcut), *torch.autograd.grad(y, [x, shortcut, module.weight, module.bias], gradient))
        for module in (reference, conv)
    )
    assert "Winograd" in actual[0].grad_fn.name()
    assert_close(actual, expected, atol=2e-3, rtol=1e-4)
