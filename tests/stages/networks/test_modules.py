"""The unfused networks, as training uses them."""

import pytest
import torch
from torch.testing import assert_close

from spikeline.stages.networks.clip_features import bin_rates
from spikeline.stages.networks.raft.blocks import ClipEncoding
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.networks.sota.neurons import LIFNeurons
from spikeline.stages.networks.ssmt.clip_net import ClipNet
from spikeline.stages.networks.ssmt.memory_net import stack_context
from tests.support.network_stages import NETWORK_STAGES


def build_network(name):
    """Return the shipped network, or for `initial` a small `ClipNet`. `test_fast.py` covers the shipped one."""
    if name == "initial":
        return ClipNet(ClipSettings(width=16, encoder_blocks=1, decoder_blocks=1, normalize=True))
    return NETWORK_STAGES[name]().load_network()


def compute_outputs(name, network, rates):
    """Return the outputs of `network`, with the batch dimension first, for `rates` of shape (batch, 61, 32, 32)."""
    if name == "initial":
        return [network((rates > 0.4).float(), rates)[0].unflatten(0, (-1, 2))]
    if name == "saliency":
        logits, coarse_logits = network(rates[:, :3, None].transpose(0, 1))
        return [logits[-1], *(level[-len(rates) :] for level in coarse_logits)]
    bins = bin_rates(rates)
    if name == "flow":
        encoding = network.encoder(bins)
        second_clip, zero_motion = (
            ClipEncoding(*(tensor[1::2] for tensor in encoding)),
            torch.zeros(len(rates), 2, 4, 4),
        )
        return [network(second_clip, encoding.features[::2], zero_motion, 2)[0]]
    memory, valid_mask = rates[:, -network.state_channels :], torch.ones(len(rates), 1, 1, 1)
    context = stack_context(rates[:, None, 3:6], rates[:, None, 6:7])[:, 0]
    output = network(rates[:, :1], bins[::2], rates[:, 1:3], memory, valid_mask, context)
    return [output.memory, output.flow]


@pytest.fixture
def rates():
    torch.manual_seed(0)
    return torch.rand(2, 61, 32, 32) / 2


@pytest.mark.parametrize("name", NETWORK_STAGES)
def test_every_parameter_gets_a_gradient(name, rates):
    network = build_network(name).train()
    sum(output.square().mean() for output in compute_outputs(name, network, rates)).backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all(), key
        assert parameter.grad.any(), key


@pytest.mark.parametrize("name", NETWORK_STAGES)
def test_examples_in_batch_are_independent(name, rates):
    network = build_network(name).requires_grad_(False)
    changed_rates = torch.cat([rates[:1].flip(2), rates[1:]])
    outputs, changed_outputs = (compute_outputs(name, network, inputs) for inputs in (rates, changed_rates))
    for output, changed_output in zip(outputs, changed_outputs, strict=True):
        assert_close(output[1], changed_output[1])
        assert not torch.equal(output[0], changed_output[0])


def test_neurons_leak_fire_and_reset():
    currents = torch.tensor([[0.4, 0.2, 0.9], [0.4, 0.2, 0.4], [0.4, 0.2, 0.4]])
    assert LIFNeurons(3, 0.5)(currents).T.tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 1]]
