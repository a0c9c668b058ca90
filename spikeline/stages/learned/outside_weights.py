"""Loads a third-party state dict into a module, from safetensors or with torch's tensors-only loader."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spikeline.errors import InputError
from spikeline.stages.networks.weights import read_state_dict

TORCH_SUFFIXES = (".pth", ".pt", ".pth.tar", ".ckpt")
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")  # under which training scripts save a state dict
PARALLEL_PREFIX = "module."  # of every name in the state dict of a `DataParallel`


def load_outside_weights(network: nn.Module, path: Path) -> None:
    """Copy every tensor of `network` from the file at `path`.

    Raises:
        InputError: The file is damaged, is not a state dict, holds objects whose loading would run code, or does not
            fit.
    """
    tensors = _read_torch_file(path) if path.name.lower().endswith(TORCH_SUFFIXES) else read_state_dict(path)
    if tensors.keys() != network.state_dict().keys() and all(name.startswith(PARALLEL_PREFIX) for name in tensors):
        tensors = {name.removeprefix(PARALLEL_PREFIX): tensor for name, tensor in tensors.items()}
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the module: {error!s:.300}") from None


def _read_torch_file(path: Path) -> Mapping[str, Tensor]:
    remedy = "if you trust it, load it yourself with `weights_only=False`, and save its state dict with `torch.save`"
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or not in the format of torch 1.6 and later; {remedy}")
    _verify_checksums(path)
    try:
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds objects other than tensors, whose loading can run code; {remedy}") from None
    except RuntimeError as error:
        raise InputError(f"cannot read {path}: {error!s:.200}") from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise InputError(f"{path} is not a state dict, and has none under {', '.join(CHECKPOINT_KEYS)}")
    return content


def _verify_checksums(path: Path) -> None:
    """Raise `InputError` if a member of the zip archive at `path` fails its CRC-32, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC:  # it is 0 after `torch.serialization.set_crc32_options(False)`
                    archive.read(member)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged: {error}") from None
