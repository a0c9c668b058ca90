"""Initializes a network for training, randomly or from a file, and marks its trainable submodules."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from spikeline.config.validation import validate_model
from spikeline.errors import ConfigError, ParameterError, make_unknown_name_error
from spikeline.learning.training.config import NetworkConfig
from spikeline.parameters import format_parameter
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import NetworkSettings


class InitializedNetwork(NamedTuple):
    """A network, its architecture, and the file that it was loaded from (None if it is random)."""

    settings: NetworkSettings
    network: nn.Module
    weights_file: Path | None


def initialize_network(
    name: str, config: NetworkConfig, stage_type: type[NetworkStage], directories: Sequence[Path]
) -> InitializedNetwork:
    """Build or load a network, and set `requires_grad` on the submodules that `config` trains.

    Args:
        name: The network's key in the config, and the stem of its weights file.
        config: The network's section of the config.
        stage_type: The stage that runs the network.
        directories: Searched for `NAME.safetensors`. The last match takes precedence over `config.start`.
    """
    weights_files = [file for directory in directories if (file := directory / f"{name}.safetensors").is_file()]
    requested_settings = validate_model(stage_type.architecture, config.settings, f"in networks.{name}.settings")
    stage = stage_type.model_validate({"weights": weights_files[-1] if weights_files else None})
    if weights_files or config.start == "shipped":
        initialized = _load_network(name, stage, requested_settings, grow=config.grow)
    elif config.start == "given" or config.train is not True:
        raise ParameterError(
            f"this config needs trained weights: give {format_parameter('start_from')} "
            f"a directory with {name}.safetensors"
        )
    else:
        initialized = InitializedNetwork(requested_settings, stage.build(requested_settings), None)
    initialized.network.requires_grad_(config.train is True)
    submodules = dict(initialized.network.named_children())
    for submodule_name in () if isinstance(config.train, bool) else config.train:
        if submodule_name not in submodules:
            raise make_unknown_name_error(f"part of {name}", submodule_name, submodules)
        submodules[submodule_name].requires_grad_(True)
    return initialized


def _load_network(
    name: str, stage: NetworkStage, requested_settings: NetworkSettings, *, grow: bool
) -> InitializedNetwork:
    file, config_key = stage.weights_file, f"networks.{name}.settings"
    settings, network = weights.read_settings(file, stage.architecture), stage.load_network()
    if grow:
        fields = settings.model_dump() | requested_settings.model_dump(exclude_unset=True)
        settings = validate_model(stage.architecture, fields, f"{config_key} do not suit {file}")
        old_state = network.state_dict()
        network = stage.build(settings)
        new_state = network.state_dict()
        if any(key not in new_state or new_state[key].shape != old_state[key].shape for key in old_state):
            raise ConfigError(f"{config_key} change the shapes of weights in {file}; `grow` can only add modules")
        network.load_state_dict(new_state | old_state)
    for key in requested_settings.model_fields_set:
        if getattr(requested_settings, key) != getattr(settings, key):
            remedy = f"networks.{name}.start=random"
            if stage.weights:
                remedy += f", and no {format_parameter('start_from')} with that file"
            raise ConfigError(
                f"{config_key}.{key} is {getattr(requested_settings, key)}, but {file} has {getattr(settings, key)}; "
                f"another architecture needs {remedy}"
            )
    return InitializedNetwork(settings, network, file)
