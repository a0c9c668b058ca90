"""Spike-Zoo's reconstruction networks as a stage, on a CPU or a GPU."""

import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Literal

from pydantic import Field, model_validator

from spikeline import ClipModule, ConfigError

# By method: its module in spikezoo/archs, its class, and the number of which the frame's sides must be a multiple.
NETWORKS = {
    "stir": ("stir.models.networks_STIR", "STIR", 16),
    "wgse": ("wgse.dwtnets", "Dwt1dResnetX_TCN", 1),
    "spk2imgnet": ("spk2imgnet.nets", "SpikeNet", 4),
    "bsf": ("bsf.models.bsf.bsf", "BSF", 4),
    "ssml": ("ssml.model", "DoubleNet", 4),
}
LONG_CLIP_METHODS = ("stir", "bsf")  # they also exist for clips of 61 read-outs


class SpikeZoo(ClipModule):
    """One of Spike-Zoo's networks, with the preprocessing of its `spk2img`."""

    method: Literal["stir", "wgse", "spk2imgnet", "bsf", "ssml"] = Field("stir", description="Spike-Zoo's name of it")

    @model_validator(mode="after")
    def check_clip_length(self):
        if self.clip_length != 41 and (self.clip_length != 61 or self.method not in LONG_CLIP_METHODS):
            raise ValueError("clip_length must be 41, or 61 for stir and bsf")
        return self

    def identity(self):
        if not importlib.util.find_spec("spikezoo"):
            raise ConfigError("Spike-Zoo is not installed; see README.md")
        return super().identity() | {"(spikezoo)": importlib.metadata.version("spikezoo")}

    def build(self):
        module_name, class_name, multiple = NETWORKS[self.method]
        arguments = {"spike_dim": self.clip_length} if self.method in LONG_CLIP_METHODS else {}
        network = getattr(import_architecture(module_name), class_name)(**arguments)
        forward = network.forward

        def compute_images(spikes):
            height, width = spikes.shape[2:]
            # SSML pads its shorter side itself.
            for axis in [2 if height > width else 3] if self.method == "ssml" else [2, 3]:
                spikes = repeat_last_lines(spikes, axis, multiple)
            with redirect_cuda_calls(spikes.device) if self.method == "ssml" else nullcontext():
                return forward(build_bsf_input(spikes) if self.method == "bsf" else spikes)[..., :height, :width]

        network.forward = compute_images  # a wrapping module would change the names in the state dict
        return network


def import_architecture(name):
    """Import a module of spikezoo/archs without the package's __init__, which needs every metric and data set."""
    import PIL.Image

    vars(PIL.Image).setdefault("logger", logging.getLogger("PIL.Image"))  # Spk2ImgNet imports it; Pillow 13 has none
    package = sys.modules.setdefault("spikezoo_archs", ModuleType("spikezoo_archs"))
    package.__path__ = [str(Path(importlib.util.find_spec("spikezoo").origin).with_name("archs"))]
    return importlib.import_module(f"spikezoo_archs.{name}")


def redirect_cuda_calls(device):
    """Return a context in which `Tensor.cuda`, which SSML calls on any machine, moves a tensor to `device`."""
    import torch

    class RedirectionMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return arguments[0].to(device) if function is torch.Tensor.cuda else function(*arguments, **keywords or {})

    return RedirectionMode()


def repeat_last_lines(spikes, axis, multiple):
    """Pad `axis` of `spikes` to a `multiple` with a copy of its last lines, as Spike-Zoo does at 400x250."""
    import torch

    count = -spikes.shape[axis] % multiple
    return torch.cat([spikes, spikes.narrow(axis, spikes.shape[axis] - count, count)], axis)


def build_bsf_input(spikes):
    """Return BSF's input for `spikes` (batch, read-out, y, x). Spike-Zoo's own code for the intervals needs a GPU."""
    import torch
    import torch.nn.functional as F

    length = spikes.shape[1]
    times = spikes * torch.arange(length, device=spikes.device)[:, None, None]
    later_times = F.pad(times[:, 1:], (0, 0, 0, 0, 0, 1))
    next_spike = later_times.masked_fill(later_times == 0, length).flip(1).cummin(1).values.flip(1)
    intervals = next_spike - times.cummax(1).values
    convert_intervals = import_architecture("bsf.models.bsf.dsft_convert").convert_dsft4
    return {"dsft_dict": convert_intervals(intervals, spikes), "spikes": spikes}
