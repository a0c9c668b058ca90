"""The `torch` stage: applies any torch module to each clip."""

from __future__ import annotations

import pkgutil
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from spikeline.core.hashing import hash_file, hash_json
from spikeline.core.series import CLIP_LENGTH, IMAGE, SPIKES, Kind
from spikeline.errors import ConfigError
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.data.spikes import Spikes
from spikeline.stages.invocation import StageOutputError
from spikeline.stages.learned.base import split_readouts

if TYPE_CHECKING:
    from torch import Tensor, nn

    from spikeline.stages.runtime.inference_runner import InferenceRunner

MAX_CLIP_LENGTH = 1001  # read-outs
MAX_MEAN_RATE = 2  # spikes per read-out; the images would be white, so their scale is wrong
# Outputs from before these parameters existed have no such key in their fingerprint, and remain current.
IMPLICIT_DEFAULTS = {"clip_length": CLIP_LENGTH, "precision": "float32"}


class ClipModule(ClipStage):
    """Runs a torch module from spikes (batch, clip_length, y, x) as floats, to images (batch, 1, y, x)."""

    inputs: ClassVar[dict[str, Kind]] = {"spikes": SPIKES}
    output = IMAGE
    uses_gpu = True
    seconds_per_pixel = 1e-5
    scratch_per_pixel = 4000

    module: str | None = Field(None, description="package.module:Class, installed on every node")
    arguments: dict[str, Any] = Field({}, description="keyword arguments of the class")
    weights: Path = Field(description="the module's state dict, as a .safetensors, .pth, .pt, .pth.tar or .ckpt file")
    clip_length: int = Field(
        CLIP_LENGTH, ge=1, le=MAX_CLIP_LENGTH, description="read-outs around each image; mirrored at a recording's ends"
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "float32", description="dtype under torch.autocast; auto selects the fastest for the hardware"
    )
    scale: float = Field(1.0, gt=0, description="the firing rate of an output of 1.0; 0.6 if trained on REDS")
    multiple: int = Field(1, ge=1, le=256, description="the height and width are padded to a multiple of this")
    batch: int = Field(1, ge=1, le=256, description="clips per batch")

    _network: nn.Module
    _device: str
    _precision: str
    _inference_runner: InferenceRunner

    def build(self) -> nn.Module:
        """Return the untrained module: by default, the class `module` called with `arguments`.

        Override this to use a module that is not installed. Its code is then sent to the workers and fingerprinted.
        """
        if not self.module:
            raise ConfigError("set the parameter `module`, or override `build`")
        return pkgutil.resolve_name(self.module)(**self.arguments)

    def context(self) -> dict[str, Context]:
        return {"spikes": (self.clip_length // 2, (self.clip_length - 1) // 2)}

    def identity(self) -> dict[str, Any]:
        """Return the parameters, with hashes of the source files beside `module` and elsewhere in its package."""
        identity = {
            key: value for key, value in super().identity().items() if (key, value) not in IMPLICIT_DEFAULTS.items()
        }
        if not self.module:
            return identity
        module_name = self.module.partition(":")[0]
        try:
            spec = find_spec(module_name)
        except ImportError:
            spec = None
        if not spec or not spec.origin:
            hint = "" if ":" in self.module else "; write `module` as package.module:Class"
            raise ConfigError(f"the module {module_name!r} is not installed{hint}")
        source_files = sorted(Path(spec.origin).parent.glob("*.py"))
        identity["(module)"] = hash_json([hash_file(file) for file in source_files])
        package_name = module_name.partition(".")[0]
        package = find_spec(package_name) if package_name != "torch" else None  # no stage's fingerprint covers torch
        directories = (package and package.submodule_search_locations) or ()
        if other_files := {file for directory in directories for file in Path(directory).rglob("*.py")} - {
            *source_files
        }:
            identity["(package)"] = hash_json([hash_file(file) for file in sorted(other_files)])
        return identity

    def setup(self, device: str) -> dict[str, Any]:
        """Build the module, load `weights` into it, and move it to `device`."""
        from spikeline.stages.learned.outside_weights import load_outside_weights
        from spikeline.stages.runtime import device as runtime_device
        from spikeline.stages.runtime.inference_runner import InferenceRunner

        runtime_device.configure_process()
        network = self.build()
        load_outside_weights(network, self.weights.expanduser())
        self._network, self._device = network.to(device).eval(), device
        self._inference_runner = InferenceRunner(device)
        self._precision = runtime_device.get_fastest_precision(device) if self.precision == "auto" else self.precision
        return {"precision": self._precision}

    def run(self, readouts: range, spikes: Spikes) -> Tensor:
        """Return the images at `readouts`, as (read-out, y, x), in spikes per read-out."""
        import torch

        batches = split_readouts(readouts, self.batch)
        images = self._inference_runner(lambda: torch.cat([self._compute_images(batch, spikes) for batch in batches]))
        if (mean_rate := float(images.mean())) > MAX_MEAN_RATE:
            raise StageOutputError(
                f"the module's output times scale={self.scale:g} has a mean of {mean_rate:.3g} spikes per read-out, "
                "but a pixel fires at most 1; lower `scale`, to 0.00235 for an output from 0 to 255"
            )
        return images

    def _compute_images(self, readouts: range, spikes: Spikes) -> Tensor:
        import torch
        import torch.nn.functional as F

        before, after = self.context()["spikes"]
        first, last = readouts[0] - before, readouts[-1] + after
        spikes = spikes.between(first, last)
        missing_counts = spikes.readouts[0] - first, last - spikes.readouts[-1]  # beyond the ends of the recording
        indices = np.pad(np.arange(len(spikes.readouts)), missing_counts, "reflect")
        height, width = spikes.shape
        padding = (0, -width % self.multiple, 0, -height % self.multiple)
        sequence = F.pad(spikes.tensor(self._device)[indices].float()[None], padding, "replicate")[0]
        clips = sequence.unfold(0, self.clip_length, readouts.step).movedim(3, 1).contiguous()
        with torch.autocast(self._device, getattr(torch, self._precision), enabled=self._precision != "float32"):
            images = self._network(clips)
        if not isinstance(images, torch.Tensor):
            raise StageOutputError(f"the module returned a {type(images).__name__}; it must return one tensor")
        # Only the padding is removed. Cropping any other size, such as an upscaled image, would misplace the pixels.
        if images.shape[-2:] not in (clips.shape[-2:], (height, width)):
            raise StageOutputError(
                f"the module returned the shape {tuple(images.shape)} for clips of shape {tuple(clips.shape)}; "
                "it must keep their height and width, which `multiple` pads"
            )
        return images.float().squeeze(1)[:, :height, :width] * self.scale
