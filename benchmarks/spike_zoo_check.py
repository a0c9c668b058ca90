"""Compare examples/outside_network/zoo.py with Spike-Zoo's own `spk2img`, on a CPU, with random weights.

python benchmarks/spike_zoo_check.py [--size 64x48] [METHOD ...]

It needs what the example's README installs, and opencv-python-headless, imageio, requests and tqdm.
"""

import argparse
import importlib
import importlib.util
import logging
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch

import spikeline
from spikeline.core.units import parse_size
from spikeline.stages.learned.self_test import simulate_spikes

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples/outside_network"
VARIANTS = [("stir", 41), ("stir", 61), ("wgse", 41), ("spk2imgnet", 41), ("bsf", 41), ("bsf", 61), ("ssml", 41)]
MAX_ERROR = 1e-4  # spikes per read-out; a stored image has steps of 1.5e-5


def redirect_to_cpu(name):
    """Patch the torch function `name`, to which Spike-Zoo's preprocessing for BSF always passes `device="cuda"`."""
    function = getattr(torch, name)
    return patch.object(
        torch, name, lambda *arguments, **keywords: function(*arguments, **keywords | {"device": "cpu"})
    )


def build_reference_model(method, clip_length):
    """Return Spike-Zoo's model with random weights. The package's __init__, which imports its metrics, is skipped."""
    if "spikezoo" not in sys.modules:
        spec = importlib.util.find_spec("spikezoo")
        sys.modules["spikezoo"] = package = ModuleType("spikezoo")
        package.__spec__, package.__path__ = spec, spec.submodule_search_locations
        vars(PIL.Image).setdefault("logger", logging.getLogger("PIL.Image"))
    model = importlib.import_module("spikezoo.models").build_model_name(method)
    model.device, model.cfg.model_length = "cpu", clip_length
    if method in ("stir", "bsf"):
        model.cfg.model_params = {"spike_dim": clip_length}
    torch.manual_seed(0)
    return model.build_network("debug", "local")


@torch.no_grad()
def compute_reference_image(model, spikes):
    """Return the model's image of the middle read-out, after adjusting its last layer so that little is clipped."""
    clip = torch.from_numpy(spikes).float()[None]
    called_layers = []
    for module in model.net.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda module, *_: called_layers.append(module))
    # SSML calls `cuda` on any machine.
    with redirect_to_cpu("arange"), redirect_to_cpu("ones"), patch.object(torch.Tensor, "cuda", torch.Tensor.cpu):
        mean = model.spk2img(clip[..., :32, :32]).mean()
        if (last_layer := called_layers[-1]).bias is None:
            last_layer.weight *= 0.4 / mean
        else:
            last_layer.bias += 0.4 - mean
        return model.spk2img(clip)[0, 0].numpy()


def check_method(method, clip_length, size, directory):
    """Print a row of the table, and return whether the example's image equals the reference in both graphs."""
    spikes = simulate_spikes(81, size[1], size[0]).numpy()
    model, weights = build_reference_model(method, clip_length), directory / f"{method}-{clip_length}.pth"
    expected = compute_reference_image(model, spikes)
    model.save_network(weights)
    params = {"method": method, "clip_length": clip_length, "weights": str(weights)}
    errors = []
    for graph, name in (("zoo.yaml", "image"), ("zoo-ssmt.yaml", "initial")):
        overrides = {f"{name}.{key}": value for key, value in params.items()}
        outputs = spikeline.compute(
            EXAMPLE_DIRECTORY / graph, spikes, set=overrides, save={name, "image"}, device="cpu"
        )
        errors.append(np.abs(outputs[name].sel(readout=40).values - expected.clip(0, 1)).max())
    unclipped_share = np.mean((expected > 0) & (expected < 1))
    cells = [
        method,
        str(clip_length),
        *(f"{value:.1e}" for value in (*errors, expected.std())),
        f"{unclipped_share:.0%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return max(errors) < min(MAX_ERROR, expected.std() / 10) and unclipped_share > 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--size", type=parse_size, default=(64, 48))
    arguments = parser.parse_args()
    print(
        "| method | clip | max error | as SSMT's first image | standard deviation | unclipped pixels |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as directory:
        results = [
            check_method(method, clip_length, arguments.size, Path(directory))
            for method, clip_length in VARIANTS
            if method in (arguments.methods or [method])
        ]
    sys.exit(0 if results and all(results) else "the example differs from Spike-Zoo")


if __name__ == "__main__":
    main()
