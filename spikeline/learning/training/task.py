"""The interface between the trainer and a task, and the lookup of tasks by name."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from spikeline.config.validation import validate_model
from spikeline.core.hashing import hash_file
from spikeline.errors import ConfigError, make_unknown_name_error
from spikeline.learning.training.config import StrictModel, TrainingConfig
from spikeline.learning.training.initialization import initialize_network
from spikeline.learning.training.sample_pool import SamplePool
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.runtime.conv_fusion import fuse_convolutions
from spikeline.storage.filesystem.location import Location


@dataclass(frozen=True)
class TrainingSetup:
    """The arguments of a run that are not part of its config.

    Attributes:
        data: The training data.
        validation: The validation data. Without it, a task holds out part of `data`.
        start_from: Directories of `NETWORK.safetensors`. For each network, the last match is used.
        device: "cpu" or "cuda".
        dtype: The compute type of `Task.autocast`.
        rank: This process's index. Each rank must sample different examples.
        processes: The number of data-parallel processes.
    """

    data: Location | None = None
    validation: Location | None = None
    start_from: tuple[Path, ...] = ()
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    rank: int = 0
    processes: int = 1


class Task(nn.Module, ABC):
    """Networks, with their data, loss and validation scores.

    Every parameter that requires a gradient is trained, so an auxiliary module such as a critic is just an attribute.

    For a run to resume exactly, a step may depend only on its index, `config.seed`, `setup.rank`, the modules' state,
    `recurrent_state` and torch's global generator, which the trainer seeds before each step.

    Attributes:
        stages: By name, the networks that the task supports, and the stage that runs each.
        Options: The model of the config's `options` section.
        supports_cuda_graph: Whether a step can be captured, as any `launch` except "plain" requires.
        options: The validated `options` section.
        networks: The config's networks, by name.
        settings: The architecture of each network, by name.
        recurrent_state: Tensors that this process carries from one step to the next. Checkpoints include them.
        weights_files: By network, the file that it was loaded from, or None.
        frozen_weight_hashes: By network, the hashes of weights files that are not trained.
        sample_pool: The task's pool, if it has one. `close` stops its workers.
    """

    stages: ClassVar[dict[str, type[NetworkStage]]]
    Options: ClassVar[type[StrictModel]]
    supports_cuda_graph: ClassVar[bool] = True

    def __init__(self, config: TrainingConfig, setup: TrainingSetup) -> None:
        super().__init__()
        if config.launch != "plain" and not self.supports_cuda_graph:
            raise ConfigError(f"the task `{config.task}` requires launch=plain, got {config.launch}")
        self.config, self.setup = config, setup
        self.options: Any = validate_model(self.Options, config.options, "in the config's options")
        self.recurrent_state: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {}
        self.weights_files: dict[str, Path | None] = {}
        self.frozen_weight_hashes: dict[str, str] = {}
        self.sample_pool: SamplePool[Any, Any] | None = None
        self.networks = nn.ModuleDict()
        for name in config.networks:
            if name not in self.stages:
                raise make_unknown_name_error("network", name, self.stages)
            initialized = initialize_network(name, config.networks[name], self.stages[name], setup.start_from)
            self.settings[name], self.networks[name] = initialized.settings, initialized.network
            self.weights_files[name] = initialized.weights_file
            if initialized.weights_file and name not in self.get_trained_network_names():
                self.frozen_weight_hashes[name] = hash_file(initialized.weights_file)

    def sample_batch(self, step: int) -> Any:
        """Return the argument of `forward` for `step`.

        For a CUDA graph, it must be a named tuple of tensors that holds every input of `forward`.
        """
        return step

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return scalars for `batch`. All are logged, and "loss" is minimized."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return scores on the validation data. It runs on rank 0 only, in `eval` mode and without gradients."""

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep frozen batch norms in `eval` mode, so that their statistics stay fixed."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
                module.eval()
        return self

    def close(self) -> None:
        """Stop any processes that the task started."""
        if self.sample_pool:
            self.sample_pool.close()

    def compile_networks(self) -> None:
        """Apply `torch.compile` to the trained networks."""
        for name in self.get_trained_network_names():
            self.networks[name].compile(dynamic=False)

    def fuse_frozen_networks(self, *names: str) -> None:
        """Fuse the convolutions of those of `names` that are not trained. No gradient can then pass through them."""
        for name in (self.networks.keys() & names) - {*self.get_trained_network_names()}:
            fuse_convolutions(self.networks[name], self.setup.dtype, self.setup.device)

    def autocast(self) -> torch.autocast:
        """Return a context that computes in `setup.dtype`."""
        return torch.autocast(self.setup.device, torch.bfloat16, self.setup.dtype == torch.bfloat16)

    def get_trained_network_names(self) -> list[str]:
        """Return the names of the networks that are trained, wholly or in part."""
        return [name for name, network in self.config.networks.items() if network.train]


def find_task(name: str) -> type[Task]:
    """Return the class `TASK` of the module `spikeline.learning.NAME.task`, where NAME is `name`."""
    package_directory = Path(__file__).parents[1]
    task_names = {file.parent.name for file in package_directory.glob("*/task.py") if file != Path(__file__)}
    if name not in task_names:
        raise make_unknown_name_error("task", name, task_names)
    return importlib.import_module(f"spikeline.learning.{name}.task").TASK
