"""The directory of a training run: its config, checkpoint, weights and logs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from spikeline.core.hashing import hash_json
from spikeline.errors import OutputExistsError, StoreError
from spikeline.learning.training.task import Task
from spikeline.parameters import format_parameter
from spikeline.stages.networks import weights
from spikeline.storage.filesystem.location import Location
from spikeline.storage.filesystem.locks import LEASE_DIRECTORY

CONFIG_FILE_NAME, CHECKPOINT_FILE_NAME, LOCK_FILE_NAME = "training.json", "checkpoint.safetensors", ".lock"
DATASET_LISTING_DEPTH = 2  # directory levels that identify a dataset
KEYS_MUTABLE_ON_RESUME = ("steps", "validate_every", "save_every", "launch")


@dataclass(frozen=True)
class RunDirectory:
    """The files of one run. The key prefixes `task`, `optimiser` and `carried` are part of the checkpoint format."""

    path: Path

    def check_resumable(self, recipe: dict[str, Any]) -> None:
        """Raise an error unless the directory is new, empty, or holds a run that was started with `recipe`."""
        file, remedy = self.path / CONFIG_FILE_NAME, f"choose another {format_parameter('out')}"
        if not file.is_file():
            if self.path.exists() and (
                self.path.is_file() or {item.name for item in self.path.iterdir()} - {LOCK_FILE_NAME, LEASE_DIRECTORY}
            ):
                raise OutputExistsError(f"{self.path} holds something other than a training run; {remedy}")
            return
        try:
            stored, requested = _flatten_tree(json.loads(file.read_bytes())), _flatten_tree(recipe)
        except ValueError:
            raise StoreError(f"{file} is damaged; {remedy}") from None
        # Keys under these prefixes vary between configs. Any other key that the stored config lacks was added by a
        # later release, and is not compared.
        optional_keys = {key for key in requested if key.startswith(("options.", "networks."))}
        for key in sorted((stored.keys() | optional_keys) - set(KEYS_MUTABLE_ON_RESUME)):
            if stored.get(key) != requested.get(key):
                raise OutputExistsError(
                    f"{self.path} holds a run with {key} = {stored.get(key)}, not {requested.get(key)}; "
                    f"repeat its arguments to resume it, or {remedy}"
                )

    def hash_dataset_listing(self, data: Location | None) -> str | None:
        """Return a hash of the file names and sizes in `data`, which is the same for a copy on another machine.

        The run directory is excluded, in case it is inside `data`.
        """

        def list_sizes(directory: Location, depth: int) -> dict[str, object]:
            sizes: dict[str, object] = {}
            for entry in directory.list_directory():
                if entry.name[0] == "." or (entry.is_directory and depth <= 1):
                    continue
                if not Location.from_path(self.path).contains(child := directory / entry.name):
                    sizes[entry.name] = list_sizes(child, depth - 1) if entry.is_directory else entry.size
            return sizes

        if not data or not (entry := data.stat()):
            return None
        return hash_json(list_sizes(data, DATASET_LISTING_DEPTH) if entry.is_directory else entry.size)

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        """Write `value` to the file `name` in the directory."""
        Location.from_path(self.path / name).write(json.dumps(value, indent=2).encode())

    def save_checkpoint(
        self,
        step: int,
        task: Task,
        optimizers: Sequence[torch.optim.Optimizer],
        recurrent_states: Sequence[dict[str, Tensor]],
    ) -> None:
        """Write each trained network's weights file, and then the checkpoint.

        Args:
            step: The number of finished steps.
            task: The task.
            optimizers: The task's optimizers.
            recurrent_states: The `Task.recurrent_state` of each process, by rank.
        """
        for name in task.get_trained_network_names():
            weights.save_weights(task.networks[name], task.settings[name], self.path / f"{name}.safetensors")
        states = {str(index): optimizer.state_dict()["state"] for index, optimizer in enumerate(optimizers)}
        tree = {"step": torch.tensor(step), "task": task.state_dict(), "optimiser": states}
        tensors = _flatten_tree(tree | {"carried": dict(enumerate(recurrent_states))})
        Location.from_path(self.path / CHECKPOINT_FILE_NAME).write(
            save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})
        )

    def load_checkpoint(self, task: Task, optimizers: Sequence[torch.optim.Optimizer]) -> int:
        """Restore `task` and `optimizers`, and return the number of finished steps: 0 if there is no checkpoint."""
        file = self.path / CHECKPOINT_FILE_NAME
        if not file.exists():
            return 0
        try:
            tensors = load_file(file)
        except SafetensorError:
            raise StoreError(
                f"{file} is damaged; start a new run with {format_parameter('start_from', str(self.path))}"
            ) from None
        for name in task.get_trained_network_names():  # the shipped weights may have changed since the run started
            settings, weights_file = task.settings[name], self.path / f"{name}.safetensors"
            if weights_file.exists() and weights.read_settings(weights_file, type(settings)) != settings:
                raise OutputExistsError(
                    f"{weights_file} has other settings than this release gives `{name}`; "
                    f"continue in a new run with {format_parameter('start_from', str(self.path))}"
                )
        task.load_state_dict(_select_by_prefix(tensors, "task"))
        recurrent_state = _select_by_prefix(tensors, f"carried.{task.setup.rank}")
        task.recurrent_state = {key: tensor.to(task.setup.device) for key, tensor in recurrent_state.items()}
        for optimizer_index, optimizer in enumerate(optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in _select_by_prefix(tensors, f"optimiser.{optimizer_index}").items():
                index, name = key.split(".")
                state.setdefault(int(index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return int(tensors["step"])


def _flatten_tree(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dictionaries by their dotted keys."""
    if not isinstance(tree, dict):
        return {prefix[1:]: tree}
    return {
        key: leaf for name, branch in tree.items() for key, leaf in _flatten_tree(branch, f"{prefix}.{name}").items()
    }


def _select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{prefix}."): value for key, value in tensors.items() if key.startswith(f"{prefix}.")}
