"""Weights files: float16 safetensors whose metadata names the network and its settings. Nothing is unpickled."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from spikeline.config.validation import validate_model
from spikeline.errors import InputError
from spikeline.stages.networks.settings import NetworkSettings
from spikeline.storage.filesystem.location import Location

if TYPE_CHECKING:
    from torch import Tensor, nn

SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")
# The only metadata key: safetensors writes several keys in random order, which would change the file's hash.
METADATA_KEY = "spikeline"


def get_shipped_path(network_name: str) -> Path:
    """Return the path of the weights that ship for `network_name`, such as "flow"."""
    return SHIPPED_DIRECTORY / f"{network_name}.safetensors"


def read_settings[Settings: NetworkSettings](path: Path, settings_class: type[Settings]) -> Settings:
    """Read the architecture from the metadata of a weights file, without importing torch.

    Raises:
        InputError: `path` is not a weights file for the network that `settings_class` describes.
    """
    if not path.is_file():
        raise InputError(f"no weights file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        raise _make_format_error(path) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    expected_name = settings_class.network
    try:
        record = json.loads(metadata[METADATA_KEY])
        network_name, settings = record["network"], record["settings"]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} names no spikeline network; expected weights for {expected_name!r}") from None
    if network_name in tuple(settings_class.model_fields):  # the stage can run that other network too
        settings = {network_name: settings}
    elif network_name != expected_name:
        raise InputError(f"{path} holds weights for {network_name!r}, not {expected_name!r}")
    return validate_model(settings_class, settings, f"{path} has a setting that this version cannot run")


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read all tensors of the safetensors file at `path` to the CPU.

    The file is not memory-mapped, so a trainer may replace it during a run.

    Raises:
        InputError: The file has another format, or is truncated.
    """
    from safetensors.torch import load

    try:
        return load(path.read_bytes())
    except SafetensorError:
        raise _make_format_error(path) from None


def load_weights(network: nn.Module, path: Path) -> None:
    """Replace every tensor of `network`, which may be on the meta device, with the tensor in the file at `path`.

    Raises:
        InputError: A tensor is missing, unexpected, of another shape or not finite. `network` is then unchanged.
    """
    tensors, expected_tensors = read_state_dict(path), network.state_dict()
    for name in sorted(tensors.keys() | expected_tensors.keys()):
        if name not in tensors:
            raise InputError(f"{path} lacks the tensor {name}")
        if name not in expected_tensors:
            raise InputError(f"{path} has an unexpected tensor {name}")
        shape, expected_shape = tuple(tensors[name].shape), tuple(expected_tensors[name].shape)
        if shape != expected_shape:
            raise InputError(f"{path}: {name} has shape {shape}, but the file's settings require {expected_shape}")
        tensors[name] = tensors[name].to(expected_tensors[name].dtype)
        if not tensors[name].isfinite().all():
            raise InputError(f"{path}: {name} contains NaN or infinity")
    network.load_state_dict(tensors, assign=True)


def save_weights(network: nn.Module, settings: NetworkSettings, path: Path) -> None:
    """Write the tensors of `network` to `path`, with floats as float16 and `settings` in the metadata."""
    from safetensors.torch import save

    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    record = {"network": settings.network, "settings": settings.model_dump(mode="json")}
    Location.from_path(path).write(save(tensors, {METADATA_KEY: json.dumps(record)}))


def _make_format_error(path: Path) -> InputError:
    return InputError(f"{path} is not a safetensors file, or is truncated; pickles are never loaded")
