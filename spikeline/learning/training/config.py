"""The schema of a training config, and its loader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from spikeline.config.documents import DocumentRegistry, merge_documents
from spikeline.config.overrides import parse_override
from spikeline.config.validation import list_field_errors
from spikeline.errors import ConfigError
from spikeline.parameters import format_parameter

BUILT_IN_CONFIGS = DocumentRegistry("config", Path(__file__).parents[1] / "configs")


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class OptimizerConfig(StrictModel):
    """The optimizer and its learning-rate schedule."""

    type: Literal["muon", "adam"] = Field(default="muon", description="with muon, narrow layers still use Adam")
    rate: float = Field(default=1e-3, gt=0, description="the peak learning rate")
    narrow: float = Field(default=1, gt=0, description="with muon, the factor on `rate` for the layers that use Adam")
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = Field(default=0.05, ge=0, description="applies to Muon's layers, or to all layers with adam")
    clip: float | None = Field(default=2, gt=0, description="the maximum norm of each network's gradient")
    warmup: NonNegativeInt = Field(default=200, description="the number of warm-up steps")
    hold: float = Field(
        default=0.3, ge=0, le=1, description="the fraction of the steps before the rate decays linearly to zero"
    )
    drop: float = Field(default=1, gt=0, le=1, description="the factor applied to the rate every `drop_every` steps")
    drop_every: PositiveInt = 1


class NetworkConfig(StrictModel):
    """The architecture of one network, its initial weights, and which of its parts are trained."""

    start: Literal["shipped", "random", "given"] = Field(
        default="shipped", description="the initial weights; `start_from` overrides it"
    )
    grow: bool = Field(
        default=False, description="allow `settings` to add randomly initialized parts to the loaded weights"
    )
    train: bool | tuple[str, ...] = Field(
        default=True, description="whether to train the network, or the names of the parts to train"
    )
    settings: dict[str, Any] = Field(default={}, description="the architecture; a weights file stores its own")


class TrainingConfig(StrictModel):
    """The content of a config file. The field names are stored in `training.json`."""

    task: str
    steps: PositiveInt
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    launch: Literal["plain", "graph", "compiled"] = Field(
        default="plain",
        description="on one GPU, graph runs each step as a CUDA graph, and compiled also compiles the networks",
    )
    validate_every: NonNegativeInt = Field(default=500, description="steps between validations; 0 disables them")
    save_every: PositiveInt = 100
    optimiser: OptimizerConfig = OptimizerConfig()
    networks: dict[str, NetworkConfig]
    options: dict[str, Any] = Field(default={}, description="the options of the task")

    @field_validator("networks", mode="before")
    @classmethod
    def remove_null_networks(cls, networks: Any) -> Any:
        """Apply `NAME: null`, which removes a network that the base config defines."""
        if not isinstance(networks, dict):
            return networks
        return {name: network for name, network in networks.items() if network is not None}


def load_config(name: str, overrides: Mapping[str, Any] | Sequence[str] = ()) -> TrainingConfig:
    """Read and validate a training config.

    Args:
        name: The name of a built-in config, or the path of a YAML file.
        overrides: Values by dotted key, or strings of the form `KEY.KEY=VALUE`. They override `extends`.

    Raises:
        ConfigError: The config is invalid. The message gives the file and line, or the override.
    """
    document = reduce(merge_documents, BUILT_IN_CONFIGS.read_extends_chain(name))
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides):
        document.apply_override(tuple(key.split(".")), value, format_parameter("set", key))
    try:
        return TrainingConfig.model_validate(document.content)
    except ValidationError as error:
        first_error = list_field_errors(TrainingConfig, error)[0]
        raise ConfigError(f"{document.get_source_location(*first_error.path).label}: {first_error}") from None
